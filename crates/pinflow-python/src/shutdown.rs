//! Getting other threads out of pinflow before the interpreter shuts down.
//!
//! Python ends a thread that asks for the GIL too late by unwinding it, which aborts the process if
//! Rust frames are in the way. So at exit, calls on other threads end with `SystemExit`, which ends
//! a thread in silence, and the exit waits for them.

use std::sync::OnceLock;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::exceptions::PySystemExit;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

/// A call that takes longer is taken to be stuck, and does not hold up the exit.
const PATIENCE: Duration = Duration::from_secs(2);

/// The thread that runs the exit handlers, once they have begun.
static CLOSER: OnceLock<ThreadId> = OnceLock::new();
static CALLS: AtomicIsize = AtomicIsize::new(0);

/// A call that may run Python code, and that the exit waits for.
pub struct Call(());

impl Call {
    pub fn begin() -> PyResult<Self> {
        CALLS.fetch_add(1, SeqCst);
        let call = Self(());
        check().map(|()| call)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, SeqCst);
    }
}

/// Fails if another thread is shutting the interpreter down.
pub fn check() -> PyResult<()> {
    match CLOSER.get() {
        Some(&closer) if closer != thread::current().id() => Err(PySystemExit::new_err(())),
        _ => Ok(()),
    }
}

/// Whether the exit handlers have begun.
pub fn has_begun() -> bool {
    CLOSER.get().is_some()
}

/// Runs `work` with the GIL, on any thread, unless it is too late.
pub fn attach<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    let _call = Call::begin().ok()?;
    Python::try_attach(work)
}

/// Calls the user's code, which may take longer than the exit waits. If Python then ends the
/// thread, it stops here, as it would from Python 3.14 on.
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
    CLOSER.get_or_init(|| thread::current().id());
    let start = Instant::now();
    while CALLS.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
        py.detach(|| thread::sleep(Duration::from_millis(1)));
    }
}

/// For a forked child, which inherits the count of calls but not their threads.
#[pyfunction]
pub fn forget_calls() {
    CALLS.store(0, SeqCst);
}
