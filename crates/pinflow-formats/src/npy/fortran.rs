//! Fortran-order payloads, served in C order.
//!
//! Every record of such an array is spread over the whole file, so reading by records would read
//! the file once for each. Instead the first read reorders the array, one tile at a time: a small
//! array into memory, a large one into a nameless scratch file.

use std::sync::Arc;

use pinflow::{Layout, Result};

use crate::blocks::{BlockId, Encoded};
use crate::file::Input;
use crate::payload::Payload;
use crate::scratch::Scratch;

const IN_MEMORY_BYTES: usize = 32 << 20;
const TILE_BYTES: usize = 8 << 20;

pub(super) struct Reordered {
    input: Input,
    /// Tells the array from others in the same file.
    start: usize,
    stored: Box<dyn Payload>,
    shape: Vec<usize>,
    element: usize,
}

impl Payload for Reordered {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.input.check_unchanged()?;
        let pool = self.input.pool();
        if self.len() <= IN_MEMORY_BYTES {
            return pool.blocks.read(self, offset, out);
        }
        let id = (self.input.id(), self.start);
        pool.reordered.get_or_insert_with(&id, || self.spill())?.read(offset, out)
    }
}

impl Encoded for Reordered {
    fn id(&self) -> BlockId {
        BlockId { owner: [self.input.id(), self.start], ..BlockId::default() }
    }

    fn len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.element
    }

    fn decode(&self, whole: &mut [u8]) -> Result<()> {
        self.reorder(TILE_BYTES, |offset, run| {
            whole[offset..][..run.len()].copy_from_slice(run);
            Ok(())
        })
    }

    fn allocate(&self) -> Result<Vec<u8>> {
        self.input.allocate(self.len(), "its Fortran-order array")
    }
}

impl Reordered {
    pub fn new(input: &Input, start: usize, layout: &Layout, stored: Box<dyn Payload>) -> Self {
        let shape = layout.shape().iter().copied().filter(|&axis| axis > 1).collect();
        Self { input: input.clone(), start, stored, shape, element: layout.dtype().size() }
    }

    fn spill(&self) -> Result<Arc<Scratch>> {
        let failed = |error| self.input.cannot_read("its Fortran-order array", error);
        let scratch = Scratch::new().map_err(failed)?;
        self.reorder(TILE_BYTES, |offset, run| scratch.write(offset, run).map_err(failed))?;
        Ok(Arc::new(scratch))
    }

    /// Gives `put` every byte of the C-order array once, as runs with their offsets.
    fn reorder(
        &self,
        tile_bytes: usize,
        mut put: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let tile = tile_shape(&self.shape, tile_bytes / self.element);
        let grid: Vec<_> = self.shape.iter().zip(&tile).map(|(n, t)| n.div_ceil(*t)).collect();
        let mut stored = Vec::new();
        let mut ordered = Vec::new();
        for mut number in 0..grid.iter().product() {
            let mut axes = Vec::new();
            for ((&len, &step), &tiles) in self.shape.iter().zip(&tile).zip(&grid) {
                let start = number % tiles * step;
                axes.push(Axis { len, start, extent: step.min(len - start) });
                number /= tiles;
            }
            let extents: Vec<_> = axes.iter().map(|axis| axis.extent).collect();
            stored.resize(extents.iter().product::<usize>() * self.element, 0);
            ordered.resize(stored.len(), 0);

            let (run, starts) = runs(axes.iter(), self.element);
            for (start, run) in starts.into_iter().zip(stored.chunks_mut(run)) {
                self.stored.read(start, run)?;
            }
            match self.element {
                1 => transpose::<1>(&extents, &stored, &mut ordered),
                2 => transpose::<2>(&extents, &stored, &mut ordered),
                4 => transpose::<4>(&extents, &stored, &mut ordered),
                8 => transpose::<8>(&extents, &stored, &mut ordered),
                _ => transpose::<16>(&extents, &stored, &mut ordered),
            }
            let (run, starts) = runs(axes.iter().rev(), self.element);
            for (start, run) in starts.into_iter().zip(ordered.chunks(run)) {
                put(start, run)?;
            }
        }
        Ok(())
    }
}

