//! Which side holds the current value of each byte. Pure bookkeeping.
//!
//! A byte is current on the host, on the device, on both, or, once discarded, on neither.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Host,
    Device,
}

impl Side {
    pub(super) fn other(self) -> Self {
        match self {
            Self::Host => Self::Device,
            Self::Device => Self::Host,
        }
    }
}

/// Ranges in rising order, none of them empty, and no two touching.
#[derive(Clone, Debug, Default)]
struct Ranges(Vec<Range<usize>>);

impl Ranges {
    fn insert(&mut self, range: &Range<usize>) {
        if range.is_empty() {
            return;
        }
        let first = self.0.partition_point(|held| held.end < range.start);
        let end = self.0.partition_point(|held| held.start <= range.end);
        if first == end {
            return self.0.insert(first, range.clone());
        }
        self.0[first] = self.0[first].start.min(range.start)..self.0[end - 1].end.max(range.end);
        self.0.drain(first + 1..end);
    }

    fn remove(&mut self, range: &Range<usize>) {
        let hit = self.overlapping(range);
        if !hit.is_empty() {
            let rest = [self.0[hit.start].start..range.start, range.end..self.0[hit.end - 1].end];
            self.0.splice(hit, rest.into_iter().filter(|rest| !rest.is_empty()));
        }
    }

    /// The positions of the ranges that share a byte with `range`.
    fn overlapping(&self, range: &Range<usize>) -> Range<usize> {
        if range.is_empty() {
            return 0..0;
        }
        let first = self.0.partition_point(|held| held.end <= range.start);
        first..self.0.partition_point(|held| held.start < range.end)
    }

    /// The parts of `range` that it lacks.
    fn gaps(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let held = &self.0[self.overlapping(&range)];
        let starts = std::iter::once(range.start).chain(held.iter().map(|held| held.end));
        let ends = held.iter().map(|held| held.start).chain([range.end]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty())
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Ledger([Ranges; 2]);

impl Ledger {
    /// `side` has got a copy of `range`.
    pub(super) fn set_current(&mut self, side: Side, range: &Range<usize>) {
        self.0[side as usize].insert(range);
    }

    /// What `side` has of `range` is not to be trusted.
    pub(super) fn set_stale(&mut self, side: Side, range: &Range<usize>) {
        self.0[side as usize].remove(range);
    }

    /// `side` has changed `range`.
    pub(super) fn write(&mut self, side: Side, range: &Range<usize>) {
        self.set_current(side, range);
        self.set_stale(side.other(), range);
    }

    pub(super) fn discard(&mut self, range: &Range<usize>) {
        self.0.iter_mut().for_each(|side| side.remove(range));
    }

    /// What is current on `side`.
    pub(super) fn current(&self, side: Side) -> &[Range<usize>] {
        &self.0[side as usize].0
    }

    /// The first part of `range` that is current nowhere.
    pub(super) fn first_undefined(&self, range: Range<usize>) -> Option<Range<usize>> {
        self.0[0].gaps(range).find_map(|gap| self.0[1].gaps(gap).next())
    }

    /// The parts of `range` that `side` lacks and the other side has.
    pub(super) fn stale(&self, side: Side, range: Range<usize>) -> Vec<Range<usize>> {
        let theirs = &self.0[side.other() as usize];
        let available = |gap: Range<usize>| {
            let held = theirs.0[theirs.overlapping(&gap)].iter();
            held.map(move |held| held.start.max(gap.start)..held.end.min(gap.end))
        };
        self.0[side as usize].gaps(range).flat_map(available).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LEN: usize = 24;

    fn range() -> impl Strategy<Value = Range<usize>> {
        (0..=LEN, 0..=LEN).prop_map(|(a, b)| a.min(b)..a.max(b))
    }

    proptest! {
        #[test]
        fn it_agrees_with_a_flag_for_each_byte(
            steps in prop::collection::vec((0..4, any::<bool>(), range(), range()), 1..30),
        ) {
            let (mut ledger, mut flags) = (Ledger::default(), [[false; LEN]; 2]);
            for (action, on_host, range, asked) in steps {
                let side = if on_host { Side::Host } else { Side::Device };
                let ours = side as usize;
                let theirs = side.other() as usize;
                match action {
                    0 => ledger.set_current(side, &range),
                    1 => ledger.write(side, &range),
                    2 => ledger.set_stale(side, &range),
                    _ => ledger.discard(&range),
                }
                flags[ours][range.clone()].fill(action < 2);
                if action % 2 == 1 {
                    flags[theirs][range].fill(false);
                }

                let stale = ledger.stale(side, asked.clone());
                prop_assert!(stale.windows(2).all(|pair| pair[0].end < pair[1].start));
                let expected = asked.clone().filter(|&at| !flags[ours][at] && flags[theirs][at]);
                prop_assert!(stale.into_iter().flatten().eq(expected));
                let undefined = asked.clone().find(|&at| !flags[0][at] && !flags[1][at]);
                prop_assert_eq!(ledger.first_undefined(asked).map(|part| part.start), undefined);
            }
        }
    }
}
