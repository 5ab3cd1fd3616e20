//! Accepts connections, bounds their number, and closes those that are slow or idle.

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use axum::Router;
use axum::response::Response;
use http::Request;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

/// Proxies pass on a client's cookies, and allow about this much themselves.
const MAX_HEADER_BYTES: u32 = 64 << 10;
/// Envoy sends all of a worker's calls down one HTTP/2 connection.
const MAX_STREAMS: u32 = 1_024;
/// For the TLS handshake, and again for the first request's headers.
const OPENING_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than proxies keep an idle connection, so that they close first and lose no request to the race.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a connection that is being closed may go on sending a large answer.
const LINGER: Duration = Duration::from_secs(600);
/// Accepting fails when the process is out of descriptors, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// What a port serves.
pub(crate) trait Handler: Send + Sync + 'static {
    fn handle(&self, request: Request<Incoming>, peer: IpAddr) -> impl Future<Output = Response> + Send;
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
struct Client<H> {
    handler: Arc<H>,
    address: IpAddr,
    was_active: AtomicBool,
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
                    let client = Client { handler: handler.clone(), address: peer.ip(), was_active: false.into() };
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
    let Some(tls) = tls else { return converse(stream, client, closing).await };
    Box::pin(async {
        match timeout(OPENING_TIMEOUT, tls.accept(stream)).await {
            Ok(Ok(stream)) => converse(stream, client, closing).await,
            Ok(Err(error)) => tracing::debug!(%error, peer = %client.address, "TLS handshake failed"),
            Err(_) => {}
        }
    })
    .await;
}

async fn converse<H: Handler>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    client: Client<H>,
    mut closing: watch::Receiver<bool>,
) {
    let client = Arc::new(client);
    let service = service_fn(|request| {
        let client = client.clone();
        async move {
            let response = client.handler.handle(request, client.address).await;
            client.was_active.store(true, Ordering::Relaxed);
            Ok::<_, Infallible>(response)
        }
    });
    // One timer for the connection's life, because hyper's own costs a timer for every request.
    let idle = async {
        sleep(OPENING_TIMEOUT).await;
        while client.was_active.swap(false, Ordering::Relaxed) || Arc::strong_count(&client) > 1 {
            sleep(IDLE_TIMEOUT).await;
        }
    };
    let protocols = protocols();
    let mut connection = pin!(protocols.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        _ = &mut connection => return,
        _ = closing.changed() => {}
        () = idle => {}
    }
    connection.as_mut().graceful_shutdown();
    _ = timeout(LINGER, connection).await;
}

fn protocols() -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    // Answers are small, so copying one beats a vectored write.
    builder.http1().writev(false).max_buf_size(MAX_HEADER_BYTES as usize);
    builder.http2().max_header_list_size(MAX_HEADER_BYTES).max_concurrent_streams(MAX_STREAMS);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(IDLE_TIMEOUT);
    builder
}
