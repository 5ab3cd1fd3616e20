//! The thread that drives the meter. No check ever waits for it.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use quotamesh_protocol::meter::{self, Context, Meter, Output, View};
use quotamesh_protocol::{Now, Span, codec};
use tokio::sync::{Semaphore, oneshot};

use crate::http::Problem;
use crate::{Node, Service};

/// Reads that run at once; others wait their turn. Each may hold a large answer.
const MAX_READERS: usize = 16;
/// Bodies of posted events that are being parsed or stored.
const MAX_POSTED_BYTES: usize = 32 << 20;
/// How long a query waits for the other nodes' latest events before it names them as missing.
const MAX_GATHER: Span = Span::from_secs(2);
/// How often a reader that waits for the clock is tried again.
const RETRY_READERS: Duration = Duration::from_millis(100);
/// Inputs between two polls, so that a stream of them cannot put off the work.
const MAX_INPUTS: usize = 4_096;

/// Reaches the meter from any task.
#[derive(Clone)]
pub struct Metering {
    pub(super) node: Node,
    inputs: mpsc::Sender<Input>,
    readers: Arc<Semaphore>,
    pub(super) posted_bytes: Arc<Semaphore>,
}

type Change = Box<dyn FnOnce(&mut Meter, Now) + Send>;
/// Says whether it is to be called again.
type Read = Box<dyn FnMut(&View<'_>) -> bool + Send>;

enum Input {
    Change(Change),
    Read(Reader),
    Wake,
    Stop,
}

struct Reader {
    read: Read,
    /// It has work to do, rather than something to wait for.
    is_eager: bool,
}

/// Ends the thread when the node's tasks are dropped, which is before its disk closes.
struct Running(mpsc::Sender<Input>, Option<JoinHandle<()>>);

fn stopped<E>(_: E) -> Problem {
    Problem::unavailable("the node is stopping")
}

impl Metering {
    pub(super) fn start(node: &Node) -> anyhow::Result<Metering> {
        let (options, (inputs, received)) = (&node.config().meter, mpsc::channel());
        let in_ms = |span: Span| span.millis_rounded_up() as i64;
        let (retention_ms, grace_ms) = (in_ms(options.event_retention), in_ms(options.statement_grace));
        let config = meter::Config { retention_ms, grace_ms, ..meter::Config::new(node.id()) };
        let waker = inputs.clone();
        let wake = Arc::new(move || _ = waker.send(Input::Wake));
        let meter = Meter::open(config, node.disk(), node.journal().clone(), node.now(), wake)?;
        let thread = std::thread::Builder::new().name("meter".to_owned()).spawn({
            let (node, runtime) = (node.clone(), tokio::runtime::Handle::current());
            move || {
                let _runtime = runtime.enter();
                drive(&node, meter, &received);
            }
        })?;
        let running = Running(inputs.clone(), Some(thread));
        let (readers, posted_bytes) =
            (Arc::new(Semaphore::new(MAX_READERS)), Arc::new(Semaphore::new(MAX_POSTED_BYTES)));
        let metering = Metering { node: node.clone(), inputs, readers, posted_bytes };
        let peers = metering.clone();
        node.serve(Service::Meter, move |from, bytes| {
            if let Ok(message) = codec::decode(&bytes) {
                peers.tell(move |meter, now| meter.handle_message(now, from, message));
            }
            std::future::ready(Vec::new())
        });
        let last_words = metering.clone();
        node.spawn(async move {
            let _running = running;
            last_words.node.stopping().await;
            last_words.tell(|meter, _| meter.sample_decisions());
            std::future::pending().await
        });
        Ok(metering)
    }

    pub(super) fn tell(&self, change: impl FnOnce(&mut Meter, Now) + Send + 'static) {
        let _ = self.inputs.send(Input::Change(Box::new(change)));
    }

    /// Runs `change` on the meter's thread, and waits for what it, or the meter later, sends back.
    pub(super) async fn ask<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Meter, Now, oneshot::Sender<T>) + Send + 'static,
    ) -> Result<T, Problem> {
        let (sender, answer) = oneshot::channel();
        self.tell(|meter, now| change(meter, now, sender));
        answer.await.map_err(stopped)
    }

    /// Calls `read` between the meter's steps until it gives an answer, or the caller has gone.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnMut(&View<'_>) -> Option<T> + Send + 'static,
    ) -> Result<T, Problem> {
        let _turn = self.readers.acquire().await.map_err(stopped)?;
        self.poll_view(true, read).await
    }

    async fn poll_view<T: Send + 'static>(
        &self,
        is_eager: bool,
        mut read: impl FnMut(&View<'_>) -> Option<T> + Send + 'static,
    ) -> Result<T, Problem> {
        let (sender, answer) = oneshot::channel();
        let mut sender = Some(sender);
        let read = Box::new(move |view: &View<'_>| {
            sender.take_if(|sender| sender.is_closed());
            if let Some((answer, sender)) =
                sender.is_some().then(|| read(view)).flatten().and_then(|a| Some((a, sender.take()?)))
            {
                let _ = sender.send(answer);
            }
            sender.is_some()
        });
        self.inputs.send(Input::Read(Reader { read, is_eager })).map_err(stopped)?;
        answer.await.map_err(stopped)
    }

    /// Names the members whose events may be missing here. If `fresh`, it first fetches all that they have
    /// acknowledged, which takes a round trip; if not, it goes by what they said in the last few seconds.
    pub async fn missing_nodes(&self, fresh: bool) -> Result<Vec<String>, Problem> {
        self.require_mesh()?;
        let round = match fresh {
            true => Some(self.ask(|meter, now, round| _ = round.send(meter.begin_round(now))).await?),
            false => None,
        };
        let deadline = self.node.now().time + MAX_GATHER;
        self.poll_view(false, move |view| {
            let is_waiting = round.is_some_and(|round| view.now.time < deadline && view.is_worth_waiting(round));
            let missing = (!is_waiting).then(|| view.missing(round.unwrap_or_else(|| view.recent_round())))?;
            Some(missing.iter().map(|member| member.identity.name.clone()).collect())
        })
        .await
    }

    pub(super) fn require_mesh(&self) -> Result<(), Problem> {
        let is_member = self.node.charter().members.contains_key(&self.node.id());
        is_member.then_some(()).ok_or_else(|| Problem::unavailable("the node has not joined its mesh yet"))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.send(Input::Stop);
        let _ = self.1.take().map(JoinHandle::join);
    }
}

