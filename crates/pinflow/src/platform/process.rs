//! Fork and exit.
//!
//! A forked child inherits our locks in any state and none of our threads, so it must leave alone
//! whatever its parent made. At exit the drivers tear themselves down, so no call may be running.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

static GENERATION: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
static DRIVER_CALLS: AtomicUsize = AtomicUsize::new(0);

/// A number that differs between a process and the children that it forks after this call.
pub(crate) fn generation() -> u32 {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Relaxed);
            DRIVER_CALLS.store(0, SeqCst);
        }
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if !WATCHING.load(Relaxed) && !WATCHING.swap(true, Relaxed) {
            // SAFETY: the handler touches only atomics, which is allowed in a forked child.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
    }
    GENERATION.load(Relaxed)
}

/// Makes exit wait briefly for running driver calls, and refuse later ones.
///
/// Exit handlers run last to first, so this is called after a driver has installed its own.
pub(crate) fn watch_exit() {
    unsafe extern "C" {
        fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    extern "C" fn on_exit() {
        if EXITING.swap(true, SeqCst) {
            return;
        }
        let start = Instant::now();
        while DRIVER_CALLS.load(SeqCst) > 0 && start.elapsed() < Duration::from_secs(1) {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
    // SAFETY: the handler is a plain function that does not unwind.
    unsafe { atexit(on_exit) };
}

/// Held during a driver call.
pub(crate) struct ExitGuard(());

impl ExitGuard {
    /// `None` once the process is exiting.
    pub(crate) fn enter() -> Option<Self> {
        DRIVER_CALLS.fetch_add(1, SeqCst);
        let guard = Self(());
        (!EXITING.load(SeqCst)).then_some(guard)
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        DRIVER_CALLS.fetch_sub(1, SeqCst);
    }
}

/// A lazily made static, of which a forked child gets a new one.
pub(crate) struct PerProcess<T: 'static> {
    current: AtomicPtr<(u32, T)>,
    make: fn() -> T,
    shared: PhantomData<&'static T>,
}

impl<T> PerProcess<T> {
    pub(crate) const fn new(make: fn() -> T) -> Self {
        Self { current: AtomicPtr::new(std::ptr::null_mut()), make, shared: PhantomData }
    }

    pub(crate) fn get(&self) -> &'static T {
        loop {
            let seen = self.current.load(Acquire);
            // SAFETY: a published value is never freed or changed.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|v| v.0 == generation()) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((generation(), (self.make)())));
            if self.current.compare_exchange(seen, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: another thread won, so `fresh` was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
