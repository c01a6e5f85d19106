//! The CPU as a device: memory is RAM, a queue is a thread, and a kernel is a Rust closure.
//!
//! Work is really asynchronous, so a program that is right here orders its work as a GPU needs.
//! Nothing is page-locked: pinning is bookkeeping that keeps CUDA's rules.

mod kernel;
mod memory;
mod queue;
mod sharing;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

pub(super) use kernel::Closure;
#[cfg(any(test, feature = "sim"))]
pub(super) use memory::run;
pub(super) use memory::{Block, Extents};
use queue::{Job, Point, Queue};

use super::{
    Api, Backend, Command, DeviceInfo, Grid, KernelSource, RawArg, RawEvent, RawKernel, RawMemory,
    RawQueue,
};
use crate::platform;
use crate::sync::lock;
use crate::{Bytes, Error, ErrorKind, Result};

pub(crate) fn info() -> DeviceInfo {
    DeviceInfo {
        api: Api::Host,
        index: 0,
        name: format!("{} CPU, {} threads", std::env::consts::ARCH, platform::cores()),
        driver: concat!("pinflow ", env!("CARGO_PKG_VERSION")).into(),
        is_gpu: false,
        memory: platform::memory(),
        max_allocation: platform::memory(),
        shares_memory: true,
        can_register: true,
        pci_address: None,
    }
}

pub(crate) fn open() -> Arc<dyn Backend> {
    Arc::new(Host { info: info(), machine: Arc::default(), queues: Arc::default() })
}

struct Host {
    info: DeviceInfo,
    machine: Arc<Machine>,
    queues: Arc<Queues>,
}

/// What queued work needs. Each queue shares it, so memory outlives the last job.
#[derive(Default)]
struct Machine {
    lost: OnceLock<Error>,
    memory: Mutex<Extents<Block>>,
    pinned: Mutex<Extents<()>>,
}

impl Machine {
    fn check(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |error| Err(error.clone()))
    }
}

/// The live queues, by handle.
#[derive(Default)]
struct Queues(Mutex<HashMap<RawQueue, Arc<Queue>>>);

impl Queues {
    fn get(&self, queue: RawQueue) -> Result<Arc<Queue>> {
        let found = lock(&self.0).get(&queue).cloned();
        found.ok_or_else(|| Error::invalid(format!("{:#x} is not a queue of this device", queue.0)))
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        lock(&self.0).values().for_each(|queue| queue.close());
    }
}

/// What a `RawEvent` points to.
struct Event {
    point: Point,
    time: Option<Arc<OnceLock<Instant>>>,
}

impl Event {
    /// # Safety
    /// `event` comes from `record` and is not released during `'a`.
    unsafe fn of<'a>(event: RawEvent) -> &'a Self {
        // SAFETY: `record` made the handle from a box.
        unsafe { &*(event.0 as *const Self) }
    }
}

impl Backend for Host {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn native_context(&self) -> usize {
        0
    }

    fn alloc(&self, bytes: usize) -> Result<RawMemory> {
        self.machine.check()?;
        if bytes > self.info.max_allocation {
            let [wanted, limit] = [bytes, self.info.memory].map(Bytes);
            let message = format!("cannot allocate {wanted}: this process may use {limit}");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let block = Block::new(bytes)?;
        let memory = RawMemory(block.range().start);
        lock(&self.machine.memory).insert(block.range(), block);
        Ok(memory)
    }

    unsafe fn free(&self, memory: RawMemory) -> Result<()> {
        let block = lock(&self.machine.memory).remove(memory.0);
        block.map(drop).ok_or_else(|| unknown("free", memory.0))
    }

    unsafe fn check_memory(&self, memory: RawMemory, bytes: usize) -> Result<()> {
        // Any address is this device's memory; only our own blocks have a known end.
        let end = lock(&self.machine.memory).holding(memory.0).map(|(range, _)| range.end);
        if memory.0 == 0 || bytes > end.unwrap_or(usize::MAX) - memory.0 {
            let message = format!("the memory at {:#x} does not hold {}", memory.0, Bytes(bytes));
            return Err(Error::invalid(message));
        }
        Ok(())
    }

    unsafe fn register(&self, ptr: NonNull<u8>, bytes: usize, _read_only: bool) -> Result<()> {
        let range = ptr.addr().get()..ptr.addr().get() + bytes;
        let mut pinned = lock(&self.machine.pinned);
        if pinned.overlapping(&range).is_some() {
            let size = Bytes(bytes);
            let message =
                format!("cannot register {size} at {ptr:p}: some of it is pinned already");
            return Err(Error::new(ErrorKind::Driver, message));
        }
        pinned.insert(range, ());
        Ok(())
    }

    unsafe fn unregister(&self, ptr: NonNull<u8>) -> Result<()> {
        let start = ptr.addr().get();
        lock(&self.machine.pinned).remove(start).ok_or_else(|| unknown("unpin", start))
    }

    fn pinned_extent(&self, address: usize) -> Option<Range<usize>> {
        lock(&self.machine.pinned).holding(address).map(|(range, _)| range)
    }

    fn create_queue(&self, _timed: bool) -> Result<RawQueue> {
        self.machine.check()?;
        let queue = Queue::new(self.machine.clone());
        let handle = RawQueue(Arc::as_ptr(&queue).addr());
        lock(&self.queues.0).insert(handle, queue);
        Ok(handle)
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> Result<()> {
        let found = lock(&self.queues.0).remove(&queue);
        found.map(|queue| queue.close()).ok_or_else(|| unknown("destroy the queue", queue.0))
    }

    unsafe fn check_queue(&self, queue: RawQueue) -> Result<()> {
        self.queues.get(queue).map(drop)
    }

    unsafe fn enqueue(&self, queue: RawQueue, command: Command) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queues.get(queue)?.push(Job::Move(command)) }
    }

