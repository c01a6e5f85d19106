//! Which records a cache keeps. Pure, and O(log n) a visit.
//!
//! Each slot has a *distance*, and the most distant is the one to evict. Where the order is known
//! it is the time of the record's next use, and a record that is itself needed later than all
//! others is not cached: no policy misses less. Otherwise it is the time since the last use, and a
//! record gets in only at its third visit since the victim's last. No run of scans, in any order,
//! visits one record three times between two visits of another, so scans evict nothing.

use std::hint::black_box;

use super::zeroed;
use crate::Result;

/// The next use of a record that is not needed again.
pub(super) const NEVER: u64 = u64::MAX - 1;
/// The distance of a slot that holds nothing.
const VACANT: u64 = u64::MAX;
pub(super) const MOST_SLOTS: usize = u32::MAX as usize - 1;

pub(super) struct Policy {
    capacity: usize,
    /// For each record, one more than its slot, or zero.
    slots: Vec<u32>,
    /// For each slot that was ever used, its record and its place in the heap.
    residents: Vec<(usize, u32)>,
    /// Distances and their slots, the greatest first.
    heap: Vec<(u64, u32)>,
    /// For each record, the times of its last two visits. Empty until an order is unknown.
    history: Vec<[u64; 2]>,
    clock: u64,
    /// Whether all records are equally distant for good, so that a hit changes nothing.
    even: bool,
}

impl Policy {
    pub(super) fn new(records: usize, capacity: usize) -> Result<Self> {
        debug_assert!((1..=MOST_SLOTS).contains(&capacity));
        let (residents, heap, history) = Default::default();
        Ok(Self {
            capacity,
            slots: zeroed(records)?,
            residents,
            heap,
            history,
            clock: 0,
            even: false,
        })
    }

    pub(super) fn slot_of(&self, record: usize) -> Option<u32> {
        self.slots[record].checked_sub(1)
    }

    /// Prepares for a known order, in which `first_use` tells when each record is needed.
    pub(super) fn expect(&mut self, first_use: impl Fn(usize) -> u64) {
        self.even = false;
        for (distance, slot) in self.heap.iter_mut().filter(|entry| entry.0 != VACANT) {
            *distance = first_use(self.residents[*slot as usize].0);
        }
        (0..self.heap.len() / 2).rev().for_each(|place| self.sink(place));
    }

    /// Prepares for epochs that each visit every record once, and give 0 as its next use. Such an
    /// epoch can hit only what is cached at its start, so no eviction would gain anything.
    pub(super) fn expect_scans(&mut self) {
        self.expect(|_| 0);
        self.even = true;
    }

    /// Prepares for an unknown order.
    pub(super) fn expect_anything(&mut self) -> Result<()> {
        let mut history = std::mem::take(&mut self.history);
        if history.is_empty() {
            history = zeroed(self.slots.len())?;
        }
        self.expect(|record| NEVER - history[record][0]);
        self.history = history;
        Ok(())
    }

    /// Loads what visits to `records` will read. These loads overlap, and the visits' own cannot.
    pub(super) fn warm(&self, records: &[usize]) {
        let distance = |slot: u32| Some(self.heap[self.residents.get(slot as usize)?.1 as usize].0);
        for &record in records {
            let slot = black_box(self.slots[record]);
            if !self.even {
                black_box((distance(slot.saturating_sub(1)), self.history.get(record).copied()));
            }
        }
    }

    /// Notes a visit, and gives the slot that held the record before it. `next_use` is absent
    /// exactly if the order is unknown.
    pub(super) fn visit(&mut self, record: usize, next_use: Option<u64>) -> Option<u32> {
        // A record gets in if its `claim` is nearer than the victim's distance.
        let (distance, claim) = next_use.map(|next| (next, next)).unwrap_or_else(|| {
            self.clock += 1;
            let [last, before] = self.history[record];
            self.history[record] = [self.clock, last];
            (NEVER - self.clock, NEVER - before)
        });
        let held = self.slot_of(record);
        if held.is_some() && self.even {
            return held;
        }
        if let Some(slot) = held.or_else(|| self.admit(record, claim)) {
            self.set_distance(slot, distance);
        }
        held
    }

    /// Empties a slot whose contents are not what the visits so far have implied.
    pub(super) fn vacate(&mut self, slot: u32) {
        self.release(slot);
        self.set_distance(slot, VACANT);
    }

    fn admit(&mut self, record: usize, claim: u64) -> Option<u32> {
        if self.heap.len() < self.capacity {
            let slot = self.heap.len() as u32;
            self.heap.push((0, slot));
            self.residents.push((record, slot));
            self.slots[record] = slot + 1;
            return Some(slot);
        }
        let &(_, slot) = self.heap.first().filter(|victim| claim < victim.0)?;
        self.release(slot);
        self.residents[slot as usize].0 = record;
        self.slots[record] = slot + 1;
        Some(slot)
    }

