//! Registering memory that someone else owns.

use std::ptr::NonNull;

use super::budget::Charge;
use super::host_pool::{REGISTRATION_PIECE, charge};
use super::{HostPool, Registration, Usage, pinned_usage};
use crate::{Bytes, Error, ErrorKind, Result};

impl HostPool {
    /// Registers the parts of `runs` that are not yet pinned, in pieces, while `go_on` agrees and
    /// the budget keeps `spare` bytes for staging the rest. If the driver refuses a piece, the
    /// others are undone.
    ///
    /// # Safety
    /// The runs stay allocated until the result has been undone, and no copy that is under way
    /// counts on their being pinned. Unless `read_only`, they are writable.
    pub(crate) unsafe fn register_lent(
        &self,
        runs: impl IntoIterator<Item = NonNull<[u8]>>,
        read_only: bool,
        spare: usize,
        mut go_on: impl FnMut() -> bool,
    ) -> Registration {
        let driver = self.driver();
        let mut registration = Registration::new(driver);
        for run in runs.into_iter().take_while(|_| driver.info().can_register) {
            let (start, mut done) = (run.cast::<u8>(), 0);
            while done < run.len() {
                let address = start.addr().get() + done;
                if let Ok(Some(pinned)) = driver.call(|backend| Ok(backend.pinned_extent(address)))
                {
                    done += pinned.end - address;
                    continue;
                }
                if !go_on() {
                    return registration;
                }
                let (len, charge) = match charge_some(run.len() - done, spare) {
                    Ok(piece) => piece,
                    Err(full) => {
                        self.note_refusal(&full);
                        return registration;
                    }
                };
                // SAFETY: the piece lies in the run, for which the caller vouches.
                unsafe {
                    let piece = NonNull::slice_from_raw_parts(start.add(done), len);
                    if let Err(refusal) = registration.add(piece, read_only, charge) {
                        self.note_refusal(&refusal);
                        // A failure is remembered, and the owner's own `undo` hears of it.
                        let _ = registration.undo();
                        return registration;
                    }
                }
                done += len;
            }
        }
        registration
    }
}

/// Pays for one piece of at most `bytes`, so that `spare` bytes of the budget stay free.
fn charge_some(bytes: usize, spare: usize) -> Result<(usize, Charge)> {
    let Usage { limit, used, .. } = pinned_usage();
    match limit.saturating_sub(used).saturating_sub(spare).min(bytes).min(REGISTRATION_PIECE) {
        0 => {
            let message = format!(
                "the {} pinned budget has no room to register more, so the rest is staged",
                Bytes(limit)
            );
            Err(Error::new(ErrorKind::OutOfMemory, message))
        }
        len => Ok((len, charge(len)?)),
    }
}
