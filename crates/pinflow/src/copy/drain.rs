//! The cursor that a sink reads through.
//!
//! A sink may look at what it took at once, so no streaming store is left unfenced by a call.

use std::fmt;
use std::ops::Range;

use super::mover::Mover;
use super::store::Fence;
use super::{Encoding, Sink, Store, scratch};
use crate::{DType, Element, Error, Result};

/// Below this many bytes, a fence costs more than streaming stores save.
const WORTH_A_FENCE: usize = 32 << 10;

/// Where a [`Sink`] gets its elements: a read-only cursor, usually over pinned memory.
///
/// It converts to whatever is asked for, by the rules of [`Fill`](crate::Fill).
pub struct Drain<'a> {
    rest: &'a [u8],
    dtype: DType,
    store: Store,
}

impl<'a> Drain<'a> {
    /// A cursor at the start of `src`.
    pub(crate) fn new(src: &'a [u8], dtype: DType, store: Store) -> Self {
        Self { rest: src, dtype, store }
    }

    /// The type that elements are converted from.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements not yet taken.
    pub fn remaining(&self) -> usize {
        self.rest.len() / self.dtype.size()
    }

    /// Fills `out` with the next elements.
    pub fn take<T: Element>(&mut self, out: &mut [T]) -> Result<()> {
        self.take_bytes(bytemuck::cast_slice_mut(out), T::DTYPE)
    }

    /// Fills `out`, which needs no alignment, with the next elements in `encoding`.
    pub fn take_bytes(&mut self, out: &mut [u8], encoding: impl Into<Encoding>) -> Result<()> {
        let encoding = encoding.into();
        let (src, rest) = self.split(encoding.count(out)?)?;
        let store = if out.len() < WORTH_A_FENCE { Store::Cached } else { self.store };
        let _fence = Fence(store);
        Mover::new(self.dtype.into(), encoding, store)?.copy(src, out);
        self.rest = rest;
        Ok(())
    }

    /// Hands the next `count` elements to `write`, typically for a positioned write to a file.
    ///
    /// `write(offset, bytes)` gets them in `encoding`, beginning `offset` bytes into the run. It
    /// may be called several times, in order, each time with whole elements. Nothing is copied
    /// unless it needs converting.
    pub fn write(
        &mut self,
        encoding: impl Into<Encoding>,
        count: usize,
        mut write: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.write_dyn(encoding.into(), count, &mut write)
    }

    fn write_dyn(
        &mut self,
        encoding: Encoding,
        count: usize,
        write: &mut dyn FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (src, rest) = self.split(count)?;
        let mover = Mover::new(self.dtype.into(), encoding, Store::Cached)?.cached();
        let (stored, size) = (encoding.dtype().size(), self.dtype.size());
        if count == 0 {
            return Ok(());
        } else if mover.is_plain() {
            write(0, src)?;
        } else {
            scratch::with(|buffer| {
                let step = buffer.len() / stored;
                src.chunks(step * size).enumerate().try_for_each(|(i, src)| {
                    let buffer = &mut buffer[..src.len() / size * stored];
                    mover.copy(src, buffer);
                    write(i * step * stored, buffer)
                })
            })?;
        }
        self.rest = rest;
        Ok(())
    }

    /// Has `sink` take `range`, and checks that it took neither more nor less.
    pub(super) fn take_range(&mut self, sink: &dyn Sink, range: Range<usize>) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let before = self.remaining();
        sink.drain_range(range.clone(), self)?;
        match before.saturating_sub(self.remaining()) {
            taken if taken == range.len() => Ok(()),
            taken => Err(Error::invalid(format!(
                "a sink took {taken} elements when given the {} of {range:?}",
                range.len()
            ))),
        }
    }

    /// The next `count` elements, and those after them.
    fn split(&self, count: usize) -> Result<(&'a [u8], &'a [u8])> {
        let left = self.remaining();
        if count > left {
            return Err(Error::invalid(format!(
                "a sink asked for {count} elements where only {left} are left"
            )));
        }
        Ok(self.rest.split_at(count * self.dtype.size()))
    }
}

impl fmt::Debug for Drain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Drain({} {} to go)", self.remaining(), self.dtype)
    }
}
