//! Queues, and `submit`: the only way to an array's native pointer.
//!
//! `submit` orders the queue behind the arrays' earlier uses, runs the caller's closure, and then
//! records an event, on error and unwinding too. That event is how an array learns when a kernel
//! that pinflow never saw is done with it.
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
pub(crate) use access::Keeper;
pub use access::{Access, DevicePtr, Use};
pub use event::Event;
pub use kernel::{Arg, Kernel};
pub use stream::{Region, Stream};

use crate::backend::{QueueHandle, RawQueue, omits};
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
    /// A new queue, which orders itself against no other.
    pub fn queue(&self) -> Result<Queue> {
        Ok(Queue { handle: Arc::new(QueueHandle::new(self.driver())?), device: self.clone() })
    }

    /// A queue for short work of our own. It keeps time only for a trace that is already running,
    /// since that adds microseconds to each command on NVIDIA's OpenCL.
    pub(crate) fn untimed_queue(&self) -> Result<Queue> {
        let handle = self.engine().untimed_queue()?;
        Ok(Queue { handle: Arc::new(handle), device: self.clone() })
    }

    /// Wraps the caller's CUDA stream or in-order OpenCL queue, which it never destroys.
    ///
    /// # Safety
    /// `queue` is a `CUstream` (null for the default stream) or a `cl_command_queue` of this
    /// device, and outlives the result and its clones.
    pub unsafe fn borrow_queue(&self, queue: *mut c_void) -> Result<Queue> {
        // SAFETY: the caller's promise is passed on.
        let handle = unsafe { QueueHandle::borrow(self.driver(), RawQueue(queue as usize)) }?;
        Ok(Queue { handle: Arc::new(handle), device: self.clone() })
    }

    /// Sets every byte of a new array to zero. The caller has the array to itself.
    pub(crate) fn clear(&self, array: &Array) -> Result<()> {
        // A reused block may still be busy, and that must not hold up the shared queue.
        array.wait()?;
        let queue = Queue { handle: self.clearing_queue()?, device: self.clone() };
        queue.submit(Use::upkeep(array, Mode::Overwrite), |stream, all| stream.zero(all))
    }
}

impl Queue {
    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Runs `enqueue` with the native queue and the arrays' native pointers, to put work on them
    /// into that queue. The work follows the arrays' earlier uses, and their later uses follow it.
    ///
    /// `access` is one [`Use`], or a tuple, array or vector of them, and `enqueue` gets
    /// [`DevicePtr`]s in the same shape. It blocks only while a transfer of one of the arrays is
    /// still being staged. If `enqueue` fails or panics, the arrays that it was to write are
    /// invalid until they are overwritten.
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
        let mut open = Open { queue: self, uses: &uses.0, closed: false };
        let stream = Stream::new(self);
        let pointers = access.pointers(&mut access::Grant { stream: &stream, uses: &uses.0 });
        let begun = uses.0.iter().try_for_each(|declared| {
            declared
                .keeper
                .map_or(Ok(()), |k| k.begin(self, declared.elements.clone(), declared.mode))
        });
        let tracer = &self.device.engine().tracer;
        let lap = tracer.lap(&self.handle);
        let result = begun.and_then(|()| enqueue(&stream, pointers));
        tracer.on_device(lap, &self.handle, Activity::Kernel, 0);
        let closed = open.close(result.as_ref().err().cloned());
        result.and_then(|value| closed.map(|()| value))
    }

    /// Copies one array to another of the same type and length, on the device.
    pub fn copy(&self, from: &Array, to: &mut Array) -> Result<()> {
        let (len, dtype) = (from.len(), from.layout().dtype());
        if (len, dtype) != (to.len(), to.layout().dtype()) {
            return Err(Error::invalid(format!(
                "cannot copy {} to {}",
                from.layout(),
                to.layout()
            )));
        }
        self.submit((from.read(), to.overwrite()), |stream, (from, to)| {
            stream.copy(from, to, Region::new(len))
        })
    }

    /// Waits until all work in the queue is done.
    pub fn wait(&self) -> Result<()> {
        self.device.engine().wait_done(&self.mark()?, None).map(drop)
    }

    /// Whether all work in the queue is done, other code's too. It does not wait.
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
        for DeclaredUse { mode, elements, keeper, .. } in uses {
            keeper.map_or(Ok(()), |keeper| keeper.prepare(elements.clone(), *mode))?;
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

/// A submission whose closure is running. It lives in `submit`'s frame, where nobody can forget it.
struct Open<'a> {
    queue: &'a Queue,
    uses: &'a [DeclaredUse<'a>],
    closed: bool,
}

impl Open<'_> {
    fn close(&mut self, failure: Option<Error>) -> Result<()> {
        self.closed = true;
        self.queue.device.driver().check_process()?;
        if self.uses.is_empty() {
            return Ok(());
        }
        let event = self.queue.handle.mark();
        let fence = Fence::settled(event.clone().ok(), event.clone().err().or(failure));
        for DeclaredUse { array, mode, elements, keeper } in self.uses {
            let Some(keeper) = keeper else {
                array.block().record(*mode, fence.clone());
                continue;
            };
            array.block().record(*mode, Fence::settled(event.clone().ok(), event.clone().err()));
            keeper.end(elements.clone(), *mode, fence.error());
        }
        event.map(drop)
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        if !self.closed {
            drop(
                self.close(Some(Error::new(ErrorKind::Callback, "the submitted closure panicked"))),
            );
        }
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue({:#x} on {})", self.handle.raw().0, self.device.info().id())
    }
}
