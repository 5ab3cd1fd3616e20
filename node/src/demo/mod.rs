//! Three real nodes in one process, a relay's round trips apart, with sample limits and traffic.

mod controls;
mod relay;
pub mod traffic;

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
pub(crate) use controls::InDemo;
use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
pub use relay::Relay;
use tempfile::TempDir;

use self::traffic::{Sample, Tally, Traffic};
use crate::store::write_private;
use crate::{Addresses, Config, Node, Running};

pub const REGIONS: [&str; 3] = ["eu", "us", "ap"];
const LIMITS: &str = include_str!("limits.toml");
/// Each region's ports are this far above the last one's.
const PORT_STEP: u16 = 10;
const POLL_EVERY: Duration = Duration::from_millis(200);
const START_ATTEMPTS: usize = 15;
/// Often enough to be seen.
const ROTATE_EVERY: Duration = Duration::from_secs(60);

/// Regions are numbered as in [`REGIONS`], here and in the relay.
pub struct Demo {
    pub relay: Relay,
    regions: Vec<Region>,
    traffic: Mutex<Traffic>,
    tallies: Mutex<[Tally; 3]>,
    history: Mutex<VecDeque<Sample>>,
    has_ended: AtomicBool,
    directory: TempDir,
}

struct Region {
    config: Config,
    /// Locked through a start or a stop.
    running: tokio::sync::Mutex<Option<Running>>,
    node: Mutex<Option<Node>>,
}

/// `wanted` if it is free, and otherwise any port that is. The listener keeps it from being given out twice.
fn reserve(wanted: u16) -> std::io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, wanted)).or_else(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))
}

impl Demo {
    /// The first region listens at `first_port` and the two above it; 0 takes any that are free.
    pub async fn start(first_port: u16) -> anyhow::Result<Arc<Demo>> {
        let demo = Arc::new(Demo::prepare(first_port).context("cannot prepare the demo")?);
        for region in 0..REGIONS.len() {
            demo.start_node(region).await?;
        }
        Ok(demo)
    }

    fn prepare(first_port: u16) -> anyhow::Result<Demo> {
        let (directory, relay) = (tempfile::Builder::new().prefix("quotamesh-demo-").tempdir()?, Relay::new(1));
        let (limits, secret_file) = (directory.path().join("limits.toml"), directory.path().join("mesh.secret"));
        write_private(&limits, LIMITS.as_bytes())?;
        write_private(
            &secret_file,
            hex::encode([(); 4].map(|()| crate::crypto::random().to_be_bytes()).concat()).as_bytes(),
        )?;
        let (mut configs, mut held_tcp, mut held_udp) = (Vec::new(), Vec::new(), Vec::new());
        for (number, region) in (0..).zip(REGIONS) {
            let mut port = |offset: u16| -> std::io::Result<SocketAddr> {
                let wanted = first_port.checked_add(number * PORT_STEP + offset).filter(|_| first_port > 0);
                held_tcp.push_mut(reserve(wanted.unwrap_or(0))?).local_addr()
            };
            let mesh = held_udp.push_mut(UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?).local_addr()?;
            configs.push(Config {
                region: region.to_owned(),
                name: Some(region.to_owned()),
                data_dir: directory.path().join(region),
                http: port(0)?,
                grpc: port(1)?,
                admin: port(2)?,
                mesh,
                advertise: Some(relay.attach(mesh)?.to_string()),
                secret_file: Some(secret_file.clone()),
                limits: Some(limits.clone()),
                rotate_every: ROTATE_EVERY,
                ..Config::default()
            });
        }
        relay.spread_over_three_regions(REGIONS.len());
        let seeds: Vec<String> = configs.iter().filter_map(|config| config.advertise.clone()).collect();
        let region = |config| Region {
            config: Config { seeds: seeds.clone(), ..config },
            running: Default::default(),
            node: Mutex::default(),
        };
        let regions = configs.into_iter().map(region).collect();
        Ok(Demo {
            relay,
            regions,
            traffic: Mutex::default(),
            tallies: Mutex::default(),
            history: Mutex::default(),
            has_ended: false.into(),
            directory,
        })
    }

    /// Does nothing if the region's node is running, or the demo has ended.
    pub async fn start_node(self: &Arc<Self>, region: usize) -> anyhow::Result<()> {
        let region = &self.regions[region];
        let mut slot = region.running.lock().await;
        if slot.is_none() && !self.has_ended.load(Ordering::Acquire) {
            let mut started = Node::start(region.config.clone()).await;
            // Just after a stop, a request in flight may still hold the data directory open.
            for _ in 1..START_ATTEMPTS {
                if started.is_err() {
                    tokio::time::sleep(POLL_EVERY).await;
                    started = Node::start(region.config.clone()).await;
                }
            }
            let running = slot.insert(started?);
            controls::add_to(&mut running.routes, self);
            *region.node.lock() = Some(running.node.clone());
            running.listen().await?;
        }
        Ok(())
    }

    /// Stops the region's node cleanly. A request that calls this must be served by another node, or spawn it.
    pub async fn stop_node(&self, region: usize) -> anyhow::Result<()> {
        let region = &self.regions[region];
        let mut slot = region.running.lock().await;
        *region.node.lock() = None;
        match slot.take() {
            Some(running) => running.stop().await,
            None => Ok(()),
        }
    }

    /// Stops every node, and gives the first reason for which one had failed.
    pub async fn stop(&self) -> anyhow::Result<()> {
        self.has_ended.store(true, Ordering::Release);
        let stopped = join_all((0..REGIONS.len()).map(|region| self.stop_node(region))).await;
        let _ = std::fs::remove_dir_all(&self.directory);
        stopped.into_iter().collect()
    }

    /// `None` while it is stopped.
    pub fn node(&self, region: usize) -> Option<Node> {
        self.regions[region].node.lock().clone()
    }

    fn nodes(&self) -> Vec<Node> {
        (0..REGIONS.len()).filter_map(|region| self.node(region)).collect()
    }

    pub fn addresses(&self, region: usize) -> Addresses {
        let Config { http, grpc, admin, .. } = self.regions[region].config;
        Addresses { http, grpc, admin }
    }

    /// The region whose node leads with a majority behind it.
    pub fn leader(&self) -> Option<usize> {
        let leads = |node: Node| node.consensus().live_leader() == Some(node.id());
        (0..REGIONS.len()).find(|region| self.node(*region).is_some_and(leads))
    }

    pub async fn ready(&self) {
        join_all(self.nodes().iter().map(Node::ready)).await;
    }

    /// Returns once a node has failed. It keeps no handle on one, which would hold its data directory open.
    pub async fn failed(&self) {
        while self.nodes().iter().all(|node| node.failed().now_or_never().is_none()) {
            tokio::time::sleep(POLL_EVERY).await;
        }
    }

    pub fn traffic(&self) -> Traffic {
        *self.traffic.lock()
    }

    pub fn set_traffic(&self, traffic: Traffic) {
        *self.traffic.lock() = Traffic { busy: traffic.busy % REGIONS.len(), ..traffic };
    }

    pub fn tallies(&self) -> [Tally; 3] {
        *self.tallies.lock()
    }
}
