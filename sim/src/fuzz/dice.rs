//! The few kinds of random choice that workloads make.

use fastrand::Rng;
use quotamesh_protocol::Span;

pub trait Dice {
    fn chance(&mut self, probability: f32) -> bool;
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T;
    fn up_to(&mut self, longest: Span) -> Span;
    /// The gap between independent arrivals that are `mean` apart.
    fn gap(&mut self, mean: Span) -> Span;
}

impl Dice for Rng {
    fn chance(&mut self, probability: f32) -> bool {
        self.f32() < probability
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.usize(..choices.len())].clone()
    }

    fn up_to(&mut self, longest: Span) -> Span {
        Span(self.u64(0..=longest.0))
    }

    fn gap(&mut self, mean: Span) -> Span {
        Span((-(1.0 - self.f64()).ln() * mean.0 as f64) as u64)
    }
}
