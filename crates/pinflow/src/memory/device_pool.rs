//! Device memory that arrays have given back, kept for the next array of about that size.
//!
//! Freeing waits for the whole device, so it happens only at a trim, at teardown, under pressure,
//! or when [`FreeLists`] finds a surplus. A block is never freed before its uses are over.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock};

use super::block::{BlockKind, Owner};
use super::budget::{Budget, Charge};
use super::free_lists::{Fit, FreeLists, fit};
use super::{Block, Fence, Mode, Usage};
use crate::backend::{Driver, RawMemory, Stack};
use crate::sync::{Backoff, lock};
use crate::{Bytes, Error, ErrorKind, Result};

/// Drivers align allocations to this anyway, and it lets near sizes share blocks.
const ALIGNMENT: usize = 512;
/// A caller that runs ahead of its kernels gets new blocks until this many of one size are busy...
const RUN_AHEAD_BLOCKS: usize = 3;
/// ...and they hold this much. Then it reuses the oldest, and its next write waits.
const RUN_AHEAD_BYTES: usize = 256 << 20;
/// `take_in_turn` looks for its caller's blocks among this many that came back last.
const RECENT: usize = 256;
/// `take` polls only this many of the oldest and the newest blocks of a size: each is a driver call.
const ENDS: usize = 8;
/// All landing buffers together, and at most a quarter of the budget that arrays leave.
const LANDING_BYTES: usize = 512 << 20;
/// The most landing buffers in use at once, so that their kernels never fill a driver's queue.
const MOST_LANDINGS: usize = 96;

/// Another allocator on the same device, which is asked when the driver has no room.
type Fallback = Box<dyn Fn(usize) -> Option<(RawMemory, Owner)> + Send + Sync>;

pub(crate) struct DevicePool {
    driver: Arc<Driver>,
    budget: Arc<Budget>,
    idle: Mutex<FreeLists<BlockKind, Block>>,
    pub(crate) fallback: OnceLock<Fallback>,
}

impl DevicePool {
    pub(crate) fn new(driver: &Arc<Driver>, budget: usize) -> Self {
        let budget = Budget::new(budget);
        Self { driver: driver.clone(), budget, idle: Mutex::default(), fallback: OnceLock::new() }
    }

    pub(crate) fn usage(&self) -> Usage {
        self.budget.usage()
    }

    pub(crate) fn set_budget(&self, bytes: usize) {
        self.budget.set_limit(bytes);
    }

    /// The part of the budget that no live array holds.
    pub(crate) fn available(&self) -> usize {
        self.usage().limit.saturating_sub(self.in_use())
    }

    /// What a block for `bytes` takes from the budget.
    pub(crate) fn footprint(bytes: usize) -> usize {
        bytes.next_multiple_of(ALIGNMENT)
    }

    pub(crate) fn take(&self, bytes: usize, mappable: bool) -> Result<Block> {
        self.take_as(bytes, if mappable { BlockKind::Mappable } else { BlockKind::Plain })
    }

    /// Needs a backend that supports `stack`.
    pub(crate) fn take_images(&self, bytes: usize, stack: Stack) -> Result<Block> {
        self.take_as(bytes, BlockKind::Images(stack))
    }

