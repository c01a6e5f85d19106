//! The process's budget of pinned memory, and each device's idle pinned blocks.
//!
//! Unpinning stalls every thread of the process until the GPU is idle, so a dropped block waits
//! here for reuse, a trim, teardown or pressure on the budget, unless [`FreeLists`] finds too many.

use std::sync::{Arc, Mutex, Weak};

use super::budget::{Budget, Charge};
use super::free_lists::{Fit, FreeLists, close_fit, fit};
use super::{HostBlock, Usage};
use crate::backend::Driver;
use crate::platform::{self, PAGE, PerProcess};
use crate::sync::{abandon, lock};
use crate::{Bytes, Error, ErrorKind, Result};

struct Process {
    budget: Arc<Budget>,
    pools: Mutex<Vec<Weak<Idle>>>,
}

static PROCESS: PerProcess<Process> = PerProcess::new(|| Process {
    budget: Budget::new(platform::memory() / 4),
    pools: Mutex::default(),
});

/// Limits the page-locked memory of the whole process: staging, [`Pinned`](super::Pinned) and
/// registrations, on every device.
///
/// The default is a quarter of the smaller of RAM and the cgroup's limit. Memory that is already
/// pinned stays so. With a small budget, staging shrinks to fit, and the open devices get equal
/// shares of it.
///
/// ```
/// pinflow::set_pinned_budget(1 << 20);
/// # let gpu = pinflow::Device::best()?;
/// assert!(gpu.pinned::<u8>(2 << 20).is_err());
/// assert_eq!(pinflow::pinned_usage().limit, 1 << 20);
/// # Ok::<(), pinflow::Error>(())
/// ```
pub fn set_pinned_budget(bytes: usize) {
    PROCESS.get().budget.set_limit(bytes);
}

/// How much page-locked memory the process holds through pinflow.
pub fn pinned_usage() -> Usage {
    PROCESS.get().budget.usage()
}

/// Takes `bytes` from the budget, freeing every device's idle blocks if that is what it takes.
pub(crate) fn charge(bytes: usize) -> Result<Charge> {
    let budget = &PROCESS.get().budget;
    let under_pressure = || {
        pools().iter().for_each(|pool| pool.trim());
        budget.charge(bytes)
    };
    budget.charge(bytes).or_else(under_pressure).ok_or_else(|| {
        let Usage { limit, used, .. } = budget.usage();
        let [wanted, used, limit] = [bytes, used, limit].map(Bytes);
        let message = format!(
            "cannot pin {wanted} of host memory: {used} of the {limit} pinned budget is in use. \
             Drop pinned buffers that are no longer needed, or raise the budget"
        );
        Error::new(ErrorKind::OutOfMemory, message)
    })
}

fn pools() -> Vec<Arc<Idle>> {
    lock(&PROCESS.get().pools).iter().filter_map(Weak::upgrade).collect()
}

/// The pinned bytes of the process that are in no pool.
fn in_use() -> usize {
    let idle = pools().iter().map(|pool| lock(&pool.blocks).bytes()).sum();
    pinned_usage().used.saturating_sub(idle)
}

/// What a dropped block waits for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum IdleFor {
    Reuse,
    /// It was a caller's allocation, or is only partly pinned.
    DeferredFree,
}

pub(crate) struct HostPool {
    driver: Arc<Driver>,
    idle: Arc<Idle>,
}

/// The part of a pool that other devices trim under pressure. Once empty it holds no driver, so
/// such a trim cannot keep a closed device alive.
#[derive(Default)]
struct Idle {
    blocks: Mutex<FreeLists<IdleFor, HostBlock>>,
    /// Held while blocks are freed, so that a trim returns only after every earlier one.
    freeing: Mutex<()>,
}

impl Idle {
    fn trim(&self) {
        let _freeing = lock(&self.freeing);
        let blocks = lock(&self.blocks).remove_all(|_| true);
        drop(blocks);
    }

