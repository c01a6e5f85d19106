//! The host's side of a transfer, with its lifetime erased.
//!
//! This is the one place where a borrow is handed to other threads. Whoever makes a [`HostEnd`]
//! keeps the source or destination alive until every transfer that got it has been released.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::NonNull;

use crate::copy::{Store, fill_exact};
use crate::report::trace::Activity;
use crate::report::{Direction, Stage};
use crate::sync::catching;
use crate::{DType, Destination, Hints, Result, Source};

thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is inside a source or sink, and so holds staging memory.
pub(crate) fn in_callback() -> bool {
    IN_CALLBACK.get()
}

#[derive(Clone, Copy)]
enum Target {
    Source(NonNull<dyn Source>),
    Destination(NonNull<Destination<'static>>),
}

#[derive(Clone, Copy)]
pub(crate) struct HostEnd {
    target: Target,
    pub(super) dtype: DType,
    pub(super) len: usize,
    pub(crate) hints: Hints,
}

// SAFETY: sources and destinations are `Sync`, and only shared references to them are made.
unsafe impl Send for HostEnd {}
// SAFETY: as above.
unsafe impl Sync for HostEnd {}

impl HostEnd {
    /// # Safety
    /// `source` stays where it is, unchanged, while the result is used, and until every transfer
    /// that is given it has been released.
    pub(crate) unsafe fn source(source: &dyn Source) -> Self {
        let layout = source.layout();
        // SAFETY: only the lifetime changes, for which the caller vouches.
        let erased = unsafe { std::mem::transmute::<&dyn Source, &'static dyn Source>(source) };
        let target = Target::Source(erased.into());
        Self { target, dtype: layout.dtype(), len: layout.len(), hints: source.hints() }
    }

    /// # Safety
    /// As for `source`. Also, transfers that run at the same time get disjoint ranges.
    pub(crate) unsafe fn destination(destination: &Destination<'_>) -> Self {
        let (layout, hints) = (destination.layout(), destination.hints());
        let target = Target::Destination(NonNull::from(destination).cast());
        Self { target, dtype: layout.dtype(), len: layout.len(), hints }
    }

    /// How many elements it has.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn direction(&self) -> Direction {
        match self.target {
            Target::Source(_) => Direction::Up,
            Target::Destination(_) => Direction::Down,
        }
    }

    pub(super) fn stage(&self) -> Stage {
        match self.direction() {
            _ if self.hints.is_in_memory() => Stage::CpuCopy,
            Direction::Up => Stage::Source,
            Direction::Down => Stage::Sink,
        }
    }

    pub(super) fn activity(&self) -> Activity {
        match self.direction() {
            Direction::Up if self.hints.is_in_memory() => Activity::Fill,
            Direction::Up => Activity::Read,
            Direction::Down => Activity::Drain,
        }
    }

    /// The contiguous run of host memory that begins with element `first`, if there is one.
    pub(super) fn memory(&self, first: usize) -> Option<NonNull<[u8]>> {
        // SAFETY: the target is alive, as the constructor's caller promised, and `first` is in it.
        unsafe {
            match self.target {
                Target::Source(source) => source.as_ref().memory(first).map(NonNull::from),
                Target::Destination(destination) => {
                    let size = self.dtype.size();
                    let start = destination.as_ref().contiguous()?.add(first * size);
                    Some(NonNull::slice_from_raw_parts(start, (self.len - first) * size))
                }
            }
        }
    }

    /// Fills `window` from the elements `range`, or drains it into them. A panic becomes an error.
    ///
    /// # Safety
    /// `window` is the address of room for that many initialised elements of `dtype`, which nothing else is using.
    pub(super) unsafe fn exchange(
        &self,
        range: Range<usize>,
        window: usize,
        dtype: DType,
        store: Store,
    ) -> Result<()> {
        let window =
            std::ptr::slice_from_raw_parts_mut(window as *mut u8, range.len() * dtype.size());
        let what = if self.direction() == Direction::Up { "the source" } else { "the sink" };
        let outer = IN_CALLBACK.replace(true);
        // SAFETY: the callers of this and of the constructor vouch for the window and the target.
        let result = catching(what, || unsafe {
            match self.target {
                Target::Source(source) => {
                    fill_exact(source.as_ref(), range, &mut *window, dtype, store)
                }
                Target::Destination(destination) => {
                    destination.as_ref().drain_exact(range, &*window, dtype, store)
                }
            }
        });
        IN_CALLBACK.set(outer);
        result
    }
}