    fn take_as(&self, bytes: usize, kind: BlockKind) -> Result<Block> {
        self.driver.check()?;
        if bytes == 0 {
            return Ok(Block::borrowed(&self.driver, RawMemory(0), 0));
        }
        let info = self.driver.info();
        if bytes > info.max_allocation {
            let [wanted, most] = [bytes, info.max_allocation].map(Bytes);
            let message = format!(
                "cannot allocate {wanted} on {}: its largest allocation is {most}. Stream the \
                 data in smaller parts",
                info.id()
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let bytes = Self::footprint(bytes).min(info.max_allocation);
        let fit = self.fit(bytes);
        if let Some(block) = self.reuse(&fit, kind, false) {
            return Ok(block);
        }
        let in_use = self.in_use() + bytes;
        let mut idle = lock(&self.idle);
        let capacity = Self::footprint(idle.new_capacity(kind, &fit)).min(info.max_allocation);
        // Other libraries share the device, so a large part of it counts as too much as well.
        // A request past the budget is refused, and must not count as having been in use.
        let limit = self.usage().limit;
        let surplus = match idle.bytes() > limit / 4 || in_use > limit {
            true => idle.remove_all(may_free),
            false => idle.surplus(in_use, may_free),
        };
        drop(idle);
        drop(surplus);
        self.allocate(capacity, kind).or_else(|error| {
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            self.reuse(&fit, kind, true).map_or_else(|| self.free_and_allocate(bytes, kind), Ok)
        })
    }

    /// Like `take`, for a stream of equal blocks, whose handles `own` collects. Once a few of those
    /// are back but still busy, it gives the oldest, so the stream's memory stays level.
    pub(crate) fn take_in_turn(
        &self,
        bytes: usize,
        mappable: bool,
        own: &mut HashSet<usize>,
    ) -> Result<Block> {
        self.driver.check()?;
        let kind = if mappable { BlockKind::Mappable } else { BlockKind::Plain };
        let fit = self.fit(Self::footprint(bytes));
        let mut idle = lock(&self.idle);
        let recent = idle.fitting(kind, &fit).flat_map(|(_, list)| {
            (list.len().saturating_sub(RECENT)..list.len()).map(move |at| (at, &list[at]))
        });
        let suiting = recent.filter(|(_, block)| own.contains(&block.memory().0));
        let chosen = choose(suiting, |busy| busy >= RUN_AHEAD_BLOCKS);
        if let Some(block) = chosen.and_then(|(capacity, at)| idle.remove(kind, capacity, at)) {
            return Ok(block);
        }
        drop(idle);
        self.take(bytes, mappable).inspect(|block| own.extend([block.memory().0]))
    }

    /// A landing buffer that nothing uses, if there is one or room for one. It never waits or frees.
    ///
    /// The caller records its uses and gives it back at once, so the pool always has all of them.
    pub(crate) fn take_landing(&self, bytes: usize) -> Option<Block> {
        let available = self.available();
        let mut idle = lock(&self.idle);
        let landings = || idle.of_kind(BlockKind::Landing);
        let large_enough = landings().filter(|(_, block)| block.capacity() >= bytes);
        if let Some((capacity, at)) = choose(large_enough, |_| false) {
            return idle.remove(BlockKind::Landing, capacity, at);
        }
        // Sizes vary, so they are rounded up by as much as a quarter.
        let grain = (bytes.checked_next_power_of_two()? / 8).max(ALIGNMENT);
        let capacity = bytes.next_multiple_of(grain);
        let held: usize = landings().map(|(_, block)| block.capacity()).sum();
        let busy = || landings().filter(|(_, block)| !may_free(block)).count();
        // A burst of small transfers leaves room for the buffers of a long one.
        let most = if capacity < LANDING_BYTES / 16 { LANDING_BYTES / 2 } else { LANDING_BYTES };
        let has_room = (landings().count() < MOST_LANDINGS || busy() < MOST_LANDINGS)
            && held + capacity <= most.min(available / 4)
            && capacity <= self.driver.info().max_allocation;
        drop(idle);
        has_room.then(|| self.allocate(capacity, BlockKind::Landing).ok())?
    }

    pub(crate) fn give_back(&self, block: Block) {
        block.discard_contents();
        lock(&self.idle).push(block.kind(), block.capacity(), block);
    }

    /// Frees the blocks whose uses are over, and tells whether none remains.
    pub(crate) fn trim(&self) -> bool {
        let mut idle = lock(&self.idle);
        let over = idle.remove_all(may_free);
        let emptied = idle.bytes() == 0;
        drop(idle);
        drop(over);
        emptied
    }

    /// Waits for the uses of every idle block, and frees them all.
    pub(crate) fn drain(&self) {
        let backoff = Backoff::new();
        while !self.trim() {
            std::thread::sleep(backoff.nap());
        }
    }

    fn in_use(&self) -> usize {
        let idle = lock(&self.idle);
        self.usage().used.saturating_sub(idle.bytes())
    }

    fn fit(&self, bytes: usize) -> Fit {
        fit(bytes, self.in_use(), self.usage().limit)
    }

    fn reuse(&self, fit: &Fit, kind: BlockKind, even_if_busy: bool) -> Option<Block> {
        let mut idle = lock(&self.idle);
        let lists = idle.fitting(kind, fit);
        let count: usize = lists.clone().map(|(_, list)| list.len()).sum();
        let far_ahead = count >= RUN_AHEAD_BLOCKS && count * fit.start() >= RUN_AHEAD_BYTES;
        let ends = lists.flat_map(|(_, list)| {
            let oldest = 0..list.len().min(ENDS);
            let newest = list.len().saturating_sub(ENDS).max(ENDS)..list.len();
            oldest.chain(newest).map(move |at| (at, &list[at]))
        });
        // A copy that is under way ends soon whatever the user's queues do, so its block will do.
        let copying = ends.clone().filter(|(_, block)| is_only_copied(block));
        let (capacity, at) = choose(ends, |_| even_if_busy || far_ahead)
            .or_else(|| choose(copying, |busy| busy >= RUN_AHEAD_BLOCKS))?;
        idle.remove(kind, capacity, at)
    }

    /// Frees idle blocks as their uses end, until there is room or none is left.
    fn free_and_allocate(&self, bytes: usize, kind: BlockKind) -> Result<Block> {
        let backoff = Backoff::new();
        loop {
            let is_last_try = self.trim() || self.available() < bytes;
            match self.allocate(bytes, kind) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && !is_last_try => {
                    std::thread::sleep(backoff.nap());
                }
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory && kind == BlockKind::Plain =>
                {
                    return self.fall_back(bytes).ok_or(error);
                }
                result => return result,
            }
        }
    }

    fn fall_back(&self, bytes: usize) -> Option<Block> {
        let charge = self.budget.charge(bytes)?;
        let (memory, owner) = self.fallback.get()?(bytes)?;
        Some(Block::borrowed(&self.driver, memory, bytes).owned_by(owner, charge))
    }

    /// Pays for memory that is not the pool's, freeing idle blocks if that is what it takes.
    pub(crate) fn charge(&self, bytes: usize) -> Result<Charge> {
        self.try_charge(bytes).or_else(|_| {
            self.trim();
            self.try_charge(bytes)
        })
    }

    fn allocate(&self, bytes: usize, kind: BlockKind) -> Result<Block> {
        Block::allocate(&self.driver, bytes, kind, self.try_charge(bytes)?)
    }

    fn try_charge(&self, bytes: usize) -> Result<Charge> {
        self.budget.charge(bytes).ok_or_else(|| {
            let Usage { limit, used, .. } = self.usage();
            let [wanted, used, limit] = [bytes, used, limit].map(Bytes);
            let message = format!(
                "cannot allocate {wanted} on {}: {used} of its {limit} device memory budget is in \
                 use. Drop arrays that are no longer needed, or raise the budget",
                self.driver.info().id()
            );
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }
}

/// Whether the block's uses are over, or its device is lost.
fn may_free(block: &Block) -> bool {
    block.poll_idle().unwrap_or(true)
}

/// Whether all that still uses the block is transfers whose copies have been enqueued.
fn is_only_copied(block: &Block) -> bool {
    let ends_soon = |fence: &Fence| fence.is_done() || (fence.owner() != 0 && fence.is_settled());
    block.dependencies(Mode::Overwrite).iter().all(|earlier| ends_soon(&earlier.fence))
}

/// The capacity and position of the first block that nothing uses, since a busy one would tie its new
/// owner to an old queue. If all are busy, the first of them, provided that their number is `enough`.
fn choose<'a>(
    blocks: impl Iterator<Item = (usize, &'a Block)>,
    enough: impl FnOnce(usize) -> bool,
) -> Option<(usize, usize)> {
    let mut first = None;
    let mut busy = 0;
    for (position, block) in blocks {
        if block.poll_idle().unwrap_or(false) {
            return Some((block.capacity(), position));
        }
        first.get_or_insert((block.capacity(), position));
        busy += 1;
    }
    first.filter(|_| enough(busy))
}
