//! Congestion control that tolerates a lossy path.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use quinn::congestion::{Controller, ControllerFactory};

/// At 5% loss the usual controllers settle near five packets a round trip, and loans queue behind
/// each other. This much may always be in flight: 640 KiB/s on a 200 ms path.
const MIN_WINDOW: u64 = 128 << 10;
const MAX_WINDOW: u64 = 16 << 20;
/// Growth for each acknowledgement that finds the window full.
const STEP: u64 = 256;

/// Additive increase and multiplicative decrease, above a floor.
#[derive(Clone, Default)]
pub struct Floored {
    above_floor: u64,
    last_cut: Option<Instant>,
}

impl ControllerFactory for Floored {
    fn build(self: Arc<Self>, _now: Instant, _mtu: u16) -> Box<dyn Controller> {
        self.clone_box()
    }
}

impl Controller for Floored {
    fn on_end_acks(&mut self, _now: Instant, _in_flight: u64, app_limited: bool, _largest: Option<u64>) {
        if !app_limited {
            self.above_floor = (self.above_floor + STEP).min(MAX_WINDOW - MIN_WINDOW);
        }
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, _persistent: bool, _lost_bytes: u64) {
        // Packets that left before the last cut say nothing about the window since.
        if self.last_cut.is_none_or(|cut| sent > cut) {
            self.above_floor = (self.window() / 2).saturating_sub(MIN_WINDOW);
            self.last_cut = Some(now);
        }
    }

    fn on_mtu_update(&mut self, _mtu: u16) {}

    fn window(&self) -> u64 {
        MIN_WINDOW + self.above_floor
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn initial_window(&self) -> u64 {
        MIN_WINDOW
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
