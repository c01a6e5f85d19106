//! Page-locking existing memory in place.

use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;

use super::budget::Charge;
use crate::Result;
use crate::backend::Driver;

/// Ranges that we registered. Its owner keeps their memory allocated until `undo` has succeeded.
pub(crate) struct Registration {
    driver: Arc<Driver>,
    pieces: Vec<(NonNull<u8>, Charge)>,
    bytes: usize,
}

// SAFETY: the pointers are only passed to the driver, which any thread may call.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Registration {
    pub(crate) fn new(driver: &Arc<Driver>) -> Self {
        Self { driver: driver.clone(), pieces: Vec::new(), bytes: 0 }
    }

    /// How much is registered.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Registers one more range, which `charge` pays for.
    ///
    /// # Safety
    /// The range stays allocated until `undo` has returned `true`, or for ever.
    pub(crate) unsafe fn add(
        &mut self,
        range: NonNull<[u8]>,
        read_only: bool,
        charge: Charge,
    ) -> Result<()> {
        // SAFETY: the caller keeps the range allocated.
        self.driver
            .call(|backend| unsafe { backend.register(range.cast(), range.len(), read_only) })?;
        self.pieces.push((range.cast(), charge));
        self.bytes += range.len();
        Ok(())
    }

    /// Unregisters everything, which stalls the process until the GPU is idle.
    ///
    /// Returns `false`, and reports a leak, if the driver may still hold some of the memory.
    ///
    /// # Safety
    /// No queued work uses the memory.
    #[must_use]
    pub(crate) unsafe fn undo(&mut self) -> bool {
        let mut released = true;
        for (ptr, charge) in self.pieces.drain(..) {
            // SAFETY: we registered `ptr`, and the caller promises that it is not in use.
            if self.driver.release(|backend| unsafe { backend.unregister(ptr) }).is_err() {
                mem::forget(charge);
                released = false;
            }
        }
        let bytes = mem::take(&mut self.bytes);
        if !released {
            self.driver.leak(bytes);
        }
        released
    }
}
