//! How one batch is put together from the cache and from an upload of what the cache lacks. Pure.
//!
//! A plan reads the cache as it was before the batch, and writes it last. So a record may be
//! evicted, or cached and visited again, within the batch.

use std::collections::HashMap;
use std::ops::Range;

use super::moves::Move;
use super::policy::Policy;

/// So many visits' table entries fit the first-level cache.
const WARM_AHEAD: usize = 128;

/// The arrays that a group of moves reads and writes. The cache may be in several parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Leg {
    UploadToBatch,
    CacheToBatch(usize),
    UploadToCache(usize),
}

#[derive(Debug, Default)]
pub(super) struct BatchPlan {
    /// The records to upload, each once. If that is all of them, the upload is the batch.
    pub misses: Vec<usize>,
    pub moves: Vec<Move>,
    /// The groups of `moves`, in the order to make them.
    pub legs: Vec<(Leg, Range<usize>)>,
    /// The slots that it writes.
    pub filled: Vec<u32>,
}

impl BatchPlan {
    /// Takes `policy` through `records`, whose next uses are told by row and record. Each part of
    /// the cache has `part_len` slots.
    pub(super) fn new(
        policy: &mut Policy,
        records: &[usize],
        mut next_use: impl FnMut(usize, usize) -> Option<u64>,
        may_repeat: bool,
        part_len: u32,
    ) -> Self {
        let len = records.len();
        let mut plan = Self { misses: Vec::with_capacity(len), ..Self::default() };
        let mut uploaded = Vec::with_capacity(len);
        let mut cached = Vec::with_capacity(len);
        let mut upload_rows = HashMap::with_capacity(if may_repeat { len } else { 0 });
        for (at, &record) in records.iter().enumerate() {
            if at.is_multiple_of(WARM_AHEAD) {
                policy.warm(&records[at..len.min(at + WARM_AHEAD)]);
            }
            let row = at as u32;
            let next_use = next_use(at, record);
            let earlier = upload_rows.get(&record).copied();
            match (policy.visit(record, next_use), earlier) {
                (_, Some(from)) => uploaded.push([row, from]),
                (Some(slot), None) => cached.push([row, slot]),
                (None, None) => {
                    let from = plan.misses.len() as u32;
                    plan.misses.push(record);
                    uploaded.push([row, from]);
                    if may_repeat {
                        upload_rows.insert(record, from);
                    }
                }
            }
        }
        let kept = |(from, &record)| Some([policy.slot_of(record)?, from]);
        let stored: Vec<Move> = (0..).zip(&plan.misses).filter_map(kept).collect();
        plan.filled = stored.iter().map(|&[slot, _]| slot).collect();

        plan.moves.reserve(len + stored.len());
        if plan.misses.len() < len {
            plan.add(Leg::UploadToBatch, uploaded.into_iter());
        }
        plan.add_by_part(Leg::CacheToBatch, &cached, 1, part_len);
        plan.add_by_part(Leg::UploadToCache, &stored, 0, part_len);
        plan
    }

    /// `moves` have a slot at position `side`.
    fn add_by_part(&mut self, leg: fn(usize) -> Leg, moves: &[Move], side: usize, part_len: u32) {
        let Some(last) = moves.iter().map(|rows| rows[side]).max() else { return };
        for part in 0..=last / part_len {
            let within = |&(mut rows): &Move| {
                rows[side] = rows[side].checked_sub(part * part_len).filter(|&n| n < part_len)?;
                Some(rows)
            };
            self.add(leg(part as usize), moves.iter().filter_map(within));
        }
    }

    fn add(&mut self, leg: Leg, moves: impl Iterator<Item = Move>) {
        let first = self.moves.len();
        self.moves.extend(moves);
        if self.moves.len() > first {
            self.legs.push((leg, first..self.moves.len()));
        }
    }
}
