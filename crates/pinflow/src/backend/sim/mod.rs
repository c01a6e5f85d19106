//! A simulated GPU that detects races, for testing pipelines on any machine.
//!
//! It really moves bytes and runs [host kernels](crate::KernelSource::host), but as late as queue
//! and event rules allow, in an order chosen by a seed. Fresh memory holds [`POISON`]. Two accesses
//! to the same bytes that nothing orders are a *violation*, even if they happen to run in the right
//! order; so are freeing memory in use, releasing a handle twice, and touching host memory that a
//! copy still owns. A violation loses the device, with a message that names both sides.
//!
//! `Device::open("sim:7:pin-limited")` opens one by seed and [`Profile`]. A [`Sim`] adds control:
//! stalls, failing calls, counters and a virtual clock.
//!
//! Kernels run on whichever thread waits for them, so a kernel must not wait for the host. To hold
//! work back, use a [`Stall`].
//!
//! ```
//! use pinflow::sim::Sim;
//!
//! let sim = Sim::builder().seed(7).build();
//! let gpu = sim.device()?;
//! let (queue, x, mut y) = (gpu.queue()?, gpu.upload(&[1u8, 2, 3])?, gpu.buffer::<u8>(3)?);
//!
//! let stall = sim.stall(&queue);
//! queue.copy(&x, &mut y)?;
//! let download = y.start_download(vec![0u8; 3]);
//! assert!(!download.is_done());
//! drop(stall);
//! assert_eq!(download.wait()?, [1, 2, 3]);
//!
//! drop((queue, x, y, gpu));
//! assert!(sim.violations().is_empty() && sim.live_handles().is_empty());
//! # Ok::<(), pinflow::Error>(())
//! ```

mod clock;
mod gpu;
mod mapping;
mod memory;
mod op;
mod profile;
mod queues;
mod schedule;
mod sharing;
#[cfg(test)]
mod tests;
mod world;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gpu::Gpu;
use memory::Pin;
use op::Action;
use profile::Config;
pub use profile::Profile;
#[cfg(test)]
pub(crate) use tests::Wait;
use world::Held;

use super::{Backend, RawQueue};
use crate::{Error, Result};

/// The byte that fills memory with no defined contents. As any float type, it is a NaN.
pub const POISON: u8 = 0xff;

/// Opens the device named by what follows `sim:`: nothing, `SEED` or `SEED:PROFILE`.
pub(crate) fn open(spec: &str) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Gpu::new(Config { prints_violations: true, ..Config::parse(spec)? })))
}

/// The settings of a [`Sim`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SimBuilder(Config);

impl SimBuilder {
    /// Chooses the order of work. The default, 0, runs everything as late as possible.
    pub fn seed(mut self, seed: u64) -> Self {
        self.0.seed = seed;
        self
    }

    /// The kind of GPU; discrete by default.
    pub fn profile(mut self, profile: Profile) -> Self {
        self.0.profile = profile;
        self
    }

    /// The size of device memory; 16 GiB by default.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.0.memory = bytes;
        self
    }

    /// How much host memory the driver pins in all, instead of the profile's limit.
    pub fn pin_limit(mut self, bytes: usize) -> Self {
        self.0.pin_limit = Some(bytes);
        self
    }

    /// The speed of uploads, and of downloads, on the [virtual clock](Sim::now).
    pub fn link_rate(mut self, bytes_per_second: usize) -> Self {
        self.0.link_rate = Some(bytes_per_second);
        self
    }

    /// How long each kernel takes on the [virtual clock](Sim::now).
    pub fn kernel_time(mut self, time: Duration) -> Self {
        self.0.kernel_time = Some(time);
        self
    }

    /// Starts the simulation.
    pub fn build(self) -> Sim {
        Sim { gpu: Gpu::new(self.0) }
    }
}

/// The controls of one simulated GPU. Cheap to clone.
#[derive(Clone)]
pub struct Sim {
    gpu: Gpu,
}

impl Sim {
    /// The default settings, to change.
    pub fn builder() -> SimBuilder {
        SimBuilder::default()
    }

