//! Ctrl-C during long waits and long reads.

use std::ops::Range;
use std::sync::Mutex;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pinflow::{Fill, Hints, Layout, Source};
use pyo3::prelude::*;

use crate::error::{OrRaise, carry};

/// How long a wait lasts before signals are looked at.
const WAIT: Duration = Duration::from_millis(20);
/// The same for work. Getting the GIL back from a busy thread takes 5 ms, so it is done rarely.
const WORK: Duration = Duration::from_millis(200);

/// Calls `attempt` without the GIL until it succeeds within the time that it is given.
pub fn wait(
    py: Python<'_>,
    mut attempt: impl FnMut(Duration) -> pinflow::Result<bool> + Send,
) -> PyResult<()> {
    while !py.detach(|| attempt(WAIT)).or_raise()? {
        py.check_signals()?;
    }
    Ok(())
}

/// A source that fails once a signal handler raises.
///
/// A blocking call shares in its own job's work, so the thread that made it passes through `fill`
/// often. Only that thread takes the GIL.
pub struct Interruptible<S> {
    source: S,
    caller: ThreadId,
    checked: Mutex<Instant>,
}

impl<S> Interruptible<S> {
    pub fn new(source: S) -> Self {
        Self { source, caller: thread::current().id(), checked: Mutex::new(Instant::now()) }
    }

    fn is_due(&self) -> bool {
        let Ok(mut checked) = self.checked.lock() else { return false };
        let due = checked.elapsed() > WORK;
        if due {
            *checked = Instant::now();
        }
        due
    }
}

impl<S: Source> Source for Interruptible<S> {
    fn layout(&self) -> Layout {
        self.source.layout()
    }

    fn fill(&self, range: Range<usize>, out: &mut Fill<'_>) -> pinflow::Result<()> {
        if thread::current().id() == self.caller && self.is_due() {
            Python::try_attach(|py| py.check_signals().map_err(carry)).unwrap_or(Ok(()))?;
        }
        self.source.fill(range, out)
    }

    fn hints(&self) -> Hints {
        self.source.hints()
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        self.source.memory(first)
    }
}
