//! Memory that the caller owns and frees, page-locked for a while.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;

use crate::memory::Registration;
use crate::{Bytes, Device, Error, Result};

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
    /// Like [`register`](Self::register), for `bytes` that the caller frees. Memory that is already
    /// pinned, even in part, is left as it is.
    ///
    /// # Safety
    /// The memory is writable. It stays allocated until the result has been dropped, or for ever if
    /// that is forgotten or [reports a leak](Self::leaked_bytes). No transfer uses it at the drop.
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
        // SAFETY: no transfer uses the memory, as `register_raw` demands. A failure is reported.
        let _ = unsafe { self.registration.undo() };
    }
}

impl fmt::Debug for Registered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Registered({} at {:#x})", Bytes(self.addresses.len()), self.addresses.start)
    }
}
