//! The arithmetic of one key's share of a stock, and the windows that a node has forgotten.

use serde::{Deserialize, Serialize};

use super::slot::Slot;
use super::terms::Terms;
use crate::units::{Parts, Tokens, WHOLE};

/// Enough for a clock that has jumped to and fro; past it the narrowest gaps are closed.
const MAX_FORGOTTEN_RANGES: usize = 32;

/// Windows whose counters may have been dropped. None is ever started afresh, whatever the wall clock says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Forgotten(Vec<(u32, u32)>);

impl Slot {
    /// What the base shares add up to for this key, with what may be billed beyond the limit.
    fn shared_stock(&self, terms: &Terms) -> Tokens {
        Tokens::whole(terms.active.ceiling(&self.key)) - terms.active.written_off(&self.key, self.window.into())
    }

    /// The whole mesh's stock for this key. It steers estimates and trade, never a bound.
    pub fn stock(&self, terms: &Terms) -> Tokens {
        let Some(restored) = self.tally().map(|tally| tally.restored).filter(|restored| *restored > Tokens::ZERO)
        else {
            return self.shared_stock(terms);
        };
        (self.shared_stock(terms) + restored).min(Tokens::whole(terms.active.ceiling(&self.key)))
    }

    pub fn stock_share(&self, terms: &Terms, parts: Parts) -> Tokens {
        self.shared_stock(terms).portion(parts, WHOLE)
    }

    /// What could be spent here, leases and others' debts aside. Negative for a debt.
    pub fn free(&self, terms: &Terms) -> Tokens {
        if terms.is_rate() { self.balance } else { self.stock_share(terms, terms.own) + self.balance }
    }

    /// Whether this stock is in debt here, or has been declared so anywhere.
    pub fn is_indebted(&self, terms: &Terms) -> bool {
        !terms.is_rate() && (self.free(terms) < Tokens::ZERO || !self.debtors().is_empty())
    }

    /// What is missing from this node's part of the limit: stock used, or room in a bucket.
    pub fn spent(&self, terms: &Terms) -> Tokens {
        if terms.is_rate() { self.capacity(terms) - self.balance } else { Tokens::whole(self.used) }
    }
}

impl Forgotten {
    pub fn contains(&self, window: u32) -> bool {
        self.0.iter().any(|(first, last)| (*first..=*last).contains(&window))
    }

    pub fn add(&mut self, window: u32) {
        self.merge(&Forgotten(vec![(window, window)]));
    }

    pub fn merge(&mut self, other: &Forgotten) {
        self.0.extend(&other.0);
        self.0.sort_unstable();
        self.0.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        while self.0.len() > MAX_FORGOTTEN_RANGES {
            let narrowest = (1..self.0.len()).min_by_key(|&next| self.0[next].0 - self.0[next - 1].1).unwrap_or(1);
            self.0[narrowest - 1].1 = self.0.remove(narrowest).1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forgotten_window_stays_forgotten_and_a_jump_spares_the_windows_between() {
        let mut forgotten = Forgotten::default();
        let windows: Vec<u32> = (0..100).flat_map(|step| [step * 3, 9_000 + step * 3]).collect();
        windows.iter().for_each(|window| forgotten.add(*window));
        assert!(windows.iter().all(|window| forgotten.contains(*window)));
        assert!(!forgotten.contains(400) && forgotten.0.len() <= MAX_FORGOTTEN_RANGES);
    }
}
