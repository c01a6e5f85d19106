//! The simulator against hand-written driver code: it passes what is right, and catches what is not.

mod mistakes;
mod rules;
mod waits;

use std::sync::Arc;

pub(crate) use waits::Wait;

use super::op::Access;
use super::world::World;
use super::{Sim, SimBuilder};
use crate::backend::{
    Backend, Command, Grid, KernelSource, MapAccess, RawArg, RawEvent, RawKernel, RawMemory,
    RawQueue,
};
use crate::{ErrorKind, Result};

/// The size of every buffer in these tests.
const LEN: usize = 256;
const SEEDS: std::ops::Range<u64> = 0..32;

impl Sim {
    /// From now on, two queues race if they write one device block, even in different bytes.
    pub(crate) fn allow_one_writer(&self) {
        self.gpu.world().has_one_writer = true;
    }
}

impl World {
    pub(super) fn widen_write(&self, access: Access) -> Access {
        let is_widened = self.has_one_writer && access.writes && !access.on_host;
        let block = self.memory.device.holding(access.start).filter(|_| is_widened);
        block.map_or(access, |(block, _)| Access::new(block.start, block.len(), true))
    }
}

/// The raw driver interface, as a C program sees it. Host memory is the simulator's own pinned
/// memory, which lives as long as it does, and the simulator checks every handle. So no call here
/// is unsound, however wrong.
struct Driver {
    sim: Sim,
    raw: Arc<dyn Backend>,
    add: Box<dyn RawKernel>,
}

/// `LEN` bytes of host memory that the simulator owns.
#[derive(Clone, Copy)]
struct HostBuffer(*mut u8);

impl HostBuffer {
    fn fill(self, value: u8) {
        // SAFETY: see `Driver`. These tests have one thread.
        unsafe { self.0.write_bytes(value, LEN) }
    }

    fn read(self) -> [u8; LEN] {
        // SAFETY: as above.
        unsafe { self.0.cast::<[u8; LEN]>().read() }
    }
}

#[expect(clippy::undocumented_unsafe_blocks, reason = "the type's comment covers them all")]
impl Driver {
    fn seeded(seed: u64) -> Self {
        Self::new(Sim::builder().seed(seed))
    }

    fn new(builder: SimBuilder) -> Self {
        let sim = builder.build();
        let raw = sim.backend();
        let add = KernelSource::new("add").host(|args| {
            let (input, sum) = (args.input::<u8>(0)?, args.output::<u8>(1)?);
            sum.iter_mut().zip(input).for_each(|(sum, x)| *sum = sum.wrapping_add(*x));
            Ok(())
        });
        Self { add: raw.build(&add).unwrap(), raw, sim }
    }

    fn queue(&self) -> RawQueue {
        self.raw.create_queue(true).unwrap()
    }

    fn device(&self) -> RawMemory {
        self.raw.alloc(LEN).unwrap()
    }

    fn mappable(&self) -> RawMemory {
        self.sim.gpu.world().alloc(LEN, true).unwrap()
    }

    fn host(&self) -> HostBuffer {
        HostBuffer(self.raw.alloc_pinned(LEN, |_| {}).unwrap().ptr.as_ptr())
    }

    fn enqueue(&self, queue: RawQueue, command: Command) -> Result<()> {
        unsafe { self.raw.enqueue(queue, command) }
    }

    fn upload(&self, queue: RawQueue, from: HostBuffer, to: RawMemory) -> Result<()> {
        self.enqueue(queue, Command::Upload { from: from.0, to: to.at(0), bytes: LEN })
    }

    fn download(&self, queue: RawQueue, from: RawMemory, to: HostBuffer) -> Result<()> {
        self.enqueue(queue, Command::Download { from: from.at(0), to: to.0, bytes: LEN })
    }

    fn zero(&self, queue: RawQueue, to: RawMemory) -> Result<()> {
        self.enqueue(queue, Command::Zero { to: to.at(0), bytes: LEN })
    }

    /// Launches `sum += input`.
    fn add(&self, queue: RawQueue, input: RawMemory, sum: RawMemory) -> Result<()> {
        let arg = |memory, writable| RawArg::Memory { memory, bytes: LEN, writable };
        unsafe { self.add.launch(queue, Grid::linear(LEN), &[arg(input, false), arg(sum, true)]) }
    }

    fn record(&self, queue: RawQueue) -> Result<RawEvent> {
        unsafe { self.raw.record(queue, true) }
    }

    fn query(&self, event: RawEvent) -> Result<bool> {
        unsafe { self.raw.query(event) }
    }

    fn wait(&self, event: RawEvent) -> Result<()> {
        while !self.query(event)? {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Makes `queue` wait for what is now in `other`.
    fn after(&self, queue: RawQueue, other: RawQueue) -> Result<()> {
        unsafe { self.raw.enqueue_wait(queue, self.record(other)?) }
    }

    fn finish(&self, queue: RawQueue) -> Result<()> {
        unsafe { self.raw.finish(queue) }
    }

    fn free(&self, memory: RawMemory) -> Result<()> {
        unsafe { self.raw.free(memory) }
    }

    fn map(&self, queue: RawQueue, memory: RawMemory, access: MapAccess) -> Result<HostBuffer> {
        let mapped = unsafe { self.sim.gpu.map(queue, memory, 0..LEN, access, None) };
        mapped.map(|ptr| HostBuffer(ptr.as_ptr()))
    }

    fn unmap(&self, queue: RawQueue, view: HostBuffer) -> Result<()> {
        self.sim.gpu.unmap(queue, std::ptr::NonNull::new(view.0).unwrap())
    }

    fn fetch(&self, queue: RawQueue, memory: RawMemory) -> Result<[u8; LEN]> {
        let host = self.host();
        self.download(queue, memory, host)?;
        self.finish(queue).map(|()| host.read())
    }
}

/// Asserts that `outcome` is a violation whose message holds each of `words`.
#[track_caller]
fn assert_caught<T>(outcome: Result<T>, words: &[&str]) {
    crate::backend::testing::assert_fails(outcome, ErrorKind::DeviceLost, words);
}
