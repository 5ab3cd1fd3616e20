//! Exact quantities: fractions of a limit, and fractions of a token.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Neg, Sub, SubAssign};

use serde::{Deserialize, Serialize};

/// A fraction of a limit, in units of 1/[`WHOLE`].
pub type Parts = u32;

/// The whole of a limit. Every count of nodes up to 16 divides it.
pub const WHOLE: Parts = 720_720;

/// The largest count, burst, quota or amount: 1 PiB. It leaves 40 times that as headroom in [`Tokens`].
pub const MAX_AMOUNT: u64 = 1 << 50;

/// Grains in one part of one token: the microseconds in a day, times a number with many small
/// factors, so that every usual period refills a whole number of grains each microsecond.
pub(crate) const GRAINS_PER_PART: i128 = 86_400_000_000 * 55_440;

const GRAINS_PER_TOKEN: i128 = GRAINS_PER_PART * WHOLE as i128;

/// Tokens, or units of stock, counted in grains. Sums saturate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(Rust, packed(8))]
pub struct Tokens(i128);

impl Tokens {
    pub const ZERO: Tokens = Tokens(0);

    pub const fn from_grains(grains: i128) -> Tokens {
        Tokens(grains)
    }

    pub const fn grains(self) -> i128 {
        self.0
    }

    pub fn whole(count: u64) -> Tokens {
        Tokens::share_of(count, WHOLE)
    }

    /// `parts` of `count` tokens, exactly. A count past what any limit holds is cut to one that still is.
    pub fn share_of(count: u64, parts: Parts) -> Tokens {
        let count = count.min(16 * MAX_AMOUNT);
        Tokens(i128::from(count) * i128::from(parts.min(WHOLE)) * GRAINS_PER_PART)
    }

    /// Whole tokens, rounded down; none for a debt.
    pub fn floor(self) -> u64 {
        // With the power of two shifted out, the divisor fits the processor's own division.
        const SHIFT: u32 = GRAINS_PER_TOKEN.trailing_zeros();
        const ODD: u128 = (GRAINS_PER_TOKEN >> SHIFT) as u128;
        ((self.grains().max(0) as u128 >> SHIFT) / ODD) as u64
    }

    /// `self` × `parts` ÷ `of`, rounded toward zero.
    pub fn portion(self, parts: Parts, of: Parts) -> Tokens {
        if of == 0 {
            return Tokens::ZERO;
        }
        let (parts, of) = (i128::from(parts), i128::from(of));
        Tokens((self.0 / of).saturating_mul(parts).saturating_add(self.0 % of * parts / of))
    }

    /// The fewest parts of `count` tokens that hold `self`, at most the whole.
    pub fn parts_to_hold(self, count: u64) -> Parts {
        let per_part = Tokens::share_of(count, 1).grains().max(1) as u128;
        (self.grains().max(0) as u128).div_ceil(per_part).min(WHOLE.into()) as Parts
    }

    /// For estimates and display; nothing that bounds admission passes through a float.
    pub fn approximately(self) -> f64 {
        self.0 as f64 / GRAINS_PER_TOKEN as f64
    }

    pub fn about(tokens: f64) -> Tokens {
        Tokens((tokens * GRAINS_PER_TOKEN as f64) as i128)
    }
}

impl Add for Tokens {
    type Output = Tokens;
    fn add(self, other: Tokens) -> Tokens {
        Tokens(self.0.saturating_add(other.0))
    }
}

impl Sub for Tokens {
    type Output = Tokens;
    fn sub(self, other: Tokens) -> Tokens {
        Tokens(self.0.saturating_sub(other.0))
    }
}

impl Neg for Tokens {
    type Output = Tokens;
    fn neg(self) -> Tokens {
        Tokens::ZERO - self
    }
}

impl AddAssign for Tokens {
    fn add_assign(&mut self, other: Tokens) {
        *self = *self + other;
    }
}

impl SubAssign for Tokens {
    fn sub_assign(&mut self, other: Tokens) {
        *self = *self - other;
    }
}

impl Sum for Tokens {
    fn sum<I: Iterator<Item = Tokens>>(tokens: I) -> Tokens {
        tokens.fold(Tokens::ZERO, Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_of_a_limit_add_up_to_exactly_the_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1_000 {
            let (count, parts) = (random.u64(1..=MAX_AMOUNT), random.u32(0..=WHOLE));
            let share = Tokens::share_of(count, parts);
            assert_eq!(share + Tokens::share_of(count, WHOLE - parts), Tokens::whole(count));
            assert_eq!(u128::from(share.floor()), u128::from(count) * u128::from(parts) / u128::from(WHOLE));
            assert_eq!(share.parts_to_hold(count), parts);
            assert_eq!(Tokens::whole(count).portion(parts, WHOLE), share);
        }
    }
}
