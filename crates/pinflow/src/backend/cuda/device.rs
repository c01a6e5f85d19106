//! [`Backend`] over one CUDA context.

use std::ffi::c_uint;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use super::api::*;
use super::context::{Context, Entered};
use super::copy;
use super::events::EventPool;
use super::images::Textures;
use super::kernel::Modules;
use super::pointer::Pointer;
use super::properties::Properties;
use super::status::call;
use crate::backend::{
    Backend, Command, Imaging, QueueKind, RawEvent, RawKernel, RawMemory, RawPinned, RawQueue,
};
use crate::{Bytes, DeviceInfo, Error, ErrorKind, KernelSource, Result};

pub(super) struct CudaDevice {
    pub context: Arc<Context>,
    pub properties: Properties,
    events: EventPool,
    modules: Arc<Modules>,
    textures: Textures,
}

impl CudaDevice {
    pub fn new(context: Context, properties: Properties) -> Self {
        let context = Arc::new(context);
        let modules = Arc::new(Modules::new(context.clone(), &properties));
        Self {
            textures: Textures::new(context.clone(), properties.largest_stack),
            context,
            properties,
            events: EventPool::default(),
            modules,
        }
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        if let Ok(cuda) = self.context.enter_even_if_lost() {
            self.events.destroy(&cuda);
        }
    }
}

pub(super) fn alloc_host(cuda: &Entered<'_>, bytes: usize, flags: c_uint) -> Result<NonNull<u8>> {
    let mut host = std::ptr::null_mut();
    // SAFETY: the driver writes one pointer.
    let status = unsafe { cuda.cuMemHostAlloc(&mut host, bytes, flags) };
    let size = Bytes(bytes);
    cuda.check(status, "cuMemHostAlloc", format_args!("allocate {size} of pinned host memory"))?;
    NonNull::new(host.cast()).ok_or_else(|| {
        Error::new(ErrorKind::Driver, format!("cuMemHostAlloc gave no address for {size}"))
    })
}

/// # Safety
/// The memory stays allocated until it is unregistered.
pub(super) unsafe fn register_host(
    cuda: &Entered<'_>,
    first: NonNull<u8>,
    bytes: usize,
    flags: c_uint,
) -> Result<()> {
    let flags = flags | CU_MEMHOSTREGISTER_PORTABLE;
    // SAFETY: the caller's promise is passed on.
    let status = unsafe { cuda.cuMemHostRegister_v2(first.as_ptr().cast(), bytes, flags) };
    let size = Bytes(bytes);
    cuda.check(status, "cuMemHostRegister", format_args!("register {size} as pinned host memory"))
}

/// Interprets the status of `cuStreamQuery` or `cuEventQuery`.
fn is_complete(cuda: &Entered<'_>, status: CUresult, call: &str) -> Result<bool> {
    match status {
        CUDA_ERROR_NOT_READY => Ok(false),
        _ => cuda.check(status, call, format_args!("finish queued work")).map(|()| true),
    }
}

