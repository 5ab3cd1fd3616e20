//! Making links: dialling every seed and member, and accepting those who dial in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quinn::{Connecting, Endpoint};
use tokio::sync::Semaphore;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::link::{Link, Refusal};
use super::{Peers, quic};

/// Attempts overlap, so that the first one after a partition heals does not wait for the last to give up.
const DIAL_EVERY: Duration = Duration::from_millis(250);
/// For TLS, and then for the greeting.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// A peer that has answered is given this long before it is dialled again: it is busy, or has refused.
const ANSWERED_PAUSE: Duration = Duration::from_secs(2);
const RESOLVE_EVERY: Duration = Duration::from_secs(1);
/// Handshakes at once with nodes that have yet to prove the secret.
const MAX_STRANGERS: usize = 512;
/// Anyone can dial in, so refusing them must not fill the log.
const COMPLAIN_EVERY: Duration = Duration::from_secs(10);

async fn handshake(peers: Arc<Peers>, connecting: Connecting, answered: impl FnOnce()) -> Result<Link, Refusal> {
    let connection = timeout(CONNECT_TIMEOUT, connecting).await.ok().and_then(Result::ok).ok_or(Refusal::Silent)?;
    answered();
    timeout(GREETING_TIMEOUT, Link::greet(&peers, connection)).await.unwrap_or(Err(Refusal::Silent))
}

pub async fn accept(peers: Arc<Peers>, endpoint: Endpoint) {
    let strangers = Arc::new(Semaphore::new(MAX_STRANGERS));
    let complained = Arc::new(Mutex::new(None::<Instant>));
    while let Some(incoming) = endpoint.accept().await {
        // Under pressure a sender must first show that the address is its own.
        if strangers.available_permits() < MAX_STRANGERS / 2 && !incoming.remote_address_validated() {
            let _ = incoming.retry();
            continue;
        }
        let from = incoming.remote_address();
        let Ok(place) = strangers.clone().try_acquire_owned() else { continue };
        let Ok(connecting) = incoming.accept() else { continue };
        let (peers, complained) = (peers.clone(), complained.clone());
        peers.life.clone().spawn(async move {
            match handshake(peers.clone(), connecting, || {}).await {
                Ok(link) => peers.adopt(link),
                Err(Refusal::Silent | Refusal::Myself) => {}
                Err(refusal) => {
                    let mut complained = complained.lock();
                    if complained.is_none_or(|at| at.elapsed() > COMPLAIN_EVERY) {
                        *complained = Some(Instant::now());
                        tracing::warn!(%from, "refused a connection: {refusal}");
                    }
                }
            }
            drop(place);
        });
    }
}

/// Keeps one dialler running for each address that the seeds and the charter name.
pub async fn dial_all(peers: Arc<Peers>, endpoint: Endpoint, seeds: Vec<String>) {
    let mut charter = peers.charter.clone();
    let (mut tasks, mut diallers) = (JoinSet::new(), BTreeMap::<String, AbortHandle>::new());
    loop {
        let current = charter.borrow_and_update().clone();
        let others = current.present().map(|member| &member.identity).filter(|identity| identity.id != peers.id);
        let wanted: BTreeSet<&String> = others.map(|identity| &identity.address).chain(&seeds).collect();
        diallers.extract_if(.., |address, _| !wanted.contains(address)).for_each(|(_, dialler)| dialler.abort());
        for address in wanted {
            let start = || tasks.spawn(dial(peers.clone(), endpoint.clone(), address.clone()));
            diallers.entry(address.clone()).or_insert_with(start);
        }
        while tasks.try_join_next().is_some() {}
        if charter.changed().await.is_err() {
            return;
        }
    }
}

async fn dial(peers: Arc<Peers>, endpoint: Endpoint, address: String) {
    let mut resolver = Resolver { address: &address, found: Vec::new(), at: None };
    let mut attempts = JoinSet::new();
    let next_dial = Arc::new(Mutex::new(Instant::now()));
    let mut last_complaint = String::new();
    let mut complain = |complaint: String| {
        if !complaint.is_empty() && complaint != last_complaint {
            tracing::warn!(address, "cannot connect: {complaint}");
        }
        last_complaint = complaint;
    };
    loop {
        if peers.is_linked_at(&address) {
            // The peer may be counting on an attempt that it has answered, and dropping its own for that reason.
            if *next_dial.lock() <= Instant::now() {
                attempts.abort_all();
            }
            complain(String::new());
        } else if *next_dial.lock() <= Instant::now() {
            let next_dial = next_dial.clone();
            let answered = move || *next_dial.lock() = Instant::now() + ANSWERED_PAUSE;
            match resolver.next(&endpoint).await.and_then(|to| Ok(endpoint.connect(to, quic::PROTOCOL)?)) {
                Ok(connecting) => _ = attempts.spawn(handshake(peers.clone(), connecting, answered)),
                Err(error) => complain(error.to_string()),
            }
        }
        let outcome = tokio::select! {
            () = sleep(DIAL_EVERY) => continue,
            Some(Ok(outcome)) = attempts.join_next() => outcome,
        };
        match outcome {
            Ok(link) => {
                *next_dial.lock() = Instant::now();
                peers.answered.lock().insert(address.clone(), link.peer);
                peers.adopt(link);
            }
            // Under a name that all nodes share, each would take itself for the first seed, and found a mesh.
            Err(Refusal::Myself) if resolver.found.len() > 1 => {}
            Err(Refusal::Myself) => _ = peers.answered.lock().insert(address.clone(), peers.id),
            Err(Refusal::Silent) if peers.is_linked_at(&address) => {}
            Err(Refusal::Silent) => complain(Refusal::Silent.to_string()),
            Err(refusal) => {
                complain(refusal.to_string());
                attempts.abort_all();
            }
        }
    }
}

/// Gives a host's addresses in turn, and looks the name up again as they age.
struct Resolver<'a> {
    address: &'a str,
    found: Vec<SocketAddr>,
    at: Option<Instant>,
}

impl Resolver<'_> {
    async fn next(&mut self, endpoint: &Endpoint) -> anyhow::Result<SocketAddr> {
        let local = endpoint.local_addr()?;
        if self.at.is_none_or(|at| at.elapsed() > RESOLVE_EVERY) {
            // While the name service is down, the last addresses are the best guess.
            if let Ok(found) = tokio::net::lookup_host(self.address).await {
                let found: Vec<_> = found.filter(|to| can_reach(local.ip(), to.ip())).collect();
                if found.iter().collect::<BTreeSet<_>>() != self.found.iter().collect() {
                    self.found = found;
                }
            }
            self.at = Some(Instant::now());
        }
        anyhow::ensure!(!self.found.is_empty(), "it has no address that --mesh {local} can reach");
        self.found.rotate_left(1);
        Ok(self.found[0])
    }
}

/// A socket on `[::]` reaches IPv4 too, and one on loopback reaches nothing else.
fn can_reach(local: IpAddr, to: IpAddr) -> bool {
    let has_family = to.is_ipv4() == local.is_ipv4() || (to.is_ipv4() && local.is_unspecified());
    has_family && (to.is_loopback() || !local.is_loopback())
}
