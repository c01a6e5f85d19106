//! One device allocation, with the uses that may still be running on it.
//!
//! A read follows the last write. A write follows every use. A use is forgotten only when it is
//! over, or when a later event provably covers it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::Fence;
use super::budget::Charge;
use crate::backend::{Driver, RawMemory, RawShared, Stack, omits};
use crate::sync::{abandon, lock};
use crate::{Error, ErrorKind, Result};

/// Past this many remembered uses, the driver is asked which of them are over.
const USES_BEFORE_POLLING: usize = 16;

/// What a use does with the contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Read,
    /// Changes some of them, or reads them too.
    Write,
    /// Replaces them all, so a failed earlier write does not matter.
    Overwrite,
}

/// What a block was allocated as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum BlockKind {
    Plain,
    Mappable,
    Images(Stack),
    /// Where a wire form arrives. A finishing kernel may wait for the device, so no array gets one.
    Landing,
}

/// An earlier use that a new one must follow.
pub(crate) struct Dependency {
    pub fence: Fence,
    /// Whether the new use needs the contents that this one wrote.
    needed: bool,
}

impl Dependency {
    /// A dependency that only orders: the new use does not fail if that work fails.
    pub(crate) fn after(fence: Fence) -> Self {
        Self { fence, needed: false }
    }

    /// Fails if the needed contents are known never to arrive.
    pub(crate) fn check(&self) -> Result<()> {
        match self.fence.error().filter(|_| self.needed) {
            None => Ok(()),
            Some(cause) if cause.kind() == ErrorKind::DeviceLost => Err(cause.clone()),
            Some(cause) => {
                let context =
                    "the array is invalid until overwritten, because a write to it failed";
                Err(cause.clone().context(context).with_kind(ErrorKind::Poisoned))
            }
        }
    }
}

#[derive(Default)]
struct Uses {
    writer: Option<Fence>,
    /// Readers, and earlier uses that the writer does not cover.
    others: SmallVec<[Fence; 2]>,
    /// Uses that one of those above always waits for, oldest first.
    indirect: VecDeque<Fence>,
    /// The length of `others` at which it is next searched for uses that are over.
    next_search: usize,
    writes: u64,
    /// Whether a new owner has yet to write. Until then no use covers the old owner's.
    inherited: bool,
}

/// Frees another allocator's memory when it is dropped.
pub(crate) type Owner = Box<dyn Send + Sync>;

impl Uses {
    fn dependencies(&self, mode: Mode, indirect_too: bool) -> SmallVec<[Dependency; 2]> {
        let needed = mode != Mode::Overwrite;
        let writer = self.writer.iter().map(|fence| Dependency { fence: fence.clone(), needed });
        let mut all: SmallVec<_> = writer.collect();
        if mode != Mode::Read || self.inherited {
            let others =
                self.others.iter().chain(self.indirect.iter().take_while(|_| indirect_too));
            let running = others.filter(|fence| !fence.is_done());
            all.extend(running.map(|fence| Dependency { fence: fence.clone(), needed: false }));
        }
        all
    }
}

pub(crate) struct Block {
    driver: Arc<Driver>,
    memory: RawMemory,
    capacity: usize,
    kind: BlockKind,
    /// Present if transfers map it, and work in place.
    mapping: Option<Arc<dyn RawShared>>,
    /// Present if the memory is ours to free.
    charge: Option<Charge>,
    /// Present if it is freed by dropping this, and not through the driver.
    owner: Option<Owner>,
    uses: Mutex<Uses>,
}

impl Block {
    pub(super) fn allocate(
        driver: &Arc<Driver>,
        bytes: usize,
        kind: BlockKind,
        charge: Charge,
    ) -> Result<Self> {
        let mut block = Self::borrowed(driver, RawMemory(0), bytes);
        block.memory =
            driver.call(|backend| match (kind, backend.mappable(), backend.imaging()) {
                (BlockKind::Mappable, Some(placement), _) => {
                    // SAFETY: no memory is adopted.
                    let raw = unsafe { backend.share(placement, bytes, None) }?;
                    Ok(block.mapping.insert(raw.into()).memory())
                }
                (BlockKind::Images(stack), _, Some(imaging)) => imaging.alloc_images(stack),
                _ => backend.alloc(bytes),
            })?;
        block.kind = kind;
        block.charge = Some(charge);
        Ok(block)
    }

    /// Tracks memory that someone else frees.
    pub(crate) fn borrowed(driver: &Arc<Driver>, memory: RawMemory, capacity: usize) -> Self {
        Self {
            driver: driver.clone(),
            memory,
            capacity,
            kind: BlockKind::Plain,
            mapping: None,
            charge: None,
            owner: None,
            uses: Mutex::default(),
        }
    }

