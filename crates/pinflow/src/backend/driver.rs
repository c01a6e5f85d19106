//! [`Driver`], through which every backend call passes, and the owners of queues and events.
//!
//! It keeps this invariant for the layers above: whatever was enqueued is either proved complete
//! in the end, or the device is marked lost. Memory that a lost device may hold is leaked.

use std::cell::Cell;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::{Api, Backend, DeviceInfo, QueueKind, RawEvent, RawQueue};
use crate::platform::{self, ExitGuard};
use crate::sync::{contain, lock, unique_id};
use crate::{Bytes, Error, ErrorKind, Result};

/// How often a call that proves completion may fail before the device is given up.
const ATTEMPTS: usize = 3;

thread_local! {
    /// Whether this thread holds an engine's lock, under which a debug build refuses driver calls.
    pub(crate) static SCHEDULE_LOCKED: Cell<bool> = const { Cell::new(false) };
}

/// Whether a unit test has taken out the named wait. In any other build it is the constant `false`.
macro_rules! omits {
    ($driver:expr, $wait:ident) => {{
        #[cfg(test)]
        let omitted = $driver.omitted.get() == Some(&$crate::sim::Wait::$wait);
        #[cfg(not(test))]
        let omitted = false;
        omitted
    }};
}
pub(crate) use omits;

/// A backend that is called only while that is safe: not after a fork, a loss, or the start of exit.
pub(crate) struct Driver {
    backend: Arc<dyn Backend>,
    generation: u32,
    lost: OnceLock<Error>,
    leaked: AtomicUsize,
    notices: Mutex<Vec<(&'static str, String)>>,
    /// A wait to leave out, for the tests which show that the simulator then objects.
    #[cfg(test)]
    pub(crate) omitted: OnceLock<crate::sim::Wait>,
}

impl Driver {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Arc<Self> {
        if matches!(backend.info().api, Api::Cuda | Api::OpenCl) {
            platform::watch_exit();
        }
        Arc::new(Self {
            backend,
            generation: platform::generation(),
            lost: OnceLock::new(),
            leaked: AtomicUsize::new(0),
            notices: Mutex::default(),
            #[cfg(test)]
            omitted: OnceLock::new(),
        })
    }

    pub(crate) fn info(&self) -> &DeviceInfo {
        self.backend.info()
    }

    /// The backend, for what makes no driver call.
    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// Whether this process is a forked child, which must not even take the device's locks.
    pub(crate) fn is_forked(&self) -> bool {
        self.generation != platform::generation()
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        if !self.is_forked() {
            return Ok(());
        }
        let message = format!(
            "{} was opened before this process forked, and cannot be used in the child. Start \
             workers with spawn instead of fork, or open the device only after forking",
            self.info().id()
        );
        Err(Error::new(ErrorKind::DeviceLost, message))
    }

    /// Fails if the device cannot be used. Every public operation starts here.
    pub(crate) fn check(&self) -> Result<()> {
        self.check_process()?;
        self.lost().map_or(Ok(()), |error| Err(error.clone()))
    }

    pub(crate) fn lost(&self) -> Option<&Error> {
        self.lost.get()
    }

    pub(crate) fn call<T>(&self, call: impl FnOnce(&dyn Backend) -> Result<T>) -> Result<T> {
        self.check()?;
        self.clean_up(call)
    }

    /// Like `call`, but on a lost device too, which still has handles to give back.
    pub(crate) fn clean_up<T>(&self, call: impl FnOnce(&dyn Backend) -> Result<T>) -> Result<T> {
        self.check_process()?;
        debug_assert!(!SCHEDULE_LOCKED.get() || std::thread::panicking());
        let Some(_guard) = ExitGuard::enter() else {
            return Err(self.lose(Error::new(ErrorKind::DeviceLost, "the process is exiting")));
        };
        call(&*self.backend).map_err(|error| match error.kind() {
            ErrorKind::DeviceLost => self.lose(error),
            _ => error,
        })
    }

    /// Frees a handle, and tries once more after a failure. On a lost device it does not try
    /// again: the first call may have had an effect, so a second could free the handle twice.
    pub(crate) fn release(&self, call: impl Fn(&dyn Backend) -> Result<()>) -> Result<()> {
        self.clean_up(&call).or_else(|error| match error.kind() {
            ErrorKind::DeviceLost => Err(error),
            _ => self.clean_up(&call),
        })
    }

    /// Makes a call that must succeed for completion to be proved. An error means a lost device.
    pub(crate) fn insist<T>(&self, mut call: impl FnMut(&dyn Backend) -> Result<T>) -> Result<T> {
        self.check()?;
        let first = self.call(&mut call);
        let retry = |result: Result<T>, _| result.or_else(|_| self.call(&mut call));
        (1..ATTEMPTS).fold(first, retry).map_err(|error| self.lose(error))
    }

