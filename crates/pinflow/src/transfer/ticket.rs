//! One transfer, as its caller and the workers share it.
//!
//! Two things end, each once. The *fence* settles when the last device work is in a queue. The
//! transfer is *released* when neither workers nor device will touch its host end again.

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use super::channel::Port;
use super::{Direction, HostEnd};
use crate::backend::{Command, Place};
use crate::memory::{Block, Fence, Lease, Mode, abandon};
use crate::sync::{contain, lock};
use crate::{Error, ErrorKind, Layout, Result};

/// What to move.
pub(crate) struct Request<'a> {
    pub end: HostEnd,
    /// The elements of `end` to move.
    pub range: Range<usize>,
    pub block: &'a Block,
    /// The array that `block` holds.
    pub layout: &'a Layout,
    /// Where in that array the elements begin.
    pub first: usize,
    /// Kept until the transfer is released, or for ever if a lost device may still hold `end`.
    pub keep: Option<Arc<dyn Any + Send + Sync>>,
}

impl Request<'_> {
    /// Checks the types and the range.
    pub(super) fn span(&self) -> Result<Span> {
        debug_assert!(self.range.end <= self.end.len);
        let (host, device) = (self.end.dtype, self.layout.dtype());
        match self.end.direction() {
            Direction::Up => host.check_conversion(device)?,
            Direction::Down => device.check_conversion(host)?,
        }
        let (count, first) = (self.range.len(), self.first);
        if first.checked_add(count).is_none_or(|end| end > self.layout.len()) {
            let message = format!(
                "{count} elements from position {first} run past the end of a {} array",
                self.layout
            );
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        let place = Place { memory: self.block.memory(), offset: first * device.size() };
        Ok(Span { end: self.end, range: self.range.clone(), place, dtype: device })
    }

    pub(super) fn mode(&self) -> Mode {
        match self.end.direction() {
            Direction::Down => Mode::Read,
            Direction::Up if self.range.len() == self.layout.len() => Mode::Overwrite,
            Direction::Up => Mode::Write,
        }
    }
}

/// Elements of a host end, and where they lie on the device.
pub(super) struct Span {
    pub end: HostEnd,
    pub range: Range<usize>,
    place: Place,
    /// The element type on the device.
    pub dtype: crate::DType,
}

impl Span {
    pub(super) fn bytes(&self, part: &Range<usize>) -> usize {
        part.len() * self.dtype.size()
    }

    /// The host's memory for the whole span, if it is one run that needs no conversion.
    pub(super) fn as_is(&self) -> Option<NonNull<u8>> {
        let run = self.end.memory(self.range.start).filter(|_| self.dtype == self.end.dtype)?;
        (run.len() >= self.bytes(&self.range)).then_some(run.cast())
    }

    /// How many bytes of a source make up `part`.
    pub(super) fn bytes_read(&self, part: &Range<usize>) -> usize {
        if self.end.direction() == Direction::Up { part.len() * self.end.dtype.size() } else { 0 }
    }

    pub(super) fn place(&self, part: &Range<usize>) -> Place {
        let offset = self.place.offset + self.bytes(&(self.range.start..part.start));
        Place { offset, ..self.place }
    }

    /// The copy between `part` on the device and the bytes at `host`.
    pub(super) fn command(&self, part: &Range<usize>, host: *mut u8) -> Command {
        let (place, bytes) = (self.place(part), self.bytes(part));
        match self.end.direction() {
            Direction::Up => Command::Upload { from: host, to: place, bytes },
            Direction::Down => Command::Download { from: place, to: host, bytes },
        }
    }
}

pub(crate) struct Transfer {
    pub(super) span: Span,
    pub(super) port: Arc<Port>,
    pub(super) fence: Fence,
    error: OnceLock<Error>,
    released: AtomicBool,
    attached: Mutex<Attached>,
}

#[derive(Default)]
struct Attached {
    keep: Option<Arc<dyn Any + Send + Sync>>,
    /// One for each run that is copied directly.
    leases: Vec<Lease>,
    waker: Option<Waker>,
}

impl Transfer {
    pub(super) fn new(
        request: Request<'_>,
        span: Span,
        port: &Arc<Port>,
        leases: Vec<Lease>,
    ) -> Arc<Self> {
        Arc::new(Self {
            span,
            port: port.clone(),
            fence: Fence::unsubmitted(port.job.id()),
            error: OnceLock::new(),
            released: AtomicBool::new(false),
            attached: Mutex::new(Attached { keep: request.keep, leases, waker: None }),
        })
    }

    pub(crate) fn fence(&self) -> &Fence {
        &self.fence
    }

    /// Stops the transfer. The first error is the one that counts.
    pub(super) fn fail(&self, error: Error) {
        drop(self.error.set(error));
    }

    pub(crate) fn error(&self) -> Option<&Error> {
        self.error.get()
    }

    /// The error so far. Final once the transfer is released.
    pub(crate) fn result(&self) -> Result<()> {
        self.error().map_or(Ok(()), |error| Err(error.clone()))
    }

    pub(crate) fn is_released(&self) -> bool {
        self.released.load(Acquire)
    }

    /// Has `waker` woken at the release. Check `is_released` afterwards.
    pub(crate) fn wake_on_release(&self, waker: &Waker) {
        let replaced = lock(&self.attached).waker.replace(waker.clone());
        drop(replaced);
    }

    /// Leaks what keeps the host end alive, because a lost device may still hold it. Returns its size.
    pub(super) fn strand(&self) -> usize {
        let keep = lock(&self.attached).keep.take();
        let bytes = self.span.bytes(&self.span.range).max(self.port.kept_bytes);
        keep.map(abandon).map_or(0, |()| bytes)
    }

    /// Runs a destructor of the user's, so no lock may be held.
    pub(super) fn release(&self) {
        lock(&self.attached).leases.clear();
        let keep = lock(&self.attached).keep.take();
        contain(|| drop(keep));
        self.released.store(true, Release);
    }

    /// Runs the user's waker, after the release.
    pub(super) fn wake(&self) {
        let waker = lock(&self.attached).waker.take();
        contain(|| waker.into_iter().for_each(Waker::wake));
    }
}
