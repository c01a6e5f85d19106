//! Models of the staging ring's hand-over, which loom runs in every interleaving and memory order.
//!
//! A slot's bytes are guarded by no lock. They pass from owner to owner through two atomics: the
//! free units, and the count of unfinished pieces. Here the bytes are cells that loom watches.

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

use super::{Priority, Units};
use crate::sync::Countdown;

/// A ring with only its first two units free, and the bytes of each.
struct Ring {
    units: Units,
    bytes: [UnsafeCell<u32>; 2],
}

impl Ring {
    fn new() -> Arc<Self> {
        let units = Units::new();
        // Whole runs first, since loom counts each step.
        for wanted in [16, 16, 16, 14, 1, 1] {
            units
                .take(0, wanted, if wanted > 1 { Priority::More } else { Priority::FirstBlocking })
                .unwrap();
        }
        units.give_back(0b11);
        Arc::new(Self { units, bytes: [0, 0].map(UnsafeCell::new) })
    }

    /// Adds one to each of `units`, and tells how many they are.
    fn write(&self, units: u64) -> u32 {
        for (_, bytes) in self.bytes.iter().enumerate().filter(|(unit, _)| units >> unit & 1 == 1) {
            // SAFETY: loom fails the model if this is not the only access.
            bytes.with_mut(|value| unsafe { *value += 1 });
        }
        units.count_ones()
    }

    fn total(&self) -> u32 {
        // SAFETY: as in `write`.
        self.bytes.iter().map(|bytes| bytes.with(|value| unsafe { *value })).sum()
    }

    /// Takes a slot if there is one, writes it and gives it back.
    fn use_slot(&self, wanted: usize, priority: Priority) -> u32 {
        self.units.take(0, wanted, priority).map_or(0, |units| {
            let written = self.write(units);
            self.units.give_back(units);
            written
        })
    }
}

#[test]
fn a_slot_has_one_owner_who_sees_all_that_the_last_one_did() {
    loom::model(|| {
        let ring = Ring::new();
        let others = [(2, Priority::More), (1, Priority::More)].map(|(wanted, priority)| {
            let ring = ring.clone();
            thread::spawn(move || ring.use_slot(wanted, priority))
        });
        let own = ring.use_slot(2, Priority::FirstBlocking);
        let written = own + others.into_iter().map(|other| other.join().unwrap()).sum::<u32>();
        assert_eq!(ring.total(), written);
        assert_eq!(ring.units.take(0, 2, Priority::More), Some(0b11));
    });
}

#[test]
fn the_last_piece_alone_hands_the_slot_on_with_every_piece_in_it() {
    loom::model(|| {
        let ring = Ring::new();
        let slot = ring.units.take(0, 2, Priority::More).unwrap();
        let pieces = Arc::new(Countdown::new(2));
        let workers = [0b01, 0b10].map(|piece| {
            let ring = ring.clone();
            let pieces = pieces.clone();
            thread::spawn(move || {
                ring.write(piece);
                let last = pieces.finish_one();
                if last {
                    assert_eq!(ring.total(), 2);
                    ring.units.give_back(slot);
                }
                last
            })
        });
        ring.use_slot(2, Priority::First);
        let [first, second] = workers.map(|worker| worker.join().unwrap());
        assert_ne!(first, second);
    });
}