    /// Marks the device as lost, and returns the first cause that was given.
    pub(crate) fn lose(&self, cause: Error) -> Error {
        self.lost.get_or_init(|| cause.with_kind(ErrorKind::DeviceLost)).clone()
    }

    /// Records that `bytes` are never freed, because the device may still be using them.
    pub(crate) fn leak(&self, bytes: usize) {
        if !self.is_forked() {
            self.leaked.fetch_add(bytes, Relaxed);
            self.notice("leak", || {
                format!(
                    "{} and perhaps more stay allocated until the process ends, because {} did \
                     not confirm that it had let go of them",
                    Bytes(bytes),
                    self.info().id()
                )
            });
        }
    }

    pub(crate) fn leaked(&self) -> usize {
        self.leaked.load(Relaxed)
    }

    /// Tells the user something, once for each `topic`.
    pub(crate) fn notice(&self, topic: &'static str, text: impl FnOnce() -> String) {
        let mut notices = lock(&self.notices);
        if notices.iter().all(|(said, _)| *said != topic) {
            let text = text();
            notices.push((topic, text.clone()));
            drop(notices);
            contain(|| tracing::warn!("{text}"));
        }
    }

    pub(crate) fn notices(&self) -> Vec<String> {
        if self.is_forked() {
            return Vec::new();
        }
        lock(&self.notices).iter().map(|(_, text)| text.clone()).collect()
    }
}

/// A backend queue, destroyed on drop unless it is borrowed.
pub(crate) struct QueueHandle {
    driver: Arc<Driver>,
    raw: RawQueue,
    borrowed: bool,
    /// Whether it may take timed events. A borrowed queue is assumed to, until a call fails.
    timed: bool,
    id: u64,
    /// How many events have been recorded in it.
    marks: AtomicU64,
}

impl QueueHandle {
    /// CUDA's name for a stream that is a different one on every thread.
    const PER_THREAD: RawQueue = RawQueue(2);

    pub(crate) fn new(driver: &Arc<Driver>) -> Result<Self> {
        Self::with_timing(driver, true)
    }

    pub(crate) fn with_timing(driver: &Arc<Driver>, timed: bool) -> Result<Self> {
        Self::create(driver, QueueKind::Independent, timed)
    }

    /// A queue for short kernels that others wait for.
    pub(crate) fn urgent(driver: &Arc<Driver>, timed: bool) -> Result<Self> {
        Self::create(driver, QueueKind::Urgent, timed)
    }

    pub(crate) fn create(driver: &Arc<Driver>, kind: QueueKind, timed: bool) -> Result<Self> {
        let raw = driver.call(|backend| backend.create_queue_of(kind, timed))?;
        Ok(Self::wrap(driver, raw, false, timed))
    }

    /// # Safety
    /// `raw` is a queue of the driver's interface that outlives the handle.
    pub(crate) unsafe fn borrow(driver: &Arc<Driver>, raw: RawQueue) -> Result<Self> {
        let queue = Self::wrap(driver, raw, true, true);
        queue.check()?;
        Ok(queue)
    }

    fn wrap(driver: &Arc<Driver>, raw: RawQueue, borrowed: bool, timed: bool) -> Self {
        Self { driver: driver.clone(), raw, borrowed, timed, id: unique_id(), marks: 0.into() }
    }

    pub(crate) fn raw(&self) -> RawQueue {
        self.raw
    }

    /// A number that no other queue of the process has.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.driver.is_forked()
    }

    /// Fails if the queue cannot take work now. The owner of a borrowed one may be capturing it.
    pub(crate) fn check(&self) -> Result<()> {
        if !self.borrowed {
            return self.driver.check();
        }
        // SAFETY: the queue is live.
        self.driver.call(|backend| unsafe { backend.check_queue(self.raw) })
    }

    /// Whether later work in this queue follows `event` with no wait.
    pub(crate) fn follows(&self, event: &Event) -> bool {
        event.queue == self.id
    }

    /// An event behind all work so far. If none can be recorded, waits for that work instead.
    ///
    /// An error means that the device is lost.
    pub(crate) fn mark(&self) -> Result<Arc<Event>> {
        self.mark_with(None)
    }

    /// Like `mark`, taking over the last command's own event if it has one.
    pub(crate) fn mark_with(&self, own: Option<RawEvent>) -> Result<Arc<Event>> {
        let event = self.record(own, false);
        if event.raw.is_none() {
            if !omits!(self.driver, Unrecorded) {
                self.finish()?;
            }
            event.set_done();
        }
        Ok(Arc::new(event))
    }

    /// Like `mark`, with the device's time, if it can be recorded. It never waits.
    pub(crate) fn stamp(&self) -> Option<Arc<Event>> {
        let event = self.timed.then(|| self.record(None, true))?;
        event.raw.is_some().then(|| Arc::new(event))
    }

