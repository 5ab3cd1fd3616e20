//! A node of its own, with open ports, for the tests of HTTP, gRPC and the layer.

use std::net::SocketAddr;
use std::path::Path;

use tempfile::TempDir;

use crate::{Addresses, Config, Node, Running};

pub(crate) struct Fixture {
    pub running: Running,
    pub addresses: Addresses,
    pub folder: TempDir,
}

impl Fixture {
    pub async fn start(limits: &str) -> Fixture {
        Fixture::start_with(limits, |_, _| {}).await
    }

    /// `configure` is given a folder for any files that it names.
    pub async fn start_with(limits: &str, configure: impl FnOnce(&mut Config, &Path)) -> Fixture {
        _ = crate::crypto::provider().install_default();
        let folder = tempfile::tempdir().unwrap();
        let (data_dir, limits_file) = (folder.path().join("data"), folder.path().join("limits.toml"));
        std::fs::write(&limits_file, limits).unwrap();
        let any = SocketAddr::from(([127, 0, 0, 1], 0));
        let mut config =
            Config { data_dir, limits: Some(limits_file), http: any, grpc: any, admin: any, ..Config::default() };
        configure(&mut config, folder.path());
        let running = Node::start(config).await.unwrap();
        running.node.ready().await;
        Fixture { addresses: running.listen().await.unwrap(), running, folder }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.addresses.http)
    }

    pub async fn stop(self) {
        self.running.stop().await.unwrap();
    }
}
