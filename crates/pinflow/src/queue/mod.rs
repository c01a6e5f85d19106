//! Queues, and `submit`: the only way to an array's native pointer.
//!
//! `submit` orders the queue behind the arrays' earlier uses, runs the caller's closure, and then
//! records an event, even after an error or a panic. pinflow does not see the caller's kernels, so
//! that event is what tells when they have finished with the arrays.
#![allow(unsafe_code)]

mod access;
mod event;
mod kernel;
mod stream;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use access::DeclaredUse;
pub(crate) use access::ValidityTracker;
pub use access::{Access, DevicePtr, Use};
pub use event::Event;
pub use kernel::{Arg, Kernel};
pub use stream::{Region, Stream};

use crate::backend::{QueueHandle, QueueKind, RawQueue, omits};
use crate::memory::{Fence, Mode};
use crate::report::trace::Activity;
use crate::{Array, Device, Error, ErrorKind, Result};

/// Work that runs on a device in order: a CUDA stream, an OpenCL queue, or on `host` a thread.
///
/// Clones are the same queue. Dropping the last does not wait, and queued work still runs.
#[derive(Clone)]
pub struct Queue {
    handle: Arc<QueueHandle>,
    device: Device,
}

impl Device {
    /// Creates a queue. It runs independently of all others.
    pub fn queue(&self) -> Result<Queue> {
        Ok(self.wrap_queue(QueueHandle::new(self.driver())?))
    }

    /// Like [`queue`](Self::queue), but on CUDA a blocking stream, as `cudaStreamCreate` makes:
    /// it waits for earlier work on the default stream, and later work there waits for it.
    pub fn blocking_queue(&self) -> Result<Queue> {
        Ok(self.wrap_queue(QueueHandle::create(self.driver(), QueueKind::Blocking, true)?))
    }

    /// A queue for pinflow's own short work. It has profiling only if a trace is running, because
    /// profiling adds microseconds to each command on NVIDIA's OpenCL.
    pub(crate) fn untimed_queue(&self) -> Result<Queue> {
        Ok(self.wrap_queue(self.engine().untimed_queue()?))
    }

    /// Wraps the caller's CUDA stream or in-order OpenCL queue. pinflow never destroys it.
    ///
    /// # Safety
    /// `queue` is a `CUstream` (null for the default stream) or a `cl_command_queue` of this
    /// device, and outlives the result and its clones.
    pub unsafe fn borrow_queue(&self, queue: *mut c_void) -> Result<Queue> {
        // SAFETY: the caller's promise is passed on.
        Ok(self
            .wrap_queue(unsafe { QueueHandle::borrow(self.driver(), RawQueue(queue as usize)) }?))
    }

    fn wrap_queue(&self, handle: impl Into<Arc<QueueHandle>>) -> Queue {
        Queue { handle: handle.into(), device: self.clone() }
    }

    /// Sets every byte of a new array to zero. Nothing else may be using the array.
    pub(crate) fn clear(&self, array: &Array) -> Result<()> {
        // A reused block may still be busy, and that must not hold up the shared queue.
        array.wait()?;
        let queue = self.wrap_queue(self.clearing_queue()?);
        queue.submit(Use::internal(array, Mode::Overwrite), |stream, all| stream.zero(all))
    }
}

