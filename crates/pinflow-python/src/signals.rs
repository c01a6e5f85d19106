//! Ctrl-C, and the program's exit, during long waits and long reads.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pinflow::{Codec, Coded, Error, ErrorKind, Fill, Hints, Layout, Part, Source};
use pyo3::prelude::*;

use crate::error::{OrRaise, carry};
use crate::shutdown;
use crate::sync::lock;

/// A waiting thread checks for signals at this interval.
const WAIT: Duration = Duration::from_millis(20);
/// The interval for a working thread. It is longer, because taking the GIL from a busy thread takes
/// 5 ms.
const WORK: Duration = Duration::from_millis(200);

/// Fails if a signal handler raises, or another thread is ending the program.
pub fn check(py: Python<'_>) -> PyResult<()> {
    shutdown::check()?;
    py.check_signals()
}

/// Calls `attempt` without the GIL until it succeeds within the time that it is given.
pub fn wait(
    py: Python<'_>,
    mut attempt: impl FnMut(Duration) -> pinflow::Result<bool> + Send,
) -> PyResult<()> {
    while !py.detach(|| attempt(WAIT)).or_raise()? {
        check(py)?;
    }
    Ok(())
}

/// Like [`wait`], but first tries once without releasing the GIL.
pub fn wait_if_needed(
    py: Python<'_>,
    mut attempt: impl FnMut(Duration) -> pinflow::Result<bool> + Send,
) -> PyResult<()> {
    if attempt(Duration::ZERO).or_raise()? { Ok(()) } else { wait(py, attempt) }
}

/// Checks for signals during a blocking job, on the thread that started the job.
///
/// That thread does part of the job's reading, so a check in the source runs often enough. Other
/// threads skip the check, and never take the GIL.
pub struct SignalCheck {
    caller: ThreadId,
    checked: Mutex<Instant>,
}

impl SignalCheck {
    pub fn new() -> Self {
        Self { caller: thread::current().id(), checked: Mutex::new(Instant::now()) }
    }

    /// `source`, failing once a signal handler raises.
    pub fn over<S: Source>(&self, source: S) -> impl Source {
        checked(source, || self.check())
    }

    /// Fails once a signal handler raises.
    pub fn check(&self) -> pinflow::Result<()> {
        if thread::current().id() != self.caller || lock(&self.checked).elapsed() < WORK {
            return Ok(());
        }
        *lock(&self.checked) = Instant::now();
        Python::try_attach(|py| check(py).map_err(carry)).unwrap_or(Ok(()))
    }
}

/// Tells work on other threads to stop.
#[derive(Default)]
pub struct CancelFlag(AtomicBool);

impl CancelFlag {
    pub fn request(&self) {
        self.0.store(true, Relaxed);
    }

    pub fn check(&self) -> pinflow::Result<()> {
        if self.0.load(Relaxed) { Err(cancelled()) } else { Ok(()) }
    }
}

pub fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the transfer was cancelled")
}

/// `source`, failing once `check` does.
pub fn checked(
    source: impl Source,
    check: impl Fn() -> pinflow::Result<()> + Send + Sync,
) -> impl Source {
    Checked { source, check }
}

struct Checked<S, C> {
    source: S,
    check: C,
}

impl<S: Source, C: Fn() -> pinflow::Result<()> + Send + Sync> Source for Checked<S, C> {
    fn layout(&self) -> Layout {
        self.source.layout()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> pinflow::Result<()> {
        (self.check)()?;
        self.source.fill_range(range, out)
    }

    fn fill_box(&self, ranges: &[Range<usize>], out: &mut Fill<'_>) -> pinflow::Result<()> {
        (self.check)()?;
        self.source.fill_box(ranges, out)
    }

    fn chunk_shape(&self) -> Option<Vec<usize>> {
        self.source.chunk_shape()
    }

    fn stored(&self, range: Range<usize>) -> Option<pinflow::Stored<'_>> {
        self.source.stored(range).map(|stored| stored.checked(&self.check))
    }

    fn coded(&self) -> Option<&dyn Coded> {
        self.source.coded().map(|_| self as _)
    }

    fn hints(&self) -> Hints {
        self.source.hints()
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        self.source.memory(first)
    }
}

impl<S: Source, C> Checked<S, C> {
    fn parts(&self) -> &dyn Coded {
        self.source.coded().expect("only a coded source is asked for parts")
    }
}

impl<S: Source, C: Fn() -> pinflow::Result<()> + Send + Sync> Coded for Checked<S, C> {
    fn codec(&self) -> Codec {
        self.parts().codec()
    }

    fn part(&self, at: usize) -> pinflow::Result<Part> {
        self.parts().part(at)
    }

    fn fill_part(
        &self,
        part: &Part,
        bytes: Range<usize>,
        out: &mut Fill<'_>,
    ) -> pinflow::Result<()> {
        (self.check)()?;
        self.parts().fill_part(part, bytes, out)
    }

    fn part_memory(&self, part: &Part) -> Option<&[u8]> {
        self.parts().part_memory(part)
    }
}