    unsafe fn finish(&self, queue: RawQueue) -> Result<()> {
        self.queues.get(queue)?.end().wait();
        self.machine.check()
    }

    unsafe fn execute(&self, queue: RawQueue, command: Command) -> Result<()> {
        let queue = self.queues.get(queue)?;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if !queue.run_if_idle(command) {
                queue.push(Job::Move(command))?;
                queue.end().wait();
            }
        }
        self.machine.check()
    }

    unsafe fn record(&self, queue: RawQueue, timed: bool) -> Result<RawEvent> {
        self.machine.check()?;
        let queue = self.queues.get(queue)?;
        let time = timed.then(Arc::<OnceLock<Instant>>::default);
        if let Some(time) = &time {
            // SAFETY: a stamp touches no memory.
            unsafe { queue.push(Job::Stamp(time.clone()))? };
        }
        Ok(RawEvent(Box::into_raw(Box::new(Event { point: queue.end(), time })) as usize))
    }

    unsafe fn enqueue_wait(&self, queue: RawQueue, event: RawEvent) -> Result<()> {
        // SAFETY: the event is live.
        let point = &unsafe { Event::of(event) }.point;
        if point.is_reached() {
            return self.machine.check();
        }
        // SAFETY: a wait touches no memory.
        unsafe { self.queues.get(queue)?.push(Job::Wait(point.clone())) }
    }

    unsafe fn query(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the event is live.
        let reached = unsafe { Event::of(event) }.point.is_reached();
        // Checked second, because a job that fails also counts as completed.
        self.machine.check().map(|()| reached)
    }

    unsafe fn elapsed(&self, from: RawEvent, to: RawEvent) -> Result<Duration> {
        self.machine.check()?;
        // SAFETY: the events are live.
        let time = |event| unsafe { Event::of(event) }.time.as_ref()?.get().copied();
        let elapsed = time(from).zip(time(to)).map(|(from, to)| to.saturating_duration_since(from));
        elapsed.ok_or_else(|| Error::invalid("elapsed time needs two completed, timed events"))
    }

    unsafe fn release_event(&self, event: RawEvent) {
        // SAFETY: `record` made the handle from a box, and each is released once.
        drop(unsafe { Box::from_raw(event.0 as *mut Event) });
    }

    fn build(&self, source: &KernelSource) -> Result<Box<dyn RawKernel>> {
        let closure = Closure::of(source, Api::Host)?;
        Ok(Box::new(Kernel { closure, queues: self.queues.clone() }))
    }
}

struct Kernel {
    closure: Closure,
    queues: Arc<Queues>,
}

impl RawKernel for Kernel {
    unsafe fn launch(&self, queue: RawQueue, _grid: Grid, args: &[RawArg]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queues.get(queue)?.push(Job::Launch(self.closure.clone(), args.to_vec())) }
    }
}

fn unknown(action: &str, address: usize) -> Error {
    Error::new(ErrorKind::Driver, format!("cannot {action} {address:#x}: it is not this device's"))
}
