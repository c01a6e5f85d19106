//! Every decision about a transfer, as pure functions of its [`Shape`] and its caller's [`Pace`]:
//! the route of each part, the size of each chunk, and the threads and stores that fill it.
//!
//! [`wire`] first chooses the form that crosses. All else sees only so many bytes an element.

#[cfg(test)]
mod tests;
mod tuner;
pub(super) mod wire;

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::NonNull;

pub(super) use tuner::{Demand, Length, Tuner, Workload};

use crate::copy::Store;
use crate::report::{Choice, Direction, FORCED};
use crate::{Hints, Route, WireChoice};

/// A shorter pinned run is packed with its neighbours, because each DMA costs microseconds.
pub(crate) const SHORTEST_DIRECT_RUN: usize = 256 << 10;
/// Long enough that the cost of a copy does not show, short enough for others to get in between.
pub(super) const DIRECT_CHUNK: usize = 32 << 20;
/// Up to this size the driver's own copy beats staging.
pub(super) const LARGEST_DRIVER_COPY: usize = 32 << 10;
/// The same for a download into contiguous memory, which staging must wait for and then copy.
const LARGEST_DRIVER_DOWNLOAD: usize = 256 << 10;
/// Up to this size, a blocking copy in memory is done before a worker could join in.
const LARGEST_ALONE: usize = 128 << 10;
/// A transfer up to this size fits the workers' own caches, and is over before it is steady.
const SHORT: usize = 16 << 20;
/// The largest staged chunk. Each copy costs the link 3 microseconds, which is 4% of this one's time.
const CHUNK: usize = 4 << 20;
/// An upload has stripes for this far from either end. In between they would only slow the workers.
const STRIPED_ENDS: usize = 32 << 20;
/// The end of an upload that nothing pushes out of the workers' own caches.
const TAIL: usize = 20 << 20;
/// A shorter transfer waits for the workers more than for the link, and has no stripes.
const SHORTEST_STRIPED: usize = 4 << 20;
/// A few stripes fit what a device has in flight. Shorter ones slow the CPU's copy.
const STRIPE: usize = 8 << 10;
/// This many threads copy faster than a link moves, and have time to spare.
const MANY_THREADS: usize = 12;

/// A device's settings for its transfers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    /// The most threads that a transfer keeps busy, the caller's included.
    pub threads: usize,
    /// The size of both rings together.
    pub staging: usize,
    pub wire: WireChoice,
}

/// How a caller waits for its transfers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    /// It stays in the call, and drives the transfer itself.
    Blocking,
    /// As `Blocking`, and another frame follows at once, which keeps the link busy.
    Frames,
    /// It comes back later. All such transfers of a device take their turns oldest first.
    Background,
    /// It keeps several going, so that each hides the start and end of the next.
    Streaming,
}

impl Pace {
    pub(super) fn blocks(self) -> bool {
        matches!(self, Self::Blocking | Self::Frames)
    }
}

/// A transfer without its addresses.
#[derive(Clone, Debug)]
pub(super) struct Shape {
    pub direction: Direction,
    pub range: Range<usize>,
    /// The bytes of an element on the link.
    pub size: usize,
    pub hints: Hints,
    pub converting: bool,
    /// How many elements lie in one run of host memory, from the first on.
    pub contiguous: usize,
    /// If it is a parcel of a longer transfer, about how many bytes cross before it and after it.
    pub around: [usize; 2],
}

impl Shape {
    pub(super) fn bytes(&self) -> usize {
        self.range.len() * self.size
    }

    /// Whether the host's side lies in RAM, where any thread may read any of it.
    pub(super) fn is_in_ram(&self) -> bool {
        self.hints.is_in_memory() && !self.hints.is_serial() && self.contiguous > 0
    }

    /// Whether the host's side is one run of memory that needs no conversion.
    pub(super) fn is_plain(&self) -> bool {
        !self.converting && self.contiguous >= self.range.len()
    }
}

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

/// Why a blocking transfer is left to the driver's own copy, if it is. A `nested` one has started
/// inside a source or sink, and must not wait for a slot or a worker: its parent may hold them all.
pub(super) fn reason_for_driver_copy(
    shape: &Shape,
    nested: bool,
    options: &Options,
) -> Option<&'static str> {
    let plain_download = shape.direction == Direction::Down && shape.is_plain();
    let largest = if plain_download { LARGEST_DRIVER_DOWNLOAD } else { LARGEST_DRIVER_COPY };
    if shape.bytes() <= largest.min(options.staging / 64) {
        return Some("a copy this small is quickest through the driver");
    }
    nested.then_some("it started inside a source or sink, which holds the staging memory")
}

