//! What a job writes to: borrowed memory or a sink.
//!
//! Borrowed memory is no [`Sink`], because safe code could then drain one range from two threads.
//! Only the engine writes to it, and keeps its threads' ranges apart.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;

use super::mover::Mover;
use super::plane::Direction;
use super::source::{check_range, check_size};
use super::store::Fence;
use super::{Drain, Hints, Sink, Store, ViewMut};
use crate::{DType, Element, Layout, Result};

/// Where a download or a pipeline puts its results. It is made, by `into`, from `&mut [T]`,
/// `&mut [T; N]`, `&mut Vec<T>` (which keeps its length), a [`ViewMut`] or any [`Sink`].
pub struct Destination<'a>(Target<'a>);

enum Target<'a> {
    Memory(ViewMut<'a>),
    Sink(Box<dyn Sink + 'a>),
}

impl Destination<'_> {
    /// The shape and the element type.
    pub fn layout(&self) -> Layout {
        match &self.0 {
            Target::Memory(view) => view.layout(),
            Target::Sink(sink) => sink.layout(),
        }
    }

    pub(crate) fn hints(&self) -> Hints {
        match &self.0 {
            Target::Memory(view) => view.strided_memory().hints(),
            Target::Sink(sink) => sink.hints(),
        }
    }

    /// The first byte, if this is natively encoded memory in C order without gaps.
    pub(crate) fn contiguous(&self) -> Option<NonNull<u8>> {
        let Target::Memory(view) = &self.0 else { return None };
        let strided = view.strided_memory();
        let (start, bytes) = strided.run_at(0)?;
        NonNull::new(start).filter(|_| bytes == strided.layout().bytes())
    }

    /// Writes `src`, which is exactly the elements `range` as `dtype`. What the call stored is
    /// ordered before this thread's later stores.
    ///
    /// # Safety
    /// Nothing else may access the elements `range` during the call.
    pub(crate) unsafe fn drain_exact(
        &self,
        range: Range<usize>,
        src: &[u8],
        dtype: DType,
        store: Store,
    ) -> Result<()> {
        check_size(src, range.len(), dtype)?;
        let strided = match &self.0 {
            Target::Memory(view) => view.strided_memory(),
            Target::Sink(sink) => return Drain::new(src, dtype, store).take_range(&**sink, range),
        };
        check_range(&range, strided.layout().len())?;
        let mover = Mover::new(dtype.into(), strided.encoding(), store)?;
        let _fence = Fence(store);
        // SAFETY: the view may write its elements, of which no two overlap, and the caller keeps
        // others away from `range`. `src` holds that many elements, and is only read.
        unsafe { strided.transfer(range, src.as_ptr().cast_mut(), &mover, Direction::Unpack) };
        Ok(())
    }
}

impl<'a> From<ViewMut<'a>> for Destination<'a> {
    fn from(view: ViewMut<'a>) -> Self {
        Self(Target::Memory(view))
    }
}

impl<'a, T: Element> From<&'a mut [T]> for Destination<'a> {
    fn from(values: &'a mut [T]) -> Self {
        ViewMut::new(values).into()
    }
}

impl<'a, T: Element, const N: usize> From<&'a mut [T; N]> for Destination<'a> {
    fn from(values: &'a mut [T; N]) -> Self {
        ViewMut::new(values).into()
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for Destination<'a> {
    fn from(values: &'a mut Vec<T>) -> Self {
        ViewMut::new(values).into()
    }
}

impl<'a, S: Sink + 'a> From<S> for Destination<'a> {
    fn from(sink: S) -> Self {
        Self(Target::Sink(Box::new(sink)))
    }
}

impl fmt::Debug for Destination<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Destination({})", self.layout())
    }
}
