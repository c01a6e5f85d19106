//! Status codes, the calling thread's last message, and the barrier that stops panics.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pinflow::{Error, ErrorKind};

/// `PINFLOW_OK`, or what went wrong. Later releases may add values.
pub type pinflow_status = i32;

/// Status: the call succeeded.
pub const PINFLOW_OK: pinflow_status = 0;
/// Status: an argument is wrong. It is null, or has the wrong type, size or device.
pub const PINFLOW_INVALID_INPUT: pinflow_status = 1;
/// Status: an index or a range lies past the end.
pub const PINFLOW_OUT_OF_RANGE: pinflow_status = 2;
/// Status: the driver or the device is not there.
pub const PINFLOW_UNAVAILABLE: pinflow_status = 3;
/// Status: the device, or this release, cannot do that.
pub const PINFLOW_UNSUPPORTED: pinflow_status = 4;
/// Status: a budget, the device or the host has no room.
pub const PINFLOW_OUT_OF_MEMORY: pinflow_status = 5;
/// Status: a driver call failed, and the device can still be used.
pub const PINFLOW_DRIVER: pinflow_status = 6;
/// Status: the device cannot be used any more in this process.
pub const PINFLOW_DEVICE_LOST: pinflow_status = 7;
/// Status: a write failed, so the elements have no value until they are overwritten.
pub const PINFLOW_POISONED: pinflow_status = 8;
/// Status: the job was stopped before it finished.
pub const PINFLOW_CANCELLED: pinflow_status = 9;
/// Status: your step, source or sink reported a failure.
pub const PINFLOW_CALLBACK: pinflow_status = 10;
/// Status: a host view, an open submission, a transfer or another thread has the handle.
pub const PINFLOW_BUSY: pinflow_status = 11;
/// Status: a fault in pinflow itself.
pub const PINFLOW_INTERNAL: pinflow_status = 12;
/// Status: a file could not be read or written, or the system refused a thread.
pub const PINFLOW_IO: pinflow_status = 13;

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

pub(crate) struct Failure {
    status: pinflow_status,
    message: String,
}

impl Failure {
    pub(crate) fn new(status: pinflow_status, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(PINFLOW_INVALID_INPUT, message)
    }

    pub(crate) fn context(self, context: impl std::fmt::Display) -> Self {
        Self::new(self.status, format!("{context}: {}", self.message))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidInput => PINFLOW_INVALID_INPUT,
            ErrorKind::OutOfRange => PINFLOW_OUT_OF_RANGE,
            ErrorKind::Unavailable => PINFLOW_UNAVAILABLE,
            ErrorKind::Unsupported => PINFLOW_UNSUPPORTED,
            ErrorKind::OutOfMemory => PINFLOW_OUT_OF_MEMORY,
            ErrorKind::Driver | ErrorKind::Compile => PINFLOW_DRIVER,
            ErrorKind::Io => PINFLOW_IO,
            ErrorKind::DeviceLost => PINFLOW_DEVICE_LOST,
            ErrorKind::Poisoned => PINFLOW_POISONED,
            ErrorKind::Cancelled => PINFLOW_CANCELLED,
            ErrorKind::Callback => PINFLOW_CALLBACK,
            _ => PINFLOW_INTERNAL,
        };
        Self::new(status, error.to_string())
    }
}

thread_local! {
    /// How many calls have failed on this thread, and why the last one did.
    static LAST: RefCell<(u64, CString)> = RefCell::default();
}

/// Runs the body of an exported function.
pub(crate) fn call(body: impl FnOnce() -> Result<()>) -> pinflow_status {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Failure::new(PINFLOW_INTERNAL, format!("a fault in pinflow, please report it: {text}")))
    });
    let Err(Failure { status, message }) = result else { return PINFLOW_OK };
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
    // The destructor of a C++ global runs after those of the thread's variables.
    let _ = LAST.try_with(|last| last.replace_with(|(count, _)| (*count + 1, message)));
    status
}

/// The body of every `destroy` function.
pub(crate) fn destroy<T>(handle: Option<Box<T>>) {
    call(|| {
        drop(handle);
        Ok(())
    });
}

/// Runs the caller's code, and also gives the message of the last call that failed inside it.
pub(crate) fn with_last_failure<R>(callback: impl FnOnce() -> R) -> (R, Option<String>) {
    let before = LAST.try_with(|last| last.borrow().0).unwrap_or(0);
    let result = callback();
    let message = LAST.try_with(|last| {
        let (count, message) = &*last.borrow();
        (*count != before).then(|| message.to_string_lossy().into_owned())
    });
    (result, message.ok().flatten())
}

/// Why this thread's last failed call failed, in UTF-8. Never NULL, and valid until the next does.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_error_message() -> *const c_char {
    LAST.try_with(|last| last.borrow().1.as_ptr()).unwrap_or(c"the thread is ending".as_ptr())
}

/// The library's release, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        let (status, message) = with_last_failure(|| call(|| panic!("out of {}", "cheese\0")));
        assert_eq!(status, PINFLOW_INTERNAL);
        assert!(message.unwrap().contains("out of cheese"));
    }
}