    /// Frees the blocks if they are too many, before `bytes` more are pinned.
    fn free_surplus(&self, bytes: usize) {
        let in_use = in_use().saturating_add(bytes);
        // The budget will refuse them, so they must not count as having been in use.
        if in_use > pinned_usage().limit {
            return;
        }
        // A thread that holds the lock is freeing them already, and may wait long for the device.
        let Ok(_freeing) = self.freeing.try_lock() else { return };
        let surplus = lock(&self.blocks).surplus(in_use, |_| true);
        drop(surplus);
    }
}

impl HostPool {
    pub(crate) fn new(driver: &Arc<Driver>) -> Arc<Self> {
        let pool = Arc::new(Self { driver: driver.clone(), idle: Arc::default() });
        let mut pools = lock(&PROCESS.get().pools);
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&pool.idle));
        pool
    }

    pub(crate) fn driver(&self) -> &Arc<Driver> {
        &self.driver
    }

    /// A block of `bytes` or little more, with old contents unless `zeroed`.
    ///
    /// A full budget is an error. If the driver refuses to pin, the block is pageable.
    pub(crate) fn take(&self, bytes: usize, zeroed: bool) -> Result<HostBlock> {
        self.driver.check()?;
        self.take_fitting(&close_fit(whole_pages(bytes)), zeroed)
    }

    /// Like `take`, for a buffer that will come back. The block may be larger.
    pub(super) fn take_for_buffer(&self, bytes: usize, zeroed: bool) -> Result<HostBlock> {
        self.driver.check()?;
        self.take_fitting(&fit(whole_pages(bytes), in_use(), pinned_usage().limit), zeroed)
    }

    fn take_fitting(&self, fit: &Fit, zeroed: bool) -> Result<HostBlock> {
        let mut idle = lock(&self.idle.blocks);
        let newest =
            idle.fitting(IdleFor::Reuse, fit).next().map(|(size, list)| (size, list.len() - 1));
        let reused =
            newest.and_then(|(size, position)| idle.remove(IdleFor::Reuse, size, position));
        let bytes = whole_pages(idle.new_capacity(IdleFor::Reuse, fit));
        drop(idle);
        if let Some(mut block) = reused {
            if zeroed {
                block.zero();
            }
            return Ok(block);
        }
        self.idle.free_surplus(bytes);
        HostBlock::pinned(&self.driver, bytes, charge(bytes)?).or_else(|refusal| {
            self.driver.check()?;
            self.note_refusal(&refusal);
            HostBlock::pageable(&self.driver, bytes)
        })
    }

    /// Registers an adopted block, if the budget and the driver allow all of it.
    pub(super) fn register(&self, block: &mut HostBlock) {
        if block.len() == 0 || !self.driver.info().can_register || self.driver.is_forked() {
            return;
        }
        self.idle.free_surplus(block.len());
        if let Err(refusal) = charge(block.len()).and_then(|charge| block.register(charge)) {
            self.note_refusal(&refusal);
        }
    }

    pub(crate) fn note_refusal(&self, cause: &Error) {
        self.driver.notice("pinning", || {
            format!(
                "pinned host memory is not available, so transfers take a slower route with the \
                 same results ({cause})"
            )
        });
    }

    /// Takes back a block that no transfer uses, unless the device is lost and one still might.
    pub(super) fn give_back(&self, block: HostBlock) {
        if block.pinned_bytes() == 0 {
            drop(block);
        } else if self.driver.check().is_ok() {
            let purpose = if block.is_reusable() { IdleFor::Reuse } else { IdleFor::DeferredFree };
            lock(&self.idle.blocks).push(purpose, block.pinned_bytes(), block);
        } else {
            self.driver.leak(block.len());
            abandon(block);
        }
    }

    pub(crate) fn trim(&self) {
        self.idle.trim();
    }
}

fn whole_pages(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(PAGE)
}

impl Drop for HostPool {
    fn drop(&mut self) {
        if !self.driver.is_forked() {
            self.trim();
        }
    }
}
