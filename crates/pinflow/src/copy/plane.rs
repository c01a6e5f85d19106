//! Moves a two-dimensional piece of a strided array to or from contiguous rows.
//!
//! Long contiguous rows go straight to the mover. Anything else is rearranged in a tile that stays
//! in the first-level cache, so the mover still converts and stores whole runs.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::mover::Mover;
use super::store::{Aligned, LINE, prefetch};
use super::strides::Axis;
use super::transpose::square;

/// The size of a tile in bytes.
const TILE: usize = 16 << 10;
/// Contiguous rows of at least this many bytes skip the tile.
const LONG_ROW: usize = 256;
/// An inner loop of fewer steps than this is mostly overhead.
const SHORT_LOOP: usize = 8;
/// How many steps of the outer loop ahead a tile prefetches.
const AHEAD: isize = 16;

/// Which side of a [`Plane`] is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    /// From strided memory to dense.
    Pack,
    /// From dense memory to strided.
    Unpack,
}

impl Direction {
    /// The element sizes of the strided and of the dense side.
    pub fn sizes(self, mover: &Mover) -> (usize, usize) {
        self.order(mover.src_size, mover.dst_size)
    }

    /// Turns (strided, dense) into (source, destination), and back.
    fn order<T>(self, strided: T, dense: T) -> (T, T) {
        if self == Self::Pack { (strided, dense) } else { (dense, strided) }
    }
}

/// `rows` x `columns` elements, at `strided` with the axes' strides and at `dense` in contiguous
/// rows that are `pitch` bytes apart. It is not empty.
#[derive(Clone, Copy)]
pub(super) struct Plane {
    pub strided: *mut u8,
    pub rows: Axis,
    pub columns: Axis,
    pub dense: *mut u8,
    pub pitch: usize,
}

impl Plane {
    /// # Safety
    /// Each side holds elements of the size that `mover` has for it. The side read is readable,
    /// and the side written is the caller's alone.
    pub unsafe fn transfer(self, mover: &Mover, direction: Direction) {
        let (size, dense_size) = direction.sizes(mover);
        let Self { rows, columns, .. } = self;
        if columns.stride == size as isize && (columns.len * size >= LONG_ROW || rows.len == 1) {
            // SAFETY: the rows are contiguous on both sides, and the caller vouches for them.
            return unsafe { self.move_rows(mover, direction) };
        }
        let mut tile = MaybeUninit::<Aligned<TILE>>::uninit();
        let tile = tile.as_mut_ptr().cast::<u8>();
        let least_height = if self.is_transposed() { rows.len.min(2 * LINE / size) } else { 1 };
        let width = columns.len.min(TILE / size / least_height);
        let height = TILE / size / width;
        for row in (0..rows.len).step_by(height) {
            for column in (0..columns.len).step_by(width) {
                let rows = Axis { len: height.min(rows.len - row), ..rows };
                let columns = Axis { len: width.min(columns.len - column), ..columns };
                let offset = row as isize * rows.stride + column as isize * columns.stride;
                let (strided, pitch) = (self.strided.wrapping_offset(offset), columns.len * size);
                let scattered = Plane { strided, rows, columns, dense: tile, pitch };
                let packed = Plane {
                    strided: tile,
                    rows: Axis { stride: pitch as isize, ..rows },
                    columns: Axis { stride: size as isize, ..columns },
                    dense: self.dense.wrapping_add(row * self.pitch + column * dense_size),
                    pitch: self.pitch,
                };
                // SAFETY: both planes pair the tile with a part of this one, and the first step
                // writes all of the tile that the second reads.
                unsafe {
                    if direction == Direction::Pack {
                        scattered.rearrange(size, direction);
                        packed.move_rows(mover, direction);
                    } else {
                        packed.move_rows(&mover.cached(), direction);
                        scattered.rearrange(size, direction);
                    }
                }
            }
        }
    }

    fn is_transposed(&self) -> bool {
        self.rows.len > 1 && self.rows.stride.unsigned_abs() < self.columns.stride.unsigned_abs()
    }

    /// # Safety
    /// As for `transfer`, and the strided side's rows are contiguous.
    unsafe fn move_rows(self, mover: &Mover, direction: Direction) {
        let (size, dense_size) = direction.sizes(mover);
        let (rows, len) = (self.rows, self.columns.len);
        let joined = rows.stride == (len * size) as isize && self.pitch == len * dense_size;
        let (count, len) = if joined { (1, rows.len * len) } else { (rows.len, len) };
        let row = |i: usize| {
            let strided = self.strided.wrapping_offset(i as isize * rows.stride);
            let (src, dst) = direction.order(strided, self.dense.wrapping_add(i * self.pitch));
            (src.cast_const(), dst)
        };
        // SAFETY: these are the plane's rows, which the caller vouches for.
        unsafe { mover.runs(count, len, &row) }
    }

