//! Registering memory that someone else owns.

use std::ptr::NonNull;

use super::host_pool::{REGISTRATION_PIECE, charge};
use super::{HostPool, Registration};

impl HostPool {
    /// Registers the parts of `runs` that are not yet pinned, in pieces, while the budget allows
    /// and `go_on` agrees. If the driver refuses a piece, the others are undone.
    ///
    /// # Safety
    /// The runs stay allocated until the result has been undone, and no copy that is under way
    /// counts on their being pinned. Unless `read_only`, they are writable.
    pub(crate) unsafe fn register_lent(
        &self,
        runs: impl IntoIterator<Item = NonNull<[u8]>>,
        read_only: bool,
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
                let len = (run.len() - done).min(REGISTRATION_PIECE);
                let charge = match charge(len) {
                    Ok(charge) => charge,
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