impl Backend for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.properties.info
    }

    fn native_context(&self) -> usize {
        self.context.handle
    }

    fn alloc(&self, bytes: usize) -> Result<RawMemory> {
        let cuda = self.context.enter()?;
        let [mut memory, mut free, mut total] = [0; 3];
        // SAFETY: the driver writes one address.
        let status = unsafe { cuda.cuMemAlloc_v2(&mut memory, bytes) };
        let knows_free = status == CUDA_ERROR_OUT_OF_MEMORY
            // SAFETY: the driver writes two sizes.
            && unsafe { cuda.cuMemGetInfo_v2(&mut free, &mut total) } == CUDA_SUCCESS;
        let room =
            knows_free.then(|| format!(", where {} of {} are free", Bytes(free), Bytes(total)));
        let room = room.unwrap_or_default();
        let size = Bytes(bytes);
        let device = self.info();
        cuda.check(status, "cuMemAlloc", format_args!("allocate {size} on {device}{room}"))?;
        Ok(RawMemory(memory))
    }

    unsafe fn free(&self, memory: RawMemory) -> Result<()> {
        let cuda = self.context.enter()?;
        // SAFETY: the memory is ours and idle, and goes back the way that it came.
        unsafe {
            let plain = || call!(cuda, cuMemFree_v2(memory.0), "free device memory");
            self.textures.free(&cuda, memory).unwrap_or_else(plain)
        }
    }

    unsafe fn check_memory(&self, memory: RawMemory, bytes: usize) -> Result<()> {
        Pointer::query(&self.context.enter()?, memory.0)?.check_on(self.info(), bytes)
    }

    fn alloc_pinned(&self, bytes: usize, _: fn(&mut [u8])) -> Result<RawPinned> {
        if !self.properties.caches_pinned {
            let message =
                "this Jetson's CPU does not cache pinned memory, so reading it would be slow";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let ptr = alloc_host(&self.context.enter()?, bytes, CU_MEMHOSTALLOC_PORTABLE)?;
        Ok(RawPinned { ptr, handle: 0 })
    }

    unsafe fn free_pinned(&self, pinned: RawPinned) -> Result<()> {
        let cuda = self.context.enter()?;
        // SAFETY: the memory came from `cuMemHostAlloc`, and is idle.
        unsafe { call!(cuda, cuMemFreeHost(pinned.ptr.as_ptr().cast()), "free pinned host memory") }
    }

    unsafe fn register(&self, ptr: NonNull<u8>, bytes: usize, read_only: bool) -> Result<()> {
        // A driver without the flag still takes pages that the process could write.
        let read_only = read_only && self.properties.registers_read_only;
        let flags = if read_only { CU_MEMHOSTREGISTER_READ_ONLY } else { 0 };
        // SAFETY: the caller keeps the memory allocated until `unregister`.
        unsafe { register_host(&self.context.enter()?, ptr, bytes, flags) }
    }

    unsafe fn unregister(&self, ptr: NonNull<u8>) -> Result<()> {
        let cuda = self.context.enter()?;
        // SAFETY: the registration is ours, and idle.
        unsafe {
            call!(cuda, cuMemHostUnregister(ptr.as_ptr().cast()), "unpin host memory at {ptr:p}")
        }
    }

    fn pinned_extent(&self, address: usize) -> Option<Range<usize>> {
        Pointer::query(&self.context.enter().ok()?, address).ok()?.pinned_extent()
    }

    fn pinned_for_kernels(&self, address: usize) -> Option<RawMemory> {
        let mut memory = 0;
        let cuda = self.context.enter().ok()?;
        // SAFETY: the driver writes one address.
        let status =
            unsafe { cuda.cuMemHostGetDevicePointer_v2(&mut memory, address as *mut _, 0) };
        (status == CUDA_SUCCESS).then_some(RawMemory(memory))
    }

    fn create_queue(&self, timed: bool) -> Result<RawQueue> {
        self.create_queue_of(QueueKind::Independent, timed)
    }

    fn create_queue_of(&self, kind: QueueKind, _timed: bool) -> Result<RawQueue> {
        let cuda = self.context.enter()?;
        let (flags, priority) = match kind {
            QueueKind::Independent => (CU_STREAM_NON_BLOCKING, 0),
            // The driver takes this as the highest priority that it has.
            QueueKind::Urgent => (CU_STREAM_NON_BLOCKING, -100),
            QueueKind::Blocking => (CU_STREAM_DEFAULT, 0),
        };
        let mut stream = 0;
        // SAFETY: the driver writes one handle.
        let status = unsafe { cuda.cuStreamCreateWithPriority(&mut stream, flags, priority) };
        cuda.check(status, "cuStreamCreateWithPriority", format_args!("create a stream"))?;
        Ok(RawQueue(stream))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> Result<()> {
        let cuda = self.context.enter()?;
        // SAFETY: the stream is ours, and the driver lets its work finish.
        unsafe { call!(cuda, cuStreamDestroy_v2(queue.0), "destroy a stream") }
    }

    unsafe fn check_queue(&self, RawQueue(stream): RawQueue) -> Result<()> {
        let cuda = self.context.enter()?;
        let mut capture = CU_STREAM_CAPTURE_STATUS_NONE;
        let mut owner = self.context.handle;
        // SAFETY: the stream is live, and the driver writes one value.
        let status = unsafe { cuda.cuStreamIsCapturing(stream, &mut capture) };
        // The legacy stream answers with this error while a stream that it would wait for captures.
        if status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE
        {
            return Err(Error::invalid(format!(
                "stream {stream:#x} is part of a CUDA graph capture, and pinflow's work cannot be \
                 replayed. Use it before or after the capture."
            )));
        }
        cuda.check(status, "cuStreamIsCapturing", format_args!("inspect stream {stream:#x}"))?;
        // SAFETY: as above. The default streams (0, 1 and 2) give the current context, which is
        // ours.
        unsafe { call!(cuda, cuStreamGetCtx(stream, &mut owner), "inspect stream {stream:#x}")? };
        if owner != self.context.handle {
            return Err(Error::invalid(format!(
                "stream {stream:#x} belongs to another CUDA context than that of {}. Open the \
                 stream's own device, or borrow its context.",
                self.info()
            )));
        }
        Ok(())
    }

    unsafe fn enqueue(&self, queue: RawQueue, command: Command) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            copy::enqueue(&self.context.enter()?, queue.0, command, self.properties.max_pitch)
        }
    }

    unsafe fn finish(&self, queue: RawQueue) -> Result<()> {
        let cuda = self.context.enter()?;
        // SAFETY: the stream is live.
        unsafe { call!(cuda, cuStreamSynchronize(queue.0), "wait for a stream") }
    }

    fn finish_all(&self) -> Result<()> {
        let cuda = self.context.enter()?;
        // SAFETY: the context is current.
        unsafe { call!(cuda, cuCtxSynchronize(), "wait for all work on {}", self.info()) }
    }

    fn record_all(&self) -> Result<Option<RawEvent>> {
        let cuda = self.context.enter()?;
        let event = self.events.take(&cuda, false)?;
        // SAFETY: both handles are live, and nobody else holds the event.
        let status = unsafe { cuda.cuCtxRecordEvent(self.context.handle, event) };
        if status == Some(CUDA_SUCCESS) {
            return Ok(Some(RawEvent(event)));
        }
        self.events.put(event);
        let Some(status) = status else { return Ok(None) };
        cuda.check(status, "cuCtxRecordEvent", format_args!("record an event behind all work"))?;
        Ok(None)
    }

    unsafe fn is_idle(&self, queue: RawQueue) -> Result<bool> {
        let cuda = self.context.enter()?;
        // SAFETY: the stream is live.
        is_complete(&cuda, unsafe { cuda.cuStreamQuery(queue.0) }, "cuStreamQuery")
    }

    fn beside_captures(&self, work: &mut dyn FnMut()) {
        let _relaxed = self.context.relax_capture_mode();
        work();
    }

    // CUDA's synchronous copies use the default stream, so they would wait for other code's work.
    unsafe fn execute(&self, queue: RawQueue, command: Command) -> Result<()> {
        let cuda = self.context.enter()?;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            copy::enqueue(&cuda, queue.0, command, self.properties.max_pitch)?;
            call!(cuda, cuStreamSynchronize(queue.0), "wait for a copy")
        }
    }

    unsafe fn record(&self, queue: RawQueue, timed: bool) -> Result<RawEvent> {
        let cuda = self.context.enter()?;
        let event = self.events.take(&cuda, timed)?;
        // SAFETY: both handles are live, and nobody else holds the event.
        unsafe { call!(cuda, cuEventRecord(event, queue.0), "record an event") }
            .inspect_err(|_| self.events.put(event))?;
        // On Windows the driver holds a stream's work back until it is queried.
        if cfg!(windows) {
            // SAFETY: the event is live.
            unsafe { cuda.cuEventQuery(event) };
        }
        Ok(RawEvent(event))
    }

    unsafe fn enqueue_wait(&self, queue: RawQueue, event: RawEvent) -> Result<()> {
        let cuda = self.context.enter()?;
        // SAFETY: both handles are live.
        unsafe {
            call!(cuda, cuStreamWaitEvent(queue.0, event.0, 0), "order a stream after an event")
        }
    }

    unsafe fn query(&self, event: RawEvent) -> Result<bool> {
        let cuda = self.context.enter()?;
        // SAFETY: the event is live.
        is_complete(&cuda, unsafe { cuda.cuEventQuery(event.0) }, "cuEventQuery")
    }

    unsafe fn elapsed(&self, from: RawEvent, to: RawEvent) -> Result<Duration> {
        let cuda = self.context.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are live, and the driver writes one float.
        unsafe {
            call!(cuda, cuEventElapsedTime_v2(&mut milliseconds, from.0, to.0), "time two events")?
        };
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    unsafe fn release_event(&self, event: RawEvent) {
        self.events.put(event.0);
    }

    fn imaging(&self) -> Option<&dyn Imaging> {
        Some(&self.textures)
    }

    fn build(&self, source: &KernelSource) -> Result<Box<dyn RawKernel>> {
        Ok(Box::new(self.modules.kernel(source)?))
    }
}
