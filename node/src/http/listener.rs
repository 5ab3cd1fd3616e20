//! Accepts connections, bounds their number, and closes those that are slow or idle.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use arc_swap::ArcSwap;
use axum::Router;
use axum::response::Response;
use http::Request;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use super::lean::{End, Lean, Rewound};
use super::public::Public;

/// Proxies pass on a client's cookies, and allow about this much themselves.
const MAX_HEADER_BYTES: u32 = 64 << 10;
/// Envoy sends all of a worker's calls down one HTTP/2 connection.
const MAX_STREAMS: u32 = 1_024;
pub(super) const PATIENCE: Patience = Patience {
    opening: Duration::from_secs(10),
    idle: Duration::from_secs(120),
    closing: Duration::from_secs(5),
    gathering: Duration::from_millis(250),
};
/// Accepting fails when the process is out of descriptors, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// How long a silent client keeps its connection.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    /// For the TLS handshake, and again for the first request's headers.
    pub opening: Duration,
    /// Longer than proxies keep an idle connection, so that they close first and lose no request to the race.
    pub idle: Duration,
    /// For the last answers, once the connection has been told to close.
    pub closing: Duration,
    /// For the lean loop to see the rest of a request, which hyper then waits for. Many clients send a body apart.
    pub gathering: Duration,
}

/// What a port serves.
pub(crate) trait Handler: Send + Sync + 'static {
    fn handle(&self, request: Request<Incoming>, peer: IpAddr) -> impl Future<Output = Response> + Send;

    /// The routes that the lean loop may serve, if this port has them.
    fn as_public(&self) -> Option<&Public> {
        None
    }
}

impl Handler for Router {
    async fn handle(&self, request: Request<Incoming>, _: IpAddr) -> Response {
        let Ok(response) = Box::pin(self.clone().oneshot(request)).await;
        response
    }
}

/// One open port.
pub(super) struct Listener {
    pub socket: TcpListener,
    pub tls: Option<Arc<ArcSwap<ServerConfig>>>,
    pub max_connections: usize,
    /// Turns true when the node stops; dropped once the last answer has been sent.
    pub closing: watch::Receiver<bool>,
}

/// Each request in progress holds a reference, which is how its connection is known to be busy.
pub(super) struct Client<H> {
    handler: Arc<H>,
    pub address: IpAddr,
    was_active: Arc<AtomicBool>,
}

impl<H> Client<H> {
    pub fn new(handler: Arc<H>, address: IpAddr) -> Client<H> {
        Client { handler, address, was_active: Arc::default() }
    }

    pub fn note_activity(&self) {
        self.was_active.store(true, Ordering::Relaxed);
    }
}

/// Tells a connection to answer the request in progress, if there is one, and close.
pub(super) struct Finish(oneshot::Receiver<Infallible>);

impl Finish {
    pub fn is_due(&mut self) -> bool {
        self.0.try_recv() != Err(oneshot::error::TryRecvError::Empty)
    }

    pub fn poll_due(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.0.is_terminated() { Poll::Ready(()) } else { Pin::new(&mut self.0).poll(context).map(drop) }
    }
}

