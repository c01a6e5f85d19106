//! Which route each part of a transfer takes, and where it is cut. Pure functions.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::NonNull;

/// A shorter pinned run is packed with its neighbours, because each DMA costs microseconds.
pub(crate) const SHORTEST_DIRECT_RUN: usize = 256 << 10;

/// Up to this size, a blocking copy in memory is done before a worker could join in.
pub(super) const LARGEST_ALONE: usize = 128 << 10;

/// Elements that all take one route.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    pub range: Range<usize>,
    pub way: Way,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Staged,
    /// The elements lie in one pinned allocation, from this address.
    Direct(usize),
    InPlace,
}

/// Splits `range` into runs that can be copied directly, and the rest.
///
/// `memory` gives the contiguous bytes that start at an element, and `pinned` the pinned extent
/// around an address. A direct run never crosses a seam between two extents, which CUDA refuses.
pub(super) fn segments(
    range: Range<usize>,
    size: usize,
    memory: impl Fn(usize) -> Option<NonNull<[u8]>>,
    mut pinned: impl FnMut(usize) -> Option<Range<usize>>,
) -> VecDeque<Segment> {
    let mut segments = VecDeque::<Segment>::new();
    let worthwhile = range.len().min(SHORTEST_DIRECT_RUN.div_ceil(size));
    let mut at = range.start;
    while at < range.end {
        let left = range.end - at;
        let run = memory(at).map(|run| (run.cast::<u8>().as_ptr() as usize, run.len() / size));
        let (count, way) = match run {
            Some((address, count)) if count >= worthwhile.min(left) => match pinned(address) {
                Some(extent) => match (extent.end - address) / size {
                    // One element straddles the seam.
                    0 => (1, Way::Staged),
                    inside => (inside.min(count), Way::Direct(address)),
                },
                None => (count, Way::Staged),
            },
            _ => (left, Way::Staged),
        };
        let end = at + count.min(left);
        match segments.back_mut() {
            Some(last) if (last.way, way) == (Way::Staged, Way::Staged) => last.range.end = end,
            _ => segments.push_back(Segment { range: at..end, way }),
        }
        at = end;
    }
    segments
}

/// The size of the next staged chunk of a transfer that someone is waiting for.
///
/// The link is idle until the first chunk is filled, and the workers until the first has arrived,
/// and likewise after the last. So chunks start small, grow to `largest`, and shrink again.
pub(super) fn tapered(done: usize, left: usize, largest: usize) -> usize {
    let smallest = ((done + left) / 4).clamp(256 << 10, 1 << 20);
    largest.min(1 << done.min(left / 2).max(smallest).ilog2())
}

/// `size`, or all that is `left` if the remainder would not be worth a copy of its own.
pub(super) fn without_stub(size: usize, left: usize) -> usize {
    if left < size + size / 2 { left } else { size }
}

/// Where a chunk of at most `most` elements from the start of `range` ends: at a multiple of
/// `granule`, if one is in reach.
pub(super) fn cut(range: &Range<usize>, most: usize, granule: usize) -> usize {
    if range.len() <= most {
        return range.end;
    }
    let end = range.start + most;
    Some(end - end % granule).filter(|&aligned| aligned > range.start).unwrap_or(end)
}

/// A chunk's elements, cut into runs at the multiples of one length, and dealt out in turn to the
/// pieces that the workers share.
#[derive(Clone, Debug)]
pub(super) struct Pieces {
    range: Range<usize>,
    len: usize,
    count: usize,
}

impl Pieces {
    /// Pieces of one run each.
    pub(super) fn new(range: Range<usize>, size: usize, granule: usize, threads: usize) -> Self {
        // Large enough to hide the cost of claiming one, small enough to end at about the same time.
        let bytes = (range.len() * size / threads).next_power_of_two().clamp(32 << 10, 256 << 10);
        let len = (bytes / size / granule).max(1) * granule;
        Self { count: range.end.div_ceil(len) - range.start / len, range, len }
    }

    pub(super) fn whole(range: Range<usize>) -> Self {
        Self { len: range.end, range, count: 1 }
    }

