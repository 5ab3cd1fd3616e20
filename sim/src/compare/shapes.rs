//! Made-up load: independent arrivals at a share of a limit's rate, spread over the regions in some way.

use std::fmt;
use std::rc::Rc;

use fastrand::Rng;
use quotamesh_protocol::catalog::notation::span_text;
use quotamesh_protocol::limit::{Limit, Quantity, Rate};
use quotamesh_protocol::{Span, Time};

use super::geography::Geography;
use super::{Arrival, Shape};
use crate::checks::Bound;
use crate::fuzz::Dice;
use crate::world::Ask;

/// Faster limits get larger requests rather than more of them.
const MAX_REQUESTS_PER_SECOND: f64 = 1_000.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spread {
    Even,
    /// 80% in the first region, 15% in the second, and 5% in the rest.
    Skewed,
    /// All in one region, and in the next after each period.
    Jumping(Span),
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub share_of_limit: f64,
    pub spread: Spread,
    pub duration: Span,
}

impl Spread {
    /// The region, of `count`, in which a request arrives.
    pub fn place(self, random: &mut Rng, at: Time, count: usize) -> usize {
        match self {
            Spread::Even => random.usize(..count),
            Spread::Skewed => match random.u8(..20) {
                0..16 => 0,
                16..19 => 1.min(count - 1),
                _ => random.usize(2.min(count - 1)..count),
            },
            Spread::Jumping(period) => (at.0 / period.0) as usize % count,
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Spread::Even => write!(f, "even"),
            Spread::Skewed => write!(f, "skewed 80/15/5"),
            Spread::Jumping(period) => write!(f, "jumping every {}", span_text(*period)),
        }
    }
}

impl Load {
    /// This load on one counter with the limit's own rate.
    pub fn shape(&self, limit: &Limit, geography: &Geography, seed: u64) -> Shape {
        let Quantity::Rate(rate) = limit.quantity else { panic!("only rates are compared") };
        let per_second = Bound::of(rate).per_second;
        let amount = (per_second / MAX_REQUESTS_PER_SECOND).ceil().max(1.0);
        let mean_gap = Span((1e6 * amount / (per_second * self.share_of_limit)) as u64);
        let ask = Rc::new(Ask { amounts: vec![(limit.resource.clone(), amount as u64)], ..Ask::default() });
        let (mut random, mut at, mut arrivals) = (Rng::with_seed(seed), Time(0), Vec::new());
        loop {
            at = at + random.gap(mean_gap);
            if at > Time(0) + self.duration {
                break;
            }
            arrivals.push(Arrival {
                at,
                node: self.spread.place(&mut random, at, geography.regions.len()),
                ask: ask.clone(),
            });
        }
        let (on_partition, max_wait) = (limit.on_partition, limit.max_wait);
        Shape {
            name: format!("{}, {:.0}% load {}", limit.name, 100.0 * self.share_of_limit, self.spread),
            limits: vec![Limit {
                on_partition,
                max_wait,
                ..Limit::new(&limit.name, &limit.resource, limit.quantity.clone())
            }],
            geography: geography.clone(),
            arrivals,
        }
    }

    /// The loads on which a limit is tried: for five minutes, or for a slow one up to an hour.
    pub fn usual(rate: Rate) -> [Load; 4] {
        let seconds = (2_000.0 / Bound::of(rate).per_second).clamp(300.0, 3_600.0);
        let jumping = |seconds| Spread::Jumping(Span::from_secs(seconds));
        [(0.9, Spread::Skewed), (2.0, Spread::Skewed), (0.9, jumping(20)), (0.9, jumping(3))]
            .map(|(share_of_limit, spread)| Load { share_of_limit, spread, duration: Span::from_secs(seconds as u64) })
    }
}

/// 500 a second, with a short burst and with a long one, and no waiting.
pub fn usual_limits() -> Vec<Limit> {
    let limit = |burst| {
        let (name, rate) = (format!("500/s burst {burst}"), Rate { count: 500, period: Span::from_secs(1), burst });
        Limit { max_wait: Span::ZERO, ..Limit::new(&name, "api", Quantity::Rate(rate)) }
    };
    vec![limit(500), limit(6_000)]
}
