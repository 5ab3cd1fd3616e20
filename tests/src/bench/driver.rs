//! The load generator: one thread, many connections, and a closed or an open loop.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hdrhistogram::Histogram;
use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

use super::wire::{Keys, Template, Wire};
use crate::PATIENCE;

/// The system sleeps in whole milliseconds, so a punctual request is waited for awake from this close.
const SPIN: Duration = Duration::from_millis(2);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// The most that one pass over a range of keys may take.
const LONGEST_PASS: Duration = Duration::from_secs(1_800);

#[derive(Clone, Debug)]
pub struct Work {
    pub request: Template,
    pub keys: Keys,
    pub connections: usize,
    /// Requests in flight on each connection.
    pub depth: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// A request leaves whenever an answer makes room.
    Closed,
    /// So many decisions a second, at independent times. Latency counts from when a request was due, so a stall
    /// is charged to every request that it held up.
    Open(f64),
    /// The same, up to a millisecond late, which leaves the core to others.
    Background(f64),
}

pub struct Tally {
    pub decisions: u64,
    pub refusals: u64,
    pub elapsed: Duration,
    /// Of each request, in microseconds.
    latency: Histogram<u64>,
}

struct Connection {
    stream: TcpStream,
    wire: Wire,
    input: Vec<u8>,
    output: Vec<u8>,
    /// Each unanswered request's number, and when it was due.
    waiting: VecDeque<(u64, Instant)>,
}

struct Driver {
    work: Work,
    connections: Vec<Connection>,
    /// A connection's number, once for each request that it has room for.
    room: VecDeque<usize>,
    /// Connections that may have something to write.
    unflushed: Vec<usize>,
    buffer: Vec<u8>,
    tally: Tally,
}

impl Tally {
    pub fn per_second(&self) -> f64 {
        self.decisions as f64 / self.elapsed.as_secs_f64()
    }

    pub fn latency_at(&self, quantile: f64) -> Duration {
        Duration::from_micros(self.latency.value_at_quantile(quantile))
    }

    /// A refusal may be cheaper than an admission, so a run with many is not the one that was meant.
    pub fn all_admitted(self) -> anyhow::Result<Tally> {
        ensure!(self.decisions > 0, "nothing was answered");
        ensure!(self.refusals <= self.decisions / 100, "{} of {} were refused", self.refusals, self.decisions);
        Ok(self)
    }
}

impl Work {
    pub fn new(request: Template, keys: Keys, connections: usize) -> Work {
        Work { request, keys, connections, depth: 1 }
    }

    /// Starts at the call, on a thread of its own. It ends when all that was due within `duration` is answered.
    pub fn drive(
        &self,
        address: SocketAddr,
        pace: Pace,
        duration: Duration,
    ) -> impl Future<Output = anyhow::Result<Tally>> + use<> {
        let (work, (sender, receiver)) = (self.clone(), tokio::sync::oneshot::channel());
        std::thread::spawn(move || {
            let run = || {
                let poll = Poll::new()?;
                Driver::connect(work, address, &poll)?.run(poll, pace, duration, || sender.is_closed())
            };
            let outcome = run();
            let _ = sender.send(outcome);
        });
        async { receiver.await? }
    }

    /// Goes through its keys as fast as the server answers.
    pub async fn pass(&self, address: SocketAddr) -> anyhow::Result<Tally> {
        self.drive(address, Pace::Closed, LONGEST_PASS).await
    }
}

impl Driver {
    fn connect(work: Work, address: SocketAddr, poll: &Poll) -> anyhow::Result<Driver> {
        let mut connections = Vec::new();
        for number in 0..work.connections {
            let mut stream = std::net::TcpStream::connect(address)?;
            stream.set_nodelay(true)?;
            stream.write_all(&work.request.greeting())?;
            stream.set_nonblocking(true)?;
            let mut stream = TcpStream::from_std(stream);
            poll.registry().register(&mut stream, Token(number), Interest::READABLE | Interest::WRITABLE)?;
            let (wire, input, output, waiting) = Default::default();
            connections.push(Connection { stream, wire, input, output, waiting });
        }
        let room = (0..work.depth).flat_map(|_| 0..work.connections).collect();
        let tally = Tally { decisions: 0, refusals: 0, elapsed: Duration::ZERO, latency: Histogram::new(3)? };
        Ok(Driver { work, connections, room, unflushed: Vec::new(), buffer: vec![0; 1 << 16], tally })
    }

