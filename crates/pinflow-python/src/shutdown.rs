//! Getting other threads out of pinflow before the interpreter shuts down.
//!
//! Python ends a thread that asks for the GIL too late by unwinding it, which aborts the process if
//! Rust frames are in the way. At exit, calls on other threads therefore raise `SystemExit`, which
//! ends a thread without a message, and the exit waits for them.

use std::sync::OnceLock;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::exceptions::PySystemExit;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

/// The exit waits no longer than this for calls that are stuck.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// The thread that runs the exit handlers, once they have begun.
static EXITING_THREAD: OnceLock<ThreadId> = OnceLock::new();
static CALLS: AtomicIsize = AtomicIsize::new(0);

/// A guard for a call that may run Python code. The interpreter's exit waits until it is dropped.
pub struct ActiveCall(());

impl ActiveCall {
    pub fn begin() -> PyResult<Self> {
        CALLS.fetch_add(1, SeqCst);
        let call = Self(());
        check().map(|()| call)
    }
}

impl Drop for ActiveCall {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, SeqCst);
    }
}

/// Fails if another thread is shutting the interpreter down.
pub fn check() -> PyResult<()> {
    match EXITING_THREAD.get() {
        Some(&exiting) if exiting != thread::current().id() => Err(PySystemExit::new_err(())),
        _ => Ok(()),
    }
}

/// Whether the exit handlers have begun.
pub fn has_begun() -> bool {
    EXITING_THREAD.get().is_some()
}

/// Runs `work` with the GIL, on any thread, unless the interpreter is shutting down.
pub fn attach<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    let _call = ActiveCall::begin().ok()?;
    Python::try_attach(work)
}

/// Calls the user's code, which may take longer than the exit waits. If Python then ends the
/// thread, the thread is parked here instead of unwinding. Python 3.14 and later do the same.
pub fn call_user<'py>(
    function: &Bound<'py, PyAny>,
    arguments: Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    struct StopThread;

    impl Drop for StopThread {
        fn drop(&mut self) {
            loop {
                thread::park();
            }
        }
    }

    type Object = *mut ffi::PyObject;
    let declared: unsafe extern "C" fn(Object, Object) -> Object = ffi::PyObject_CallObject;
    // SAFETY: the two ABIs differ only in whether unwinding is allowed. Both objects are live, and
    // the result is a new reference, or null with an exception set.
    unsafe {
        let call: unsafe extern "C-unwind" fn(Object, Object) -> Object =
            std::mem::transmute(std::hint::black_box(declared));
        let if_unwound = StopThread;
        let result = call(function.as_ptr(), arguments.as_ptr());
        std::mem::forget(if_unwound);
        Bound::from_owned_ptr_or_err(function.py(), result)
    }
}

/// For ``atexit``.
#[pyfunction]
pub fn shut_down(py: Python<'_>) {
    EXITING_THREAD.get_or_init(|| thread::current().id());
    let start = Instant::now();
    while CALLS.load(SeqCst) > 0 && start.elapsed() < LONGEST_WAIT {
        py.detach(|| thread::sleep(Duration::from_millis(1)));
    }
}

/// For a forked child, which inherits the count of calls but not their threads.
#[pyfunction]
pub fn forget_calls() {
    CALLS.store(0, SeqCst);
}
