//! Rust's borrow rules at run time: many readers or one writer, and an error instead of a wait.
//!
//! A borrow keeps the value alive and may end on any thread, so it can last from one C call to
//! another, and the handle may be destroyed meanwhile.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::status::{Failure, PINFLOW_BUSY, Result};

pub(crate) struct Guarded<T>(Arc<Cell<T>>);

struct Cell<T> {
    name: &'static str,
    /// The number of readers, or a `Writer`.
    holders: AtomicIsize,
    value: UnsafeCell<T>,
}

/// Who has a value to themselves.
#[derive(Clone, Copy)]
#[repr(isize)]
pub(crate) enum Writer {
    Call = -1,
    Submission = -2,
    HostView = -3,
}

pub(crate) struct Reading<T>(Arc<Cell<T>>);
pub(crate) struct Writing<T>(Arc<Cell<T>>);

impl<T> Guarded<T> {
    /// C may move the value to another thread, and read it from several. `name` is for messages.
    pub(crate) fn new(name: &'static str, value: T) -> Self {
        Self(Arc::new(Cell { name, holders: AtomicIsize::new(0), value: value.into() }))
    }

    pub(crate) fn read(&self) -> Result<Reading<T>>
    where
        T: Sync,
    {
        let joined = self.0.holders.fetch_update(Acquire, Relaxed, |n| (n >= 0).then_some(n + 1));
        joined.map(|_| Reading(self.0.clone())).map_err(|holders| self.busy(holders))
    }

    pub(crate) fn write(&self, writer: Writer) -> Result<Writing<T>> {
        let taken = self.0.holders.compare_exchange(0, writer as isize, Acquire, Relaxed);
        taken.map(|_| Writing(self.0.clone())).map_err(|holders| self.busy(holders))
    }

    fn busy(&self, holders: isize) -> Failure {
        let state = match holders {
            n if n == Writer::HostView as isize => "has a host view. End that view first",
            n if n == Writer::Submission as isize => {
                "is listed for writing by a submission that is still open. List it once, and end \
                 that submission first"
            }
            1.. => "is being read by a submission that is still open, or by another thread's call",
            _ => "is in use by a call that has not returned",
        };
        Failure::new(PINFLOW_BUSY, format!("the {} {state}", self.0.name))
    }
}

impl<T> Deref for Reading<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: there is no writer while a reader lives.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> Deref for Writing<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this is the only borrow.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Writing<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only borrow.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Reading<T> {
    fn drop(&mut self) {
        self.0.holders.fetch_sub(1, Release);
    }
}

impl<T> Drop for Writing<T> {
    fn drop(&mut self) {
        self.0.holders.store(0, Release);
    }
}
