//! When each record of a known order is needed next.
//!
//! A list is timed in visits. A shard of a shuffle is timed in epochs, so a record is not evicted
//! for another that the same epoch needs. Either would give one hit, and this way the hits are
//! spread over the epoch instead of bunched at its start, where the link would have nothing to do.
//! Where each epoch visits every record, no time is needed at all.

use super::cursor::BatchCursor;
use super::order::Kind;
use super::policy::NEVER;
use super::shuffle::Shuffle;
use super::{Position, zeroed};
use crate::Result;

/// How many epochs of a sharded shuffle are searched for this rank's next visit.
const HORIZON: usize = 16;

pub(super) enum NextUse {
    Scans,
    Visits(Links),
    Epochs(Epochs),
}

impl NextUse {
    /// For an order that has not begun. A requested order has none.
    pub(super) fn new(cursor: &BatchCursor) -> Result<Option<Self>> {
        Ok(match cursor.order().kind {
            Kind::Requested => None,
            Kind::Listed(_) => Some(Self::Visits(Links::new(cursor)?)),
            _ if cursor.order().world_size == 1 => Some(Self::Scans),
            _ => Some(Self::Epochs(Epochs::new(cursor, cursor.position().epoch))),
        })
    }

    /// When `record` is first needed. Valid before the order begins.
    pub(super) fn first_use(&self, cursor: &BatchCursor, record: usize) -> u64 {
        match self {
            Self::Scans => 0,
            Self::Visits(links) => {
                links.first[record].checked_sub(1).map_or(NEVER, |at| links.time(at))
            }
            Self::Epochs(epochs) => epochs.search(cursor, record, cursor.position()),
        }
    }

    /// When `record`, which is visited `at`, is needed again.
    pub(super) fn next_use(&mut self, cursor: &BatchCursor, record: usize, at: Position) -> u64 {
        match self {
            Self::Scans => 0,
            Self::Visits(links) => match links.gaps.get(at.offset) {
                None | Some(0) => NEVER,
                Some(gap) => {
                    links.time((at.epoch - links.first_epoch) * links.gaps.len() + at.offset + gap)
                }
            },
            Self::Epochs(epochs) => {
                let next = Position { epoch: at.epoch + 1, offset: 0 };
                if epochs.first != next.epoch {
                    *epochs = Epochs::new(cursor, next.epoch);
                }
                epochs.search(cursor, record, next)
            }
        }
    }
}

/// The visits of a list, each linked to the next of the same record. Times count from the start of
/// the first epoch.
pub(super) struct Links {
    /// For each offset of an epoch, the distance to the next visit, or zero.
    gaps: Vec<usize>,
    /// For each record, one more than the time of its first visit, or zero.
    first: Vec<usize>,
    first_epoch: usize,
    end: usize,
}

impl Links {
    fn new(cursor: &BatchCursor) -> Result<Self> {
        let len = cursor.epoch_len();
        let start = cursor.position();
        let epochs = cursor.order().epochs.saturating_sub(start.epoch);
        let mut gaps = zeroed::<usize>(len)?;
        let mut first = zeroed::<usize>(cursor.records())?;
        // Backwards, and twice if the end of an epoch has to see the start of the next.
        for round in (0..epochs.min(2)).rev() {
            for offset in (0..len).rev() {
                let record = cursor.unshuffled(offset);
                let time = round * len + offset;
                gaps[offset] = first[record].saturating_sub(time + 1);
                first[record] = time + 1;
            }
        }
        // A resumed epoch has passed some first visits.
        if epochs > 0 {
            for (offset, &gap) in gaps.iter().enumerate().take(start.offset) {
                first[cursor.unshuffled(offset)] = if gap == 0 { 0 } else { offset + gap + 1 };
            }
        }
        Ok(Self { gaps, first, first_epoch: start.epoch, end: epochs.saturating_mul(len) })
    }

    fn time(&self, time: usize) -> u64 {
        if time < self.end { time as u64 } else { NEVER }
    }
}

/// The next few epochs of one rank of a sequential or shuffled order.
pub(super) struct Epochs {
    first: usize,
    /// One for each epoch from `first`, and in it none if the order is sequential.
    shuffles: Vec<Option<Shuffle>>,
}

impl Epochs {
    fn new(cursor: &BatchCursor, first: usize) -> Self {
        let epochs = (first..cursor.order().epochs).take(HORIZON);
        Self { first, shuffles: epochs.map(|epoch| cursor.shuffle(epoch)).collect() }
    }

    /// The number of the first epoch that visits `record` at or after `from`, which is in `first`.
    fn search(&self, cursor: &BatchCursor, record: usize, from: Position) -> u64 {
        let visits = |(later, shuffle): (usize, &Option<Shuffle>)| {
            let position = shuffle.as_ref().map_or(record, |s| s.position_of(record));
            let ahead = |offset| later > 0 || offset >= from.offset;
            cursor.offset_of(position).is_some_and(ahead)
        };
        let later = self.shuffles.iter().enumerate().position(visits);
        later.map_or(NEVER, |later| ((self.first + later) as u64).min(NEVER))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Order;

    const RECORDS: usize = 12;

    fn orders() -> impl Strategy<Value = Order> {
        let kind = prop_oneof![
            Just(Order::sequential()),
            (any::<u64>(), 1..4usize).prop_map(|(seed, n)| Order::shuffled_blocks(seed, n)),
            prop::collection::vec(0..RECORDS, 12..30).prop_map(Order::listed),
        ];
        (kind, 1..4usize, 0..3usize, 0..4usize, 0..2usize, 0..4usize).prop_map(
            |(kind, world_size, rank, epochs, epoch, offset)| {
                kind.shard(rank % world_size, world_size)
                    .epochs(epochs)
                    .resume(Position { epoch, offset })
            },
        )
    }

    proptest! {
        #[test]
        fn it_agrees_with_a_search_through_the_whole_order(order in orders()) {
            let mut cursor = BatchCursor::new(order, RECORDS, 3, false).unwrap();
            let mut next_uses = NextUse::new(&cursor).unwrap().unwrap();
            prop_assume!(!matches!(next_uses, NextUse::Scans));
            let firsts: Vec<_> = (0..RECORDS).map(|r| next_uses.first_use(&cursor, r)).collect();
            let (first_epoch, len) = (cursor.position().epoch, cursor.epoch_len());
            let mut visits = Vec::new();
            while let Some(count) = cursor.next_len() {
                let batch = cursor.advance(count);
                for (&record, offset) in batch.indices.iter().zip(batch.start.offset..) {
                    visits.push((record, Position { offset, ..batch.start }));
                }
            }
            let search = |record, from: usize| {
                let found = visits[from..].iter().find(|visit| visit.0 == record);
                found.map_or(NEVER, |(_, at)| match cursor.may_repeat() {
                    true => ((at.epoch - first_epoch) * len + at.offset) as u64,
                    false => at.epoch as u64,
                })
            };
            for (record, first) in firsts.into_iter().enumerate() {
                prop_assert_eq!(first, search(record, 0));
            }
            for (i, &(record, at)) in visits.iter().enumerate() {
                prop_assert_eq!(next_uses.next_use(&cursor, record, at), search(record, i + 1));
            }
        }
    }
}
