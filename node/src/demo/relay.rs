//! A wide-area network on loopback: a UDP relay with delay, loss and cuts. It needs no privileges.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// Datagrams on their way; past this, more are lost, as at a router.
const MAX_IN_FLIGHT: usize = 20_000;
/// How soon the relay's threads notice that it has been dropped.
const LINGER: Duration = Duration::from_millis(200);

/// Gives each node a public address, numbered from 0. What a node sends to another's public address
/// arrives from its own public address.
pub struct Relay(Arc<Shared>);

struct Shared {
    network: Mutex<Network>,
    sent: Condvar,
}

struct Network {
    ports: Vec<Port>,
    paths: BTreeMap<(usize, usize), Path>,
    loss: f64,
    random: fastrand::Rng,
    /// By time of arrival, and then in the order sent.
    in_flight: BTreeMap<(Instant, u64), Datagram>,
    count: u64,
    closed: bool,
}

struct Port {
    public: Arc<UdpSocket>,
    node: SocketAddr,
}

#[derive(Clone, Copy, Default)]
struct Path {
    delay: Duration,
    is_cut: bool,
}

struct Datagram {
    through: Arc<UdpSocket>,
    to: SocketAddr,
    bytes: Vec<u8>,
}

impl Relay {
    /// `seed` picks which datagrams are lost.
    pub fn new(seed: u64) -> Relay {
        let network = Network {
            ports: Vec::new(),
            paths: BTreeMap::new(),
            loss: 0.0,
            random: fastrand::Rng::with_seed(seed),
            in_flight: BTreeMap::new(),
            count: 0,
            closed: false,
        };
        let shared = Arc::new(Shared { network: Mutex::new(network), sent: Condvar::new() });
        let delivering = shared.clone();
        std::thread::spawn(move || delivering.deliver());
        Relay(shared)
    }

    /// Adds the node that listens at `node`, and gives the address that it should advertise.
    pub fn attach(&self, node: SocketAddr) -> io::Result<SocketAddr> {
        let public = Arc::new(UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?);
        public.set_read_timeout(Some(LINGER))?;
        let address = public.local_addr()?;
        let mut network = self.0.network.lock();
        let (shared, number) = (self.0.clone(), network.ports.len());
        network.ports.push(Port { public: public.clone(), node });
        std::thread::spawn(move || shared.receive(number, &public));
        Ok(address)
    }

    pub fn set_round_trip(&self, one: usize, other: usize, round_trip: Duration) {
        for way in [(one, other), (other, one)] {
            self.0.network.lock().paths.entry(way).or_default().delay = round_trip / 2;
        }
    }

    /// Round trips of 70, 140 and 200 ms between nodes 0 and 1, 1 and 2, and 0 and 2. Node 3 is beside
    /// node 0, and so on.
    pub fn spread_over_three_regions(&self, nodes: usize) {
        const ROUND_TRIP_MS: [[u64; 3]; 3] = [[0, 70, 200], [70, 0, 140], [200, 140, 0]];
        for (one, other) in (0..nodes).flat_map(|one| (0..one).map(move |other| (one, other))) {
            self.set_round_trip(one, other, Duration::from_millis(ROUND_TRIP_MS[one % 3][other % 3]));
        }
    }

    /// The chance, from 0 to 1, that any one datagram is lost.
    pub fn set_loss(&self, loss: f64) {
        self.0.network.lock().loss = loss;
    }

    pub fn cut_one_way(&self, from: usize, to: usize) {
        self.0.network.lock().paths.entry((from, to)).or_default().is_cut = true;
    }

    pub fn cut(&self, one: usize, other: usize) {
        self.cut_one_way(one, other);
        self.cut_one_way(other, one);
    }

    /// Cuts a node off from all the others.
    pub fn isolate(&self, node: usize) {
        let nodes = self.0.network.lock().ports.len();
        (0..nodes).filter(|other| *other != node).for_each(|other| self.cut(node, other));
    }

    pub fn is_cut(&self, from: usize, to: usize) -> bool {
        self.0.network.lock().paths.get(&(from, to)).is_some_and(|path| path.is_cut)
    }

    /// Mends every cut.
    pub fn heal(&self) {
        self.0.network.lock().paths.values_mut().for_each(|path| path.is_cut = false);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.0.network.lock().closed = true;
        self.0.sent.notify_one();
    }
}

impl Shared {
    fn receive(&self, to: usize, public: &UdpSocket) {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let received = public.recv_from(&mut buffer);
            let mut network = self.network.lock();
            if network.closed {
                return;
            }
            let Ok((length, source)) = received else { continue };
            let Some(from) = network.ports.iter().position(|port| port.node == source) else { continue };
            let path = network.paths.get(&(from, to)).copied().unwrap_or_default();
            if path.is_cut || network.random.f64() < network.loss || network.in_flight.len() >= MAX_IN_FLIGHT {
                continue;
            }
            let (through, to) = (network.ports[from].public.clone(), network.ports[to].node);
            network.count += 1;
            let arrival = (Instant::now() + path.delay, network.count);
            network.in_flight.insert(arrival, Datagram { through, to, bytes: buffer[..length].to_vec() });
            self.sent.notify_one();
        }
    }

    fn deliver(&self) {
        let mut network = self.network.lock();
        while !network.closed {
            match network.in_flight.first_key_value().map(|((due, _), _)| *due) {
                None => self.sent.wait(&mut network),
                Some(due) if due > Instant::now() => _ = self.sent.wait_until(&mut network, due),
                Some(_) => {
                    let (_, datagram) = network.in_flight.pop_first().expect("it has just been seen");
                    let _ = datagram.through.send_to(&datagram.bytes, datagram.to);
                }
            }
        }
    }
}
