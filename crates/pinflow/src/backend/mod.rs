//! The interface between pinflow and the drivers.
//!
//! A backend only executes. Validation, ordering, pooling and policy live once, above it: callers
//! never pass an empty or out-of-range copy, and release each handle exactly once.
//!
//! Every method may be called from any thread, and leaves that thread's driver state as it was.
//! None panics. An error of kind [`DeviceLost`](crate::ErrorKind::DeviceLost) means that the device
//! is gone for good; after any other, the call had no effect.
#![allow(unsafe_code)]

mod command;
pub(crate) mod cuda;
mod driver;
pub(crate) mod host;
mod images;
mod info;
mod kernel;
mod launch;
pub(crate) mod opencl;
mod sharing;
#[cfg(any(test, feature = "sim"))]
pub mod sim;
mod table;
#[cfg(test)]
mod testing;

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::NonNull;
use std::time::Duration;

pub(crate) use command::{Command, Place};
pub(crate) use driver::{Driver, Event, QueueHandle, SCHEDULE_LOCKED, omits};
pub(crate) use images::{Imaging, Stack};
pub use info::{Api, DeviceInfo};
pub use kernel::{Grid, HostArgs, KernelSource};
pub(crate) use kernel::{RawArg, RawKernel};
pub use sharing::Placement;
pub(crate) use sharing::{Alignment, HostMemory, MapAccess, Offer, RawShared, Sharing};

use crate::{Error, ErrorKind, Result};

/// Device memory: a `CUdeviceptr`, a `cl_mem`, or on `host` an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawMemory(pub usize);

/// An in-order queue: a `CUstream` or a `cl_command_queue`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawQueue(pub usize);

/// A recorded point in a queue: a `CUevent` or a `cl_event`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawEvent(pub usize);

impl RawMemory {
    pub(crate) fn ptr(self) -> *mut c_void {
        self.0 as _
    }

    pub(crate) fn at(self, offset: usize) -> Place {
        Place { memory: self, offset }
    }
}

impl RawQueue {
    pub(crate) fn ptr(self) -> *mut c_void {
        self.0 as _
    }
}

impl RawEvent {
    pub(crate) fn ptr(self) -> *mut c_void {
        self.0 as _
    }
}

/// How a queue relates to the device's other queues.
#[derive(Clone, Copy)]
pub(crate) enum QueueKind {
    Independent,
    /// For short kernels, which run before the waiting blocks of other queues.
    Urgent,
    /// Ordered with CUDA's default stream, in both directions.
    Blocking,
}

/// Page-locked host memory that a driver allocated.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RawPinned {
    /// Its first byte, aligned to at least 64.
    pub ptr: NonNull<u8>,
    /// Whatever else the backend needs to free it.
    pub handle: usize,
}

