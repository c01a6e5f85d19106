//! An array in the packed form: how it is cut into parts, built, and read.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice;

use super::{BLOCK, PART};
use crate::copy::{check_range, parallel_for};
use crate::memory::HostPool;
use crate::{Bytes, Codec, Coded, Fill, Hints, Layout, Part, Pinned, Result, Source};

/// The bytes of the source that are packed before they move into one allocation.
const ROUND: usize = 64 << 20;
/// The least and the most bytes that a thread reads from the source at once.
const READ: [usize; 2] = [256 << 10, 4 << 20];

/// An array that is packed without loss in pinned memory, for data that is sent again and again.
///
/// It crosses the link as it is, and a kernel unpacks it. It is a [`Source`] like any other, so any
/// range or record of it can be read. [`Device::pack`](crate::Device::pack) makes one.
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// let counts: Vec<u16> = (0..1 << 20).map(|i| (i % 13) as u16).collect();
/// let packed = gpu.pack(&counts)?;
/// assert!(packed.bytes() < size_of_val(&counts[..]) / 3);
///
/// let mut on_device = gpu.zeros::<u16>(counts.len())?;
/// on_device.upload(&packed)?;
/// assert_eq!(on_device.to_vec()?, counts);
/// # Ok::<(), pinflow::Error>(())
/// ```
pub struct Packed {
    layout: Layout,
    cuts: Cuts,
    /// The parts in each segment but the last.
    segment_parts: usize,
    segments: Vec<Segment>,
}

/// Parts that lie one after another.
struct Segment {
    words: Pinned<u64>,
    /// The word at which each part begins, and the end of the last.
    starts: Vec<u32>,
}

/// Which elements each part holds. The array is rows, and each row is cut into parts alike.
#[derive(Clone, Copy)]
struct Cuts {
    row: usize,
    /// The parts in a row.
    parts: usize,
    /// The elements in each of them but the last.
    step: usize,
}

impl Cuts {
    /// A large record begins a part, so that it can be sent without its neighbours.
    fn of(layout: &Layout) -> Self {
        let record = layout.record().len();
        let row = if record >= PART / 2 { record } else { layout.len().max(1) };
        let step = row.div_ceil(row.div_ceil(PART)).next_multiple_of(BLOCK);
        Self { row, parts: row.div_ceil(step), step }
    }

    fn part_of(self, element: usize) -> usize {
        element / self.row * self.parts + element % self.row / self.step
    }

    fn start(self, part: usize) -> usize {
        part / self.parts * self.row + part % self.parts * self.step
    }

    fn elements(self, part: usize) -> Range<usize> {
        self.start(part)..self.start(part + 1)
    }
}

impl Packed {
    pub(crate) fn new(pool: &Arc<HostPool>, source: &dyn Source) -> Result<Self> {
        let layout = source.layout();
        let hints = source.hints();
        let cuts = Cuts::of(&layout);
        let parts = cuts.part_of(layout.len());
        let size = layout.dtype().size();
        let read = hints.granule().saturating_mul(size).clamp(READ[0], READ[1]);
        let run_parts = read.div_ceil(cuts.step * size);
        let segment_parts = ROUND / read * run_parts;

        let mut runs = Vec::new();
        let mut segments = Vec::new();
        for first in (0..parts).step_by(segment_parts) {
            let end = parts.min(first + segment_parts);
            runs.resize_with((end - first).div_ceil(run_parts), Run::default);
            let mut work = runs.iter_mut().zip((first..end).step_by(run_parts));
            let pack =
                |(run, at): (&mut Run, _)| run.pack(source, cuts, at..end.min(at + run_parts));
            if hints.is_serial() {
                work.try_for_each(pack)?;
            } else {
                parallel_for(work, pack)?;
            }
            segments.push(Segment::join(pool, &runs)?);
        }
        Ok(Self { layout, cuts, segment_parts, segments })
    }

    /// Its size as packed.
    pub fn bytes(&self) -> usize {
        self.segments.iter().map(|segment| size_of_val(&*segment.words)).sum()
    }

    /// Whether all of it is page-locked.
    ///
    /// Where the driver refuses or the [budget](crate::set_pinned_budget) is spent, it works all the
    /// same from ordinary memory, and [`Device::notices`](crate::Device::notices) says why.
    pub fn is_pinned(&self) -> bool {
        self.segments.iter().all(|segment| segment.words.is_pinned())
    }

