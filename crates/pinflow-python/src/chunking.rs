//! How `map` cuts its arrays: into chunks of planes along one axis, each with a halo.

use std::ops::Range;

use pinflow::{Error, Layout, Region, Result};

/// An array, seen as planes along one of its axes.
#[derive(Clone)]
pub struct Planes {
    pub layout: Layout,
    pub axis: usize,
}

impl Planes {
    /// A negative `axis` counts from the last.
    pub fn new(layout: Layout, axis: isize) -> Result<Self> {
        let axes = layout.shape().len();
        let counted = if axis < 0 { axes.checked_add_signed(axis) } else { Some(axis as usize) };
        match counted.filter(|&counted| counted < axes) {
            Some(axis) => Ok(Self { layout, axis }),
            None => Err(Error::invalid(format!("a {layout} array has no axis {axis}"))),
        }
    }

    pub fn count(&self) -> usize {
        self.layout.shape()[self.axis]
    }

    /// The number of contiguous runs in one plane.
    pub fn rows(&self) -> usize {
        self.layout.shape()[..self.axis].iter().product()
    }

    /// The number of elements in each such run.
    fn row_len(&self) -> usize {
        self.layout.shape()[self.axis + 1..].iter().product()
    }

    /// The elements of a plane.
    pub fn plane_len(&self) -> usize {
        self.rows() * self.row_len()
    }

    /// The same array with `count` planes.
    pub fn resized(&self, count: usize) -> Result<Layout> {
        let mut shape = self.layout.shape().to_vec();
        shape[self.axis] = count;
        Layout::new(self.layout.dtype(), &shape)
    }

    /// The box that is made of `planes`.
    pub fn slab(&self, planes: Range<usize>) -> Vec<Range<usize>> {
        let mut ranges = Vec::from_iter(self.layout.shape().iter().map(|&len| 0..len));
        ranges[self.axis] = planes;
        ranges
    }

    /// The region that copies the planes common to two slabs. Each slab is an array in C order.
    pub fn shared(&self, from: &Range<usize>, to: &Range<usize>) -> Region {
        let both = from.start.max(to.start)..from.end.min(to.end);
        let len = self.row_len();
        Region::new(both.len() * len)
            .from((both.start - from.start) * len)
            .to((both.start - to.start) * len)
            .rows(self.rows(), from.len() * len, to.len() * len)
    }
}

/// Which planes each chunk has.
#[derive(Clone, Copy)]
pub struct Chunking {
    /// The number of planes, which is the same in every input and output.
    pub planes: usize,
    /// The number of planes in a chunk, without its halo.
    pub chunk: usize,
    pub halo: usize,
}

impl Chunking {
    /// The planes of a chunk for which the step's result is kept.
    pub fn core(&self, index: usize) -> Range<usize> {
        index * self.chunk..((index + 1) * self.chunk).min(self.planes)
    }

    /// The planes that the step gets: the core and its halo.
    pub fn window(&self, index: usize) -> Range<usize> {
        let core = self.core(index);
        core.start.saturating_sub(self.halo)..self.shifted(core.end)
    }

    /// The planes of the first window that are uploaded before the first chunk.
    pub fn head(&self) -> Range<usize> {
        0..self.shifted(0)
    }

    /// The planes of a window that neither the head nor an earlier window has.
    pub fn fresh(&self, index: usize) -> Range<usize> {
        let core = self.core(index);
        self.shifted(core.start)..self.shifted(core.end)
    }

    fn shifted(&self, plane: usize) -> usize {
        plane.saturating_add(self.halo).min(self.planes)
    }
}