    /// Makes a borrowed block ours, until `owner` is dropped with it.
    pub(super) fn owned_by(mut self, owner: Owner, charge: Charge) -> Self {
        self.owner = Some(owner);
        self.charge = Some(charge);
        self
    }

    pub(crate) fn memory(&self) -> RawMemory {
        self.memory
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    /// Whether transfers map it, and work in place.
    pub(crate) fn is_mappable(&self) -> bool {
        self.kind == BlockKind::Mappable
    }

    pub(crate) fn mapping(&self) -> Option<&Arc<dyn RawShared>> {
        self.mapping.as_ref()
    }

    /// Whether it is a stack of images, which only kernels can read.
    pub(crate) fn is_images(&self) -> bool {
        matches!(self.kind, BlockKind::Images(_))
    }

    pub(super) fn kind(&self) -> BlockKind {
        self.kind
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.charge.is_some()
    }

    /// How many writes there have been.
    pub(crate) fn writes(&self) -> u64 {
        lock(&self.uses).writes
    }

    /// What a use in `mode` must follow, the last write first.
    pub(crate) fn dependencies(&self, mode: Mode) -> SmallVec<[Dependency; 2]> {
        lock(&self.uses).dependencies(mode, true)
    }

    /// Like `dependencies`, without the uses that the listed ones wait for anyway. A transfer's
    /// cost then does not grow with the number of transfers queued on the array.
    pub(crate) fn direct_dependencies(&self, mode: Mode) -> SmallVec<[Dependency; 2]> {
        lock(&self.uses).dependencies(mode, mode == Mode::Read)
    }

    /// Remembers a use that ends with `fence`.
    pub(crate) fn record(&self, mode: Mode, fence: Fence) {
        let uses = &mut *lock(&self.uses);
        if mode != Mode::Read {
            uses.writes += 1;
            uses.inherited = false;
            uses.others.extend(uses.writer.replace(fence.clone()));
            // A fence with an event was enqueued behind all of its dependencies. Any other may be
            // cancelled before they are over.
            if fence.event().is_some() {
                uses.others.clear();
                uses.indirect.clear();
            } else if fence.always_waits() {
                uses.indirect.extend(uses.others.drain(..));
            }
        }
        while uses.indirect.pop_front_if(|old| self.is_over(old)).is_some() {}
        let many = uses.others.len() > USES_BEFORE_POLLING;
        if !many || uses.others.len() >= uses.next_search {
            let covers =
                |old: &Fence| fence.event().zip(old.event()).is_some_and(|(a, b)| a.covers(b));
            let over = |old: &Fence| (!many || old.poll().is_ok()) && self.is_over(old);
            uses.others.retain(|old| !covers(old) && !over(old));
            uses.next_search = 2 * uses.others.len();
        }
        if mode == Mode::Read {
            uses.others.push(fence);
        }
    }

    /// Forgets that the last write failed, for a new owner to whom the contents mean nothing.
    pub(crate) fn discard_contents(&self) {
        let mut uses = lock(&self.uses);
        let writer = uses.writer.take();
        uses.others.extend(writer);
        uses.inherited = true;
    }

    /// Whether every use is over. An error means that the device is lost.
    pub(crate) fn poll_idle(&self) -> Result<bool> {
        self.driver.check()?;
        let Uses { writer, others, indirect, .. } = &*lock(&self.uses);
        for fence in writer.iter().chain(others.iter().rev()).chain(indirect) {
            if !omits!(self.driver, Free) && !fence.poll()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A use that failed on a lost device may have left work in a queue with no event behind it.
    fn is_over(&self, fence: &Fence) -> bool {
        fence.is_done() && (fence.error().is_none() || self.driver.lost().is_none())
    }

    fn free(&self) -> Result<()> {
        self.driver.check_process()?;
        let Uses { writer, others, indirect, .. } = &*lock(&self.uses);
        let mut uses = writer.iter().chain(others).chain(indirect);
        if !uses.all(|fence| self.is_over(fence)) && !omits!(self.driver, Free) {
            return Err(Error::new(ErrorKind::DeviceLost, "the memory may still be in use"));
        }
        if self.owner.is_some() {
            return Ok(());
        }
        // SAFETY: the memory is ours, and every use of it is over.
        self.driver.release(|backend| unsafe {
            self.mapping.as_ref().map_or_else(|| backend.free(self.memory), |raw| raw.free())
        })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.is_ours() && self.free().is_err() {
            abandon((self.charge.take(), self.owner.take(), self.mapping.take()));
            self.driver.leak(self.capacity);
        }
    }
}