    fn run(
        mut self,
        mut poll: Poll,
        pace: Pace,
        duration: Duration,
        is_unwanted: impl Fn() -> bool,
    ) -> anyhow::Result<Tally> {
        // Ids must differ from one run against a server to the next.
        let mut random = fastrand::Rng::with_seed(jiff::Timestamp::now().as_nanosecond() as u64);
        let (began, mut events) = (Instant::now(), Events::with_capacity(1_024));
        let (end, mut due, all_room) = (began + duration, began, self.room.len());
        while !is_unwanted() {
            let now = Instant::now();
            ensure!(now < end + PATIENCE, "the server has stopped answering");
            if pace == Pace::Closed {
                due = now;
            }
            let has_more = |due, keys: &Keys| due < end && !keys.is_exhausted();
            while due <= now
                && has_more(due, &self.work.keys)
                && let Some(number) = self.room.pop_front()
            {
                let Connection { wire, output, waiting, .. } = &mut self.connections[number];
                waiting.push_back((wire.send(&self.work.request, &mut self.work.keys, &mut random, output), due));
                self.unflushed.push(number);
                if let Pace::Open(rate) | Pace::Background(rate) = pace {
                    let mean_gap = self.work.request.decisions() as f64 / rate;
                    due += Duration::from_secs_f64(-mean_gap * (1.0 - random.f64()).ln());
                }
            }
            self.flush()?;
            let sleep = match has_more(due, &self.work.keys) {
                false if self.room.len() == all_room => break,
                true if !self.room.is_empty() && matches!(pace, Pace::Open(_)) => (due - now).saturating_sub(SPIN),
                true if !self.room.is_empty() => due - now,
                _ => LONGEST_SLEEP,
            };
            match poll.poll(&mut events, Some(sleep.min(LONGEST_SLEEP))) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
                _ if events.is_empty() => std::thread::yield_now(),
                _ => events.iter().try_for_each(|event| self.receive(event.token().0))?,
            }
        }
        Ok(Tally { elapsed: began.elapsed(), ..self.tally })
    }

    fn flush(&mut self) -> std::io::Result<()> {
        for number in self.unflushed.drain(..) {
            let Connection { stream, output, .. } = &mut self.connections[number];
            while !output.is_empty() {
                match stream.write(output) {
                    Ok(written) => _ = output.drain(..written),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    fn receive(&mut self, number: usize) -> anyhow::Result<()> {
        let Connection { stream, wire, input, output, waiting } = &mut self.connections[number];
        loop {
            let length = match stream.read(&mut self.buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                read => read?,
            };
            ensure!(length > 0, "the server closed a connection");
            input.extend_from_slice(&self.buffer[..length]);
            if length < self.buffer.len() {
                break;
            }
        }
        let (now, mut used) = (Instant::now(), 0);
        while let Some((length, answer)) = wire.read(&self.work.request, &input[used..], output)? {
            used += length;
            let Some(answer) = answer else { continue };
            let place = waiting.iter().position(|(request, _)| *request == answer.number);
            let (_, due) = place.and_then(|place| waiting.remove(place)).context("an answer to no request")?;
            self.tally.latency.record((now - due).as_micros() as u64)?;
            self.tally.decisions += self.work.request.decisions();
            self.tally.refusals += answer.refusals;
            self.room.push_back(number);
        }
        input.drain(..used);
        self.unflushed.push(number);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufRead;

    use super::*;
    use crate::bench::wire::KEY;

    #[tokio::test]
    async fn an_open_loop_charges_a_stall_to_every_request_that_it_held_up() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || {
            let (stream, _) = listener.accept().unwrap();
            std::thread::sleep(Duration::from_secs(1));
            for _ in std::io::BufReader::new(&stream).lines().map_while(Result::ok).filter(|line| line == "*1") {
                (&stream).write_all(b"*1\r\n:1\r\n").unwrap();
            }
        });
        let work = Work::new(Template::command(&[KEY]), Keys::Each(0..50), 1);
        let tally = work.drive(address, Pace::Open(1_000.0), PATIENCE).await.unwrap();
        assert_eq!((tally.decisions, tally.refusals), (50, 0));
        // A closed loop would have seen one slow request and 49 quick ones.
        assert!(tally.latency_at(0.5) >= tally.latency_at(1.0) / 4);
    }
}