impl Queue {
    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Calls `enqueue` with the native queue and the arrays' native pointers, so that it can enqueue
    /// work on them. That work follows the arrays' earlier uses, and their later uses follow it.
    ///
    /// `access` is one [`Use`], or a tuple, array or vector of them, and `enqueue` gets
    /// [`DevicePtr`]s in the same shape. The call blocks only while a transfer of one of the arrays
    /// is still being staged. If `enqueue` fails or panics, the arrays that it was to write are
    /// poisoned until they are overwritten.
    ///
    /// ```
    /// # let gpu = pinflow::Device::best()?;
    /// let queue = gpu.queue()?;
    /// let x = gpu.upload(&[1u8, 2, 3])?;
    /// let mut y = gpu.buffer::<u8>(3)?;
    /// queue.submit((x.read(), y.overwrite()), |stream, (x, y)| {
    ///     // Launch any kernel on `stream.native()`, with `x.native()` and `y.native()`.
    ///     stream.copy(x, y, pinflow::Region::new(3))
    /// })?;
    /// assert_eq!(y.to_vec()?, [1, 2, 3]);
    /// # Ok::<(), pinflow::Error>(())
    /// ```
    pub fn submit<A: Access, R>(
        &self,
        access: A,
        enqueue: impl for<'s> FnOnce(&'s Stream<'s>, A::Pointers<'s>) -> Result<R>,
    ) -> Result<R> {
        let mut uses = access::List(SmallVec::new());
        access.list(&mut uses);
        self.order_after(&uses.0)?;
        let mut open = OpenSubmission { queue: self, uses: &uses.0, closed: false };
        let stream = Stream { queue: self };
        let pointers = access.pointers(&mut access::Grant { stream: &stream, uses: &uses.0 });
        let begun =
            uses.0.iter().try_for_each(|DeclaredUse { mode, elements, tracker, .. }| {
                tracker.map_or(Ok(()), |tracker| tracker.begin(self, elements.clone(), *mode))
            });
        let tracer = &self.device.engine().tracer;
        let span = tracer.begin_span(&self.handle);
        let result = begun.and_then(|()| enqueue(&stream, pointers));
        tracer.on_device(span, &self.handle, Activity::Kernel, 0);
        let closed = open.close(result.as_ref().err().cloned());
        result.and_then(|value| closed.map(|()| value))
    }

    /// Copies one array to another of the same type and length, on the device.
    pub fn copy(&self, from: &Array, to: &mut Array) -> Result<()> {
        if from.len() != to.len() || from.layout().dtype() != to.layout().dtype() {
            let message = format!("cannot copy {} to {}", from.layout(), to.layout());
            return Err(Error::invalid(message));
        }
        self.submit((from.read(), to.overwrite()), |stream, (from, to)| {
            stream.copy(from, to, Region::new(from.len()))
        })
    }

    /// Waits until all work in the queue is done.
    pub fn wait(&self) -> Result<()> {
        self.device.engine().wait_done(&self.mark()?, None).map(drop)
    }

    /// Whether all work in the queue is done, including other code's. It does not wait.
    pub fn is_idle(&self) -> Result<bool> {
        self.handle.check()?;
        // SAFETY: the queue is live.
        self.device.driver().call(|backend| unsafe { backend.is_idle(self.handle.raw()) })
    }

    /// A fence behind all work so far.
    pub(crate) fn mark(&self) -> Result<Fence> {
        self.handle.check()?;
        Ok(Fence::settled(Some(self.handle.mark()?), None))
    }

    pub(crate) fn handle(&self) -> &QueueHandle {
        &self.handle
    }

    fn order_after(&self, uses: &[DeclaredUse<'_>]) -> Result<()> {
        self.handle.check()?;
        uses.iter()
            .try_for_each(|declared| self.device.check_owns(declared.array.device(), "array"))?;
        for DeclaredUse { mode, elements, tracker, .. } in uses {
            tracker.map_or(Ok(()), |tracker| tracker.prepare(elements.clone(), *mode))?;
        }
        for DeclaredUse { array, mode, .. } in uses {
            for earlier in array.block().dependencies(*mode) {
                if !omits!(self.device.driver(), Staging) {
                    self.device.engine().wait_settled(&earlier.fence);
                }
                self.device.driver().check()?;
                earlier.check()?;
                earlier.fence.event().map_or(Ok(()), |event| self.handle.wait_for(event))?;
            }
        }
        Ok(())
    }
}

/// A submission whose closure is running. It is a local of `submit`, so its `drop` always runs.
struct OpenSubmission<'a> {
    queue: &'a Queue,
    uses: &'a [DeclaredUse<'a>],
    closed: bool,
}

impl OpenSubmission<'_> {
    fn close(&mut self, failure: Option<Error>) -> Result<()> {
        self.closed = true;
        self.queue.device.driver().check_process()?;
        if self.uses.is_empty() {
            return Ok(());
        }
        let event = self.queue.handle.mark();
        let fence = Fence::settled(event.clone().ok(), event.clone().err().or(failure));
        for DeclaredUse { array, mode, elements, tracker, .. } in self.uses {
            let Some(tracker) = tracker else {
                array.block().record(*mode, fence.clone());
                continue;
            };
            array.block().record(*mode, Fence::settled(event.clone().ok(), event.clone().err()));
            tracker.end(elements.clone(), *mode, fence.error());
        }
        event.map(drop)
    }
}

impl Drop for OpenSubmission<'_> {
    fn drop(&mut self) {
        if !self.closed {
            let panicked = Error::new(ErrorKind::Callback, "the submitted closure panicked");
            drop(self.close(Some(panicked)));
        }
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue({:#x} on {})", self.handle.raw().0, self.device.info().id())
    }
}
