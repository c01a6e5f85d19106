//! One allocation of host memory, page-locked if the driver allowed it.
//!
//! Whoever drops a block has made sure that no queued work uses it.

use std::any::Any;
use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;

use super::budget::Charge;
use super::registration::Registration;
use crate::Result;
use crate::backend::{Driver, RawPinned};
use crate::copy::parallel_for;
use crate::platform::{HUGE_PAGE, PAGE, Pages, prefer_huge_pages};
use crate::sync::abandon;

pub(crate) struct HostBlock {
    driver: Arc<Driver>,
    bytes: NonNull<[u8]>,
    backing: Option<Backing>,
}

enum Backing {
    /// Memory that `owner` keeps allocated, and that may be registered.
    Owned {
        owner: Box<dyn Any + Send + Sync>,
        registration: Registration,
    },
    Driver {
        raw: RawPinned,
        charge: Charge,
    },
}

// SAFETY: the block owns its memory, and hands out only raw pointers.
unsafe impl Send for HostBlock {}
// SAFETY: as above.
unsafe impl Sync for HostBlock {}

impl HostBlock {
    /// Zeroed page-locked memory, which `charge` pays for.
    pub(super) fn pinned(driver: &Arc<Driver>, bytes: usize, charge: Charge) -> Result<Self> {
        if !driver.info().can_register {
            let raw = driver.call(|backend| backend.alloc_pinned(bytes, fault_in))?;
            let bytes = NonNull::slice_from_raw_parts(raw.ptr, bytes);
            let backing = Some(Backing::Driver { raw, charge });
            let mut block = Self { driver: driver.clone(), bytes, backing };
            block.zero();
            return Ok(block);
        }
        // Registering huge pages that many threads touched is seven times faster than cuMemHostAlloc.
        let mut block = Self::pageable(driver, bytes)?;
        // SAFETY: the pages are new, so they are zero and nobody else has them.
        fault_in(unsafe { block.bytes.as_mut() });
        block.register(charge)?;
        Ok(block)
    }

    /// Zeroed ordinary memory, for when pinning fails.
    pub(crate) fn pageable(driver: &Arc<Driver>, bytes: usize) -> Result<Self> {
        let pages = Pages::new(bytes)?;
        let bytes = NonNull::slice_from_raw_parts(pages.ptr(), bytes);
        // SAFETY: `pages` keeps the memory allocated.
        Ok(unsafe { Self::adopt(driver, bytes, Box::new(pages)) })
    }

    /// # Safety
    /// `owner` keeps `bytes` allocated, and is the only other way to them.
    pub(super) unsafe fn adopt(
        driver: &Arc<Driver>,
        bytes: NonNull<[u8]>,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        let backing = Backing::Owned { owner, registration: Registration::new(driver) };
        Self { driver: driver.clone(), bytes, backing: Some(backing) }
    }

    /// Registers a block that is not the driver's own.
    pub(super) fn register(&mut self, charge: Charge) -> Result<()> {
        let Some(Backing::Owned { registration, .. }) = &mut self.backing else { return Ok(()) };
        // SAFETY: the block's owner is dropped only after `undo` succeeds.
        unsafe { registration.add(self.bytes, charge) }
    }

    /// Makes a registered block pageable again, and tells whether the driver let go of it.
    fn unregister(&mut self) -> bool {
        let Some(Backing::Owned { owner, registration }) = &mut self.backing else { return false };
        // SAFETY: `&mut self` shows that no transfer has the block.
        let released = unsafe { registration.undo() };
        if !released {
            abandon(mem::replace(owner, Box::new(())));
        }
        released
    }

    /// The adopted owner, if it is a `T` and the driver lets go of its memory.
    pub(super) fn take_owner<T: Any>(&mut self) -> Option<T> {
        if !(self.is_owned_by::<T>() && self.unregister()) {
            return None;
        }
        let Some(Backing::Owned { owner, .. }) = self.backing.take() else { return None };
        owner.downcast().ok().map(|owner| *owner)
    }

    fn is_owned_by<T: Any>(&self) -> bool {
        matches!(&self.backing, Some(Backing::Owned { owner, .. }) if owner.is::<T>())
    }

    pub(crate) fn ptr(&self) -> NonNull<u8> {
        self.bytes.cast()
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn pinned_bytes(&self) -> usize {
        match &self.backing {
            Some(Backing::Owned { registration, .. }) => registration.bytes(),
            Some(Backing::Driver { .. }) => self.len(),
            None => 0,
        }
    }

    /// Whether it can serve another request: it is pinned, and was never a caller's allocation.
    pub(super) fn is_reusable(&self) -> bool {
        let ours =
            self.is_owned_by::<Pages>() || matches!(self.backing, Some(Backing::Driver { .. }));
        ours && self.pinned_bytes() == self.len()
    }

    pub(super) fn zero(&mut self) {
        // SAFETY: `&mut self` makes the bytes ours alone, and each call gets its own part.
        unsafe {
            for_each_huge_page(self.bytes, |part| part.cast::<u8>().write_bytes(0, part.len()))
        }
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        self.unregister();
        if let Some(Backing::Driver { raw, charge }) = self.backing.take() {
            // SAFETY: the memory is ours, and no queued work uses it.
            if self.driver.release(|backend| unsafe { backend.free_pinned(raw) }).is_err() {
                abandon(charge);
                self.driver.leak(self.len());
            }
        }
    }
}

/// Makes new memory resident before a download: in huge pages, and on all workers. It sets some of
/// the bytes to zero.
///
/// Page faults cost more than the transfer that causes them, unless they are taken this way.
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// # let on_device = gpu.upload(&vec![1u8; 4 << 20])?;
/// let mut fresh = vec![0u8; on_device.len()];
/// pinflow::fault_in(&mut fresh); // `to_vec` does this itself.
/// on_device.download(&mut fresh)?;
/// # assert!(fresh.iter().all(|&byte| byte == 1));
/// # Ok::<(), pinflow::Error>(())
/// ```
pub fn fault_in(bytes: &mut [u8]) {
    let bytes = NonNull::from(bytes);
    if bytes.len() < HUGE_PAGE {
        return;
    }
    prefer_huge_pages(bytes.cast(), bytes.len());
    // SAFETY: every offset is inside `part`, which is borrowed mutably.
    unsafe {
        for_each_huge_page(bytes, |part| {
            (0..part.len())
                .step_by(PAGE)
                .for_each(|at| part.cast::<u8>().add(at).write_volatile(0));
        });
    }
}

/// Cuts `bytes` at huge page boundaries, so that no two threads fault on the same page.
///
/// # Safety
/// `visit` is sound for disjoint parts of `bytes`, on many threads at once.
unsafe fn for_each_huge_page(bytes: NonNull<[u8]>, visit: unsafe fn(NonNull<[u8]>)) {
    let start = bytes.cast::<u8>().as_ptr() as usize;
    let first = start / HUGE_PAGE;
    let end = start + bytes.len();
    let visited = parallel_for(0..end.div_ceil(HUGE_PAGE) - first, |page| {
        let from = start.max((first + page) * HUGE_PAGE);
        let to = end.min((first + page + 1) * HUGE_PAGE);
        if let Some(part) = NonNull::new(from as *mut u8) {
            // SAFETY: the parts are disjoint, and the loop returns only after all are visited.
            unsafe { visit(NonNull::slice_from_raw_parts(part, to - from)) };
        }
        Ok(())
    });
    debug_assert!(visited.is_ok());
}
