//! An array cut into chunks of one shape, and the arithmetic of boxes within it.

use std::ops::Range;

use pinflow::{Error, Layout, Result};
use smallvec::SmallVec;

/// A number for each axis.
pub(crate) type Dims = SmallVec<[usize; 6]>;
/// A box: a range along each axis.
pub(crate) type Ranges = SmallVec<[Range<usize>; 6]>;

/// Chunks tile the array from its first element, and those at its far edges are padded. A *cell* is
/// a chunk's place in the grid.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Grid {
    layout: Layout,
    chunk: Layout,
    cells: Dims,
}

impl Grid {
    pub fn new(layout: &Layout, chunk: &[usize]) -> Result<Self> {
        if chunk.len() != layout.shape().len() || chunk.contains(&0) {
            return Err(Error::invalid(format!(
                "chunks of {chunk:?} do not tile a {layout} array"
            )));
        }
        let cells = layout.shape().iter().zip(chunk).map(|(len, &step)| len.div_ceil(step));
        let cells = cells.collect();
        Ok(Self { layout: layout.clone(), chunk: Layout::new(layout.dtype(), chunk)?, cells })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The shape of a chunk.
    pub fn chunk(&self) -> &[usize] {
        self.chunk.shape()
    }

    pub fn chunk_bytes(&self) -> usize {
        self.chunk.bytes()
    }

    /// The number of chunks along each axis.
    pub fn cells(&self) -> &[usize] {
        &self.cells
    }

    /// The number of chunks.
    pub fn count(&self) -> usize {
        self.cells.iter().product()
    }

    /// Where `cell` comes in C order.
    pub fn number(&self, cell: &[usize]) -> usize {
        ravel(cell, &self.cells)
    }

    pub fn cell(&self, number: usize) -> Dims {
        unravel(number, &self.cells)
    }

    /// The cell of the chunk that holds the array's element `at`.
    pub fn cell_of(&self, at: usize) -> Dims {
        unravel(at, self.layout.shape()).iter().zip(self.chunk()).map(|(at, n)| at / n).collect()
    }

    /// The part of the array that the chunk at `cell` holds.
    pub fn covered(&self, cell: &[usize]) -> Ranges {
        let axes = cell.iter().zip(self.chunk()).zip(self.layout.shape());
        axes.map(|((at, step), &len)| at * step..len.min((at + 1) * step)).collect()
    }

    /// The whole of that chunk, with its padding.
    pub fn padded(&self, cell: &[usize]) -> Ranges {
        cell.iter().zip(self.chunk()).map(|(at, step)| at * step..(at + 1) * step).collect()
    }

    /// The cells of the chunks that hold a part of the box `ranges`, in C order.
    pub fn touched(&self, ranges: &[Range<usize>]) -> impl Iterator<Item = Dims> + use<> {
        let along = |(range, &step): (&Range<usize>, &usize)| match range.is_empty() {
            true => 0..0,
            false => range.start / step..range.end.div_ceil(step),
        };
        positions(ranges.iter().zip(self.chunk()).map(along).collect())
    }

    /// The first axis along which a chunk holds more than one element.
    pub fn leading_axis(&self) -> Option<usize> {
        self.chunk().iter().zip(self.layout.shape()).position(|(&step, &len)| step.min(len) > 1)
    }

    /// Whether each chunk starts with one run of the array, and has only padding after that.
    pub fn chunks_are_runs(&self) -> bool {
        let inner = self.leading_axis().map_or(self.chunk().len(), |axis| axis + 1);
        self.chunk()[inner..] == self.layout.shape()[inner..]
    }

    /// The size of the chunks that a pass in C order has begun and not finished, at most.
    pub fn layer_bytes(&self) -> usize {
        let inner = self.leading_axis().map_or(self.cells.len(), |axis| axis + 1);
        self.cells[inner..].iter().product::<usize>().saturating_mul(self.chunk_bytes())
    }
}

/// The number in C order of `position` in an array of `shape`.
pub(crate) fn ravel(position: &[usize], shape: &[usize]) -> usize {
    position.iter().zip(shape).fold(0, |number, (at, len)| number * len + at)
}

pub(crate) fn unravel(mut number: usize, shape: &[usize]) -> Dims {
    let mut position = Dims::from(shape);
    for at in position.iter_mut().rev() {
        let len = std::mem::replace(at, number % *at);
        number /= len;
    }
    position
}

/// The number of elements in a box.
pub(crate) fn volume(ranges: &[Range<usize>]) -> usize {
    ranges.iter().map(Range::len).product()
}

/// The box that two have in common.
pub(crate) fn overlap(a: &[Range<usize>], b: &[Range<usize>]) -> Ranges {
    a.iter().zip(b).map(|(a, b)| a.start.max(b.start)..a.end.min(b.end)).collect()
}

/// Every position in a box, in C order.
pub(crate) fn positions(ranges: Ranges) -> impl Iterator<Item = Dims> {
    let shape: Dims = ranges.iter().map(Range::len).collect();
    (0..volume(&ranges)).map(move |number| {
        unravel(number, &shape).iter().zip(&ranges).map(|(at, range)| range.start + at).collect()
    })
}

/// The few boxes that make up the elements `run` of an array of `shape`, in order.
pub(crate) fn boxes_of_run(shape: &[usize], mut run: Range<usize>) -> impl Iterator<Item = Ranges> {
    std::iter::from_fn(move || {
        let first = (!run.is_empty()).then(|| unravel(run.start, shape))?;
        let mut ranges: Ranges = first.iter().map(|&at| at..at + 1).collect();
        let mut len = 1;
        for (range, &axis) in ranges.iter_mut().zip(shape).rev() {
            range.end = axis.min(range.start + run.len() / len);
            len *= range.len();
            if range.len() < axis {
                break;
            }
        }
        run.start += len;
        Some(ranges)
    })
}

/// The runs of a box that lies within two others, each of which is laid out in C order.
pub(crate) struct Runs {
    /// The length of each run, in bytes.
    len: usize,
    /// The byte offset of the first run in each layout.
    first: [usize; 2],
    /// The axes that the runs are spread along, from the innermost: a count, and both strides.
    steps: SmallVec<[(usize, [usize; 2]); 6]>,
}

impl Runs {
    /// `part` is not empty, and its elements have `size` bytes.
    pub fn new(part: &[Range<usize>], layouts: [&[Range<usize>]; 2], size: usize) -> Self {
        let mut runs = Self { len: size, first: [0; 2], steps: SmallVec::new() };
        let mut strides = [size; 2];
        for (axis, range) in part.iter().enumerate().rev() {
            if runs.steps.is_empty() && strides == [runs.len; 2] {
                runs.len *= range.len();
            } else if range.len() > 1 {
                runs.steps.push((range.len(), strides));
            }
            for side in 0..2 {
                runs.first[side] += (range.start - layouts[side][axis].start) * strides[side];
                strides[side] *= layouts[side][axis].len();
            }
        }
        runs
    }