impl Listener {
    pub async fn serve(self, handler: impl Handler) {
        let Listener { socket, tls, max_connections, mut closing } = self;
        let (handler, mut connections, mut was_full) = (Arc::new(handler), JoinSet::new(), false);
        loop {
            let accepted = tokio::select! {
                accepted = socket.accept() => accepted,
                _ = closing.changed() => break,
            };
            while connections.try_join_next().is_some() {}
            match accepted {
                Ok(_) if connections.len() >= max_connections => {
                    if !std::mem::replace(&mut was_full, true) {
                        tracing::warn!(port = ?socket.local_addr().ok(), "at --max-connections: closing new connections");
                    }
                }
                Ok((stream, peer)) => {
                    was_full &= connections.len() > max_connections / 2;
                    let client = Client::new(handler.clone(), peer.ip());
                    let tls = tls.as_ref().map(|config| TlsAcceptor::from(config.load_full()));
                    connections.spawn(open(stream, tls, client, closing.clone()));
                }
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        drop(socket);
        while connections.join_next().await.is_some() {}
    }
}

async fn open(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    client: Client<impl Handler>,
    closing: watch::Receiver<bool>,
) {
    // It fails only on a connection that is already dead.
    _ = stream.set_nodelay(true);
    let Some(tls) = tls else { return converse(stream, client, closing, PATIENCE).await };
    Box::pin(async {
        match timeout(PATIENCE.opening, tls.accept(stream)).await {
            Ok(Ok(stream)) => converse(stream, client, closing, PATIENCE).await,
            Ok(Err(error)) => tracing::debug!(%error, peer = %client.address, "TLS handshake failed"),
            Err(_) => {}
        }
    })
    .await;
}

/// Watches over a connection, which runs as a task of its own so that no request pays for polling a timer.
pub(super) async fn converse<H: Handler>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    client: Client<H>,
    mut closing: watch::Receiver<bool>,
    patience: Patience,
) {
    let (was_active, client) = (client.was_active.clone(), Arc::new(client));
    let (references, (finish, finishing)) = (Arc::downgrade(&client), oneshot::channel());
    // Dropping the set ends the task.
    let mut connection = JoinSet::new();
    connection.spawn(serve(stream, client, Finish(finishing), patience.gathering));
    // One timer for the connection's life, because hyper's own costs a timer for every request.
    let idle = async {
        sleep(patience.opening).await;
        while was_active.swap(false, Ordering::Relaxed) || references.strong_count() > 1 {
            sleep(patience.idle).await;
        }
    };
    tokio::select! {
        biased;
        _ = connection.join_next() => return,
        _ = closing.changed() => {}
        () = idle => {}
    }
    drop(finish);
    _ = timeout(patience.closing, connection.join_next()).await;
}

async fn serve<H: Handler>(
    mut stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    client: Arc<Client<H>>,
    mut finish: Finish,
    gathering: Duration,
) {
    let (unread, has_answered) = match client.handler.as_public() {
        Some(public) => match Lean::new(&mut stream, public, &client, &mut finish).serve(gathering).await {
            Ok(End::Unusual { unread, has_answered }) => (unread, has_answered),
            Ok(End::Closed) | Err(_) => return,
        },
        None => (Vec::new(), false),
    };
    let service = service_fn(|request| {
        let client = client.clone();
        async move {
            let response = client.handler.handle(request, client.address).await;
            client.note_activity();
            // A long download keeps its connection for as long as it moves.
            let was_active = client.was_active.clone();
            let note_progress = move |_: &_| was_active.store(true, Ordering::Relaxed);
            Ok::<_, Infallible>(response.map(|body| body.inspect_frame(note_progress)))
        }
    });
    let protocols = if has_answered { protocols().http1_only() } else { protocols() };
    let stream = TokioIo::new(Rewound { unread: unread.into(), stream });
    let mut connection = pin!(protocols.serve_connection(stream, service));
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = poll_fn(|context| finish.poll_due(context)) => {}
    }
    connection.as_mut().graceful_shutdown();
    _ = connection.await;
}

fn protocols() -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    // Answers are small, so copying one beats a vectored write.
    builder.http1().writev(false).max_buf_size(MAX_HEADER_BYTES as usize);
    builder.http2().max_header_list_size(MAX_HEADER_BYTES).max_concurrent_streams(MAX_STREAMS);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(PATIENCE.idle);
    builder
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// Sends `request` and then nothing, and gives the start of what came back before the connection was closed.
    async fn after_silence(request: &str) -> String {
        let moment = Duration::from_millis(20);
        let router = Router::new().route("/slow", get(async move || sleep(5 * moment).await));
        let client = Client::new(Arc::new(router), [127, 0, 0, 1].into());
        let ((mut ours, theirs), closing) = (tokio::io::duplex(4_096), watch::Sender::default());
        ours.write_all(request.as_bytes()).await.unwrap();
        let conversation = converse(
            theirs,
            client,
            closing.subscribe(),
            Patience { opening: moment, idle: moment, closing: moment, ..PATIENCE },
        );
        timeout(Duration::from_secs(60), conversation).await.expect("the connection is closed");
        let mut answer = String::new();
        ours.read_to_string(&mut answer).await.unwrap();
        answer.chars().take(12).collect()
    }

    #[tokio::test]
    async fn a_slow_client_is_cut_off_but_a_slow_answer_is_not() {
        assert_eq!(after_silence("").await, "");
        assert_eq!(after_silence("GET / HTTP/1.1\r\nhost: ").await, "");
        assert_eq!(after_silence("GET /x HTTP/1.1\r\n\r\nGET / HT").await, "HTTP/1.1 404");
        assert_eq!(after_silence("GET /slow HTTP/1.1\r\n\r\n").await, "HTTP/1.1 200");
    }
}