    fn release(&mut self, slot: u32) {
        let record = self.residents[slot as usize].0;
        if self.slot_of(record) == Some(slot) {
            self.slots[record] = 0;
        }
    }

    fn set_distance(&mut self, slot: u32, distance: u64) {
        let mut place = self.residents[slot as usize].1 as usize;
        if std::mem::replace(&mut self.heap[place].0, distance) > distance {
            return self.sink(place);
        }
        while place > 0 && self.heap[(place - 1) / 2].0 < distance {
            self.swap(place, (place - 1) / 2);
            place = (place - 1) / 2;
        }
    }

    fn sink(&mut self, mut place: usize) {
        let children = |place: usize, len: usize| 2 * place + 1..len.min(2 * place + 3);
        while let Some(child) = children(place, self.heap.len()).max_by_key(|&at| self.heap[at].0)
            && self.heap[child].0 > self.heap[place].0
        {
            self.swap(place, child);
            place = child;
        }
    }

    fn swap(&mut self, a: usize, b: usize) {
        self.heap.swap(a, b);
        for place in [a, b] {
            self.residents[self.heap[place].1 as usize].1 = place as u32;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;
    use crate::Order;

    /// The fewest misses that any choice of evictions and bypasses gives, from a set of records.
    fn fewest_misses(order: &[usize], capacity: usize, held: u32) -> usize {
        let mut states = HashMap::from([(held, 0)]);
        for &record in order {
            let mut next = HashMap::new();
            for (held, misses) in states {
                let misses = misses + usize::from(held & 1 << record == 0);
                let with = held | 1 << record;
                let choices = (0..=8).map(|dropped| with & !(1 << dropped));
                for choice in choices.filter(|set| set.count_ones() as usize <= capacity) {
                    let best = next.entry(choice).or_insert(misses);
                    *best = misses.min(*best);
                }
            }
            states = next;
        }
        states.into_values().min().unwrap()
    }

    fn misses_when_known(policy: &mut Policy, order: &[usize]) -> usize {
        let next = |record, from| (from..order.len()).find(|&at| order[at] == record);
        let next = |record, from| next(record, from).map_or(NEVER, |at| at as u64);
        policy.expect(|record| next(record, 0));
        let visits = order.iter().enumerate();
        visits.filter(|&(at, &r)| policy.visit(r, Some(next(r, at + 1))).is_none()).count()
    }

    fn hits_when_unknown(policy: &mut Policy, order: impl IntoIterator<Item = usize>) -> usize {
        policy.expect_anything().unwrap();
        order.into_iter().filter(|&record| policy.visit(record, None).is_some()).count()
    }

    proptest! {
        #[test]
        fn a_known_order_misses_no_more_than_the_optimum_from_any_start(
            orders in prop::collection::vec(prop::collection::vec(0..8usize, 0..30), 1..4),
            capacity in 1..6usize,
            spoiled in 0..8usize,
        ) {
            let mut policy = Policy::new(8, capacity).unwrap();
            for order in &orders {
                let held = (0..8).filter(|&r| policy.slot_of(r).is_some()).map(|r| 1 << r).sum();
                let misses = misses_when_known(&mut policy, order);
                prop_assert_eq!(misses, fewest_misses(order, capacity, held));
                policy.slot_of(spoiled).into_iter().for_each(|slot| policy.vacate(slot));
                prop_assert_eq!(policy.slot_of(spoiled), None);
            }
        }
    }

    #[test]
    fn known_scans_miss_no_more_than_the_optimum() {
        let order = Order::shuffled(3);
        let visits: Vec<_> = (0..4).flat_map(|epoch| order.indices(8, epoch).unwrap()).collect();
        let mut policy = Policy::new(8, 3).unwrap();
        policy.expect_scans();
        let misses = visits.iter().filter(|&&record| policy.visit(record, Some(0)).is_none());
        assert_eq!(misses.count(), fewest_misses(&visits, 3, 0));
    }

    #[test]
    fn repeated_scans_hit_a_full_cache_every_time() {
        for order in [Order::sequential(), Order::shuffled(1)] {
            let mut policy = Policy::new(1000, 300).unwrap();
            let hits = |epoch| hits_when_unknown(&mut policy, order.indices(1000, epoch).unwrap());
            assert_eq!([0, 1, 2, 3, 4].map(hits), [0, 300, 300, 300, 300]);
        }
    }

    #[test]
    fn a_new_working_set_gets_in_and_then_survives_a_scan() {
        let mut policy = Policy::new(1000, 50).unwrap();
        hits_when_unknown(&mut policy, 0..1000);
        assert_eq!(hits_when_unknown(&mut policy, (500..550).cycle().take(150)), 50);
        hits_when_unknown(&mut policy, 0..1000);
        assert_eq!(hits_when_unknown(&mut policy, 500..550), 50);
    }
}
