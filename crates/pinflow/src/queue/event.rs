//! Points in a queue, for ordering against work that pinflow does not see.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Queue;
use crate::backend::{self, RawEvent};
use crate::memory::Fence;
use crate::{Device, Error, Result};

/// A point in a queue, which is done once all earlier work in that queue is.
///
/// Uses of arrays are ordered without events. An event orders work against other code's queues.
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// let (first, second) = (gpu.queue()?, gpu.queue()?);
/// let event = first.record()?;
/// second.wait_for(&event)?;
/// second.wait()?;
/// assert!(event.is_done()?);
/// # Ok::<(), pinflow::Error>(())
/// ```
#[derive(Clone)]
pub struct Event {
    point: Arc<backend::Event>,
    device: Device,
}

impl Device {
    /// Wraps the caller's event, and never destroys it. On OpenCL this flushes the event's queue.
    ///
    /// The result may be dropped as soon as [`Queue::wait_for`] has returned.
    ///
    /// # Safety
    /// `event` is a recorded `CUevent`, a `cl_event` or an [`Event::native`] of this device. It
    /// outlives the result and its clones, and is not recorded again meanwhile.
    pub unsafe fn borrow_event(&self, event: *mut c_void) -> Result<Event> {
        if event.is_null() {
            return Err(Error::invalid("the event to borrow is null"));
        }
        // SAFETY: the caller's promise is passed on.
        let point = unsafe { backend::Event::borrow(self.driver(), RawEvent(event as usize)) }?;
        Ok(Event { point: Arc::new(point), device: self.clone() })
    }

    /// Like [`wait_for_context`](Self::wait_for_context), but records an event instead of waiting.
    /// This also invalidates a graph capture. Before CUDA 12.5 the call waits after all.
    pub fn record_context(&self) -> Result<Event> {
        let point = backend::Event::behind_all(self.driver())?;
        Ok(Event { point: Arc::new(point), device: self.clone() })
    }
}

impl Queue {
    /// Records an event after all work that is in the queue now, including other code's.
    pub fn record(&self) -> Result<Event> {
        self.handle.check()?;
        Ok(Event { point: self.handle.mark()?, device: self.device.clone() })
    }

    /// Holds back later work in the queue until `event` is done. The caller does not wait.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.handle.check()?;
        self.device.check_owns(&event.device, "event")?;
        self.handle.wait_for(&event.point)
    }
}

impl Event {
    /// The `CUevent` or `cl_event`, for other code to wait on. It is valid until `self` is dropped.
    ///
    /// It is null if the driver could not create an event. [`Queue::record`] has then waited for the
    /// queue instead.
    pub fn native(&self) -> *mut c_void {
        self.point.raw().map_or(0, |raw| raw.0) as _
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> Result<bool> {
        self.device.check()?;
        self.point.poll()
    }

    /// Waits until the event is done.
    pub fn wait(&self) -> Result<()> {
        self.wait_timeout(Duration::MAX).map(drop)
    }

    /// Like [`wait`](Self::wait), but gives `false` if that takes longer than `limit`.
    pub fn wait_timeout(&self, limit: Duration) -> Result<bool> {
        self.device.check()?;
        let fence = Fence::settled(Some(self.point.clone()), None);
        self.device.engine().wait_done(&fence, Instant::now().checked_add(limit))
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({:p} on {})", self.native(), self.device.info().id())
    }
}