    pub fn run_len(&self) -> usize {
        self.len
    }

    /// The offsets of the run, if there is only one.
    pub fn single(&self) -> Option<[usize; 2]> {
        self.steps.is_empty().then_some(self.first)
    }

    /// The offsets of each run, in order.
    pub fn offsets(&self) -> impl Iterator<Item = [usize; 2]> {
        let mut counters: Dims = self.steps.iter().map(|_| 0).collect();
        std::iter::successors(Some(self.first), move |&last| {
            let mut next = last;
            for (counter, &(count, [from, to])) in counters.iter_mut().zip(&self.steps) {
                if *counter + 1 < count {
                    *counter += 1;
                    return Some([next[0] + from, next[1] + to]);
                }
                next = [next[0] - *counter * from, next[1] - *counter * to];
                *counter = 0;
            }
            None
        })
    }

    /// Copies the box from the first layout to the second.
    pub fn copy(&self, from: &[u8], to: &mut [u8]) {
        for [source, target] in self.offsets() {
            to[target..][..self.len].copy_from_slice(&from[source..][..self.len]);
        }
    }
}

/// Fills `out` with copies of `element`.
pub(crate) fn repeat(element: &[u8], out: &mut [u8]) {
    if element.iter().all(|&byte| byte == element[0]) {
        return out.fill(element[0]);
    }
    out.chunks_exact_mut(element.len()).for_each(|out| out.copy_from_slice(element));
}
