//! Queues and events: ours, or the caller's.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use pinflow::{Event, Queue};

use crate::arguments::{create, required};
use crate::device::pinflow_device;
use crate::status::{Result, call, destroy, pinflow_status};

/// Work that runs on a device in order: a CUDA stream, or an OpenCL command queue.
pub struct pinflow_queue {
    pub(crate) queue: Queue,
    pub(crate) native: *mut c_void,
}

/// A point in a queue. You need one only to order work that is outside any submission.
pub struct pinflow_event(Event);

impl pinflow_queue {
    fn new(queue: Queue) -> Result<Self> {
        Ok(Self { native: queue.submit((), |stream, ()| Ok(stream.native()))?, queue })
    }
}

/// Makes a queue. On CUDA it is ordered with the default stream, as one from `cudaStreamCreate` is.
/// To avoid that, borrow a stream that was made with `cudaStreamNonBlocking`.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_queue_create(
    device: Option<&pinflow_device>,
    out: Option<&mut MaybeUninit<*mut pinflow_queue>>,
) -> pinflow_status {
    create(out, || pinflow_queue::new(required(device, "device")?.0.blocking_queue()?))
}

/// Wraps your `cudaStream_t` (NULL is the default stream) or in-order `cl_command_queue`, which
/// outlives the result, and the submissions and pipelines that use it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_queue_borrow(
    device: Option<&pinflow_device>,
    native: *mut c_void,
    out: Option<&mut MaybeUninit<*mut pinflow_queue>>,
) -> pinflow_status {
    create(out, || {
        // SAFETY: the caller vouches for the queue.
        pinflow_queue::new(unsafe { required(device, "device")?.0.borrow_queue(native) }?)
    })
}

/// The `cudaStream_t` or `cl_command_queue` to launch on. NULL for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_queue_native(queue: Option<&pinflow_queue>) -> *mut c_void {
    queue.map_or(std::ptr::null_mut(), |queue| queue.native)
}

/// Waits until all work in the queue is done.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_queue_wait(queue: Option<&pinflow_queue>) -> pinflow_status {
    call(|| Ok(required(queue, "queue")?.queue.wait()?))
}

/// Makes an event behind all work that is in the queue now.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_queue_record(
    queue: Option<&pinflow_queue>,
    out: Option<&mut MaybeUninit<*mut pinflow_event>>,
) -> pinflow_status {
    create(out, || Ok(pinflow_event(required(queue, "queue")?.queue.record()?)))
}

/// Holds back later work in the queue until `event` is done. The event may be destroyed at once.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_queue_wait_for(
    queue: Option<&pinflow_queue>,
    event: Option<&pinflow_event>,
) -> pinflow_status {
    call(|| Ok(required(queue, "queue")?.queue.wait_for(&required(event, "event")?.0)?))
}

/// Destroys the handle without waiting. Queued work still runs.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_queue_destroy(queue: Option<Box<pinflow_queue>>) {
    destroy(queue);
}

/// Wraps your `cl_event`, or your recorded `cudaEvent_t`. It outlives the result, and is not
/// recorded again meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_event_borrow(
    device: Option<&pinflow_device>,
    native: *mut c_void,
    out: Option<&mut MaybeUninit<*mut pinflow_event>>,
) -> pinflow_status {
    // SAFETY: the caller vouches for the event.
    create(out, || unsafe {
        Ok(pinflow_event(required(device, "device")?.0.borrow_event(native)?))
    })
}

/// The `cudaEvent_t` or `cl_event`, valid while `event` is. NULL for NULL, and if the driver had no
/// event to give, in which case `pinflow_queue_record` has waited for the work.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_event_native(event: Option<&pinflow_event>) -> *mut c_void {
    event.map_or(std::ptr::null_mut(), |event| event.0.native())
}

/// Waits until the event is done.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_event_wait(event: Option<&pinflow_event>) -> pinflow_status {
    call(|| Ok(required(event, "event")?.0.wait()?))
}

/// Destroys the handle without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_event_destroy(event: Option<Box<pinflow_event>>) {
    destroy(event);
}

/// On a device without kernels, C code works on the arrays directly. So it must first wait for the
/// queue's earlier work.
pub(crate) fn wait_if_on_cpu(queue: &Queue) -> pinflow::Result<()> {
    match queue.device().info().api {
        pinflow::Api::Host | pinflow::Api::Sim => queue.wait(),
        _ => Ok(()),
    }
}
