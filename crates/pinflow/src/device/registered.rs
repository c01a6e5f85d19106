//! Memory that the caller owns and frees, page-locked for a while.
//!
//! Other transfers may read the same memory, on another thread or in the background. A registration
//! ends only after every transfer that found the memory pinned has finished.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;

use crate::memory::Registration;
use crate::{Bytes, Device, Element, Error, Result};

/// Keeps the caller's memory page-locked, so that transfers use it directly.
///
/// Dropping it unregisters at once, which on CUDA waits until the GPU is idle.
#[must_use = "the memory is unregistered when this is dropped"]
pub struct Registered {
    registration: Registration,
    addresses: Range<usize>,
    device: Device,
}

impl Device {
    /// Page-locks `values` where they are while `scope` runs, if the pinned budget and the
    /// driver allow it, so that transfers from them need no copy by the CPU.
    ///
    /// The registration ends before this returns, which on CUDA waits until the GPU is idle. It
    /// is worthwhile only for memory that crosses the link many times.
    ///
    /// ```
    /// # let gpu = pinflow::Device::best()?;
    /// let table = vec![1.5f32; 1 << 20];
    /// let mut on_device = gpu.buffer::<f32>(table.len())?;
    /// gpu.with_registered(&table, |table| (0..3).try_for_each(|_| on_device.upload(table).map(drop)))?;
    /// # Ok::<(), pinflow::Error>(())
    /// ```
    pub fn with_registered<T: Element, R>(&self, values: &[T], scope: impl FnOnce(&[T]) -> R) -> R {
        // SAFETY: `values` is borrowed for longer than this frame, which nobody can leak. Only
        // transfers use it meanwhile, and the registration's end waits for those.
        let _held = unsafe { self.register_raw(values.as_ptr() as _, size_of_val(values)) };
        scope(values)
    }

    /// Like [`with_registered`](Self::with_registered), for memory that downloads write to.
    pub fn with_registered_mut<T: Element, R>(
        &self,
        values: &mut [T],
        scope: impl FnOnce(&mut [T]) -> R,
    ) -> R {
        // SAFETY: as above.
        let _held = unsafe { self.register_raw(values.as_mut_ptr().cast(), size_of_val(values)) };
        scope(values)
    }

    /// Like [`register`](Self::register), for `bytes` that the caller frees. Memory that is already
    /// pinned, even in part, is left as it is.
    ///
    /// # Safety
    /// The memory is writable. It stays allocated until the result has been dropped, and no transfer
    /// uses it at that time. If the result is forgotten, or the device then
    /// [reports a leak](Self::leaked_bytes), the memory is never freed.
    pub unsafe fn register_raw(&self, first: *mut u8, bytes: usize) -> Result<Registered> {
        self.check()?;
        let end = first.addr().checked_add(bytes).filter(|_| bytes == 0 || !first.is_null());
        let Some(end) = end else {
            return Err(Error::invalid(format!("cannot register {} at {first:p}", Bytes(bytes))));
        };
        let run = NonNull::new(first).map(|first| NonNull::slice_from_raw_parts(first, bytes));
        let spare = self.engine().options.staging;
        // SAFETY: the caller keeps the memory allocated until the drop has undone this.
        let registration = unsafe { self.host_pool().register_lent(run, spare, || true) };
        Ok(Registered { registration, addresses: first.addr()..end, device: self.clone() })
    }
}

impl Registered {
    /// Whether all of the memory is really page-locked. See [`Pinned::is_pinned`](crate::Pinned::is_pinned).
    pub fn is_pinned(&self) -> bool {
        let mut at = self.addresses.start;
        while at < self.addresses.end {
            match self.device.driver().call(|backend| Ok(backend.pinned_extent(at))) {
                Ok(Some(pinned)) => at = pinned.end,
                _ => return false,
            }
        }
        true
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: only transfers use the memory. A failure is reported as a leak.
        let _ = unsafe { self.registration.undo() };
    }
}

impl fmt::Debug for Registered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Registered({} at {:#x})", Bytes(self.addresses.len()), self.addresses.start)
    }
}