    fn record(&self, own: Option<RawEvent>, timed: bool) -> Event {
        // Taken after the caller's work and before the record, so a higher mark covers a lower one.
        let mark = self.marks.fetch_add(1, AcqRel);
        let per_thread = self.driver.info().api == Api::Cuda && self.raw == Self::PER_THREAD;
        let queue = if per_thread { unique_id() } else { self.id };
        // SAFETY: the queue is live.
        let record = || self.driver.call(|backend| unsafe { backend.record(self.raw, timed) }).ok();
        let driver = self.driver.clone();
        let raw = own.or_else(record);
        let done = OnceLock::new();
        Event { driver, raw, borrowed: false, queue, mark, done }
    }

    /// Holds back later work until `event` is complete.
    pub(crate) fn wait_for(&self, event: &Event) -> Result<()> {
        match event.raw.filter(|_| !omits!(self.driver, OtherQueue)) {
            Some(raw) if !event.is_done() && !self.follows(event) => {
                // SAFETY: both handles are live.
                self.driver.call(|backend| unsafe { backend.enqueue_wait(self.raw, raw) })
            }
            _ => Ok(()),
        }
    }

    /// Waits for all work so far. An error means that the device is lost.
    pub(crate) fn finish(&self) -> Result<()> {
        // SAFETY: the queue is live.
        self.driver.insist(|backend| unsafe { backend.finish(self.raw) })
    }
}

impl Drop for QueueHandle {
    fn drop(&mut self) {
        if !self.borrowed {
            // SAFETY: the queue is ours, and this is its last use.
            let destroyed =
                self.driver.release(|backend| unsafe { backend.destroy_queue(self.raw) });
            if let Err(error) = destroyed {
                contain(|| tracing::debug!("a queue was not destroyed: {error}"));
            }
        }
    }
}

/// A recorded point in a queue. Once seen complete, it answers without the driver.
pub(crate) struct Event {
    driver: Arc<Driver>,
    raw: Option<RawEvent>,
    borrowed: bool,
    queue: u64,
    mark: u64,
    done: OnceLock<Instant>,
}

impl Event {
    /// # Safety
    /// `raw` is a recorded event of the driver's interface that outlives the result.
    pub(crate) unsafe fn borrow(driver: &Arc<Driver>, raw: RawEvent) -> Result<Self> {
        // SAFETY: the event is live.
        driver.call(|backend| unsafe { backend.admit_event(raw) })?;
        let driver = driver.clone();
        let done = OnceLock::new();
        Ok(Self { driver, raw: Some(raw), borrowed: true, queue: unique_id(), mark: 0, done })
    }

    /// An event behind all work in the context. Where the driver has none, waits for that work.
    pub(crate) fn behind_all(driver: &Arc<Driver>) -> Result<Self> {
        let raw = driver.call(|backend| backend.record_all())?;
        let done = OnceLock::new();
        if raw.is_none() {
            driver.call(|backend| backend.finish_all())?;
            done.get_or_init(Instant::now);
        }
        Ok(Self { driver: driver.clone(), raw, borrowed: false, queue: unique_id(), mark: 0, done })
    }

    /// The native handle, which a point that was complete from the start does not have.
    pub(crate) fn raw(&self) -> Option<RawEvent> {
        self.raw
    }

    /// Asks the driver. An error means that the device is lost.
    pub(crate) fn poll(&self) -> Result<bool> {
        if let Some(raw) = self.raw.filter(|_| !self.is_done()) {
            // SAFETY: the event is live.
            if !self.driver.insist(|backend| unsafe { backend.query(raw) })? {
                return Ok(false);
            }
            self.set_done();
        }
        Ok(true)
    }

    /// Notes that its work is known to be complete.
    pub(crate) fn set_done(&self) {
        self.done.get_or_init(Instant::now);
    }

    /// Whether some `poll` has seen it complete.
    pub(crate) fn is_done(&self) -> bool {
        self.done.get().is_some()
    }

    /// When it was first seen complete.
    pub(crate) fn done_at(&self) -> Option<Instant> {
        self.done.get().copied()
    }

    /// The device's time since an `earlier` stamp, or zero. Both have been reached.
    pub(crate) fn since(&self, earlier: &Event) -> Option<Duration> {
        let (from, to) = earlier.raw.zip(self.raw)?;
        // SAFETY: both events are live.
        self.driver.call(|backend| unsafe { backend.elapsed(from, to) }).ok()
    }

    /// Its queue, and its place there. The events of one queue complete in that order.
    pub(crate) fn position(&self) -> (u64, u64) {
        (self.queue, self.mark)
    }

    /// Whether this event's completion proves that of the work which `other` stands for.
    pub(crate) fn covers(&self, other: &Event) -> bool {
        self.queue == other.queue && self.mark >= other.mark
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some(raw) = self.raw.filter(|_| !self.borrowed) {
            // Only a fork or exit prevents the release, and then the handle no longer matters.
            let _ = self.driver.clean_up(|backend| {
                // SAFETY: the event is ours, and this is its last use.
                unsafe { backend.release_event(raw) };
                Ok(())
            });
        }
    }
}
