//! Mapped device memory, with the least convenient behaviour that OpenCL allows.
//!
//! Each map gives a new address. It holds poison until the host has seen the map complete, and
//! what the host writes there reaches the device only when the unmap runs.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::POISON;
use super::gpu::Gpu;
use super::memory::poisoned_block;
use super::op::{Access, Action, Op};
use super::world::World;
use crate::Result;
use crate::backend::host::Block;
use crate::backend::{MapAccess, RawMemory, RawQueue};

/// The host's view of mapped bytes.
pub(super) struct Window {
    /// The device memory behind it.
    pub access: Access,
    /// Whether the view shows the old contents.
    keeps_contents: bool,
    view: usize,
    /// The view's memory, unless that outlives the mapping.
    fresh: Option<Block>,
    /// Whether the host has seen the map complete. If it never does, it has changed nothing.
    opened: AtomicBool,
}

impl Window {
    fn view(&self) -> NonNull<u8> {
        NonNull::new(self.view as *mut u8).expect("a view has an address")
    }

    /// Whether the host has left the view alone.
    ///
    /// # Safety
    /// The host has not yet been told that it may use the view.
    pub unsafe fn is_untouched(&self) -> bool {
        if self.fresh.is_none() {
            return true;
        }
        // SAFETY: the view holds that many bytes, and is not the host's yet.
        let view =
            unsafe { NonNull::slice_from_raw_parts(self.view(), self.access.bytes).as_ref() };
        view.chunks(4096).all(|chunk| *chunk == [POISON; 4096][..chunk.len()])
    }

    /// Shows the device's bytes in the view, or for an overwrite, poison.
    ///
    /// # Safety
    /// The device memory is allocated, and nothing writes it or uses the view.
    pub unsafe fn open(&self) {
        let Access { start, bytes, .. } = self.access;
        self.opened.store(true, Relaxed);
        // SAFETY: the caller's promise.
        unsafe {
            if self.keeps_contents {
                self.view().as_ptr().copy_from_nonoverlapping(start as *const u8, bytes);
            } else if self.fresh.is_none() {
                self.view().write_bytes(POISON, bytes);
            }
        }
    }

    /// Gives the device what the host wrote.
    ///
    /// # Safety
    /// The device memory is allocated, and nothing uses it or writes the view.
    pub unsafe fn close(&self) {
        let Access { start, bytes, writes, .. } = self.access;
        if writes && (self.opened.load(Relaxed) || !self.keeps_contents) {
            // SAFETY: the caller's promise.
            unsafe { ptr::copy_nonoverlapping(self.view().as_ptr(), start as *mut u8, bytes) }
        }
    }
}

impl World {
    /// Checks that one access of a new operation keeps clear of what is mapped.
    pub fn check_unmapped(&mut self, op: &Op, access: &Access) -> Result<()> {
        if access.on_host || self.memory.windows.is_empty() {
            return Ok(());
        }
        // For anything but another mapping, a mapped part counts as the whole block.
        let reach = match (&op.action, self.memory.device.holding(access.start)) {
            (Some(Action::Map(_) | Action::Unmap(_)), _) | (_, None) => *access,
            (_, Some((block, _))) => Access { writes: access.writes, ..Access::exclusive(&block) },
        };
        if !self.memory.windows.iter().any(|window| window.access.conflicts_with(&reach)) {
            return Ok(());
        }
        let place = self.memory.describe(access);
        Err(self.violation(format!("{op} {} {place}, which the host has mapped", access.verb())))
    }
}

impl Gpu {
    /// Maps `range` of `memory`, at the address `view` if there is one, which outlives the mapping.
    pub unsafe fn map(
        &self,
        queue: RawQueue,
        memory: RawMemory,
        range: Range<usize>,
        access: MapAccess,
        view: Option<usize>,
    ) -> Result<NonNull<u8>> {
        let mut world = self.call("map")?;
        if !world.memory.device.holding(memory.0).is_some_and(|(_, block)| block.mappable) {
            return Err(world.violation("memory that is not mappable is mapped".into()));
        }
        let (view, fresh) = match view {
            Some(address) => (address, None),
            None => poisoned_block(range.len()).map(|block| (block.range().start, Some(block)))?,
        };
        let keeps_contents = access != MapAccess::Overwrite;
        let access = Access::new(memory.0 + range.start, range.len(), access != MapAccess::Read);
        let window = Arc::new(Window { access, keeps_contents, view, fresh, opened: false.into() });
        // SAFETY: a map names no host memory.
        unsafe { world.submit(queue, Action::Map(window.clone()))? };
        world.memory.windows.push(window.clone());
        self.run_early(world);
        Ok(window.view())
    }

    pub fn unmap(&self, queue: RawQueue, ptr: NonNull<u8>) -> Result<()> {
        let mut world = self.call("unmap")?;
        let Some(index) = world.memory.windows.iter().position(|w| w.view() == ptr) else {
            return Err(world.violation(format!("{ptr:p} is unmapped, but is not mapped")));
        };
        let window = world.memory.windows.swap_remove(index);
        // SAFETY: an unmap names no host memory.
        unsafe { world.submit(queue, Action::Unmap(window))? };
        self.run_early(world);
        Ok(())
    }
}
