//! What will happen, in order of time and then of scheduling.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use quotamesh_protocol::Time;

/// Events stay in `slots`, so that the heap moves only small keys.
pub(super) struct Agenda<T> {
    order: BinaryHeap<Reverse<(Time, u32, u32)>>,
    slots: Vec<Option<T>>,
    free: Vec<u32>,
    scheduled: u32,
}

impl<T> Agenda<T> {
    pub fn new() -> Agenda<T> {
        Agenda { order: BinaryHeap::new(), slots: Vec::new(), free: Vec::new(), scheduled: 0 }
    }

    pub fn push(&mut self, at: Time, event: T) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        self.slots[slot as usize] = Some(event);
        self.scheduled = self.scheduled.wrapping_add(1);
        self.order.push(Reverse((at, self.scheduled, slot)));
    }

    /// The next event, unless it is later than `until`.
    pub fn pop(&mut self, until: Time) -> Option<(Time, T)> {
        let Reverse((at, _, slot)) = *self.order.peek().filter(|next| next.0.0 <= until)?;
        self.order.pop();
        self.free.push(slot);
        Some((at, self.slots[slot as usize].take().expect("each slot is listed once")))
    }
}
