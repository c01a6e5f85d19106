//! A part of an array, with its axes in any order, as a source that reads only what that part needs.
//!
//! | The selection | Is read |
//! |---|---|
//! | Long runs, unless it transposes chunks | Run by run, straight to the destination |
//! | Short runs in the stored order of axes | In boxes with their small gaps, which are then left out |
//! | Any other transposition, or a part of each record across many chunks | Through [`tiles`] |

mod copy;
mod index;
mod map;
mod revision;
mod runs;
mod tiles;
mod whole;

use std::ops::Range;

use pinflow::{Codec, Coded, Fill, Hints, Layout, Part, Result, Source};

pub use self::index::Index;
pub(crate) use self::map::{Axis, Map, Pick};
pub(crate) use self::revision::Revision;
use self::runs::Runs;
use self::tiles::Tiles;
use self::whole::GAP;
pub(crate) use self::whole::Whole;
use crate::buffers;
use crate::payload::{byte_offset, elements_of_records};

/// The most bytes that are put together in memory at once.
const PART_BYTES: usize = 4 << 20;
/// A read of this many bytes takes more than a few elements from each of thousands of tiles.
const TILED_READ: usize = 1 << 20;

pub(crate) struct Selected {
    pub whole: Whole,
    pub map: Map,
    layout: Layout,
    traversal: Traversal,
    method: Method,
}

enum Method {
    Runs(Runs),
    Boxes,
    Tiles(Tiles),
}

/// A selection without its axes of length 1, which have no bearing on the order of the elements.
struct Traversal {
    /// A pick for each axis of the whole.
    picks: Vec<Pick>,
    /// The axes that have several picked positions, in the result's order.
    order: Vec<usize>,
    /// The bytes of an element.
    size: usize,
}

/// A box of a selection: for each axis of the whole, the numbers of some picked positions.
type Ranges = [Range<usize>];

impl Selected {
    pub fn new(whole: Whole, map: Map) -> Result<Self> {
        let layout = Layout::new(whole.layout.dtype(), &map.shape())?;
        let order = if layout.is_empty() { Vec::new() } else { map.varying() };
        let traversal = Traversal { picks: map.picks.clone(), order, size: layout.dtype().size() };
        let runs = Runs::new(&whole.layout, &traversal);
        let is_long = runs.outer.is_empty() || runs.len * traversal.size >= GAP;
        let shares_units =
            |&axis: &usize| whole.unit(axis) > traversal.picks[axis].step.unsigned_abs();
        let revisits_units = traversal.order[..runs.outer.len()].iter().any(shares_units);
        // The source would fill its cache with the chunks' other parts, which are never asked for.
        let crops_chunks =
            runs.len < whole.layout.record().len() && traversal.passes_over_chunks(&whole);
        let tiles = match traversal.order.is_sorted() {
            true => {
                crops_chunks.then(|| Tiles::new(&whole, &traversal)).filter(|tiles| !tiles.spills())
            }
            false => (revisits_units || !is_long).then(|| Tiles::new(&whole, &traversal)),
        };
        let method =
            tiles.map_or(if is_long { Method::Runs(runs) } else { Method::Boxes }, Method::Tiles);
        Ok(Self { whole, map, layout, traversal, method })
    }

    /// Where it starts in the whole's records, if it is one run of them.
    fn first_record(&self) -> Option<usize> {
        let Method::Runs(runs) = &self.method else { return None };
        let len = self.whole.layout.record().len();
        let is_run = runs.outer.is_empty() && self.layout.record().len() == len;
        runs.origin.checked_div(len).filter(|_| is_run && runs.origin.is_multiple_of(len))
    }

    /// The whole's coded form, the run of it that holds element `at`, and where that run begins here.
    fn coded_run(&self, at: usize) -> Option<(&dyn Coded, Range<usize>, usize)> {
        let Method::Runs(runs) = &self.method else { return None };
        let (run, skip) = runs.find(at);
        Some((self.whole.source.coded()?, run, at - skip))
    }
}

