//! The staging ring: one direction's pinned memory, lent out in slots.
//!
//! It is cut into 64 units, and a slot is a run of them, so the chunk size can change while a job
//! runs. Owning a [`Slot`] is the only right to its bytes: it passes from the workers to the queue
//! and back, and frees its units when dropped. The slots of a lost device are leaked instead.

mod budget;
#[cfg(all(test, pinflow_loom))]
mod models;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

pub(super) use budget::Staging;

use crate::report::Direction;
use crate::sync::abandon;
use crate::sync::modelled::AtomicU64;

const UNITS: usize = 64;
/// The least memory that a ring can work in.
const SMALLEST: usize = UNITS * 256;

/// Which units a request may have. The last two are held back, so that a job which is stalled with
/// all the slots it could get still leaves a way through for others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Priority {
    /// The taker has slots already, so it waits for one of the full size.
    More,
    /// It has slots already, but stragglers hold scattered units, so a smaller one will do.
    AnySize,
    /// A background job's only slot: a smaller one will do, or the first unit held back.
    First,
    /// A blocking call's only slot: the last unit too.
    FirstBlocking,
}

/// Which units are free, one bit each.
struct Units(AtomicU64);

impl Units {
    fn new() -> Self {
        Self(AtomicU64::new(u64::MAX))
    }

    /// The first free run from unit `from` on, going round to the start if there is none.
    fn take(&self, from: u32, wanted: usize, priority: Priority) -> Option<u64> {
        let (allowed, least) = match priority {
            Priority::More => (u64::MAX >> 2, wanted),
            Priority::AnySize => (u64::MAX >> 2, 1),
            Priority::First => (u64::MAX >> 1, 1),
            Priority::FirstBlocking => (u64::MAX, 1),
        };
        let find = |free: u64| {
            (least..=wanted).rev().find_map(|len| {
                // A held-back unit is never part of a longer run.
                let free = free & if len == 1 { allowed } else { u64::MAX >> 2 };
                let starts = (1..len).fold(free, |starts, shift| starts & free >> shift);
                let onward = starts & u64::MAX >> 2 & u64::MAX.unbounded_shl(from);
                let starts = if onward != 0 { onward } else { starts };
                (starts != 0).then(|| ((1 << len) - 1) << starts.trailing_zeros())
            })
        };
        let before =
            self.0.fetch_update(Acquire, Relaxed, |free| Some(free & !find(free)?)).ok()?;
        find(before)
    }

    fn give_back(&self, units: u64) {
        self.0.fetch_or(units, Release);
    }
}

pub(crate) struct Ring {
    /// What keeps the memory allocated.
    _owner: Box<dyn Any + Send + Sync>,
    address: usize,
    pub is_pinned: bool,
    unit: usize,
    units: Units,
    /// Where to look for the next slot. A device writes slowly to what a core has just read, so
    /// downloads go round the ring. Uploads stay at its start, which is the likeliest to be cached.
    next: Option<AtomicU32>,
    leaked: AtomicBool,
}

impl Ring {
    /// A ring at `addresses`, which are whole pages and stay allocated as long as `owner` lives.
    pub(super) fn new(
        owner: impl Any + Send + Sync,
        addresses: Range<usize>,
        is_pinned: bool,
        direction: Direction,
    ) -> Arc<Self> {
        Arc::new(Self {
            _owner: Box::new(owner),
            address: addresses.start,
            is_pinned,
            unit: addresses.len() / UNITS,
            units: Units::new(),
            next: (direction == Direction::Down).then(AtomicU32::default),
            leaked: false.into(),
        })
    }

    /// A slot for up to `bytes`. It may be smaller, and is never over a quarter of the ring.
    pub(super) fn take(self: &Arc<Self>, bytes: usize, priority: Priority) -> Option<Slot> {
        let from = self.next.as_ref().map_or(0, |next| next.load(Relaxed));
        let units =
            self.units.take(from, bytes.div_ceil(self.unit).clamp(1, UNITS / 4), priority)?;
        self.next.iter().for_each(|next| next.store(units.ilog2() + 1, Relaxed));
        Some(Slot { ring: self.clone(), units })
    }
}

pub(super) struct Slot {
    ring: Arc<Ring>,
    units: u64,
}

impl Slot {
    /// The address of its first byte, aligned to 64.
    pub(super) fn address(&self) -> usize {
        self.ring.address + self.units.trailing_zeros() as usize * self.ring.unit
    }

    pub(super) fn bytes(&self) -> usize {
        self.units.count_ones() as usize * self.ring.unit
    }

    /// It can be split at the multiples of this many bytes.
    pub(super) fn unit_bytes(&self) -> usize {
        self.ring.unit
    }

    /// Takes the units at `addresses` out of it. What is left may have gaps, so it is only
    /// good for giving its units back.
    pub(super) fn split_off(&mut self, addresses: Range<usize>) -> Self {
        let first = (addresses.start - self.ring.address) / self.ring.unit;
        let count = addresses.len().div_ceil(self.ring.unit);
        let units = self.units & ((1 << count) - 1) << first;
        self.units &= !units;
        Self { ring: self.ring.clone(), units }
    }

    /// Keeps the whole ring allocated for ever. Returns its size if no earlier slot did so.
    pub(super) fn leak(self) -> usize {
        let bytes = if self.ring.leaked.swap(true, Relaxed) { 0 } else { self.ring.unit * UNITS };
        abandon(self);
        bytes
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.ring.units.give_back(self.units);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_never_overlap_and_come_back() {
        let units = Units::new();
        let runs: Vec<u64> = std::iter::from_fn(|| units.take(0, 8, Priority::More)).collect();
        assert_eq!(runs, (0..7).map(|run| 0xff << (8 * run)).collect::<Vec<u64>>());
        units.give_back(runs[3]);
        assert_eq!(units.take(0, 9, Priority::More), None);
        assert_eq!(units.take(0, 8, Priority::More), Some(runs[3]));
    }

    #[test]
    fn a_job_that_takes_all_it_can_leaves_a_unit_for_another_and_one_for_a_blocking_call() {
        let units = Units::new();
        while units.take(0, 1, Priority::More).is_some() {}
        assert_eq!(units.take(0, 8, Priority::First), Some(1 << 62));
        assert_eq!(units.take(0, 8, Priority::First), None);
        assert_eq!(units.take(0, 8, Priority::FirstBlocking), Some(1 << 63));
    }
}
