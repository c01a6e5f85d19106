//! Locking and waiting without burning CPU, containing panics, and leaking on purpose.

use std::sync::atomic::Ordering::{AcqRel, Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use crate::{Error, Result};

// The atomics that hand staging memory from thread to thread, which loom can stand in for.
#[cfg(all(test, pinflow_loom))]
pub(crate) use loom::sync::atomic as modelled;
#[cfg(not(all(test, pinflow_loom)))]
pub(crate) use std::sync::atomic as modelled;

/// Locks `mutex`. No user code runs under our locks, so poisoning carries no information.
///
/// Our locks are held for about a microsecond, and sleeping on one costs fifty, so this spins first.
/// Each attempt takes the lock's cache line from the holder, so the pauses between attempts grow.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    for round in 0..20 {
        match mutex.try_lock() {
            Ok(guard) => return guard,
            Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                (0..4 << round.min(4)).for_each(|_| std::hint::spin_loop())
            }
        }
    }
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a destructor, waker or log subscriber of the user's where unwinding would strand a transfer.
pub(crate) fn contain(user_code: impl FnOnce()) {
    // The payload's own destructor could panic in turn.
    if let Err(panic) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(user_code)) {
        std::mem::forget(panic);
    }
}

/// Runs code of the user's, called `what`, and turns its panic into an error.
pub(crate) fn catching<R>(what: &str, user_code: impl FnOnce() -> Result<R>) -> Result<R> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(user_code)).unwrap_or_else(|panic| {
        let error = Error::panicked(what, &*panic);
        contain(|| drop(panic));
        Err(error)
    })
}

/// Ends the process if a panic unwinds through its scope. It is for code of ours after which a job
/// could neither finish nor give back the memory that it borrows.
pub(crate) struct AbortOnPanic {
    was_panicking: bool,
}

impl AbortOnPanic {
    pub(crate) fn new() -> Self {
        Self { was_panicking: std::thread::panicking() }
    }
}

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.was_panicking {
            std::process::abort();
        }
    }
}

/// The newest entry of a list that is never read, and that the compiler must keep all the same.
#[used]
static ABANDONED: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());

/// Like `mem::forget`, but `value` stays reachable. Otherwise a leak checker would fail every
/// program that keeps an array in a global until it exits. It takes no lock.
pub(crate) fn abandon<T>(value: T) {
    let entry = Box::leak(Box::new((std::ptr::null_mut(), value)));
    entry.0 = ABANDONED.swap(std::ptr::from_mut(entry).cast(), Relaxed);
}

/// A number that no other call in this process returns. Never zero.
pub(crate) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// How many pieces of some work are unfinished.
pub(crate) struct Countdown(modelled::AtomicUsize);

impl Countdown {
    pub(crate) fn new(pieces: usize) -> Self {
        Self(modelled::AtomicUsize::new(pieces))
    }

    /// Tells whether this piece was the last. Each releases its writes here, and the last acquires
    /// them all.
    pub(crate) fn finish_one(&self) -> bool {
        self.0.fetch_sub(1, AcqRel) == 1
    }
}

/// Tells sleepers that something changed. Costs no system call when nobody sleeps.
#[derive(Default)]
pub(crate) struct Signal {
    epoch: AtomicU64,
    sleepers: AtomicUsize,
    mutex: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    /// Read before checking a condition, and passed to `sleep`, so that no change is missed.
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    pub(crate) fn notify(&self) {
        self.epoch.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.mutex));
            self.changed.notify_all();
        }
    }

    /// Spins for about a microsecond, or until the epoch is no longer `seen`.
    pub(crate) fn spin(&self, seen: u64) {
        (0..16).take_while(|_| self.epoch() == seen).for_each(|_| std::hint::spin_loop());
    }

    /// Sleeps until the epoch is no longer `seen`, or for `limit`. May return early.
    pub(crate) fn sleep(&self, seen: u64, limit: Option<Duration>) {
        let guard = lock(&self.mutex);
        self.sleepers.fetch_add(1, SeqCst);
        if self.epoch() == seen {
            match limit {
                Some(limit) => drop(self.changed.wait_timeout(guard, limit)),
                None => drop(self.changed.wait(guard)),
            }
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }
}

/// Paces the polling of device events: the longer a wait has lasted, the less often it looks.
pub(crate) struct Backoff(Instant);

impl Backoff {
    /// Waits this short end sooner than a sleeping thread could wake.
    const BRIEF: Duration = Duration::from_micros(200);
    pub(crate) const SHORTEST: Duration = Duration::from_micros(20);
    pub(crate) const LONGEST: Duration = Duration::from_millis(1);

    pub(crate) fn new() -> Self {
        Self(Instant::now())
    }

    pub(crate) fn is_brief(&self) -> bool {
        self.0.elapsed() < Self::BRIEF
    }

    /// How long to sleep now: a small share of the wait so far.
    pub(crate) fn nap(&self) -> Duration {
        (self.0.elapsed() / 64).clamp(Self::SHORTEST, Self::LONGEST)
    }
}
