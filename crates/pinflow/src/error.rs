//! The one error type. A message names the operation, the sizes, the driver's code and the remedy.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

/// The result of a pinflow call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a file's content is wrong: a shape, a type, a size, a name, a header.
    InvalidInput,
    /// An index or a range lies past the end.
    OutOfRange,
    /// The driver or the device that was asked for is not there.
    Unavailable,
    /// The device or the format cannot do this.
    Unsupported,
    /// A budget, the device or the host has no room.
    OutOfMemory,
    /// A driver call failed, and the device can still be used.
    Driver,
    /// The device cannot be used any more, in this process.
    DeviceLost,
    /// A kernel did not compile. The message holds the compiler's log.
    Compile,
    /// Reading or writing a file failed.
    Io,
    /// The array has no valid contents, because the write that was to produce them failed.
    Poisoned,
    /// The job was stopped before it finished.
    Cancelled,
    /// A source, sink, step or host kernel failed for a reason of its own, or panicked.
    Callback,
}

/// A failure, with a message meant for the user. Cheap to clone.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    driver_code: Option<i32>,
    payload: Option<Arc<Payload>>,
}

/// The caller's own error. It may be dropped on a worker or during a transfer, where a panic in its
/// destructor must not unwind.
struct Payload(Option<Box<dyn std::error::Error + Send + Sync>>);

impl Drop for Payload {
    fn drop(&mut self) {
        crate::sync::contain(|| drop(self.0.take()));
    }
}

impl Error {
    /// An error of `kind` with `message`.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), driver_code: None, payload: None }))
    }

    /// An error of kind [`ErrorKind::InvalidInput`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Wraps your own error, to return it from a source, sink or step. [`Error::payload`] unwraps it.
    pub fn callback(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::wrapping(ErrorKind::Callback, error.into())
    }

    /// The same error, with `context` and a colon in front of its message.
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{context}: {}", details.message);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The CUDA or OpenCL status code, when a driver call failed.
    pub fn driver_code(&self) -> Option<i32> {
        self.0.driver_code
    }

    /// The error that this one wraps, if it is an `E`: a callback's own, or a [`std::io::Error`].
    pub fn payload<E: std::error::Error + 'static>(&self) -> Option<&E> {
        self.0.payload.as_ref()?.0.as_ref()?.downcast_ref()
    }

    pub(crate) fn with_driver_code(mut self, code: i32) -> Self {
        Arc::make_mut(&mut self.0).driver_code = Some(code);
        self
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    /// The error for a panic caught in `what`.
    pub(crate) fn panicked(what: &str, panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<&str>().copied();
        let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
        Self::new(ErrorKind::Callback, format!("{what} panicked: {}", text.unwrap_or("no message")))
    }

    fn wrapping(kind: ErrorKind, error: Box<dyn std::error::Error + Send + Sync>) -> Self {
        let message = error.to_string();
        let payload = Some(Arc::new(Payload(Some(error))));
        Self(Arc::new(Details { kind, message, driver_code: None, payload }))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::wrapping(ErrorKind::Io, Box::new(error))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}