/// A tile's share of an axis of `len` elements.
struct Axis {
    len: usize,
    start: usize,
    extent: usize,
}

/// A tile of at most `elements`, grown from both ends of the shape so that it lies in long runs in
/// both orders.
fn tile_shape(shape: &[usize], elements: usize) -> Vec<usize> {
    let mut tile = vec![1; shape.len()];
    for from_front in [true, false].into_iter().cycle() {
        let mut unfinished = (0..shape.len()).filter(|&axis| tile[axis] < shape[axis]);
        let axis = if from_front { unfinished.next() } else { unfinished.next_back() };
        match axis {
            Some(axis) if tile.iter().product::<usize>() * 2 <= elements => {
                tile[axis] = shape[axis].min(tile[axis] * 2);
            }
            _ => break,
        }
    }
    tile
}

/// The length and the offsets, in bytes, of a tile's contiguous runs. `axes` has the fastest first.
fn runs<'a>(axes: impl Iterator<Item = &'a Axis>, element: usize) -> (usize, Vec<usize>) {
    let mut run = element;
    let mut stride = element;
    let mut starts = vec![0];
    for axis in axes {
        let mut steps = axis.extent;
        if run == stride {
            run *= axis.extent;
            steps = 1;
        }
        let moved = |step| starts.iter().map(move |start| start + step * stride);
        starts = (axis.start..axis.start + steps).flat_map(moved).collect();
        stride *= axis.len;
    }
    (run, starts)
}

/// Copies an array of `N`-byte elements from Fortran order to C order.
fn transpose<const N: usize>(shape: &[usize], from: &[u8], to: &mut [u8]) {
    /// Rows written together, which share the cache lines that they read.
    const ROWS: usize = 8;
    let from = from.as_chunks::<N>().0;
    let to = to.as_chunks_mut::<N>().0;
    let [first, middle @ .., last] = shape else {
        return to.copy_from_slice(from);
    };
    let record = to.len() / first;
    let column = to.len() / last;
    for (group, records) in to.chunks_mut(ROWS * record).enumerate() {
        for line in 0..record / last {
            // The line's number counts the middle axes in C order; `stored` counts them in reverse.
            let reverse = |(rest, sum), axis| (rest / axis, sum * axis + rest % axis);
            let (_, stored) = middle.iter().copied().rev().fold((line, 0), reverse);
            let start = group * ROWS + stored * first;
            let rows = records.len() / record;
            for x in 0..*last {
                for (row, value) in from[start + x * column..][..rows].iter().enumerate() {
                    records[row * record + line * last + x] = *value;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use pinflow::DType;

    use super::*;
    use crate::payload::Plain;
    use crate::pool::Pool;

    #[test]
    fn every_tiling_gives_c_order() {
        for shape in [&[7, 5][..], &[2, 61], &[19, 3, 5], &[3, 4, 1, 5, 6], &[2, 3, 2, 3, 2]] {
            let layout = Layout::new(DType::U16, shape).unwrap();
            // Each stored element holds its own position in C order.
            let c_index = |stored: usize| {
                shape.iter().fold((stored, 0), |(rest, c), n| (rest / n, c * n + rest % n)).1 as u16
            };
            let stored: Vec<_> = (0..layout.len()).flat_map(|i| c_index(i).to_le_bytes()).collect();
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(file.path(), stored).unwrap();
            let input = Input::open(file.path(), &Pool::new(None)).unwrap();
            let stored = Box::new(Plain { input: input.clone(), offset: 0 });
            let array = Reordered::new(&input, 0, &layout, stored);
            let expected: Vec<_> = (0..layout.len() as u16).flat_map(u16::to_le_bytes).collect();
            for tile_bytes in [2, 16, 50, 200, 4096] {
                let mut ordered = vec![0xff; layout.bytes()];
                let put = |offset: usize, run: &[u8]| {
                    ordered[offset..][..run.len()].copy_from_slice(run);
                    Ok(())
                };
                array.reorder(tile_bytes, put).unwrap();
                assert_eq!(ordered, expected, "{layout} in tiles of {tile_bytes} bytes");
            }
        }
    }
}
