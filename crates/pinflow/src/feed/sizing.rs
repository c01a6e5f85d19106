//! How many records a feed's cache holds, and how far the feed looks ahead.

use crate::memory::DevicePool;

/// Batches in flight add up to this, which keeps the staging ring full with room to spare.
const AHEAD_BYTES: usize = 128 << 20;
const DEPTHS: std::ops::RangeInclusive<usize> = 2..=16;

/// The device memory that `len` records take, in one allocation for each source.
pub(super) fn footprint(records: &[usize], len: usize) -> usize {
    records.iter().map(|bytes| DevicePool::footprint(bytes * len)).fold(0, usize::saturating_add)
}

/// The slots of a cache for `wanted` records that stays within `budget`, and how many of them one
/// allocation holds. `records` has the bytes of one record of each source.
pub(super) fn cache(
    records: &[usize],
    wanted: usize,
    budget: usize,
    max_allocation: usize,
) -> (usize, usize) {
    let widest = records.iter().copied().max().unwrap_or(0);
    let part_len = max_allocation.checked_div(widest).unwrap_or(0).min(wanted);
    if part_len == 0 {
        return (0, 0);
    }
    let part = |len| footprint(records, len);
    let whole_parts = (budget / part(part_len)).min(wanted / part_len);
    let left = budget - whole_parts * part(part_len);
    let mut fits = 0;
    let mut too_many = part_len.min(wanted - whole_parts * part_len + 1);
    while too_many - fits > 1 {
        let middle = fits.midpoint(too_many);
        if part(middle) <= left { fits = middle } else { too_many = middle }
    }
    (whole_parts * part_len + fits, part_len)
}

/// How many batches to have on their way, when each takes `bytes` of the `available` memory.
///
/// With a cache, a batch takes twice its size and may upload nothing, so it looks twice as far.
pub(super) fn depth(bytes: usize, cached: bool, available: usize) -> usize {
    let bytes = bytes.max(1);
    let ahead = AHEAD_BYTES << u32::from(cached);
    let most = DEPTHS.end() << u32::from(cached);
    let wanted = ahead.div_ceil(bytes).clamp(*DEPTHS.start(), most);
    // The caller's step may allocate too, so it is left half, beside the batches that it works on.
    wanted.min((available / 2 / bytes).saturating_sub(1)).max(1)
}

/// The batches after a first failure until the next try. A try that fails may wait for the whole
/// device, so each doubles the distance.
const FIRST_PAUSE: usize = 16;

/// How far a feed looks ahead after memory has run out, and when it tries for more again.
#[derive(Default)]
pub(super) struct PrefetchBackoff {
    /// How many batches there was room for, and how much of the budget was left then.
    last: Option<(usize, usize)>,
    pause: usize,
    batches_to_go: usize,
}

impl PrefetchBackoff {
    pub(super) fn begin(&mut self, batches: usize, available: usize) {
        self.last = Some((batches, available));
        self.pause = self.pause.saturating_mul(2).max(FIRST_PAUSE);
        self.batches_to_go = self.pause;
    }

    /// The most batches to have on their way, if fewer than usual.
    pub(super) fn limit(&self) -> Option<usize> {
        self.last.map(|(batches, _)| batches)
    }

    /// Notes a delivered batch. What other libraries free shows in no budget, so it has to be tried.
    pub(super) fn count_batch(&mut self) {
        self.batches_to_go = self.batches_to_go.saturating_sub(1);
        self.last.take_if(|_| self.batches_to_go == 0);
    }

    /// Ends it if the budget has gained more than the `flight` bytes that every turn frees.
    pub(super) fn review(&mut self, flight: usize, available: impl FnOnce() -> usize) {
        self.last.take_if(|(_, left)| available().saturating_sub(*left) > flight.saturating_mul(2));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_cached_feed_looks_further_ahead_within_half_of_the_memory() {
        let (frame, plenty) = (5 << 20, 1 << 40);
        assert_eq!((depth(frame, false, plenty), depth(2 * frame, true, plenty)), (16, 26));
        assert_eq!(depth(2 * frame, true, 20 * frame), 4);
    }

    proptest! {
        #[test]
        fn a_cache_is_the_largest_that_keeps_to_its_budget(
            records in prop::collection::vec(1..700usize, 1..4),
            wanted in 1..300usize,
            budget in 0..200_000usize,
            max_allocation in 700..100_000usize,
        ) {
            let (slots, part_len) = cache(&records, wanted, budget, max_allocation);
            let taken = |slots: usize| -> usize {
                let parts = (0..slots).step_by(part_len).map(|first| part_len.min(slots - first));
                parts.flat_map(|len| records.iter().map(move |r| DevicePool::footprint(r * len))).sum()
            };
            prop_assert!(slots <= wanted && taken(slots) <= budget);
            prop_assert!(slots == wanted || taken(slots + 1) > budget);
            prop_assert!(records.iter().all(|bytes| bytes * part_len <= max_allocation));
        }
    }
}
