//! A shared array as a vector. New elements are written on the host, and move when they are needed.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use bytemuck::Pod;

use super::Shared;
use crate::memory::Mode;
use crate::platform::PAGE;
use crate::{Error, ErrorKind, Result};

/// Growing and shrinking. After an error the array is as it was.
impl<T: Pod> Shared<T> {
    /// How many elements it can hold without moving.
    pub fn capacity(&self) -> usize {
        self.storage.capacity() / Self::stored(1)
    }

    /// Makes room for `additional` more elements, doubling it if it has to move and memory allows.
    pub fn reserve(&mut self, additional: usize) -> Result<()> {
        let needed = self.len().saturating_add(additional);
        let capacity = self.capacity();
        if needed <= capacity {
            return Ok(());
        }
        if !self.may_move {
            let message = format!(
                "a shared array with a lasting address cannot grow to {needed} elements, past its \
                 capacity of {capacity}. Give it a larger capacity at the start"
            );
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        let doubled = capacity.saturating_mul(2).max(PAGE / size_of::<T>());
        let mut slack = doubled.saturating_sub(needed);
        loop {
            // With no slack at all, each later push would move the whole array again.
            match self.storage.grow(Self::stored(needed + slack)) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && slack > 0 => slack /= 2,
                grown => return grown,
            }
        }
    }

    /// Appends one element.
    pub fn push(&mut self, value: T) -> Result<()> {
        self.extend_from_slice(&[value])
    }

    /// Appends a copy of `values`.
    pub fn extend_from_slice(&mut self, values: &[T]) -> Result<()> {
        let room = self.append(values.len())?.as_mut_ptr().cast::<T>();
        // SAFETY: the room is as long as `values`, and borrowed mutably.
        unsafe { room.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        Ok(())
    }

    /// Appends all that `values` yields.
    pub fn extend(&mut self, values: impl IntoIterator<Item = T>) -> Result<()> {
        let mut values = values.into_iter().fuse();
        let len = self.len();
        self.reserve(values.size_hint().0)?;
        // The iterator may panic, so it never runs while there are elements without a value.
        let mut batch = Vec::new();
        loop {
            batch.clear();
            batch.extend(values.by_ref().take(PAGE));
            if batch.is_empty() {
                return Ok(());
            }
            self.extend_from_slice(&batch).inspect_err(|_| self.truncate(len))?;
        }
    }

    /// Makes it `len` elements long, appending copies of `value` if it is shorter.
    pub fn resize(&mut self, len: usize, value: T) -> Result<()> {
        self.truncate(len);
        self.append(len - self.len())?.fill(MaybeUninit::new(value));
        Ok(())
    }

    /// Drops the elements from position `len` on, and keeps their room.
    pub fn truncate(&mut self, len: usize) {
        // A shorter layout always fits.
        drop(self.storage.set_len(Self::stored(len.min(self.len()))));
    }

    /// `count` new elements, which the caller writes at once.
    fn append(&mut self, count: usize) -> Result<&mut [MaybeUninit<T>]> {
        self.reserve(count)?;
        let len = self.len();
        self.storage.set_len(Self::stored(len + count))?;
        let lent = self.storage.lend(self.resolve(len..), Mode::Overwrite);
        let (first, _) = lent.inspect_err(|_| self.truncate(len))?;
        // SAFETY: the storage has lent these elements for writing, while `self` is borrowed.
        Ok(unsafe { NonNull::slice_from_raw_parts(first.cast(), count).as_mut() })
    }
}
