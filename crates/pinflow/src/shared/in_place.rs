//! One allocation that the host and the device take turns in.
//!
//! The host's turn is a *window*, which opens behind the device's uses and is closed before the
//! next. Maps and unmaps are recorded as writes of the array, so kernels on any queue follow them.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;

use crate::backend::{HostMemory, MapAccess, Offer, RawQueue, RawShared};
use crate::memory::{Block, Charge, Mode, charge_pinned};
use crate::sync::abandon;
use crate::{Array, Device, Layout, Queue, Result, Use};

pub(super) struct InPlace {
    raw: ManuallyDrop<Box<dyn RawShared>>,
    charge: Option<Charge>,
    bytes: usize,
    /// If not, opening a window only waits for the device.
    needs_mapping: bool,
    /// Carries maps and unmaps, which may wait there for kernels. Made at first use.
    queue: Option<Queue>,
    window: Option<Window>,
}

#[derive(Clone)]
struct Window {
    address: usize,
    range: Range<usize>,
    access: MapAccess,
    /// Whether the host has seen the device finish.
    ready: bool,
}

impl InPlace {
    /// The allocation, and the array of `layout` that tracks its uses.
    pub(super) fn new(
        device: &Device,
        offer: &Offer,
        layout: Layout,
        adopted: Option<&HostMemory>,
    ) -> Result<(Self, Array)> {
        let driver = device.driver();
        let bytes = layout.bytes();
        let charge = match (offer.pinned, adopted) {
            (true, _) => Some(charge_pinned(bytes)?),
            (false, None) => Some(device.pool().charge(bytes)?),
            (false, Some(_)) => None,
        };
        // SAFETY: the policy has checked the adopted memory against the offer.
        let raw =
            driver.call(|backend| unsafe { backend.share(offer.placement, bytes, adopted) })?;
        let array = Array::wrap(device, Block::borrowed(driver, raw.memory(), bytes), layout);
        let raw = ManuallyDrop::new(raw);
        let needs_mapping = offer.needs_mapping();
        Ok((Self { raw, charge, bytes, needs_mapping, queue: None, window: None }, array))
    }

    pub(super) fn raw(&self) -> &dyn RawShared {
        &**self.raw
    }

    /// Starts to open a window for reading `range`, unless that would mean waiting for a kernel.
    pub(super) fn open_ahead(&mut self, array: &Array, range: Range<usize>) -> Result<()> {
        let delayed = self.window.as_ref().is_some_and(|window| !window.ready);
        if delayed { Ok(()) } else { self.start_opening(array, range, MapAccess::Read) }
    }

    /// Starts to open a window that serves `access` to `range`, unless one is there.
    fn start_opening(
        &mut self,
        array: &Array,
        mut range: Range<usize>,
        mut access: MapAccess,
    ) -> Result<()> {
        if let Some(open) = &self.window {
            let writable = open.access != MapAccess::Read;
            let covers = open.range.start <= range.start && range.end <= open.range.end;
            if covers && (writable || access == MapAccess::Read) {
                return Ok(());
            }
            // The host uses varying ranges, so map everything once instead of each range.
            range = 0..self.bytes;
            if writable || access != MapAccess::Read {
                access = MapAccess::Write;
            }
            self.close(array)?;
        }
        if let Some(start) = self.raw.address().filter(|_| !self.needs_mapping) {
            let address = start.as_ptr() as usize;
            self.window = Some(Window { address, range: 0..self.bytes, access, ready: false });
            return Ok(());
        }
        self.enqueue(array, |this, queue| {
            // SAFETY: no window is open, and the range lies in the allocation.
            let address = unsafe { this.raw.map(queue, range.clone(), access) }?.as_ptr() as usize;
            this.window = Some(Window { address, range, access, ready: false });
            Ok(())
        })
    }

    /// The first byte of `range`, which the host may use for `access` until `close`.
    ///
    /// Also tells whether the driver was allowed to leave those bytes uninitialised.
    pub(super) fn open(
        &mut self,
        array: &Array,
        range: Range<usize>,
        access: MapAccess,
    ) -> Result<(NonNull<u8>, bool)> {
        self.start_opening(array, range.clone(), access)?;
        let Some(window) = &mut self.window else { unreachable!("a window was just opened") };
        if !window.ready {
            // Kernels that only read may go on beside a host that does.
            let beside = !self.needs_mapping && window.access == MapAccess::Read;
            let mode = if beside { Mode::Read } else { Mode::Write };
            for earlier in array.block().dependencies(mode) {
                array.device().engine().wait_done(&earlier.fence, None)?;
                earlier.check()?;
            }
            array.device().driver().check()?;
            window.ready = true;
        }
        let first = window.address + (range.start - window.range.start);
        // SAFETY: a window's address is not null.
        let first = unsafe { NonNull::new_unchecked(first as *mut u8) };
        Ok((first, self.needs_mapping && window.access == MapAccess::Overwrite))
    }

    /// Closes the window. After an error the window is still open.
    pub(super) fn close(&mut self, array: &Array) -> Result<()> {
        let Some(Window { address, ready, .. }) =
            self.window.clone().filter(|_| self.needs_mapping)
        else {
            self.window = None;
            return Ok(());
        };
        // Rusticl refuses to unmap what it has not yet mapped.
        if !ready {
            array.wait()?;
        }
        self.enqueue(array, |this, queue| {
            // SAFETY: this is the open mapping, and no slice of it outlives the array's borrow.
            unsafe { this.raw.unmap(queue, NonNull::new_unchecked(address as *mut u8)) }?;
            this.window = None;
            Ok(())
        })
    }

    /// Closes the window, and tells a driver that keeps two copies to send `range` now.
    pub(super) fn send_ahead(&mut self, array: &Array, range: Range<usize>) -> Result<()> {
        self.close(array)?;
        if !self.needs_mapping {
            return Ok(());
        }
        // SAFETY: no window is open, and the range lies in the allocation.
        self.enqueue(array, |this, queue| unsafe { this.raw.prefetch(queue, range) })
    }

    /// Makes a driver call that puts work behind every use of the array.
    fn enqueue(
        &mut self,
        array: &Array,
        call: impl FnOnce(&mut Self, RawQueue) -> Result<()>,
    ) -> Result<()> {
        let queue = self.queue.clone().map_or_else(|| array.device().queue(), Ok)?;
        self.queue = Some(queue.clone());
        queue.submit(Use::internal(array, Mode::Write), |_, _| {
            array.device().driver().call(|_| call(self, queue.handle().raw()))
        })
    }

    /// Waits for the array's uses and frees the memory, or if their end is not proved, leaks it.
    pub(super) fn release(&mut self, array: &Array) {
        let driver = array.device().driver();
        let idle = driver.check().and_then(|()| {
            self.close(array).or_else(|_| self.close(array))?;
            array.wait()
        });
        // SAFETY: the memory is not mapped, and every use of it is over.
        let free = |()| driver.release(|_| unsafe { self.raw.free() });
        let freed = idle.and_then(free);
        // SAFETY: the storage calls this once, when it is dropped.
        let raw = unsafe { ManuallyDrop::take(&mut self.raw) };
        if freed.is_err() {
            abandon((raw, self.charge.take()));
            driver.leak(self.bytes);
        }
    }
}
