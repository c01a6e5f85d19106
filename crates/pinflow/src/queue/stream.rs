//! What the closure of a submission can put into its queue.

use std::ffi::c_void;
use std::fmt;

use super::{DevicePtr, Queue};
use crate::backend::{Command, Place};
use crate::{Error, ErrorKind, Result};

/// A queue, during one [submission](Queue::submit).
pub struct Stream<'s> {
    pub(super) queue: &'s Queue,
}

/// Which elements a [copy on the device](Stream::copy) moves: one run, or evenly spaced rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Region {
    len: usize,
    rows: usize,
    from: RowStarts,
    to: RowStarts,
}

/// Where a region's rows begin in one array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct RowStarts {
    first: usize,
    pitch: usize,
}

impl Region {
    /// The first `len` elements of one array, to the start of the other.
    pub fn new(len: usize) -> Self {
        let starts = RowStarts { first: 0, pitch: len };
        Self { len, rows: 1, from: starts, to: starts }
    }

    /// Starts reading at element `first`.
    pub fn from(mut self, first: usize) -> Self {
        self.from.first = first;
        self
    }

    /// Starts writing at element `first`.
    pub fn to(mut self, first: usize) -> Self {
        self.to.first = first;
        self
    }

    /// Copies `rows` runs instead of one. A pitch is the distance between their starts, in elements.
    pub fn rows(mut self, rows: usize, from_pitch: usize, to_pitch: usize) -> Self {
        self.from.pitch = from_pitch;
        self.to.pitch = to_pitch;
        Self { rows, ..self }
    }

    /// Where the rows begin in `array`. Fails unless they all lie in the range that was submitted.
    fn place(&self, RowStarts { first, pitch }: RowStarts, array: DevicePtr<'_>) -> Result<Place> {
        let Self { len, rows, .. } = *self;
        if pitch < len {
            let message = format!("rows of {len} elements overlap at a pitch of {pitch}");
            return Err(Error::invalid(message));
        }
        let end = pitch.checked_mul(rows - 1).and_then(|n| n.checked_add(first)?.checked_add(len));
        let range = array.range();
        if first < range.start || end.is_none_or(|end| end > range.end) {
            let message = format!(
                "{rows} x {len} elements from position {first} leave the range {range:?} that was \
                 submitted of a {} array",
                array.layout
            );
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        Ok(array.place(first))
    }
}

impl Stream<'_> {
    /// The `CUstream` or `cl_command_queue` to launch on.
    pub fn native(&self) -> *mut c_void {
        self.queue.handle.raw().ptr()
    }

    /// Copies `region` from one array to another of the same element type.
    ///
    /// If one array holds structs, the region counts structs. The other may hold their bytes.
    pub fn copy(&self, from: DevicePtr<'_>, to: DevicePtr<'_>, region: Region) -> Result<()> {
        self.check(from, false)?;
        self.check(to, true)?;
        if from.images {
            return Err(Error::invalid("only a kernel can read a stack of images"));
        }
        let item_bytes = from.item_bytes.max(to.item_bytes);
        let items_differ = ![1, item_bytes].contains(&from.item_bytes.min(to.item_bytes));
        if from.layout.dtype() != to.layout.dtype() || items_differ {
            return Err(Error::invalid(format!("cannot copy {} to {}", from.layout, to.layout)));
        }
        if region.len == 0 || region.rows == 0 {
            return Ok(());
        }
        if from.memory == to.memory {
            return Err(Error::invalid("cannot copy within one array"));
        }
        let from = region.place(region.from, DevicePtr { item_bytes, ..from })?;
        let to = region.place(region.to, DevicePtr { item_bytes, ..to })?;
        let rows = region.rows;
        let bytes = region.len * item_bytes;
        self.enqueue(if rows == 1 || [region.from.pitch, region.to.pitch] == [region.len; 2] {
            Command::Copy { from, to, bytes: bytes * rows }
        } else {
            let from_pitch = region.from.pitch * item_bytes;
            let to_pitch = region.to.pitch * item_bytes;
            Command::CopyRows { from, from_pitch, to, to_pitch, bytes, rows }
        })
    }

    /// Sets every byte of an array, or of the [range](DevicePtr::range) that was submitted, to zero.
    pub fn zero(&self, array: DevicePtr<'_>) -> Result<()> {
        self.check(array, true)?;
        match array.range().len() * array.item_bytes {
            0 => Ok(()),
            bytes => self.enqueue(Command::Zero { to: array.place(array.range().start), bytes }),
        }
    }

    /// Fails unless `array` belongs to this submission, and was submitted for writing if need be.
    pub(super) fn check(&self, array: DevicePtr<'_>, writing: bool) -> Result<()> {
        if !std::ptr::addr_eq(array.stream, self) {
            return Err(Error::invalid("the array was given to another submission than this one"));
        }
        if writing && !array.writable {
            return Err(Error::invalid("the array was submitted for reading only"));
        }
        Ok(())
    }

    fn enqueue(&self, command: Command) -> Result<()> {
        let queue = self.queue.handle.raw();
        // SAFETY: the command lies inside arrays that this submission orders and keeps.
        self.queue.device.driver().call(|backend| unsafe { backend.enqueue(queue, command) })
    }
}

impl fmt::Debug for Stream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(self.queue).finish()
    }
}
