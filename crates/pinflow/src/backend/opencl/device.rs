//! [`Backend`] over one device of an OpenCL context.

use std::ops::Range;
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use super::api::*;
use super::context::Context;
use super::copy;
use super::import::Import;
use super::kernel::Programs;
use super::pinned::PinnedBuffers;
use super::status::{call, create, failed_command, read};
use crate::backend::{
    Backend, Command, Imaging, MapAccess, Mapping, Offer, Place, RawEvent, RawKernel, RawMemory,
    RawPinned, RawQueue, Sharing,
};
use crate::{Bytes, DeviceInfo, Error, ErrorKind, KernelSource, Result};

pub(super) struct OpenClDevice {
    pub context: Arc<Context>,
    pinned: PinnedBuffers,
    pub programs: Programs,
    pub import: Option<Import>,
    pub offers: Vec<Offer>,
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
        let (info, size) = (self.info(), Bytes(bytes));
        if bytes > info.max_allocation {
            let limit = Bytes(info.max_allocation);
            let message = format!(
                "could not allocate {size} on {info}, which allows {limit} in one buffer. Work in smaller pieces."
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        Ok(())
    }

    fn create_buffer(&self, flags: cl_bitfield, bytes: usize) -> Result<RawMemory> {
        let (cl, info, size) = (self.context.live()?, self.info(), Bytes(bytes));
        self.check_size(bytes)?;
        // SAFETY: the context is live, and no host memory is passed.
        unsafe {
            create!(
                cl,
                clCreateBuffer(cl.handle, flags, bytes, null_mut()),
                "allocate {size} on {info}"
            )
        }
        .map(RawMemory)
    }
}

fn cannot_register() -> Error {
    Error::new(ErrorKind::Unsupported, "OpenCL cannot pin existing host memory")
}

impl Backend for OpenClDevice {
    fn info(&self) -> &DeviceInfo {
        &self.context.properties.info
    }

    fn native_context(&self) -> usize {
        self.context.handle
    }

    fn alloc(&self, bytes: usize) -> Result<RawMemory> {
        self.create_buffer(CL_MEM_READ_WRITE, bytes)
    }

    unsafe fn free(&self, memory: RawMemory) -> Result<()> {
        // SAFETY: this gives up our one reference.
        unsafe { call!(self.context, clReleaseMemObject(memory.0), "free device memory") }
    }

