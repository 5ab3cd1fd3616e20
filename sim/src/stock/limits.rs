//! The limits that a seed draws, and how it changes them.

use fastrand::Rng;
use quotamesh_protocol::Span;
use quotamesh_protocol::charter::{CatalogChange, Charter, Entry};
use quotamesh_protocol::limit::{Calendar, Limit, Over, Period, Price, Quantity, Rate};

use crate::fuzz::Dice;

/// Each is a resource, and the name of its limit for each `org`.
pub const TOKENS: &str = "stock-tokens";
pub const BYTES: &str = "stock-bytes";
pub const JOBS: &str = "stock-jobs";
pub const CALLS: &str = "stock-calls";
/// One budget of tokens over all orgs.
pub const PARENT: &str = "stock-parent";

pub const STOCKS: [&str; 4] = [TOKENS, PARENT, BYTES, JOBS];

fn some_policy(random: &mut Rng) -> Over {
    let price = Price { billionths: 1, per: 1, currency: None };
    let bill = Over::Bill { overage_cap: random.u64(1..20), authorized_by: "sales".to_owned(), price };
    random.pick(&[Over::Reject, Over::Reject, Over::Queue, bill])
}

pub fn some_limits(random: &mut Rng) -> Vec<Limit> {
    let period = random.pick(&[Period::Second, Period::Minute, Period::Day, Period::Month, Period::Month]);
    let amount = random.pick(&[10, 100, 1_000]);
    let budget = |amount| Quantity::Budget { amount, calendar: Calendar::utc(period) };
    let quantities = [
        (TOKENS, TOKENS, budget(amount)),
        (PARENT, TOKENS, budget(amount * 3 / 2)),
        (BYTES, BYTES, Quantity::Allocation(random.pick(&[7, 100, 1 << 40]))),
        (JOBS, JOBS, Quantity::Concurrent(random.pick(&[1, 2, 5]))),
        (CALLS, CALLS, Quantity::Rate(Rate { count: 1, period: Span::from_secs(4), burst: 6 })),
    ];
    let home = random.chance(0.25).then(|| "r0".to_owned());
    let mut limits = Vec::from(quantities.map(|(name, resource, quantity)| Limit {
        per: if name == PARENT { Vec::new() } else { vec!["org".to_owned()] },
        over: if name == CALLS { Over::Reject } else { some_policy(random) },
        // Long enough for a few round trips on the slowest links.
        max_wait: Span::from_secs(3),
        home: home.clone().filter(|_| resource == TOKENS),
        ..Limit::new(name, resource, quantity)
    }));
    if random.chance(0.15) {
        limits[0].over = random.pick(&[Over::Degrade, Over::Shadow]);
    }
    limits
}

/// Halves or doubles one stock.
pub fn some_change(random: &mut Rng, charter: &Charter) -> Option<Entry> {
    let mut limit = Limit::clone(&charter.limit(random.pick(&STOCKS))?.limit);
    if let Quantity::Budget { amount: size, .. } | Quantity::Allocation(size) | Quantity::Concurrent(size) =
        &mut limit.quantity
    {
        *size = if random.bool() { size.div_ceil(2) } else { *size * 2 };
    }
    Some(Entry::Catalog(CatalogChange { base_version: charter.version, put: vec![limit], ..CatalogChange::default() }))
}