    /// As many pieces, in runs of at most `len`.
    pub(super) fn striped(self, len: usize) -> Self {
        if self.count > 1 { Self { len: len.min(self.len), ..self } } else { self }
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn runs(&self, piece: usize) -> impl Iterator<Item = Range<usize>> {
        let (Range { start, end }, len) = (self.range.clone(), self.len);
        let runs = (start / len + piece..end.div_ceil(len)).step_by(self.count);
        runs.map(move |run| (run * len).max(start)..(run * len).saturating_add(len).min(end))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const BASE: usize = 1 << 30;
    const MIB: usize = 1 << 20;

    fn plan(elements: usize, size: usize, extents: &[Range<usize>]) -> Vec<(Range<usize>, Way)> {
        let memory = |at: usize| {
            let start = NonNull::new((BASE + at * size) as *mut u8)?;
            Some(NonNull::slice_from_raw_parts(start, (elements - at) * size))
        };
        let pinned = |address| extents.iter().find(|extent| extent.contains(&address)).cloned();
        segments(0..elements, size, memory, pinned).into_iter().map(|s| (s.range, s.way)).collect()
    }

    #[test]
    fn direct_copies_are_split_at_seams_and_a_straddling_element_is_staged() {
        let seam = BASE + MIB + 2;
        let expected = [
            (0..MIB / 4, Way::Direct(BASE)),
            (MIB / 4..MIB / 4 + 1, Way::Staged),
            (MIB / 4 + 1..MIB / 2, Way::Direct(seam + 2)),
            (MIB / 2..MIB, Way::Staged),
        ];
        assert_eq!(plan(MIB, 4, &[BASE..seam, seam..BASE + 2 * MIB]), expected);
    }

    #[test]
    fn memory_pinned_only_in_its_middle_is_staged_whole() {
        let middle = BASE + 4 * MIB..BASE + 12 * MIB;
        assert_eq!(plan(16 * MIB, 1, &[middle]), [(0..16 * MIB, Way::Staged)]);
    }

    #[test]
    fn chunks_are_small_at_both_ends_and_a_short_transfer_has_four() {
        let sizes = |total: usize| {
            let (mut done, mut sizes) = (0, Vec::new());
            while let left @ 1.. = total - done {
                let size = without_stub(tapered(done, left, 4 * MIB), left);
                sizes.push(size >> 10);
                done += size;
            }
            sizes
        };
        assert_eq!((sizes(MIB), sizes(4 * MIB)), (vec![256; 4], vec![1024; 4]));
        assert_eq!(sizes(16 * MIB), [1024, 1024, 2048, 4096, 4096, 2048, 1024, 1024]);
    }

    #[test]
    fn neighbouring_stripes_belong_to_different_pieces() {
        let pieces = Pieces::new(1000..MIB, 1, 1, 4).striped(8192);
        assert_eq!(pieces.runs(0).take(2).collect::<Vec<_>>(), [1000..8192, 32_768..40_960]);
        assert_eq!(pieces.runs(3).last(), Some(MIB - 8192..MIB));
    }

    proptest! {
        #[test]
        fn pieces_tile_their_chunk_and_meet_at_granules(
            start in 0..10 * MIB, len in 1..4 * MIB, granule in 1..MIB, threads in 1..32usize,
            stripe in prop::option::of(500..100_000usize),
        ) {
            let granule = stripe.map_or(granule, |_| 1);
            let pieces = Pieces::new(start..start + len, 4, granule, threads);
            let pieces = stripe.into_iter().fold(pieces, Pieces::striped);
            let mut runs: Vec<_> = (0..pieces.count()).flat_map(|piece| pieces.runs(piece)).collect();
            match stripe {
                Some(_) => runs.sort_by_key(|run| run.start),
                None => prop_assert_eq!(runs.len(), pieces.count()),
            }
            let mut at = start;
            for run in runs {
                prop_assert!(run.start == at && run.end > at);
                prop_assert!(at == start || at % granule == 0);
                at = run.end;
            }
            prop_assert_eq!(at, start + len);
        }
    }
}
