//! Answers plain HTTP/1.1 checks without hyper, whose generality costs several times as much as a decision.
//!
//! At the first request that is anything else, hyper gets the connection for good, with the bytes of that request.

mod rewound;
#[cfg(test)]
mod tests;
mod wire;

use std::future::{poll_fn, ready};
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout_at};

pub(super) use self::rewound::Rewound;
use self::wire::{DateLine, NotPlain, Plain};
use super::Draft;
use super::listener::{Client, Finish};
use super::public::Public;

/// Room beyond what is needed. A read that leaves some is known to have taken all there is, which saves another.
const READ_BYTES: usize = 2 << 10;
/// The most that each buffer keeps between requests, and the most output that is held back for the next answer.
const KEPT_BYTES: usize = 16 << 10;
/// How many requests of one connection are answered before the others get a turn, as in hyper.
const TURN: u32 = 16;

/// How the lean loop ends.
pub(super) enum End {
    Closed,
    /// Hyper must go on from `unread`.
    Unusual {
        unread: Vec<u8>,
        has_answered: bool,
    },
}

pub(super) struct Lean<'a, S, H> {
    stream: &'a mut S,
    public: &'a Public,
    client: &'a Arc<Client<H>>,
    finish: &'a mut Finish,
    input: Vec<u8>,
    /// How much of `input` has been answered.
    used: usize,
    output: Vec<u8>,
    draft: Draft,
    date: DateLine,
    /// Answers since this task last let others run.
    streak: u32,
}

impl<'a, S: AsyncRead + AsyncWrite + Unpin, H> Lean<'a, S, H> {
    pub fn new(stream: &'a mut S, public: &'a Public, client: &'a Arc<Client<H>>, finish: &'a mut Finish) -> Self {
        let (input, used, output, draft, date, streak) = Default::default();
        Lean { stream, public, client, finish, input, used, output, draft, date, streak }
    }

    /// A request that takes longer than `gathering` to arrive is left to hyper, and to its timeouts.
    pub async fn serve(mut self, gathering: Duration) -> io::Result<End> {
        let (mut has_answered, mut deadline) = (false, None);
        loop {
            if self.used == self.input.len() {
                self.flush().await?;
                if !self.read(1).await? {
                    return self.close().await;
                }
            }
            match self.answer().await? {
                Ok(()) => (has_answered, deadline) = (true, None),
                Err(NotPlain::Short(needed)) => {
                    self.flush().await?;
                    let deadline = *deadline.get_or_insert_with(|| Instant::now() + gathering);
                    match timeout_at(deadline, self.read(needed)).await {
                        Ok(Ok(true)) => continue,
                        Ok(Err(error)) => return Err(error),
                        Ok(Ok(false)) | Err(_) => break,
                    }
                }
                Err(NotPlain::Unusual) => break,
            }
            let is_last = self.finish.is_due();
            wire::write(&self.draft, is_last, &mut self.date, &mut self.output);
            self.draft.clear(KEPT_BYTES);
            self.client.note_activity();
            if is_last {
                return self.close().await;
            }
            self.streak += 1;
            if self.streak == TURN || self.output.len() >= KEPT_BYTES {
                self.flush().await?;
                self.streak = 0;
                tokio::task::yield_now().await;
            }
        }
        self.flush().await?;
        Ok(End::Unusual { unread: self.input.split_off(self.used), has_answered })
    }

    /// Drafts the answer to the next request in the input, if that is plain.
    async fn answer(&mut self) -> io::Result<Result<(), NotPlain>> {
        let mut next_byte = None;
        {
            let mut slots = wire::header_slots();
            let Plain { route, headers, body, length } = match wire::parse(&self.input[self.used..], &mut slots) {
                Ok(plain) => plain,
                Err(other) => return Ok(Err(other)),
            };
            self.used += length;
            let (body, peer) = (ready(Ok(body)), self.client.address);
            let mut answering = pin!(self.public.answer(route, &headers, body, peer, &mut self.draft));
            if poll_fn(|context| Poll::Ready(answering.as_mut().poll(context).is_pending())).await {
                send(self.stream, &mut self.output).await?;
                // Only now, or a client that reads nothing would keep its connection for ever.
                let _busy = self.client.clone();
                // Reading is how a client is found to have gone, unless it has sent more already.
                loop {
                    tokio::select! {
                        biased;
                        () = &mut answering => break,
                        byte = self.stream.read_u8(), if self.used == self.input.len() && next_byte.is_none() => {
                            next_byte = Some(byte?);
                        }
                    }
                }
            }
        }
        self.input.extend(next_byte);
        Ok(Ok(()))
    }

    /// Reads until `needed` bytes are unanswered. False if the input ends, or the connection must finish, before then.
    async fn read(&mut self, needed: usize) -> io::Result<bool> {
        self.input.drain(..std::mem::take(&mut self.used));
        if self.input.is_empty() {
            self.input.shrink_to(KEPT_BYTES);
        }
        while self.input.len() < needed {
            self.input.reserve(needed - self.input.len() + READ_BYTES);
            let mut reading = pin!(self.stream.read_buf(&mut self.input));
            let read = poll_fn(|context| match reading.as_mut().poll(context) {
                Poll::Pending => {
                    self.streak = 0;
                    self.finish.poll_due(context).map(|()| Ok(0))
                }
                read => read,
            });
            if read.await? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn flush(&mut self) -> impl Future<Output = io::Result<()>> {
        send(self.stream, &mut self.output)
    }

    async fn close(&mut self) -> io::Result<End> {
        self.flush().await?;
        self.stream.shutdown().await?;
        Ok(End::Closed)
    }
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), output: &mut Vec<u8>) -> io::Result<()> {
    if !output.is_empty() {
        stream.write_all(output).await?;
        stream.flush().await?;
        output.clear();
        output.shrink_to(KEPT_BYTES);
    }
    Ok(())
}
