//! An array that is cut along any axis, as the records that a pipeline takes.
//!
//! Such a source or sink has one record for each plane. The records of a chunk hold a slab of the
//! array, which is a box, in C order.

use std::ops::Range;

use pinflow::{Codec, Coded, Drain, Fill, Hints, Layout, Part, Result, Sink, Source, Stored};

use crate::chunking::{Chunking, Planes};

type Ranges = Vec<Range<usize>>;

/// Each chunk's [fresh](Chunking::fresh) planes. Zeros follow them where the array has ended.
pub struct SlabSource<S> {
    source: S,
    slabs: Slabs,
}

impl<S: Source> SlabSource<S> {
    pub fn new(source: S, axis: isize, chunking: Chunking) -> Result<Self> {
        Ok(Self { slabs: Slabs::new(Planes::new(source.layout(), axis)?, chunking)?, source })
    }

    /// The offset of its elements in the source, if both have the same order.
    fn shift(&self) -> Option<usize> {
        let Slabs { planes, chunking, .. } = &self.slabs;
        (planes.rows() == 1).then(|| chunking.head().len() * planes.plane_len())
    }

    /// The source's coded form, and those of its elements that the chunks hold.
    fn parts(&self) -> (&dyn Coded, Range<usize>) {
        let both = self.source.coded().zip(self.shift());
        let (parts, shift) = both.expect("only a coded source is asked for parts");
        (parts, shift..self.slabs.layout.len())
    }
}

impl<S: Source> Source for SlabSource<S> {
    fn layout(&self) -> Layout {
        self.slabs.layout.clone()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        let Slabs { planes, chunking, .. } = &self.slabs;
        for (index, part) in self.slabs.parts(range) {
            let fresh = chunking.fresh(index);
            let end = fresh.len() * planes.plane_len();
            for ranges in boxes(&planes.slab(fresh), part.start..part.end.min(end)) {
                self.source.fill_box(&ranges, out)?;
            }
            out.read(out.dtype(), (part.start.max(end)..part.end).len(), |_, padding| {
                padding.fill(0);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn hints(&self) -> Hints {
        let hints = self.source.hints();
        let is_aligned = self.shift().is_some_and(|shift| shift.is_multiple_of(hints.granule()));
        if is_aligned { hints } else { hints.with_granule(1) }
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        let first = first + self.shift()?;
        (first < self.slabs.layout.len()).then(|| self.source.memory(first))?
    }

    fn stored(&self, range: Range<usize>) -> Option<Stored<'_>> {
        let shift = self.shift().filter(|shift| range.end + shift <= self.slabs.layout.len())?;
        self.source.stored(range.start + shift..range.end + shift)
    }

    fn coded(&self) -> Option<&dyn Coded> {
        self.shift().and(self.source.coded()).map(|_| self as _)
    }
}

impl<S: Source> Coded for SlabSource<S> {
    fn codec(&self) -> Codec {
        self.parts().0.codec()
    }

    fn part(&self, at: usize) -> Result<Part> {
        let (parts, held) = self.parts();
        if at >= held.len() {
            return Ok(Part::uncoded(held.len()..held.end));
        }
        parts.part(held.start + at).map(|part| part.moved(held, 0))
    }

    fn fill_part(&self, part: &Part, bytes: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        let (parts, held) = self.parts();
        parts.fill_part(&part.moved(0..held.len(), held.start), bytes, out)
    }

    fn part_memory(&self, part: &Part) -> Option<&[u8]> {
        let (parts, held) = self.parts();
        parts.part_memory(&part.moved(0..held.len(), held.start))
    }
}

/// Each chunk's [core](Chunking::core), which goes to `drain` in boxes.
pub struct SlabSink<F> {
    drain: F,
    slabs: Slabs,
    hints: Hints,
}

impl<F: Fn(&[Range<usize>], &mut Drain<'_>) -> Result<()> + Send + Sync> SlabSink<F> {
    pub fn new(planes: Planes, chunking: Chunking, hints: Hints, drain: F) -> Result<Self> {
        Ok(Self { drain, slabs: Slabs::new(planes, chunking)?, hints: hints.with_granule(1) })
    }
}

impl<F: Fn(&[Range<usize>], &mut Drain<'_>) -> Result<()> + Send + Sync> Sink for SlabSink<F> {
    fn layout(&self) -> Layout {
        self.slabs.layout.clone()
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        let Slabs { planes, chunking, .. } = &self.slabs;
        let parts = self.slabs.parts(range);
        let mut all =
            parts.flat_map(|(index, part)| boxes(&planes.slab(chunking.core(index)), part));
        all.try_for_each(|ranges| (self.drain)(&ranges, from))
    }

    fn hints(&self) -> Hints {
        self.hints
    }
}

/// One box of a source.
pub struct Crop<S> {
    pub source: S,
    pub ranges: Ranges,
}

impl<S: Source> Source for Crop<S> {
    fn layout(&self) -> Layout {
        let shape = Vec::from_iter(self.ranges.iter().map(Range::len));
        Layout::new(self.source.layout().dtype(), &shape)
            .expect("a box is no larger than its array")
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        boxes(&self.ranges, range).iter().try_for_each(|ranges| self.source.fill_box(ranges, out))
    }

    fn hints(&self) -> Hints {
        self.source.hints().with_granule(1)
    }
}

struct Slabs {
    planes: Planes,
    chunking: Chunking,
    layout: Layout,
}

impl Slabs {
    fn new(planes: Planes, chunking: Chunking) -> Result<Self> {
        let layout = Layout::new(planes.layout.dtype(), &[planes.count(), planes.plane_len()])?;
        Ok(Self { planes, chunking, layout })
    }

    /// Each chunk that `range` touches, and its part of it, counted from the chunk's start.
    fn parts(&self, range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let len = (self.chunking.chunk * self.planes.plane_len()).max(1);
        (range.start / len..range.end.div_ceil(len)).map(move |index| {
            let first = index * len;
            (index, range.start.saturating_sub(first)..(range.end - first).min(len))
        })
    }
}

/// The fewest boxes that hold the elements `range` of the box `whole`, in order.
fn boxes(whole: &[Range<usize>], range: Range<usize>) -> Vec<Ranges> {
    let mut found = Vec::new();
    let mut at = range.start;
    while at < range.end {
        let mut ranges = whole.to_vec();
        let mut len = 1;
        let mut step = 1;
        // From the last axis on, the box grows for as long as the axes behind it are whole.
        for along in ranges.iter_mut().rev() {
            let extent = along.len();
            let first = at / step % extent;
            let count = if len == step { ((range.end - at) / step).min(extent - first) } else { 1 };
            *along = along.start + first..along.start + first + count.max(1);
            len *= along.len();
            step *= extent;
        }
        found.push(ranges);
        at += len;
    }
    found
}