impl Source for Selected {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        byte_offset(&self.layout, &range)?;
        let Self { whole, traversal, method, .. } = self;
        if let Method::Tiles(tiles) = method {
            tiles.note_read(whole, range.clone())?;
        }
        let mut at = range.start;
        while at < range.end {
            let left = range.end - at;
            if let Method::Runs(runs) = method {
                let (run, skip) = runs.find(at);
                let start = run.start + skip;
                let len = left.min(run.end - start);
                whole.source.fill_range(start..start + len, out)?;
                at += len;
                continue;
            }
            let part = traversal.part_at(at, left.min(PART_BYTES / traversal.size));
            let len = traversal.bytes(&part);
            buffers::with(len, |bytes| {
                match method {
                    Method::Tiles(tiles) => tiles.read(whole, traversal, &part, bytes)?,
                    _ => traversal.gather(whole, &part, false, bytes)?,
                }
                out.put_bytes(bytes, self.layout.dtype())
            })?;
            at += len / traversal.size;
        }
        Ok(())
    }

    fn fill_records(&self, runs: &[Range<usize>], out: &mut Fill<'_>) -> Result<()> {
        let elements = |run| elements_of_records(&self.layout, run);
        let Some(first) = self.first_record() else {
            return runs.iter().try_for_each(|run| self.fill_range(elements(run)?, out));
        };
        let in_whole =
            runs.iter().map(|run| elements(run).map(|_| first + run.start..first + run.end));
        self.whole.source.fill_records(&in_whole.collect::<Result<Vec<_>>>()?, out)
    }

    fn chunk_shape(&self) -> Option<Vec<usize>> {
        let chunk = self.whole.source.chunk_shape().filter(|_| !self.layout.is_empty())?;
        let extent = |axis: &Axis| {
            let Some(own) = axis.of_whole() else { return Some(1) };
            let pick = self.map.picks[own];
            let step = pick.step.unsigned_abs();
            let within = pick.start % chunk[own];
            let before = if pick.step > 0 { within } else { chunk[own] - 1 - within };
            match chunk[own] {
                extent if extent <= step => Some(1),
                extent if (pick.len - 1) * step < extent - before => Some(pick.len),
                extent => (before < step && extent.is_multiple_of(step)).then(|| extent / step),
            }
        };
        self.map.axes.iter().map(extent).collect()
    }

    fn coded(&self) -> Option<&dyn Coded> {
        let Method::Runs(runs) = &self.method else { return None };
        // Of shorter runs, more would cross the link coded than does decoded.
        let keeps_records = runs.outer.is_empty() || runs.len >= self.whole.layout.record().len();
        self.whole.source.coded().filter(|_| keeps_records).map(|_| self as _)
    }

    fn hints(&self) -> Hints {
        let Self { whole, traversal, .. } = self;
        let granule = whole.hints.granule();
        whole.hints.with_granule(match &self.method {
            Method::Runs(runs) if runs.are_aligned(granule) => granule,
            Method::Tiles(_) if !traversal.order.is_sorted() => TILED_READ / traversal.size,
            _ => {
                let strides = whole.layout.strides();
                let inner = traversal
                    .order
                    .iter()
                    .filter(|&&a| strides[a] as usize / traversal.size < granule);
                inner.map(|&axis| traversal.picks[axis].len).product::<usize>().min(granule)
            }
        })
    }
}

impl Coded for Selected {
    fn codec(&self) -> Codec {
        self.whole.source.coded().map_or(Codec::Packed, Coded::codec)
    }

    fn part(&self, at: usize) -> Result<Part> {
        byte_offset(&self.layout, &(at..at + 1))?;
        let Some((coded, run, first)) = self.coded_run(at) else {
            return Ok(Part::uncoded(at..self.layout.len()));
        };
        Ok(coded.part(run.start + at - first)?.moved(run, first))
    }

    fn fill_part(&self, part: &Part, bytes: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        self.coded_run(part.elements.start).map_or(Ok(()), |(coded, run, first)| {
            coded.fill_part(&part.moved(first..first + run.len(), run.start), bytes, out)
        })
    }
}

impl Traversal {
    /// Whether it runs through many chunks along the first stored axis. Chunks of a thinner
    /// selection, such as one slice, are better left in the source's cache for the next one.
    fn passes_over_chunks(&self, whole: &Whole) -> bool {
        const MANY: usize = 4;
        let axis = whole.layout.shape().iter().position(|&len| len > 1);
        let axis = axis.filter(|axis| whole.is_chunked && self.order.contains(axis));
        axis.is_some_and(|axis| self.picks[axis].hull().len() / whole.unit(axis) >= MANY)
    }

    /// The largest box of at most `most` elements that is one run of the result, from `first` on.
    fn part_at(&self, mut first: usize, most: usize) -> Vec<Range<usize>> {
        let mut part = vec![0..1; self.picks.len()];
        let mut room = most;
        for &axis in self.order.iter().rev() {
            let len = self.picks[axis].len;
            let start = first % len;
            part[axis] = start..len.min(start + room);
            room = if part[axis].len() == len { room / len } else { 1 };
            first /= len;
        }
        part
    }

    fn bytes(&self, part: &Ranges) -> usize {
        self.size * part.iter().map(Range::len).product::<usize>()
    }

    /// For each axis of the whole, its stride in a buffer that holds `part` in the result's order.
    fn strides(&self, part: &Ranges) -> Vec<isize> {
        let mut strides = vec![0; part.len()];
        let mut stride = self.size;
        for &axis in self.order.iter().rev() {
            strides[axis] = stride as isize;
            stride *= part[axis].len();
        }
        strides
    }

    /// Reads `part` into `to`, in the result's order.
    fn gather(
        &self,
        whole: &Whole,
        part: &Ranges,
        in_whole_units: bool,
        to: &mut [u8],
    ) -> Result<()> {
        let picks = self.picks.iter().zip(part).map(|(pick, indices)| pick.part(indices.clone()));
        whole.gather(&Vec::from_iter(picks), in_whole_units, &self.strides(part), to)
    }
}