    /// The words from a part's start to its segment's end, and how many of them are the part's.
    fn locate(&self, part: usize) -> (&[u64], usize) {
        let Segment { words, starts } = &self.segments[part / self.segment_parts];
        let [start, end] = [0, 1].map(|next| starts[part % self.segment_parts + next] as usize);
        (&words[start..], end - start)
    }

    /// Fills `out` with the elements from `first` on.
    fn unpack(&self, mut first: usize, mut out: &mut [u8]) {
        let dtype = self.layout.dtype();
        while !out.is_empty() {
            let part = self.cuts.part_of(first);
            let Range { start, end } = self.cuts.elements(part);
            let (next, rest) = out.split_at_mut(out.len().min((end - first) * dtype.size()));
            super::unpack(self.locate(part).0, dtype, end - start, first - start, next);
            out = rest;
            first = end;
        }
    }
}

/// Parts that one thread packs, until their segment's size is known.
#[derive(Default)]
struct Run {
    words: Vec<u64>,
    ends: Vec<usize>,
}

impl Run {
    fn pack(&mut self, source: &dyn Source, cuts: Cuts, parts: Range<usize>) -> Result<()> {
        let dtype = source.layout().dtype();
        let first = cuts.start(parts.start);
        let byte = |part| (cuts.start(part) - first) * dtype.size();
        let mut copy;
        let values = match source.memory(first) {
            Some(memory) if memory.len() >= byte(parts.end) => memory,
            _ => {
                copy = vec![0; byte(parts.end)];
                crate::read_bytes_into(source, first, &mut copy, dtype)?;
                &copy
            }
        };
        self.words.clear();
        self.words.reserve((byte(parts.end) + byte(parts.start + 1)) / 8);
        self.ends.clear();
        for part in parts.clone() {
            super::pack(&values[byte(part)..byte(part + 1)], dtype, &mut self.words);
            self.ends.push(self.words.len());
        }
        Ok(())
    }
}

impl Segment {
    fn join(pool: &Arc<HostPool>, runs: &[Run]) -> Result<Self> {
        let mut starts = vec![0];
        let mut len = 0;
        for run in runs {
            starts.extend(run.ends.iter().map(|end| (len + end) as u32));
            len += run.words.len();
        }
        let mut words = Pinned::lasting(pool, len, false)?;
        let mut rest = &mut *words;
        let places = runs.iter().map(|run| (rest.split_off_mut(..run.words.len()), run));
        parallel_for(places, |(place, run)| {
            place.expect("the segment has room for every run").copy_from_slice(&run.words);
            Ok(())
        })?;
        Ok(Self { words, starts })
    }
}

impl Source for Packed {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        check_range(&range, self.layout.len())?;
        let dtype = self.layout.dtype();
        out.read(dtype, range.len(), |offset, buffer| {
            self.unpack(range.start + offset / dtype.size(), buffer);
            Ok(())
        })
    }

    fn hints(&self) -> Hints {
        Hints::new().with_granule(BLOCK)
    }

    fn coded(&self) -> Option<&dyn Coded> {
        Some(self)
    }
}

impl Coded for Packed {
    fn codec(&self) -> Codec {
        Codec::Packed
    }

    fn part(&self, at: usize) -> Result<Part> {
        check_range(&(at..at.saturating_add(1)), self.layout.len())?;
        let part = self.cuts.part_of(at);
        let elements = self.cuts.elements(part);
        let bytes = 8 * self.locate(part).1;
        Ok(Part { len: elements.len(), elements, skip: 0, bytes, id: [part as u64, 0] })
    }

    fn fill_part(&self, part: &Part, bytes: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        let (words, len) = self.locate(part.id[0] as usize);
        check_range(&bytes, 8 * len)?;
        out.put::<u8>(&cast_slice(words)[bytes])
    }

    fn part_memory(&self, part: &Part) -> Option<&[u8]> {
        Some(cast_slice(self.locate(part.id[0] as usize).0))
    }
}

impl fmt::Debug for Packed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packed({} in {})", self.layout, Bytes(self.bytes()))
    }
}
