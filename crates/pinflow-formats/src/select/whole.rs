//! The array that a selection is taken from, and how picked elements are read from it into memory.

use std::ops::Range;
use std::sync::Arc;

use pinflow::{Fill, Hints, Layout, Result, Source};

use super::copy::{Stride, copy_box};
use super::map::Pick;
use super::revision::Revision;
use crate::buffers;
use crate::file::Input;

/// Reading through a gap of this many bytes costs less than another read does.
pub(super) const GAP: usize = 512;
/// The most bytes that are read at once, gaps included.
const MAX_HULL: usize = 8 << 20;

#[derive(Clone)]
pub(crate) struct Whole {
    pub source: Arc<dyn Source>,
    pub layout: Layout,
    pub hints: Hints,
    /// The shape of what costs as much to read in part as in full, such as a compressed chunk.
    pub unit: Option<Vec<usize>>,
    /// Whether the units are chunks that the source decodes, and caches when it is asked for a part.
    pub is_chunked: bool,
    /// The files that must not change.
    pub inputs: Arc<[Input]>,
    /// Tells whether Zarr chunks have been rewritten, which is allowed.
    pub revision: Option<Revision>,
}

impl Whole {
    /// The elements along `axis` that are read together.
    pub(super) fn unit(&self, axis: usize) -> usize {
        self.unit.as_ref().map_or(1, |unit| unit[axis])
    }

    /// Reads `picks`, of which none is empty, into `to`, which has `strides` along the whole's axes.
    ///
    /// With `in_whole_units`, nothing stays in the source's cache. The picks then lie in few units.
    pub(super) fn gather(
        &self,
        picks: &[Pick],
        in_whole_units: bool,
        strides: &[isize],
        to: &mut [u8],
    ) -> Result<()> {
        let own_strides = self.layout.strides();
        Gather { whole: self, own_strides, strides, in_whole_units }.read(&mut picks.to_vec(), to)
    }
}

struct Gather<'a> {
    whole: &'a Whole,
    own_strides: Vec<isize>,
    /// The destination's strides.
    strides: &'a [isize],
    in_whole_units: bool,
}

impl Gather<'_> {
    /// Halves `picks` until a box around them is small and has no wide gaps, and reads that box.
    fn read(&mut self, picks: &mut [Pick], to: &mut [u8]) -> Result<()> {
        let ranges = self.box_around(picks);
        let shape = Vec::from_iter(ranges.iter().map(Range::len));
        let hull = Layout::new(self.whole.layout.dtype(), &shape)?;
        let mut varying = (0..picks.len()).filter(|&axis| picks[axis].len > 1);
        let sparse = varying.clone().find(|&axis| self.has_wide_gaps(axis, picks[axis]));
        let is_large = hull.bytes() > MAX_HULL && !self.in_whole_units;
        if let Some(axis) = sparse.or_else(|| varying.next().filter(|_| is_large)) {
            let pick = picks[axis];
            let half = pick.len / 2;
            picks[axis] = pick.part(0..half);
            self.read(picks, to)?;
            picks[axis] = pick.part(half..pick.len);
            self.read(picks, &mut to[half * self.strides[axis] as usize..])?;
            picks[axis] = pick;
            return Ok(());
        }

        let mut first = 0;
        let mut axes = Vec::new();
        for (axis, (pick, stride)) in picks.iter().zip(hull.strides()).enumerate() {
            first += (pick.start - ranges[axis].start) * stride as usize;
            axes.push(Stride { len: pick.len, from: pick.step * stride, to: self.strides[axis] });
        }
        let part = Boxed { source: &*self.whole.source, ranges: &ranges, layout: &hull };
        buffers::with(hull.bytes(), |bytes| {
            pinflow::read_bytes_into(&part, 0, bytes, hull.dtype())?;
            copy_box(axes, hull.dtype().size(), bytes, first, to);
            Ok(())
        })
    }

    fn has_wide_gaps(&self, axis: usize, pick: Pick) -> bool {
        let step = pick.step.unsigned_abs();
        match &self.whole.unit {
            Some(unit) => step > unit[axis],
            None => (step - 1) * self.own_strides[axis] as usize > GAP,
        }
    }

    /// Short rows are taken whole, so that they join into long runs.
    fn box_around(&self, picks: &[Pick]) -> Vec<Range<usize>> {
        let mut ranges = Vec::from_iter(picks.iter().map(|pick| pick.hull()));
        if self.in_whole_units {
            for (axis, Range { start, end }) in ranges.iter_mut().enumerate() {
                let unit = self.whole.unit(axis);
                *start -= *start % unit;
                *end = end.next_multiple_of(unit).min(self.whole.layout.shape()[axis]);
            }
            return ranges;
        }
        let outermost = picks.iter().position(|pick| pick.len > 1).unwrap_or(picks.len());
        for axis in (outermost + 1..picks.len()).rev() {
            let len = self.whole.layout.shape()[axis];
            let bytes = |count: usize| count * self.own_strides[axis] as usize;
            let is_one_unit = self.whole.unit.as_ref().is_none_or(|unit| unit[axis] >= len);
            let run = ranges[axis].len();
            if !is_one_unit || bytes(run) >= GAP || bytes(len - run) > GAP {
                break;
            }
            ranges[axis] = 0..len;
        }
        ranges
    }
}

/// A box of a source, which is read in one call.
struct Boxed<'a> {
    source: &'a dyn Source,
    ranges: &'a [Range<usize>],
    layout: &'a Layout,
}

impl Source for Boxed<'_> {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn fill_range(&self, _all: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        self.source.fill_box(self.ranges, out)
    }
}
