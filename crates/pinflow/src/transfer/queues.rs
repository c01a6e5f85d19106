//! A device's copy queues: one each way, and one for small blocking copies. The kernels of wire
//! forms have three more, since they may have to wait for the device.
//!
//! An OpenCL queue keeps time only if it was made to, which costs NVIDIA's driver 5 to 8 µs a short
//! copy. So there a trace has queues of its own. Transfers rely on the order within a queue, and
//! change over only while none is under way.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};

use crate::backend::{Driver, QueueHandle};
use crate::{Api, Result};

pub(super) struct Queues {
    /// Whether a queue that keeps time is as fast as any.
    pub time_is_free: bool,
    plain: [QueueHandle; 3],
    timed: OnceLock<[QueueHandle; 3]>,
    kernels: OnceLock<[QueueHandle; 3]>,
    /// Whether transfers use the timed ones.
    traced: AtomicBool,
}

impl Queues {
    pub(super) fn new(driver: &Arc<Driver>) -> Result<Self> {
        // The simulator follows OpenCL, so that its race detector covers the change.
        let time_is_free = !matches!(driver.info().api, Api::OpenCl | Api::Sim);
        let plain = new_copy_queues(driver, time_is_free)?;
        Ok(Self {
            time_is_free,
            plain,
            timed: OnceLock::new(),
            kernels: OnceLock::new(),
            traced: AtomicBool::new(false),
        })
    }

    /// Makes the queues that a trace needs.
    pub(super) fn prepare_timed(&self, driver: &Arc<Driver>) -> Result<()> {
        if !self.time_is_free && self.timed.get().is_none() {
            drop(self.timed.set(new_copy_queues(driver, true)?));
        }
        Ok(())
    }

    /// Whether transfers have yet to change over, for a trace that has begun or ended.
    pub(super) fn must_change_over(&self, traced: bool) -> bool {
        self.timed.get().is_some() && self.traced.load(Acquire) != traced
    }

    /// The caller holds the schedule's lock, and the schedule is idle.
    pub(super) fn change_over(&self, traced: bool) {
        self.traced.store(traced, Release);
    }

    /// The queue of each direction.
    pub(super) fn lanes(&self) -> [&QueueHandle; 2] {
        let [up, down, _] = self.copy_queues(self.traced.load(Acquire));
        [up, down]
    }

    /// Its copies are over when their call returns, so it needs no idle moment to change.
    pub(super) fn small(&self, traced: bool) -> &QueueHandle {
        let [_, _, small] = self.copy_queues(traced);
        small
    }

    /// The queues for the kernels of each direction, and one to probe the device with.
    pub(super) fn for_kernels(&self, driver: &Arc<Driver>) -> Result<&[QueueHandle; 3]> {
        if let Some(queues) = self.kernels.get() {
            return Ok(queues);
        }
        // Nothing watches most of these kernels, so their queues cannot change over for a trace.
        let queue = |timed| QueueHandle::urgent(driver, timed);
        let queues = [queue(true)?, queue(true)?, queue(self.time_is_free)?];
        Ok(self.kernels.get_or_init(|| queues))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &QueueHandle> {
        self.plain
            .iter()
            .chain([&self.timed, &self.kernels].into_iter().flat_map(OnceLock::get).flatten())
    }

    fn copy_queues(&self, traced: bool) -> &[QueueHandle; 3] {
        self.timed.get().filter(|_| traced).unwrap_or(&self.plain)
    }
}

fn new_copy_queues(driver: &Arc<Driver>, timed: bool) -> Result<[QueueHandle; 3]> {
    let queue = || QueueHandle::with_timing(driver, timed);
    Ok([queue()?, queue()?, queue()?])
}
