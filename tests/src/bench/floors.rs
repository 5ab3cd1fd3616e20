//! Servers that decide nothing: what the usual stack for each transport costs by itself.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::serve::ListenerExt;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::wire::grpc::{ALLOWED, Call, Verdict};

#[derive(clap::Subcommand)]
pub enum Floor {
    /// Reads the body of POST /v1/check, and answers with a constant
    Axum { address: SocketAddr },
    /// Decodes a call of ShouldRateLimit, and answers with a constant
    Tonic { address: SocketAddr },
}

impl Floor {
    pub async fn serve(self) -> anyhow::Result<()> {
        match self {
            Floor::Axum { address } => {
                let allow = async |_: Bytes| ([(CONTENT_TYPE, "application/json")], r#"{"allowed":true}"#);
                let routes = axum::Router::new().route("/v1/check", axum::routing::post(allow));
                let listener = tokio::net::TcpListener::bind(address).await?;
                Ok(axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), routes).await?)
            }
            Floor::Tonic { address } => {
                let service = service_fn(async |request: axum::http::Request<tonic::body::Body>| {
                    let allow = |_: tonic::Request<Call>| std::future::ready(Ok(tonic::Response::new(ALLOWED)));
                    let mut grpc = Grpc::new(ProstCodec::<Verdict, Call>::default());
                    Ok::<_, Infallible>(grpc.unary(service_fn(allow), request).await)
                });
                Ok(tonic::transport::Server::builder().serve(address, service).await?)
            }
        }
    }
}
