//! What the mesh sends: when idle, with many keys that need nothing, and for each key that borrows.

use fastrand::Rng;
use quotamesh_protocol::limit::{Limit, Quantity, Rate};
use quotamesh_protocol::{Span, Time};

use super::geography::Geography;
use super::{WARM_UP, warm_mesh};
use crate::fuzz::Dice;
use crate::world::{Ask, Failure};

pub const DURATION: Span = Span::from_secs(60);
/// How many keys borrow at once. Their messages share datagrams, as they would in use.
const BORROWERS: usize = 100;

/// The bytes sent in [`DURATION`] by a mesh that gets `next`'s requests, each for a tenant at a node.
fn bytes_sent(
    nodes: usize,
    per_second: u64,
    mut next: impl FnMut() -> Option<(Span, usize, usize)>,
) -> Result<u64, Failure> {
    let rate = Rate { count: per_second, period: Span::from_secs(1), burst: per_second };
    let limit = Limit { per: vec!["tenant".to_owned()], ..Limit::new("api", "api", Quantity::Rate(rate)) };
    let mut simulation = warm_mesh(Geography::uniform(nodes, Span::from_millis(140)).setup(vec![limit]), Vec::new())?;
    let (mut at, end) = (Time(0) + WARM_UP, Time(0) + WARM_UP + DURATION);
    while let Some((gap, node, tenant)) = next().filter(|(gap, ..)| at + *gap < end) {
        at = at + gap;
        simulation.run_until(at)?;
        simulation.world.check(node, Ask::new("api", &format!("tenant-{tenant}"), 1));
    }
    simulation.run_until(end)?;
    Ok(simulation.world.network.bytes_sent)
}

pub fn when_idle(nodes: usize) -> Result<u64, Failure> {
    bytes_sent(nodes, 1, || None)
}

/// `keys` keys, each asked for once and then by Zipf's distribution, under a limit that keeps the
/// hottest within half of its base share.
pub fn with_quiet_keys(nodes: usize, keys: usize) -> Result<u64, Failure> {
    let mut weights = Vec::with_capacity(keys);
    (1..=keys).for_each(|rank| weights.push(weights.last().unwrap_or(&0.0) + 1.0 / rank as f64));
    let (mut random, mut unseen, total) = (Rng::with_seed(1), 0..keys, weights[keys - 1]);
    let mean_gap = DURATION.scaled(1, 3 * keys as u64);
    let hottest_per_second = 1.0 / mean_gap.as_secs_f64() / total;
    bytes_sent(nodes, (2.0 * hottest_per_second) as u64 + 100 * nodes as u64, || {
        let drawn = random.f64() * total;
        let first_time = if random.chance(0.4) { unseen.next() } else { None };
        let tenant = first_time.unwrap_or_else(|| weights.partition_point(|sum| *sum < drawn));
        Some((random.gap(mean_gap), random.usize(..nodes), tenant))
    })
}

/// The bytes, beyond an idle mesh's, for one key that takes 80% of its limit at one node throughout.
pub fn for_each_borrower(nodes: usize) -> Result<f64, Failure> {
    let mut random = Rng::with_seed(1);
    let mean_gap = Span::from_secs(1).scaled(1, 40 * BORROWERS as u64);
    let busy = bytes_sent(nodes, 50, || {
        let tenant = random.usize(..BORROWERS);
        Some((random.gap(mean_gap), tenant % nodes, tenant))
    })?;
    Ok(busy.saturating_sub(when_idle(nodes)?) as f64 / BORROWERS as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_within_their_base_share_add_nothing_to_what_an_idle_mesh_sends() {
        assert!(with_quiet_keys(3, 5_000).unwrap() <= when_idle(3).unwrap());
    }
}
