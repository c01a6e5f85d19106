//! [`Backend`] over one device of an OpenCL context.

use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use super::api::*;
use super::context::Context;
use super::copy;
use super::import::Import;
use super::kernel::Programs;
use super::pinned::PinnedBuffers;
use super::status::failed_command;
use crate::backend::{Backend, Command, Imaging, Offer, RawEvent, RawKernel, RawMemory};
use crate::backend::{RawPinned, RawQueue};
use crate::{Bytes, DeviceInfo, Error, ErrorKind, KernelSource, Result};

pub(super) struct OpenClDevice {
    pinned: PinnedBuffers,
    pub programs: Programs,
    pub import: Option<Import>,
    pub offers: Vec<Offer>,
    /// Declared last, so that it is released after what was made in it.
    pub context: Arc<Context>,
}

impl OpenClDevice {
    pub fn new(context: Context) -> Result<Self> {
        let context = Arc::new(context);
        let pinned = PinnedBuffers::new(context.clone())?;
        let import = Import::find(&context);
        let offers = super::sharing::offers(&context, import.is_some());
        Ok(Self { pinned, import, offers, programs: Programs::new(context.clone()), context })
    }

    /// Some drivers accept any size for a buffer, and fail at its first use.
    pub fn check_size(&self, bytes: usize) -> Result<()> {
        let info = self.info();
        let size = Bytes(bytes);
        if bytes > info.max_allocation {
            let limit = Bytes(info.max_allocation);
            let message = format!(
                "could not allocate {size} on {info}, which allows {limit} in one buffer. Work in smaller pieces."
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        Ok(())
    }

    pub fn create_buffer(&self, flags: cl_bitfield, bytes: usize) -> Result<RawMemory> {
        let cl = &self.context;
        let info = self.info();
        let size = Bytes(bytes);
        self.check_size(bytes)?;
        let host = null_mut();
        // SAFETY: the context is live, and no host memory is passed.
        let buffer = unsafe {
            create!(cl, clCreateBuffer(cl.ptr(), flags, bytes, host), "allocate {size} on {info}")?
        };
        Ok(RawMemory(buffer as usize))
    }

    /// Starts the work of `queue`, and gives up `event`, which is a part of it, if that fails.
    unsafe fn flush(&self, queue: RawQueue, event: cl_event) -> Result<RawEvent> {
        // SAFETY: the caller's queue is live, and nothing else knows its event.
        unsafe {
            let event = Owned::new(event, self.context.clReleaseEvent);
            call!(self.context, clFlush(queue.ptr()), "start queued work")?;
            Ok(RawEvent(event.keep()))
        }
    }
}

impl Backend for OpenClDevice {
    fn info(&self) -> &DeviceInfo {
        &self.context.properties.info
    }

    fn native_context(&self) -> usize {
        self.context.ptr() as usize
    }

    fn alloc(&self, bytes: usize) -> Result<RawMemory> {
        self.create_buffer(CL_MEM_READ_WRITE, bytes)
    }

    unsafe fn free(&self, memory: RawMemory) -> Result<()> {
        // SAFETY: this gives up our one reference.
        unsafe { call!(self.context, clReleaseMemObject(memory.ptr()), "free device memory") }
    }

    unsafe fn check_memory(&self, memory: RawMemory, bytes: usize) -> Result<()> {
        let cl = &self.context;
        let memory = memory.ptr();
        if memory.is_null() {
            return Err(Error::invalid("the cl_mem is null"));
        }
        // SAFETY: the object is live.
        let (kind, owner, size) = unsafe {
            (
                read!(cl, clGetMemObjectInfo(memory), CL_MEM_TYPE as cl_uint)?,
                read!(cl, clGetMemObjectInfo(memory), CL_MEM_CONTEXT as cl_context)?,
                read!(cl, clGetMemObjectInfo(memory), CL_MEM_SIZE as usize)?,
            )
        };
        let problem = if kind != CL_MEM_OBJECT_BUFFER {
            "is not a buffer".into()
        } else if owner != cl.ptr() {
            format!("belongs to another context than that of {}. Borrow its context.", self.info())
        } else if size < bytes {
            format!("holds {size} bytes, not {bytes}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("the cl_mem {memory:p} {problem}")))
    }

    unsafe fn suits_kernels(&self, memory: RawMemory, _size: usize) -> Result<bool> {
        let cl = &self.context;
        let memory = memory.ptr();
        // SAFETY: the object is live.
        let flags = unsafe { read!(cl, clGetMemObjectInfo(memory), CL_MEM_FLAGS as cl_bitfield) }?;
        Ok(flags & (CL_MEM_READ_ONLY | CL_MEM_WRITE_ONLY) == 0)
    }

    fn alloc_pinned(&self, bytes: usize, fault_in: fn(&mut [u8])) -> Result<RawPinned> {
        self.pinned.alloc(bytes, fault_in)
    }

    unsafe fn free_pinned(&self, pinned: RawPinned) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.pinned.free(pinned) }
    }

    fn pinned_extent(&self, address: usize) -> Option<Range<usize>> {
        self.pinned.extent(address)
    }

    fn create_queue(&self, timed: bool) -> Result<RawQueue> {
        let options = if timed { CL_QUEUE_PROFILING_ENABLE } else { 0 };
        Ok(RawQueue(self.context.create_queue(options)?.keep()))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> Result<()> {
        // SAFETY: this gives up our one reference, and the driver lets queued work finish.
        unsafe { call!(self.context, clReleaseCommandQueue(queue.ptr()), "release a queue") }
    }

    unsafe fn check_queue(&self, queue: RawQueue) -> Result<()> {
        let cl = &self.context;
        let queue = queue.ptr();
        if queue.is_null() {
            return Err(Error::invalid("the cl_command_queue is null"));
        }
        // SAFETY: the queue is live.
        let (owner, device, options) = unsafe {
            (
                read!(cl, clGetCommandQueueInfo(queue), CL_QUEUE_CONTEXT as cl_context)?,
                read!(cl, clGetCommandQueueInfo(queue), CL_QUEUE_DEVICE as cl_device_id)?,
                read!(cl, clGetCommandQueueInfo(queue), CL_QUEUE_PROPERTIES as cl_bitfield)?,
            )
        };
        let problem = if (owner, device) != (cl.ptr(), cl.device()) {
            format!(
                "belongs to another context or device than {}. Borrow the queue's own.",
                self.info()
            )
        } else if options & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
            "runs out of order. Create it without CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE.".into()
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("queue {queue:p} {problem}")))
    }

    unsafe fn enqueue(&self, queue: RawQueue, command: Command) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let result = copy::enqueue(&self.context, queue.ptr(), command, false, null_mut());
            match (result, &self.import) {
                (Err(refusal), Some(import)) => import.run_as_kernel(queue, command, refusal),
                (result, _) => result,
            }
        }
    }

    unsafe fn enqueue_with_event(
        &self,
        queue: RawQueue,
        command: Command,
    ) -> Result<Option<RawEvent>> {
        let mut event = null_mut();
        // SAFETY: the caller's promise is passed on, and nothing else knows the new event.
        unsafe {
            // The driver may refuse the command on imported memory. `enqueue` then uses a kernel.
            if self.import.is_some() {
                return self.enqueue(queue, command).map(|()| None);
            }
            copy::enqueue(&self.context, queue.ptr(), command, false, &mut event)?;
            // The command is in the queue now, so a failure is left for `record` to report.
            Ok(self.flush(queue, event).ok())
        }
    }

    unsafe fn finish(&self, queue: RawQueue) -> Result<()> {
        // SAFETY: the queue is live.
        unsafe { call!(self.context, clFinish(queue.ptr()), "wait for a queue") }
    }

    unsafe fn execute(&self, queue: RawQueue, command: Command) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            // A blocking write is slower, and may return before the data is on the device.
            let blocking = matches!(command, Command::Download { .. });
            let result = copy::enqueue(&self.context, queue.ptr(), command, blocking, null_mut());
            // After a failure, this tells if the device is lost.
            if result.is_err() || !blocking {
                self.finish(queue)?;
            }
            result
        }
    }

    unsafe fn record(&self, queue: RawQueue, _timed: bool) -> Result<RawEvent> {
        let cl = &self.context;
        let raw = queue.ptr();
        let mut event = null_mut();
        // SAFETY: the queue is live, and nothing else knows the new event.
        unsafe {
            call!(cl, clEnqueueMarkerWithWaitList(raw, 0, null(), &mut event), "record an event")?;
            self.flush(queue, event)
        }
    }

    unsafe fn admit_event(&self, event: RawEvent) -> Result<()> {
        let cl = &self.context;
        let event = event.ptr();
        // SAFETY: the event is live.
        let (owner, queue, status) = unsafe {
            (
                read!(cl, clGetEventInfo(event), CL_EVENT_CONTEXT as cl_context)?,
                read!(cl, clGetEventInfo(event), CL_EVENT_COMMAND_QUEUE as cl_command_queue)?,
                read!(cl, clGetEventInfo(event), CL_EVENT_COMMAND_EXECUTION_STATUS as cl_int)?,
            )
        };
        let problem = match status {
            _ if owner != cl.ptr() => {
                format!("belongs to another context than that of {}", self.info())
            }
            ..=-1 => format!("stands for work that failed, with status {status}"),
            1.. if !queue.is_null() => {
                // SAFETY: a queue lives until its commands are complete. A user event has none.
                return unsafe { call!(cl, clFlush(queue), "start queued work") };
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("event {event:p} {problem}")))
    }

    unsafe fn enqueue_wait(&self, queue: RawQueue, event: RawEvent) -> Result<()> {
        // SAFETY: both handles are live, and `record` flushed the event's queue.
        unsafe {
            call!(
                self.context,
                clEnqueueBarrierWithWaitList(queue.ptr(), 1, &event.ptr(), null_mut()),
                "order a queue after an event"
            )
        }
    }

    unsafe fn query(&self, event: RawEvent) -> Result<bool> {
        let cl = &self.context;
        let event = event.ptr();
        // SAFETY: the event is live.
        unsafe {
            match read!(cl, clGetEventInfo(event), CL_EVENT_COMMAND_EXECUTION_STATUS as cl_int)? {
                // Only a wait makes the work's effects visible. It returns at once.
                CL_COMPLETE => {
                    call!(cl, clWaitForEvents(1, &event), "finish queued work").map(|()| true)
                }
                1.. => Ok(false),
                status => Err(failed_command(status)),
            }
        }
    }

    unsafe fn elapsed(&self, from: RawEvent, to: RawEvent) -> Result<Duration> {
        let cl = &self.context;
        // SAFETY: both events are live.
        let end = |event: RawEvent| unsafe {
            read!(cl, clGetEventProfilingInfo(event.ptr()), CL_PROFILING_COMMAND_END as u64)
        };
        Ok(Duration::from_nanos(end(to)?.saturating_sub(end(from)?)))
    }

    unsafe fn release_event(&self, event: RawEvent) {
        // SAFETY: this gives up our one reference. The driver keeps its own while it needs one.
        unsafe { raw!(self.context, clReleaseEvent(event.ptr())) };
    }

    fn imaging(&self) -> Option<&dyn Imaging> {
        Some(&*self.context)
    }

    fn build(&self, source: &KernelSource) -> Result<Box<dyn RawKernel>> {
        Ok(Box::new(self.programs.kernel(source)?))
    }
}