/// The route of each part of a transfer, to or from device memory that may be `mappable`.
///
/// `memory` gives the contiguous bytes that start at an element, and `pinned` the pinned extent
/// around an address. A direct run never crosses a seam between two extents, which CUDA refuses.
pub(super) fn plan(
    shape: &Shape,
    mappable: bool,
    always_stage: bool,
    memory: impl Fn(usize) -> Option<NonNull<[u8]>>,
    mut pinned: impl FnMut(usize) -> Option<Range<usize>>,
) -> VecDeque<Segment> {
    let Shape { range, size, .. } = shape.clone();
    if mappable || always_stage || shape.converting {
        return [Segment { range, way: if mappable { Way::InPlace } else { Way::Staged } }].into();
    }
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

/// What a report says of the bytes that a kernel moves.
pub(super) const GATHERED: Choice =
    Choice(Route::Direct, "a kernel gathers the records from pinned memory");

/// What a report says of the segments that go `way`.
pub(super) fn explain(way: Way, shape: &Shape, always_stage: bool, ring_is_pinned: bool) -> Choice {
    let staged = |reason| Choice(Route::Staged, reason);
    match way {
        Way::InPlace => Choice(Route::InPlace, "the device shares the host's memory"),
        Way::Direct(_) => Choice(Route::Direct, "the host memory is pinned"),
        _ if !ring_is_pinned => Choice(Route::Pageable, "no pinned host memory was to be had"),
        _ if always_stage => staged(FORCED),
        _ if shape.converting => staged("the elements are converted on the way"),
        _ if shape.hints.is_in_memory() => staged("the host memory is pageable or scattered"),
        _ => staged("the data is in a file, or made as it is needed"),
    }
}

/// The kind of host work in a transfer, if there is enough of it to share out.
pub(super) fn workload(
    shape: &Shape,
    segments: &VecDeque<Segment>,
    pace: Pace,
    two_way: bool,
) -> Option<Workload> {
    let by_workers = segments.iter().filter(|segment| !matches!(segment.way, Way::Direct(_)));
    let bytes: usize = by_workers.map(|segment| segment.range.len() * shape.size).sum();
    let in_memory = shape.hints.is_in_memory();
    let alone = if pace.blocks() && in_memory { LARGEST_ALONE } else { 0 };
    // A parcel that is only a table to the workers is no part of a long job for them.
    let whole =
        if 2 * bytes > shape.bytes() { bytes + shape.around.iter().sum::<usize>() } else { bytes };
    let length = match pace {
        Pace::Streaming if bytes <= CHUNK / 2 => Length::SmallStream,
        Pace::Streaming => Length::Stream,
        _ if whole <= SHORT => Length::Short,
        _ if whole <= 2 * STRIPED_ENDS => Length::Medium,
        _ => Length::Long,
    };
    (bytes > alone).then(|| Workload {
        direction: shape.direction,
        in_memory,
        contiguous: shape.contiguous * shape.size >= bytes.min(1 << 20),
        converting: shape.converting,
        two_way,
        length,
    })
}

/// The bytes of the next staged chunk, when the elements `left` of its segment are still to be cut.
pub(super) fn chunk_bytes(shape: &Shape, pace: Pace, left: &Range<usize>) -> usize {
    let granule = shape.hints.granule().saturating_mul(shape.size);
    let [before, after] = shape.around;
    let done = before + (left.start - shape.range.start) * shape.size;
    let left = left.len() * shape.size;
    let wanted = match pace {
        _ if shape.hints.is_serial() => CHUNK,
        // One thread takes milliseconds over each, so no slot should wait for a second one.
        _ if !shape.hints.is_in_memory() && granule >= CHUNK / 4 => granule,
        // The transfer before it keeps the link busy.
        Pace::Streaming | Pace::Frames => CHUNK,
        // The link is idle until the first chunk is filled, and the workers until the first has
        // arrived, and likewise after the last. So chunks start small, grow, and shrink again.
        Pace::Blocking | Pace::Background => {
            let smallest = ((done + left + after) / 4).clamp(256 << 10, 1 << 20);
            1 << done.min((left + after) / 2).max(smallest).ilog2()
        }
    };
    let bytes = wanted.max(granule).min(CHUNK);
    // A small remainder is not worth a copy of its own.
    if left < bytes + bytes / 2 { left } else { bytes }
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

/// A chunk, and what goes on around it.
#[derive(Clone, Debug)]
pub(super) struct ChunkContext {
    pub range: Range<usize>,
    pub pace: Pace,
    /// Whether it lies in a slot, and not in mapped device memory.
    pub staged: bool,
    /// Whether its job moves bytes the other way too, which leaves no thread to spare.
    pub two_way: bool,
    /// Whether the link has other chunks to go on with, and no other transfer comes next.
    pub may_demote: bool,
    /// Whether its stream is so far ahead that the next chunk can wait for a worker to wake.
    pub has_slack: bool,
}

/// How the workers share one chunk.
///
/// A device reaches what is in one core's own cache at under half the link's speed. In a steady
/// upload later chunks push earlier ones out in time. Elsewhere streaming stores bypass that cache,
/// stripes spread the bytes in flight over several cores, or demoting moves them out.
#[derive(Clone, Debug)]
pub(super) struct ChunkThreads {
    /// How many workers may take its pieces, beside a caller who waits.
    pub workers: usize,
    pub pieces: Pieces,
    pub store: Store,
    pub demote: bool,
    pub has_slack: bool,
    /// Whether the caller enqueues it, and not the thread that ends it. The driver is five times as
    /// quick from the core that called it last, and a frame's caller has nothing else left to do.
    pub caller_sends: bool,
}

impl ChunkThreads {
    /// `threads` and `store` are what tuning gave.
    pub(super) fn new(
        shape: &Shape,
        chunk: ChunkContext,
        mut threads: usize,
        mut store: Store,
    ) -> Self {
        let ChunkContext { range, pace, staged, two_way, may_demote, has_slack } = chunk;
        let Shape { size, hints, around: [before, after], .. } = *shape;
        // A stream hides the start and the end of each of its transfers.
        let total =
            if pace == Pace::Streaming { usize::MAX } else { before + shape.bytes() + after };
        let done = before + (range.start - shape.range.start) * size;
        let left = total - done;
        let spare = threads >= MANY_THREADS && !two_way;
        let cuts_anywhere = hints.is_in_memory() && hints.granule() == 1;
        let may_stripe = spare && cuts_anywhere && total >= SHORTEST_STRIPED;
        if hints.is_in_memory() {
            // Each thread adds a fixed cost and takes a share of the work, which balance at the root.
            threads = threads.min((total / (16 << 10)).isqrt() + 1);
        }
        let staged = staged.then_some(shape.direction);
        if staged == Some(Direction::Up) && threads > 1 && total <= SHORT && !may_stripe {
            store = Store::Streaming;
        }
        let (striped, demote) = match (staged, store) {
            (Some(Direction::Up), Store::Cached) if pace != Pace::Streaming => {
                (done < STRIPED_ENDS || left <= STRIPED_ENDS, spare && may_demote && left <= TAIL)
            }
            // Streaming stores push nothing out of a cache, so the ring stays in the workers' own.
            (Some(Direction::Down), Store::Streaming) => (true, false),
            _ => (false, false),
        };
        let (workers, shares) = match pace {
            _ if hints.is_serial() => (0, 1),
            // Every frame ends with a wait for its slowest piece, so those are smaller.
            Pace::Frames if range.end == shape.range.end => (threads - 1, 8 * threads),
            Pace::Blocking | Pace::Frames => (threads - 1, threads),
            // Other threads have other chunks.
            Pace::Streaming if hints.is_in_memory() => ((threads - 1).max(1), 4),
            Pace::Streaming | Pace::Background => ((threads - 1).max(1), threads.max(2)),
        };
        let caller_sends = pace == Pace::Frames && range == shape.range;
        let pieces = match workers {
            0 => Pieces::whole(range),
            _ => Pieces::new(range, size, hints.granule(), shares),
        };
        let pieces = if striped && may_stripe { pieces.striped(STRIPE / size) } else { pieces };
        Self { workers, pieces, store, demote, has_slack, caller_sends }
    }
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
