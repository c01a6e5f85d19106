//! Turns pinflow's errors into Python exceptions, and carries Python exceptions through the engine.

use std::fmt;

use pinflow::{Error, ErrorKind};
use pyo3::exceptions::{
    PyException, PyIndexError, PyMemoryError, PyOSError, PyRuntimeError, PyRuntimeWarning,
    PyValueError,
};
use pyo3::prelude::*;

use crate::shutdown;

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for pinflow::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        let raise = |error| Python::attach(|py| exception(py, &error));
        // At exit, a job on a daemon thread fails because its reads are refused.
        self.map_err(|error| shutdown::check().err().unwrap_or_else(|| raise(error)))
    }
}

/// An exception inside an [`Error`]. Its text is taken at once, so printing it needs no GIL.
#[derive(Debug)]
struct Raised {
    exception: PyErr,
    text: String,
    /// Whether to raise the same object again, without the context that the engine has added.
    verbatim: bool,
}

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Raised {}

/// Carries an exception through the engine, to be raised again as the same object.
pub fn carry(exception: PyErr) -> Error {
    Error::callback(Raised { exception, text: "Python raised an exception".into(), verbatim: true })
}

/// Carries an exception from another thread. It is raised again with `context` in its message.
pub fn carry_with(py: Python<'_>, exception: PyErr, context: impl fmt::Display) -> Error {
    let text = exception.value(py).str().map_or_else(|_| String::new(), |text| text.to_string());
    let verbatim = !exception.is_instance_of::<PyException>(py);
    Error::callback(Raised { exception, text, verbatim }).context(context)
}

/// Whether it carries an exception that must not be swallowed, such as `KeyboardInterrupt`.
pub fn is_verbatim(error: &Error) -> bool {
    error.payload().is_some_and(|raised: &Raised| raised.verbatim)
}

fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let message = error.to_string();
    if let Some(Raised { exception, verbatim, .. }) = error.payload() {
        return if *verbatim { exception.clone_ref(py) } else { reworded(py, exception, message) };
    }
    match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Unsupported => PyValueError::new_err(message),
        ErrorKind::OutOfRange => PyIndexError::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        // Given a number, OSError makes the subclass for it.
        ErrorKind::Io => match error.payload().and_then(std::io::Error::raw_os_error) {
            Some(number) if cfg!(unix) => PyOSError::new_err((number, message)),
            _ => PyOSError::new_err(message),
        },
        _ => PyRuntimeError::new_err(message),
    }
}

/// A new exception with `message`, caused by `original`. It has the same class where possible.
fn reworded(py: Python<'_>, original: &PyErr, message: String) -> PyErr {
    // A loop over a feed would take `StopIteration` for the end of the epoch.
    let ends_loops = original.is_instance_of::<pyo3::exceptions::PyStopIteration>(py);
    let reworded = match original.get_type(py).call1((&message,)) {
        Ok(value) if !ends_loops => PyErr::from_value(value),
        _ => PyRuntimeError::new_err(message),
    };
    reworded.set_cause(py, Some(original.clone_ref(py)));
    reworded
}

pub fn warn(py: Python<'_>, text: &str) -> PyResult<()> {
    let category = py.get_type::<PyRuntimeWarning>();
    py.import("warnings")?.call_method1("warn", (text, category)).map(drop)
}
