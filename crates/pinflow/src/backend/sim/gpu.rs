//! The simulated driver's entry points.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::op::Action;
use super::profile::{Config, Profile};
use super::queues::Queue;
use super::world::World;
use crate::backend::host::Closure;
use crate::backend::{
    Api, Backend, Command, DeviceInfo, Grid, KernelSource, RawArg, RawEvent, RawKernel, RawMemory,
    RawPinned, RawQueue,
};
use crate::sync::lock;
use crate::{Bytes, Error, Result};

#[derive(Clone)]
pub(super) struct Gpu {
    info: Arc<DeviceInfo>,
    pub profile: Profile,
    world: Arc<Mutex<World>>,
}

impl Gpu {
    pub fn new(config: Config) -> Self {
        Self {
            info: Arc::new(config.info()),
            profile: config.profile,
            world: Arc::new(Mutex::new(World::new(config))),
        }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        lock(&self.world)
    }

    /// Begins the driver call `name`.
    pub fn call(&self, name: &'static str) -> Result<MutexGuard<'_, World>> {
        let mut world = self.world();
        world.call(name).map(|()| world)
    }

    unsafe fn submit(&self, name: &'static str, queue: RawQueue, action: Action) -> Result<()> {
        let mut world = self.call(name)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { world.submit(queue, action)? };
        self.run_early(world);
        Ok(())
    }
}

impl Backend for Gpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn native_context(&self) -> usize {
        0
    }

    fn alloc(&self, bytes: usize) -> Result<RawMemory> {
        self.call("alloc")?.alloc(bytes, false)
    }

    unsafe fn free(&self, memory: RawMemory) -> Result<()> {
        self.world().release("free", |world| world.free(memory))
    }

    unsafe fn check_memory(&self, memory: RawMemory, bytes: usize) -> Result<()> {
        if self.call("check_memory")?.memory.holds(&(memory.0..memory.0.saturating_add(bytes))) {
            return Ok(());
        }
        Err(Error::invalid(format!("{:#x} is not {} of this device", memory.0, Bytes(bytes))))
    }

    fn alloc_pinned(&self, bytes: usize, _: fn(&mut [u8])) -> Result<RawPinned> {
        Ok(RawPinned { ptr: self.call("alloc_pinned")?.alloc_pinned(bytes)?, handle: 0 })
    }

    unsafe fn free_pinned(&self, pinned: RawPinned) -> Result<()> {
        self.world().release("free_pinned", |world| world.unpin(pinned.ptr.addr().get(), true))
    }

    unsafe fn register(&self, ptr: NonNull<u8>, bytes: usize, read_only: bool) -> Result<()> {
        self.call("register")?.register(ptr.addr().get()..ptr.addr().get() + bytes, read_only)
    }

    unsafe fn unregister(&self, ptr: NonNull<u8>) -> Result<()> {
        self.world().release("unregister", |world| world.unpin(ptr.addr().get(), false))
    }

    fn pinned_extent(&self, address: usize) -> Option<Range<usize>> {
        self.world().memory.pinned.holding(address).map(|(range, _)| range)
    }

    fn create_queue(&self, timed: bool) -> Result<RawQueue> {
        let mut world = self.call("create_queue")?;
        let id = world.new_id();
        world.queues.insert(id, Queue { timed, ..Queue::default() });
        Ok(RawQueue(id))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> Result<()> {
        self.world().release("destroy_queue", |world| {
            world.queue(queue)?.destroyed = true;
            world.forget_finished_queues();
            Ok(())
        })
    }

    unsafe fn check_queue(&self, queue: RawQueue) -> Result<()> {
        match self.call("check_queue")?.queues.get(&queue.0) {
            Some(lane) if !lane.destroyed => Ok(()),
            _ => Err(Error::invalid(format!("{:#x} is not a queue of this device", queue.0))),
        }
    }

    unsafe fn enqueue(&self, queue: RawQueue, command: Command) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.submit("enqueue", queue, Action::Move(command)) }
    }

    unsafe fn finish(&self, queue: RawQueue) -> Result<()> {
        let mut world = self.call("finish")?;
        let end = world.queue(queue)?.end.clone();
        self.wait(world, &end)
    }

    // One call, so that a failure either has no effect or loses the device.
    unsafe fn execute(&self, queue: RawQueue, command: Command) -> Result<()> {
        let mut world = self.call("execute")?;
        // SAFETY: the caller's promise is passed on.
        unsafe { world.submit(queue, Action::Move(command))? };
        let end = world.queue(queue)?.end.clone();
        self.wait(world, &end)
    }

    unsafe fn record(&self, queue: RawQueue, timed: bool) -> Result<RawEvent> {
        self.call("record")?.record(queue, timed)
    }

    unsafe fn enqueue_wait(&self, queue: RawQueue, event: RawEvent) -> Result<()> {
        self.call("enqueue_wait")?.enqueue_wait(queue, event)
    }

    unsafe fn query(&self, event: RawEvent) -> Result<bool> {
        let mut world = self.world();
        let event = world.event(event)?;
        event.polls += 1;
        let first = event.polls == 1;
        let refused = event.polls <= event.refusals;
        let point = event.point.clone();
        if first { world.call("query") } else { world.repeat_call("query") }?;
        if world.has_seen(&point) {
            return Ok(true);
        }
        if refused {
            self.run_early(world);
            return Ok(false);
        }
        self.run_until(world, &point)
    }

    unsafe fn elapsed(&self, from: RawEvent, to: RawEvent) -> Result<Duration> {
        let mut world = self.call("elapsed")?;
        let mut time = |handle: RawEvent| {
            let event = world.event(handle)?;
            let point = event.point.clone();
            let timed = event.timed;
            if timed && world.has_seen(&point) {
                return Ok(point.time);
            }
            Err(world.violation(format!("event {} is read, but is untimed or pending", handle.0)))
        };
        Ok(time(to)?.saturating_sub(time(from)?))
    }

    unsafe fn release_event(&self, event: RawEvent) {
        let mut world = self.world();
        if world.events.remove(&event.0).is_none() {
            world.violation(format!("event {} is released twice", event.0));
        }
    }

    fn build(&self, source: &KernelSource) -> Result<Box<dyn RawKernel>> {
        drop(self.call("build")?);
        Ok(Box::new(Kernel { closure: Closure::of(source, Api::Sim)?, gpu: self.clone() }))
    }
}

struct Kernel {
    closure: Closure,
    gpu: Gpu,
}

impl RawKernel for Kernel {
    unsafe fn launch(&self, queue: RawQueue, _grid: Grid, args: &[RawArg]) -> Result<()> {
        // SAFETY: a launch names no host memory.
        unsafe {
            self.gpu.submit("launch", queue, Action::Launch(self.closure.clone(), args.to_vec()))
        }
    }
}
