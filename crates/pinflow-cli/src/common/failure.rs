//! Why a command failed, and the exit status that says so.

use std::fmt;

use pinflow::{Error, ErrorKind};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Failure {
    /// The command line makes no sense, whatever the files hold.
    Usage(String),
    /// The job could not be done.
    Job(Error),
}

impl Failure {
    pub fn usage(message: impl fmt::Display) -> Self {
        Self::Usage(message.to_string())
    }

    pub fn status(&self) -> i32 {
        match self {
            Self::Usage(_) => 2,
            Self::Job(_) => 1,
        }
    }

    /// A name for scripts to match.
    pub fn kind(&self) -> &'static str {
        let Self::Job(error) = self else { return "usage" };
        match error.kind() {
            ErrorKind::InvalidInput => "invalid-input",
            ErrorKind::OutOfRange => "out-of-range",
            ErrorKind::Unavailable => "unavailable",
            ErrorKind::Unsupported => "unsupported",
            ErrorKind::OutOfMemory => "out-of-memory",
            ErrorKind::Driver => "driver",
            ErrorKind::DeviceLost => "device-lost",
            ErrorKind::Compile => "compile",
            ErrorKind::Io => "io",
            ErrorKind::Cancelled => "interrupted",
            _ => "other",
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Job(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Usage(message) => f.write_str(message),
            Self::Job(error) => error.fmt(f),
        }
    }
}
