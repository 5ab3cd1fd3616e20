//! Loopback ports that stay free for one test, even while its node is down.

use std::any::Any;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;

/// Below the ports that the system gives to outgoing connections.
const PORTS: Range<u16> = 10_000..32_000;

/// A port is taken only if it is free for both TCP and UDP, and is claimed by holding the other of the
/// two, which tests in other processes see as well.
pub struct Port {
    pub address: SocketAddr,
    _claim: Box<dyn Any + Send + Sync>,
}

impl Port {
    pub fn tcp() -> Port {
        let (address, _, udp) = bind_both();
        Port { address, _claim: Box::new(udp) }
    }

    pub fn udp() -> Port {
        let (address, tcp, _) = bind_both();
        Port { address, _claim: Box::new(tcp) }
    }
}

fn bind_both() -> (SocketAddr, TcpListener, UdpSocket) {
    let mut random = fastrand::Rng::with_seed(RandomState::new().hash_one(()));
    let bound = (0..1_000).find_map(|_| {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, random.u16(PORTS)));
        Some((address, TcpListener::bind(address).ok()?, UdpSocket::bind(address).ok()?))
    });
    bound.expect("no loopback port is free")
}