    /// Copies elements of `size` bytes as they are.
    ///
    /// # Safety
    /// As for `transfer`, with elements of `size` on both sides.
    unsafe fn rearrange(self, size: usize, direction: Direction) {
        let rows = Loop::new(self.rows, self.pitch, direction);
        let columns = Loop::new(self.columns, size, direction);
        let down = (self.is_transposed() || columns.len < SHORT_LOOP) && rows.len >= SHORT_LOOP;
        let (outer, inner) = if down { (columns, rows) } else { (rows, columns) };
        let ahead = if down { self.columns } else { self.rows }.stride.wrapping_mul(AHEAD);
        let (src, dst) = direction.order(self.strided, self.dense);
        let copy = match size {
            1 => copy_grid::<u8, 16>,
            2 => copy_grid::<u16, 8>,
            4 => copy_grid::<u32, 4>,
            8 => copy_grid::<u64, 2>,
            _ => copy_grid::<u128, 1>,
        };
        // SAFETY: the two loops visit the plane's elements, which the caller vouches for.
        unsafe { copy(src, dst, outer, inner, (direction, ahead)) }
    }
}

/// A number of steps, with their strides in the source and in the destination.
#[derive(Clone, Copy)]
struct Loop {
    len: usize,
    src: isize,
    dst: isize,
}

impl Loop {
    fn new(axis: Axis, dense_stride: usize, direction: Direction) -> Self {
        let (src, dst) = direction.order(axis.stride, dense_stride as isize);
        Self { len: axis.len, src, dst }
    }
}

/// Copies a grid of `T`, of which `N` make a vector, prefetching `ahead` bytes on along the
/// strided side.
///
/// # Safety
/// Every address that the loops visit is valid for an unaligned `T`, and the sides are disjoint.
unsafe fn copy_grid<T, const N: usize>(
    src: *const u8,
    dst: *mut u8,
    outer: Loop,
    inner: Loop,
    (direction, ahead): (Direction, isize),
) {
    let size = size_of::<T>() as isize;
    let at = |i: usize, j: usize| {
        let (i, j) = (i as isize, j as isize);
        let src = src.wrapping_offset(i * outer.src + j * inner.src);
        (src, dst.wrapping_offset(i * outer.dst + j * inner.dst))
    };
    // A true transpose is contiguous along one loop in the source, and along the other in the
    // destination. It goes by squares, and leaves only its edges to the plain loop.
    let apart = if (inner.src, outer.dst) == (size, size) {
        Some((outer.src, inner.dst))
    } else {
        ((outer.src, inner.dst) == (size, size)).then_some((inner.src, outer.dst))
    };
    for i in 0..outer.len {
        let (src, dst) = at(i, 0);
        let next = direction.order(src, dst).0.wrapping_offset(ahead);
        for line in 0..3 {
            prefetch(next.wrapping_add(line * LINE));
        }
        let mut done = 0;
        if let Some((from, to)) = apart.filter(|_| i < outer.len / N * N) {
            done = inner.len / N * N;
            for j in 0..if i % N == 0 { done / N } else { 0 } {
                let (src, dst) = at(i, j * N);
                // SAFETY: the square lies within the grid.
                unsafe { square::<N>(src, from, dst, to) };
            }
        }
        let ((src, dst), len) = (at(i, done), inner.len - done);
        // SAFETY: each arm is the rest of the inner loop. Constant strides let it vectorise.
        unsafe {
            match (inner.src, inner.dst) {
                steps if steps == (size, size) => {
                    dst.copy_from_nonoverlapping(src, len * size_of::<T>());
                }
                steps if steps == (-size, size) => copy_line::<T>(src, -size, dst, size, len),
                steps if steps == (0, size) => copy_line::<T>(src, 0, dst, size, len),
                (from, to) => copy_line::<T>(src, from, dst, to, len),
            }
        }
    }
}

/// # Safety
/// As for `copy_grid`.
#[inline(always)]
unsafe fn copy_line<T>(src: *const u8, from: isize, dst: *mut u8, to: isize, len: usize) {
    for i in 0..len as isize {
        // SAFETY: the caller vouches for both addresses.
        unsafe {
            let value = src.offset(i * from).cast::<T>().read_unaligned();
            dst.offset(i * to).cast::<T>().write_unaligned(value);
        }
    }
}
