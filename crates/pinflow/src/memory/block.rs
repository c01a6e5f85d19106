//! One device allocation, with the uses that may still be running on it.
//!
//! A read follows the last write. A write follows every use. A use is forgotten only when it is
//! over, or when a later event provably covers it.

use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::Fence;
use super::abandoned::abandon;
use super::budget::Charge;
use crate::backend::{Driver, RawMemory, Stack, omits};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// Past this many remembered uses, the driver is asked which of them are over.
const CROWD: usize = 16;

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
pub(super) enum Form {
    Plain,
    Mappable,
    Images(Stack),
}

/// An earlier use that a new one must follow.
pub(crate) struct Dependency {
    pub fence: Fence,
    /// Whether the new use needs the contents that this one wrote.
    needed: bool,
}

impl Dependency {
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
    writes: u64,
    /// Whether a new owner has yet to write. Until then no use covers the old owner's.
    inherited: bool,
}

/// What keeps another allocator's memory.
pub(crate) type Owner = Box<dyn Send + Sync>;

pub(crate) struct Block {
    driver: Arc<Driver>,
    memory: RawMemory,
    capacity: usize,
    form: Form,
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
        form: Form,
        charge: Charge,
    ) -> Result<Self> {
        let memory = driver.call(|backend| match (form, backend.mapping(), backend.imaging()) {
            (Form::Mappable, Some(mapping), _) => mapping.alloc_mappable(bytes),
            (Form::Images(stack), _, Some(imaging)) => imaging.alloc_images(stack),
            _ => backend.alloc(bytes),
        })?;
        let mut block = Self::borrowed(driver, memory, bytes);
        (block.form, block.charge) = (form, Some(charge));
        Ok(block)
    }

    /// Tracks memory that someone else frees.
    pub(crate) fn borrowed(driver: &Arc<Driver>, memory: RawMemory, capacity: usize) -> Self {
        let (driver, uses) = (driver.clone(), Mutex::default());
        Self { driver, memory, capacity, form: Form::Plain, charge: None, owner: None, uses }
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
        self.form == Form::Mappable
    }

    /// Whether it is a stack of images, which only kernels can read.
    pub(crate) fn is_images(&self) -> bool {
        matches!(self.form, Form::Images(_))
    }

    pub(super) fn form(&self) -> Form {
        self.form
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
        let uses = lock(&self.uses);
        let needed = mode != Mode::Overwrite;
        let writer = uses.writer.iter().map(|fence| Dependency { fence: fence.clone(), needed });
        let follows_all = mode != Mode::Read || uses.inherited;
        let others = uses.others.iter().filter(|fence| follows_all && !fence.is_done());
        writer
            .chain(others.map(|fence| Dependency { fence: fence.clone(), needed: false }))
            .collect()
    }

    /// Remembers a use that ends with `fence`.
    pub(crate) fn record(&self, mode: Mode, fence: Fence) {
        let mut uses = lock(&self.uses);
        // A fence with an event was enqueued behind all of its dependencies. One without may yet
        // be cancelled before they are over.
        let covers = |old: &Fence| match (fence.event(), old.event()) {
            (Some(_), _) if mode != Mode::Read => true,
            (Some(new), Some(old)) => new.covers(old),
            _ => false,
        };
        if mode != Mode::Read {
            uses.writes += 1;
            uses.inherited = false;
            let replaced = uses.writer.replace(fence.clone());
            uses.others.extend(replaced);
        }
        let crowded = uses.others.len() > CROWD && uses.others.len().is_power_of_two();
        let over = |old: &Fence| old.is_done() || (crowded && old.poll().unwrap_or(false));
        uses.others.retain(|old| !covers(old) && !over(old));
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
        for dependency in self.dependencies(Mode::Overwrite) {
            if !omits!(self.driver, Free) && !dependency.fence.poll()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn free(&self) -> Result<()> {
        self.driver.check_process()?;
        let over = |earlier: &Dependency| {
            let cut_off = self.driver.lost().is_some() && earlier.fence.error().is_some();
            (earlier.fence.is_done() && !cut_off) || omits!(self.driver, Free)
        };
        if !self.dependencies(Mode::Overwrite).iter().all(over) {
            return Err(Error::new(ErrorKind::DeviceLost, "the memory may still be in use"));
        }
        if self.owner.is_some() {
            return Ok(());
        }
        // SAFETY: the memory is ours, and every use of it is over.
        self.driver.release(|backend| unsafe {
            match backend.imaging().filter(|_| self.is_images()) {
                Some(imaging) => imaging.free_images(self.memory),
                None => backend.free(self.memory),
            }
        })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.is_ours() && self.free().is_err() {
            abandon((self.charge.take(), self.owner.take()));
            self.driver.leak(self.capacity);
        }
    }
}