/// What a driver does for one device.
///
/// Unless a method says more, its safety condition is that the handles are live and this backend's.
pub(crate) trait Backend: Sharing + Send + Sync + 'static {
    /// What the device is and can do.
    fn info(&self) -> &DeviceInfo;

    /// The `CUcontext` or `cl_context`; zero where there is none.
    fn native_context(&self) -> usize;

    /// Device memory of unspecified, but initialised, content. No room is `OutOfMemory`.
    fn alloc(&self, bytes: usize) -> Result<RawMemory>;

    /// Frees memory from `alloc` or [`Imaging::alloc_images`] that no queued work uses.
    unsafe fn free(&self, memory: RawMemory) -> Result<()>;

    /// Checks, as far as the driver can tell, that a caller's memory is this device's and holds `bytes`.
    unsafe fn check_memory(&self, memory: RawMemory, bytes: usize) -> Result<()>;

    /// Whether kernels may read and write a caller's memory as numbers of `size` bytes. A copy
    /// accepts any alignment, and on OpenCL any access flags, but a kernel does not.
    unsafe fn suits_kernels(&self, memory: RawMemory, size: usize) -> Result<bool> {
        Ok(memory.0.is_multiple_of(size))
    }

    /// Cached, page-locked host memory that takes no device memory. A backend that pins new pages of
    /// its own first gives them to `fault_in`, which is faster than the driver's one thread.
    ///
    /// Called only where [`DeviceInfo::can_register`] does not hold.
    fn alloc_pinned(&self, _bytes: usize, _fault_in: fn(&mut [u8])) -> Result<RawPinned> {
        Err(cannot(self.info(), "allocate pinned memory"))
    }

    /// Frees memory from `alloc_pinned` that no queued work uses.
    unsafe fn free_pinned(&self, _: RawPinned) -> Result<()> {
        Ok(())
    }

    /// Page-locks existing memory, which stays allocated until `unregister`.
    ///
    /// Called only where [`DeviceInfo::can_register`] holds.
    unsafe fn register(&self, _: NonNull<u8>, _bytes: usize, _read_only: bool) -> Result<()> {
        Err(cannot(self.info(), "pin existing host memory"))
    }

    /// Undoes the `register` that began at `ptr`, once no queued work uses the memory.
    unsafe fn unregister(&self, _ptr: NonNull<u8>) -> Result<()> {
        Ok(())
    }

    /// The addresses of the one page-locked allocation or registration that holds `address`,
    /// whoever made it. One copy may use any part of it directly.
    fn pinned_extent(&self, address: usize) -> Option<Range<usize>>;

    /// The address by which kernels read the pinned host memory at `address`, if they can. OpenCL
    /// lets no kernel read a buffer that the host has mapped.
    fn pinned_for_kernels(&self, address: usize) -> Option<RawMemory> {
        matches!(self.info().api, Api::Host | Api::Sim).then_some(RawMemory(address))
    }

    /// A queue that orders itself against no other. Only a `timed` one takes timed events.
    fn create_queue(&self, timed: bool) -> Result<RawQueue>;

    /// Like `create_queue`. Only CUDA tells the kinds apart.
    fn create_queue_of(&self, _: QueueKind, timed: bool) -> Result<RawQueue> {
        self.create_queue(timed)
    }

    /// Releases a queue from `create_queue`. Work already in it still runs.
    unsafe fn destroy_queue(&self, queue: RawQueue) -> Result<()>;

    /// Checks that a caller's queue is this device's, in-order, and not capturing a graph right now.
    unsafe fn check_queue(&self, queue: RawQueue) -> Result<()>;

    /// Enqueues `command` without waiting for it.
    ///
    /// Host memory stays valid, and free of conflicting access, until the command is known to be
    /// complete. If that memory is pageable, the call may block.
    unsafe fn enqueue(&self, queue: RawQueue, command: Command) -> Result<()>;

    /// Like `enqueue`, and gives the command's own event where that serves better than a `record`.
    ///
    /// NVIDIA's OpenCL completes a marker only once no kernel is running, in whichever queue.
    unsafe fn enqueue_with_event(
        &self,
        queue: RawQueue,
        command: Command,
    ) -> Result<Option<RawEvent>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.enqueue(queue, command) }.map(|()| None)
    }

    /// Waits until everything in `queue` is complete and visible to the host.
    unsafe fn finish(&self, queue: RawQueue) -> Result<()>;

    /// Waits for every queue of the context, other libraries' too, where the driver can.
    fn finish_all(&self) -> Result<()> {
        Err(cannot(self.info(), "wait for all of its queues at once"))
    }

    /// An event behind the work so far in every queue of the context, where the driver has one.
    fn record_all(&self) -> Result<Option<RawEvent>> {
        Ok(None)
    }

    /// Whether everything in `queue` is complete, without blocking.
    unsafe fn is_idle(&self, queue: RawQueue) -> Result<bool> {
        // SAFETY: the caller vouches for the queue, and the event is used only here.
        unsafe {
            let event = self.record(queue, false)?;
            let idle = self.query(event);
            self.release_event(event);
            idle
        }
    }

    /// Calls `work` once, in a mode in which its driver calls invalidate no graph capture.
    fn beside_captures(&self, work: &mut dyn FnMut()) {
        work();
    }

    /// Runs `command` and waits for it, by the driver's quickest way for small pageable copies.
    unsafe fn execute(&self, queue: RawQueue, command: Command) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            self.enqueue(queue, command)?;
            self.finish(queue)
        }
    }

    /// An event that completes after everything now in `queue`, foreign work included. The queue
    /// is flushed, so the event completes with no further call, and any queue may wait on it.
    unsafe fn record(&self, queue: RawQueue, timed: bool) -> Result<RawEvent>;

    /// Checks a caller's event as far as the driver can tell, and flushes its queue as `record` does.
    unsafe fn admit_event(&self, _event: RawEvent) -> Result<()> {
        Ok(())
    }

    /// Holds back later work in `queue` until `event` completes. The event may be released at once.
    unsafe fn enqueue_wait(&self, queue: RawQueue, event: RawEvent) -> Result<()>;

    /// Whether `event` is complete, without blocking. After `true`, the host sees the work's effects.
    unsafe fn query(&self, event: RawEvent) -> Result<bool>;

    /// The device time between two timed events that are complete; zero if `to` came first.
    unsafe fn elapsed(&self, from: RawEvent, to: RawEvent) -> Result<Duration>;

    /// Releases an event from `record`, complete or not.
    unsafe fn release_event(&self, event: RawEvent);

    /// Compiles or loads the form of `source` that suits this device.
    fn build(&self, source: &KernelSource) -> Result<Box<dyn RawKernel>>;

    /// Present where the driver has images.
    fn imaging(&self) -> Option<&dyn Imaging> {
        None
    }
}

fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, message.into())
}

fn cannot(device: &DeviceInfo, action: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{} cannot {action}", device.id()))
}
