//! Keeping the engine's threads out of an interpreter that is shutting down.
//!
//! Python ends a thread that asks for the GIL too late by unwinding it, which aborts the process if
//! Rust frames are in the way. So at exit, new calls are refused and running ones may finish.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// A read that takes longer is taken to be stuck, and does not hold up the exit.
const PATIENCE: Duration = Duration::from_secs(2);

static CLOSED: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicUsize = AtomicUsize::new(0);
/// The process that `CALLS` counts for. A forked child inherits the count, but not the threads.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// Runs `call` with the GIL, on a thread that Python did not start, unless it is too late.
pub fn attach<T>(call: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    PROCESS.store(std::process::id(), SeqCst);
    CALLS.fetch_add(1, SeqCst);
    let result = if CLOSED.load(SeqCst) { None } else { Python::try_attach(call) };
    CALLS.fetch_sub(1, SeqCst);
    result
}

/// For ``atexit``.
#[pyfunction]
pub fn shut_down(py: Python<'_>) {
    CLOSED.store(true, SeqCst);
    let (ours, start) = (PROCESS.load(SeqCst) == std::process::id(), Instant::now());
    while ours && CALLS.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
        py.detach(|| std::thread::sleep(Duration::from_millis(1)));
    }
}