    unsafe fn check_memory(&self, RawMemory(memory): RawMemory, bytes: usize) -> Result<()> {
        let cl = self.context.live()?;
        if memory == 0 {
            return Err(Error::invalid("the cl_mem is null"));
        }
        // SAFETY: the object is live.
        let (kind, owner, size) = unsafe {
            (
                read!(cl, clGetMemObjectInfo(memory, CL_MEM_TYPE) as cl_uint, "inspect a cl_mem")?,
                read!(
                    cl,
                    clGetMemObjectInfo(memory, CL_MEM_CONTEXT) as cl_context,
                    "inspect a cl_mem"
                )?,
                read!(cl, clGetMemObjectInfo(memory, CL_MEM_SIZE) as usize, "inspect a cl_mem")?,
            )
        };
        let problem = if kind != CL_MEM_OBJECT_BUFFER {
            "is not a buffer".into()
        } else if owner != cl.handle {
            format!("belongs to another context than that of {}. Borrow its context.", self.info())
        } else if size < bytes {
            format!("holds {size} bytes, not {bytes}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("the cl_mem {memory:#x} {problem}")))
    }

    fn alloc_pinned(&self, bytes: usize) -> Result<RawPinned> {
        self.pinned.alloc(bytes)
    }

    unsafe fn free_pinned(&self, pinned: RawPinned) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.pinned.free(pinned) }
    }

    unsafe fn register(&self, _: NonNull<u8>, _: usize, _: bool) -> Result<()> {
        Err(cannot_register())
    }

    unsafe fn unregister(&self, _: NonNull<u8>) -> Result<()> {
        Err(cannot_register())
    }

    fn pinned_extent(&self, address: usize) -> Option<Range<usize>> {
        self.pinned.extent(address)
    }

    fn create_queue(&self, timed: bool) -> Result<RawQueue> {
        let options = if timed { CL_QUEUE_PROFILING_ENABLE } else { 0 };
        self.context.live()?.create_queue(options).map(RawQueue)
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> Result<()> {
        // SAFETY: this gives up our one reference, and the driver lets queued work finish.
        unsafe { call!(self.context, clReleaseCommandQueue(queue.0), "release a queue") }
    }

    unsafe fn check_queue(&self, RawQueue(queue): RawQueue) -> Result<()> {
        let cl = self.context.live()?;
        if queue == 0 {
            return Err(Error::invalid("the cl_command_queue is null"));
        }
        // SAFETY: the queue is live.
        let (owner, device, options) = unsafe {
            (
                read!(
                    cl,
                    clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT) as cl_context,
                    "inspect a queue"
                )?,
                read!(
                    cl,
                    clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE) as cl_device_id,
                    "inspect a queue"
                )?,
                read!(
                    cl,
                    clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES) as cl_bitfield,
                    "inspect a queue"
                )?,
            )
        };
        let problem = if (owner, device) != (cl.handle, cl.properties.device) {
            format!(
                "belongs to another context or device than {}. Borrow the queue's own.",
                self.info()
            )
        } else if options & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
            "runs out of order. Create it without CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE.".into()
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("queue {queue:#x} {problem}")))
    }

    unsafe fn enqueue(&self, queue: RawQueue, command: Command) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match (copy::enqueue(self.context.live()?, queue.0, command, false), &self.import) {
                (Err(refusal), Some(import)) => import.stand_in(queue, command, refusal),
                (result, _) => result,
            }
        }
    }

    unsafe fn enqueue_with_event(
        &self,
        queue: RawQueue,
        command: Command,
    ) -> Result<Option<RawEvent>> {
        let (cl, mut event) = (self.context.live()?, 0);
        // SAFETY: the caller's promise is passed on, and nothing else knows the new event.
        unsafe {
            // Imported memory may refuse the command, which `enqueue` makes up for.
            if self.import.is_some() {
                return self.enqueue(queue, command).map(|()| None);
            }
            copy::enqueue_with_event(cl, queue.0, command, false, &mut event)?;
            // The command is in the queue now, so a failure is left for the `record` to meet.
            let flushed = call!(cl, clFlush(queue.0), "start queued work");
            Ok(flushed.inspect_err(|_| _ = cl.clReleaseEvent(event)).ok().map(|()| RawEvent(event)))
        }
    }

    unsafe fn finish(&self, queue: RawQueue) -> Result<()> {
        let cl = self.context.live()?;
        // SAFETY: the queue is live.
        unsafe { call!(cl, clFinish(queue.0), "wait for a queue") }
    }

    unsafe fn execute(&self, queue: RawQueue, command: Command) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            // A blocking write is slower, and need not have arrived.
            let blocking = matches!(command, Command::Download { .. });
            let result = copy::enqueue(self.context.live()?, queue.0, command, blocking);
            // After a failure, this tells if the device is lost.
            if result.is_err() || !blocking {
                self.finish(queue)?;
            }
            result
        }
    }

    unsafe fn record(&self, queue: RawQueue, _timed: bool) -> Result<RawEvent> {
        let (cl, mut event) = (self.context.live()?, 0);
        // SAFETY: the queue is live, and nothing else knows the new event.
        unsafe {
            call!(
                cl,
                clEnqueueMarkerWithWaitList(queue.0, 0, null(), &mut event),
                "record an event"
            )?;
            call!(cl, clFlush(queue.0), "start queued work")
                .inspect_err(|_| _ = cl.clReleaseEvent(event))?;
        }
        Ok(RawEvent(event))
    }

    unsafe fn admit_event(&self, RawEvent(event): RawEvent) -> Result<()> {
        let (cl, which) = (self.context.live()?, CL_EVENT_COMMAND_EXECUTION_STATUS);
        // SAFETY: the event is live.
        let (owner, queue, status) = unsafe {
            (
                read!(cl, clGetEventInfo(event, CL_EVENT_CONTEXT) as usize, "inspect an event")?,
                read!(cl, clGetEventInfo(event, CL_EVENT_COMMAND_QUEUE) as usize, "find a queue")?,
                read!(cl, clGetEventInfo(event, which) as cl_int, "poll an event")?,
            )
        };
        let problem = match status {
            _ if owner != cl.handle => {
                format!("belongs to another context than that of {}", self.info())
            }
            ..=-1 => format!("stands for work that failed, with status {status}"),
            // SAFETY: a queue lives until its commands are complete. A user event has none.
            1.. if queue != 0 => return unsafe { call!(cl, clFlush(queue), "start queued work") },
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("event {event:#x} {problem}")))
    }

    unsafe fn enqueue_wait(&self, queue: RawQueue, event: RawEvent) -> Result<()> {
        let cl = self.context.live()?;
        // SAFETY: both handles are live, and `record` flushed the event's queue.
        unsafe {
            call!(
                cl,
                clEnqueueBarrierWithWaitList(queue.0, 1, &event.0, null_mut()),
                "order a queue after an event"
            )
        }
    }

    unsafe fn query(&self, RawEvent(event): RawEvent) -> Result<bool> {
        let (cl, which) = (self.context.live()?, CL_EVENT_COMMAND_EXECUTION_STATUS);
        // SAFETY: the event is live.
        unsafe {
            match read!(cl, clGetEventInfo(event, which) as cl_int, "poll an event")? {
                // Only a wait makes the work's effects visible. It returns at once.
                CL_COMPLETE => {
                    call!(cl, clWaitForEvents(1, &event), "finish queued work").map(|()| true)
                }
                1.. => Ok(false),
                status => Err(cl.remember(failed_command(status))),
            }
        }
    }

    unsafe fn elapsed(&self, from: RawEvent, to: RawEvent) -> Result<Duration> {
        let cl = self.context.live()?;
        // SAFETY: both events are live.
        let end = |event: RawEvent| unsafe {
            read!(
                cl,
                clGetEventProfilingInfo(event.0, CL_PROFILING_COMMAND_END) as u64,
                "time an event"
            )
        };
        Ok(Duration::from_nanos(end(to)?.saturating_sub(end(from)?)))
    }

    unsafe fn release_event(&self, event: RawEvent) {
        // SAFETY: this gives up our one reference. The driver keeps its own while it needs one.
        unsafe { self.context.clReleaseEvent(event.0) };
    }

    fn imaging(&self) -> Option<&dyn Imaging> {
        Some(&*self.context)
    }

    fn build(&self, source: &KernelSource) -> Result<Box<dyn RawKernel>> {
        Ok(Box::new(self.programs.kernel(source)?))
    }

    fn mapping(&self) -> Option<&dyn Mapping> {
        self.info().shares_memory.then_some(self)
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        Some(self)
    }
}

impl Mapping for OpenClDevice {
    fn alloc_mappable(&self, bytes: usize) -> Result<RawMemory> {
        self.create_buffer(CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, bytes)
    }

    unsafe fn map(
        &self,
        queue: RawQueue,
        place: Place,
        bytes: usize,
        access: MapAccess,
    ) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.context.map(queue, place, bytes, access) }
    }

    unsafe fn unmap(&self, queue: RawQueue, memory: RawMemory, ptr: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.context.unmap(queue, memory, ptr) }
    }
}