fn drive(node: &Node, mut meter: Meter, inputs: &mpsc::Receiver<Input>) {
    let (mut readers, mut is_stopping) = (Vec::<Reader>::new(), false);
    while !is_stopping {
        let patience = match meter.deadline() {
            None => Duration::MAX,
            Some(_) if readers.iter().any(|reader| reader.is_eager) => Duration::ZERO,
            Some(deadline) if readers.is_empty() => (deadline - node.now().time).into(),
            Some(deadline) => RETRY_READERS.min((deadline - node.now().time).into()),
        };
        for input in inputs.recv_timeout(patience).into_iter().chain(inputs.try_iter().take(MAX_INPUTS)) {
            match input {
                Input::Change(change) => change(&mut meter, node.now()),
                Input::Read(reader) => readers.push(reader),
                Input::Wake => {}
                Input::Stop => is_stopping = true,
            }
        }
        let (now, charter, leadership) = (node.now(), node.charter(), node.leadership());
        let cx = Context { now, disk: node.disk(), charter: &charter, ledger: &**node.limiter() };
        meter.handle_leader(now, leadership.leader, leadership.epoch);
        for output in meter.poll(cx) {
            match output {
                Output::Send { to, message } => node.send(to, Service::Meter, codec::encode(&message)),
                Output::Halt(reason) => node.fail(reason),
            }
        }
        if let Some(view) = meter.view(cx) {
            readers.retain_mut(|reader| (reader.read)(&view));
        }
    }
}
