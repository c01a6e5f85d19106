//! Page-locking existing memory in place.

use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::budget::Charge;
use super::lease::when_unleased;
use crate::Result;
use crate::backend::Driver;
use crate::platform::is_read_only;
use crate::sync::abandon;

/// Unregistering takes about half as long as registering did.
const WITH_UNDO: f64 = 1.5;

/// The bytes that the process has registered so far, and the nanoseconds that this took.
static TOTALS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// The seconds that it takes to register a byte and to unregister it, as measured so far.
pub(crate) fn registration_cost() -> f64 {
    let [bytes, nanos] = TOTALS.each_ref().map(|total| total.load(Relaxed) as f64);
    WITH_UNDO * nanos * 1e-9 / bytes.max(1.0)
}

/// Ranges that we registered. Its owner keeps their memory allocated until `undo` has succeeded.
pub(crate) struct Registration {
    driver: Arc<Driver>,
    pieces: Vec<(NonNull<[u8]>, Charge)>,
    bytes: usize,
    /// Whether the driver has ever failed to let go of a piece.
    leaked: bool,
}

// SAFETY: the pointers are only passed to the driver, which any thread may call.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Registration {
    pub(crate) fn new(driver: &Arc<Driver>) -> Self {
        Self { driver: driver.clone(), pieces: Vec::new(), bytes: 0, leaked: false }
    }

    /// How much is registered.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Registers one more range, which `charge` pays for.
    ///
    /// # Safety
    /// The range stays allocated until `undo` has returned `true`, or for ever.
    pub(crate) unsafe fn add(&mut self, range: NonNull<[u8]>, charge: Charge) -> Result<()> {
        let started = Instant::now();
        let register = |read_only| {
            // SAFETY: the caller keeps the range allocated.
            self.driver.call(|gpu| unsafe { gpu.register(range.cast(), range.len(), read_only) })
        };
        // Nobody can download into a read-only registration, so that is for read-only pages alone.
        register(false).or_else(|refusal| match is_read_only(range.addr().get()) {
            true => register(true),
            false => Err(refusal),
        })?;
        TOTALS[0].fetch_add(range.len() as u64, Relaxed);
        TOTALS[1].fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
        self.pieces.push((range, charge));
        self.bytes += range.len();
        Ok(())
    }

    /// Unregisters everything, which stalls the process until the GPU is idle. It first waits for
    /// the transfers that copy the memory directly.
    ///
    /// Returns `false`, and reports a leak, if the driver may still hold some of the memory.
    ///
    /// # Safety
    /// No queued work uses the memory, other than that of transfers.
    #[must_use]
    pub(crate) unsafe fn undo(&mut self) -> bool {
        let mut released = true;
        for (piece, charge) in self.pieces.drain(..) {
            let start = piece.addr().get();
            // SAFETY: we registered the piece, no transfer has a lease on it, and the caller
            // promises that nothing else uses it.
            let unregister = || self.driver.release(|b| unsafe { b.unregister(piece.cast()) });
            if when_unleased(start..start + piece.len(), unregister).is_err() {
                abandon(charge);
                released = false;
            }
        }
        let bytes = mem::take(&mut self.bytes);
        if !released {
            self.driver.leak(bytes);
        }
        self.leaked |= !released;
        !self.leaked
    }
}
