//! Makes calls take turns, once a runtime is in use that is not thread-safe as OpenCL requires.
//!
//! Oclgrind is one. It shares state between its contexts, so the lock is the whole process's.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

static REQUIRED: AtomicBool = AtomicBool::new(false);
static TURN: Mutex<()> = Mutex::new(());

/// From now on, one thread at a time calls OpenCL.
pub(super) fn require() {
    // Any thread that can reach the runtime's handles has synchronised with this one since.
    REQUIRED.store(true, Ordering::Relaxed);
}

#[inline]
pub(super) fn take() -> Option<MutexGuard<'static, ()>> {
    REQUIRED.load(Ordering::Relaxed).then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner))
}
