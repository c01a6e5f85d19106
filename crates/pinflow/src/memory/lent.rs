//! Registering memory that someone else owns.
//!
//! CUDA refuses a copy that leaves the registration it starts in, whichever library asks for it. So
//! each allocation is registered as one range, or not at all.

use std::ptr::NonNull;

use super::budget::Charge;
use super::host_pool::charge;
use super::{HostPool, Registration, Usage, pinned_usage};
use crate::{Bytes, Error, ErrorKind, Result};

impl HostPool {
    /// Registers those of `runs` that are not yet pinned, while `go_on` agrees and the budget keeps
    /// `spare` bytes for staging the rest. If the driver refuses one, the others are undone.
    ///
    /// # Safety
    /// The runs stay allocated until the result has been undone, and no copy that is under way
    /// counts on their being pinned.
    pub(crate) unsafe fn register_lent(
        &self,
        runs: impl IntoIterator<Item = NonNull<[u8]>>,
        spare: usize,
        mut go_on: impl FnMut() -> bool,
    ) -> Registration {
        let driver = self.driver();
        let mut registration = Registration::new(driver);
        for run in runs.into_iter().take_while(|_| driver.info().can_register) {
            let pinned = driver.call(|backend| Ok(backend.pinned_extent(run.addr().get())));
            if run.is_empty() || matches!(pinned, Ok(Some(_))) {
                continue;
            }
            if !go_on() {
                break;
            }
            let paid = charge_leaving(run.len(), spare).inspect_err(|full| self.note_refusal(full));
            let Ok(charge) = paid else { break };
            // SAFETY: the caller vouches for the run.
            if let Err(refusal) = unsafe { registration.add(run, charge) } {
                self.note_refusal(&refusal);
                // SAFETY: as above. A failure is remembered for the owner's own `undo`.
                let _ = unsafe { registration.undo() };
                break;
            }
        }
        registration
    }
}

/// Pays for `bytes`, if `spare` bytes of the budget then stay free.
fn charge_leaving(bytes: usize, spare: usize) -> Result<Charge> {
    let Usage { limit, used, .. } = pinned_usage();
    if limit.saturating_sub(used).saturating_sub(spare) >= bytes {
        return charge(bytes);
    }
    let [limit, wanted] = [limit, bytes].map(Bytes);
    let message = format!(
        "the {limit} pinned budget has no room to register {wanted} more, so that memory is staged"
    );
    Err(Error::new(ErrorKind::OutOfMemory, message))
}
