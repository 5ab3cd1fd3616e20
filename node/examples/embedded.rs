//! An axum service that is its own quotamesh node: `cargo run --example embedded`.
//!
//! It takes the flags of `quotamesh run`, so several copies form a mesh when given `--seeds` and `--secret-file`.

use std::net::SocketAddr;

use axum::extract::{ConnectInfo, State};
use axum::response::{IntoResponse, Response};
use axum::{Router, routing};
use clap::Parser;
use quotamesh::http::{Problem, respond};
use quotamesh::{Charge, Config, Node, RateLimitLayer, Request};

#[derive(Parser)]
struct Flags {
    /// Where this service listens
    #[arg(long, default_value = "127.0.0.1:3000")]
    serve: SocketAddr,
    #[command(flatten)]
    node: Config,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Flags { serve, node: mut config } = Flags::parse();
    config.limits.get_or_insert(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/limits.toml").into());
    let running = Node::start(config).await?;
    let node = running.node.clone();
    node.ready().await;

    let per_address = RateLimitLayer::new(node.clone(), "api").label("address", |request| {
        request.extensions.get::<ConnectInfo<SocketAddr>>().map(|peer| peer.ip().to_string())
    });
    let app = Router::new()
        .route("/", routing::get("hello\n"))
        .route("/export", routing::post(export))
        .layer(per_address)
        .with_state(node.clone());

    let listener = tokio::net::TcpListener::bind(serve).await?;
    println!("try this six times: curl -i http://{}/", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(async move {
            tokio::select! {
                _ = tokio::signal::ctrl_c() => {}
                () = node.failed() => {}
            }
        })
        .await?;
    // Without this, the node's rate buckets would start empty next time.
    running.stop().await
}

/// Checks by hand, for a cost that only the handler knows.
async fn export(State(node): State<Node>) -> Result<Response, Problem> {
    let rows = 1_000;
    let charges = [Charge { resource: "export-rows", labels: &[], amount: rows }];
    let decision = node.check(&Request { charges: &charges, ..Request::default() }).await?;
    Ok(if decision.is_allowed() { format!("exported {rows} rows\n").into_response() } else { respond(&decision) })
}