    pub(crate) fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(self.gpu.clone())
    }

    fn hold(&self, held: Held) -> Stall {
        let mut world = self.gpu.world();
        let id = world.new_id();
        world.stalls.insert(id, held);
        Stall { sim: self.clone(), id }
    }

    pub(crate) fn stall_raw(&self, queue: RawQueue) -> Stall {
        let stall = self.hold(Held::Queue);
        // SAFETY: a gate names no host memory. A wrong queue is recorded as a violation.
        _ = unsafe { self.gpu.world().submit(queue, Action::Gate(stall.id)) };
        stall
    }

    /// Holds back every copy to the device, and whatever is queued behind one.
    pub fn stall_uploads(&self) -> Stall {
        self.hold(Held::Uploads)
    }

    /// Holds back every copy from the device, and whatever is queued behind one.
    pub fn stall_downloads(&self) -> Stall {
        self.hold(Held::Downloads)
    }

    /// Makes one driver call fail with no effect: the next one if `n` is 0, and so on.
    ///
    /// Every call that can fail counts, except repeated polls of one event.
    pub fn fail_call(&self, n: u64) {
        let mut world = self.gpu.world();
        let call = world.stats.calls.saturating_add(n).saturating_add(1);
        world.faults.fail.insert(call);
    }

    /// Makes that call and every later one fail. The device runs on until it cannot be waited for.
    pub fn fail_calls_from(&self, n: u64) {
        let mut world = self.gpu.world();
        world.faults.fail_from = Some(world.stats.calls.saturating_add(n).saturating_add(1));
    }

    /// Loses the device in that call.
    pub fn lose_device_at(&self, n: u64) {
        let mut world = self.gpu.world();
        world.faults.lose_at = Some(world.stats.calls.saturating_add(n).saturating_add(1));
    }

    /// The name of the first call that was made to fail. `None` ends a sweep over `n`.
    pub fn failed_call(&self) -> Option<&'static str> {
        self.gpu.world().faults.first
    }

    /// Pins `memory` as another library would, until the guard is dropped.
    pub fn pin_foreign<T>(&self, memory: &[T]) -> Result<ForeignPin> {
        let range = memory.as_ptr_range();
        let range = range.start.addr()..range.end.addr();
        if range.is_empty() {
            return Err(Error::invalid("cannot pin an empty range"));
        }
        let mut world = self.gpu.world();
        world.check_unpinned(&range)?;
        world.memory.pinned.insert(range.clone(), Pin::Foreign);
        Ok(ForeignPin { sim: self.clone(), start: range.start })
    }

    /// The virtual time at which the last work that the host has waited for ended.
    ///
    /// Uploads, downloads and kernels overlap with each other, and host work takes no time. Set
    /// [`link_rate`](SimBuilder::link_rate) or [`kernel_time`](SimBuilder::kernel_time) to measure
    /// with it: time then moves only while the host is idle, at a few real milliseconds an operation.
    pub fn now(&self) -> Duration {
        self.gpu.world().clock.now()
    }

    /// What the driver has been asked to do so far.
    pub fn stats(&self) -> Stats {
        self.gpu.world().stats
    }

    /// Each rule that has been broken, in words.
    pub fn violations(&self) -> Vec<String> {
        self.gpu.world().violations.clone()
    }

    /// Each allocation, registration, queue and event that has not been released, in words. Once
    /// the device and all that was made from it are dropped, these are leaks.
    pub fn live_handles(&self) -> Vec<String> {
        self.gpu.world().live_handles()
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sim").field(&self.gpu.info().name).finish()
    }
}

/// A [`Sim`]'s counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Driver calls, as [`Sim::fail_call`] counts them.
    pub calls: u64,
    /// Kernel launches.
    pub launches: u64,
    /// Allocations of device memory.
    pub allocations: u64,
    /// Pinned allocations and registrations.
    pub pins: u64,
    /// Those that the pin limit refused.
    pub refused_pins: u64,
    /// Bytes copied to the device.
    pub bytes_uploaded: usize,
    /// Bytes copied from the device.
    pub bytes_downloaded: usize,
    /// The part of those two whose host side was not pinned.
    pub bytes_pageable: usize,
    /// Device memory now allocated.
    pub device_bytes: usize,
    /// The most that it has been.
    pub peak_device_bytes: usize,
    /// Host memory now pinned, foreign pins aside.
    pub pinned_bytes: usize,
    /// The most that it has been.
    pub peak_pinned_bytes: usize,
}

/// Holds work back until it is dropped.
#[derive(Debug)]
#[must_use = "the stall ends when this is dropped"]
pub struct Stall {
    sim: Sim,
    id: usize,
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.sim.gpu.world().stalls.remove(&self.id);
    }
}

/// Another library's registration, which ends when this is dropped.
#[derive(Debug)]
#[must_use = "the memory is unpinned when this is dropped"]
pub struct ForeignPin {
    sim: Sim,
    start: usize,
}

impl Drop for ForeignPin {
    fn drop(&mut self) {
        self.sim.gpu.world().memory.pinned.remove(self.start);
    }
}
