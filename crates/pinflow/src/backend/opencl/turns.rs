//! A lock around every OpenCL call, for Oclgrind, which is not thread-safe as OpenCL requires.
//! Oclgrind shares state between its contexts, so there is one lock for the whole process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

static REQUIRED: AtomicBool = AtomicBool::new(false);
static TURN: Mutex<()> = Mutex::new(());

/// If `needed`, one thread at a time calls OpenCL from now on.
pub(super) fn require_if(needed: bool) {
    // Any thread that can reach the runtime's handles has synchronised with this one since.
    REQUIRED.fetch_or(needed, Ordering::Relaxed);
}

#[inline]
pub(super) fn take() -> Option<MutexGuard<'static, ()>> {
    REQUIRED.load(Ordering::Relaxed).then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner))
}
