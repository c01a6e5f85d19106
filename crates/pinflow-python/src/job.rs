//! A transfer in a lane, and the handle that waits for it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use pinflow::{Error, ErrorKind, Event, Report};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::OrRaise;
use crate::place::Place;
use crate::shutdown::{self, ActiveCall};
use crate::signals::{self, CancelFlag, cancelled};
use crate::stream::Stream;
use crate::sync::lock;
use crate::{lane, report};

/// How soon a job that waits for a stream sees that it has been cancelled.
const POLL: Duration = Duration::from_millis(20);

pub type Check<'a> = &'a (dyn Fn() -> pinflow::Result<()> + Sync);

/// A background transfer: one part runs in a lane, and the other on the thread that waits.
pub trait Work: Send {
    /// Moves the data, on a lane's thread. It ends early once `check` fails.
    fn run(&mut self, check: Check<'_>) -> pinflow::Result<Report>;

    /// Makes the user's result, on the thread that waits for it.
    fn finish(self: Box<Self>, py: Python<'_>) -> PyResult<Py<PyAny>>;
}

enum Stage {
    Queued(Box<dyn Work>),
    Running,
    Ran(Box<dyn Work>, pinflow::Result<Report>),
    /// Nothing is left to finish.
    Over,
}

struct Shared {
    stage: Mutex<Stage>,
    has_run: Condvar,
    stop: CancelFlag,
}

/// The native side of a ``pinflow.Pending``. Dropping it lets the transfer run to its end.
#[pyclass(frozen, module = "pinflow._native")]
pub struct Job {
    place: &'static Place,
    shared: Arc<Shared>,
    outcome: PyOnceLock<PyResult<(Py<PyAny>, Option<Report>)>>,
}

/// Where a job runs, and what it waits for first.
pub struct Start {
    pub place: &'static Place,
    pub is_upload: bool,
    /// The job follows the work that is in these streams now.
    pub behind: Vec<Stream>,
    /// Whether it calls the user's code, which may take any time.
    pub is_slow: bool,
}

impl Job {
    pub fn start(py: Python<'_>, start: Start, work: impl Work + 'static) -> PyResult<Self> {
        let Start { place, is_upload, behind, is_slow } = start;
        let gates = behind.iter().map(|stream| stream.queue.record());
        let gates = gates.collect::<Result<Vec<_>, _>>().or_raise()?;
        let mut streams = Vec::from_iter(behind.iter().map(|stream| stream.handle));
        streams.dedup();
        let job = Self::at(place, Stage::Queued(Box::new(work)));
        let shared = job.shared.clone();
        let key = (!is_slow).then_some(lane::Key { place, is_upload, streams });
        lane::submit(py, key, Box::new(move || shared.run(&gates)))?;
        Ok(job)
    }

    /// For a transfer that is already complete.
    pub fn finished(place: &'static Place, result: Bound<'_, PyAny>) -> Self {
        let job = Self::at(place, Stage::Over);
        job.outcome.get_or_init(result.py(), || Ok((result.unbind(), None)));
        job
    }

    fn at(place: &'static Place, stage: Stage) -> Self {
        let shared = Shared {
            stage: Mutex::new(stage),
            has_run: Condvar::new(),
            stop: CancelFlag::default(),
        };
        Self { place, shared: Arc::new(shared), outcome: PyOnceLock::new() }
    }

    fn finish(&self, py: Python<'_>) -> PyResult<(Py<PyAny>, Option<Report>)> {
        let stage = std::mem::replace(&mut *lock(&self.shared.stage), Stage::Over);
        let Stage::Ran(work, report) = stage else { return Err(cancelled()).or_raise() };
        let report = report.or_raise()?;
        Ok((work.finish(py)?, Some(report)))
    }
}

#[pymethods]
impl Job {
    fn done(&self) -> bool {
        self.shared.wait(Duration::ZERO)
    }

    /// Returns once it is done, whether or not it has failed.
    fn join(&self, py: Python<'_>) -> PyResult<()> {
        let _call = ActiveCall::begin()?;
        self.place.device.check().or_raise()?;
        signals::wait_if_needed(py, |limit| Ok(self.shared.wait(limit)))
    }

    /// The user's result, and the report if anything crossed the link.
    fn result(&self, py: Python<'_>) -> PyResult<(Py<PyAny>, Option<report::Report>)> {
        let _call = ActiveCall::begin()?;
        self.join(py)?;
        let outcome = self.outcome.get_or_init(py, || self.finish(py)).as_ref();
        let (result, report) = outcome.map_err(|error| error.clone_ref(py))?;
        self.place.warn(py)?;
        let report = report.clone().map(|report| report::Report::new(self.place, report));
        Ok((result.clone_ref(py), report))
    }

    /// Asks the transfer to stop, and discards its result. Gives the report if it had completed.
    fn cancel(&self) -> Option<report::Report> {
        self.shared.stop.request();
        let mut stage = lock(&self.shared.stage);
        if matches!(*stage, Stage::Running) {
            return None;
        }
        let last = std::mem::replace(&mut *stage, Stage::Over);
        // The work's destructors are Python code.
        drop(stage);
        let Stage::Ran(_, Ok(report)) = last else { return None };
        Some(report::Report::new(self.place, report))
    }
}

impl Shared {
    fn run(self: Arc<Self>, gates: &[Event]) {
        // The interpreter's exit must wait for this task, because it frees the memory that the task
        // uses.
        let _call = ActiveCall::begin();
        let passed = gates.iter().try_for_each(|gate| self.pass(gate));
        let Some(mut work) = self.take_work() else { return };
        let mut run = || self.check().and_then(|()| work.run(&|| self.check()));
        let panicked = |_| Err(Error::new(ErrorKind::Cancelled, "the transfer's thread panicked"));
        let report =
            passed.and_then(|()| catch_unwind(AssertUnwindSafe(&mut run)).unwrap_or_else(panicked));
        *lock(&self.stage) = Stage::Ran(work, report);
        self.has_run.notify_all();
        // Without the GIL, its arrays would stay allocated until the next call into pinflow.
        if let Some(abandoned) = Arc::into_inner(self) {
            shutdown::attach(|_| drop(abandoned));
        }
    }

    fn check(&self) -> pinflow::Result<()> {
        if shutdown::has_begun() { Err(cancelled()) } else { self.stop.check() }
    }

    fn pass(&self, gate: &Event) -> pinflow::Result<()> {
        loop {
            self.check()?;
            if gate.wait_timeout(POLL)? {
                return Ok(());
            }
        }
    }

    fn take_work(&self) -> Option<Box<dyn Work>> {
        let mut stage = lock(&self.stage);
        match std::mem::replace(&mut *stage, Stage::Running) {
            Stage::Queued(work) => Some(work),
            other => {
                *stage = other;
                self.has_run.notify_all();
                None
            }
        }
    }

    /// Whether it is done within `limit`.
    fn wait(&self, limit: Duration) -> bool {
        let is_busy = |stage: &mut Stage| matches!(stage, Stage::Queued(_) | Stage::Running);
        let waited = self.has_run.wait_timeout_while(lock(&self.stage), limit, is_busy);
        !is_busy(&mut waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}
