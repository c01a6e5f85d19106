//! A caller's line into the engine, for one transfer or for a stream of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};

use super::{Engine, HostEnd, Job, Request, Transfer};
use crate::sync::unique_id;
use crate::{Error, ErrorKind, Hints, Result};

/// One slot to work in and one in flight are all that a single thread can use.
const SERIAL_SLOTS: usize = 2;

/// How a caller waits for its transfers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    /// It stays in the call, and drives the transfer itself.
    Blocking,
    /// It comes back later. All such transfers of a device share one line, oldest first.
    Owned,
    /// It keeps several going, so that each hides the start and end of the next.
    Streaming,
}

/// What the schedule knows of a caller. Slots are shared fairly between ports.
pub(crate) struct Port {
    id: u64,
    pub(super) job: Arc<Job>,
    pub(super) pace: Pace,
    pub(super) serial: bool,
    /// Whether the job moves bytes the other way too.
    pub(crate) two_way: bool,
    /// Whether to stage even memory that is pinned.
    pub(crate) always_stage: bool,
    /// The host memory that its transfers keep alive, where that is more than they move.
    pub(crate) kept_bytes: usize,
    /// Whether it moves tables of ours, which are no part of what the job reports.
    pub(crate) internal: bool,
    /// Whether each blocking transfer is followed at once by another, which keeps the link busy.
    pub(super) back_to_back: bool,
    /// Whether its caller does nothing but make the driver calls, so that workers need not.
    pub(super) steered: AtomicBool,
    /// Changed only under the engine's lock.
    slots: AtomicUsize,
}

impl Port {
    /// A port for transfers whose host ends are as serial as `end`.
    pub(crate) fn new(job: Arc<Job>, pace: Pace, end: &HostEnd) -> Self {
        Self::with_hints(job, pace, end.hints)
    }

    /// A port for a stream of host ends that do not exist yet, and will have these hints.
    pub(crate) fn streaming(job: Arc<Job>, hints: Hints) -> Self {
        Self::with_hints(job, Pace::Streaming, hints)
    }

    fn with_hints(job: Arc<Job>, pace: Pace, hints: Hints) -> Self {
        let (id, serial, slots) = (unique_id(), hints.is_serial(), AtomicUsize::new(0));
        Self {
            id,
            job,
            pace,
            serial,
            two_way: false,
            always_stage: false,
            kept_bytes: 0,
            internal: false,
            back_to_back: false,
            steered: AtomicBool::new(false),
            slots,
        }
    }

    /// Transfers of one line take their turns in the order they were started.
    pub(super) fn line(&self) -> u64 {
        if self.pace == Pace::Owned { 0 } else { self.id }
    }

    /// Who may run its pieces, beside the workers: anyone who waits for the job, or if it is
    /// serial, its one thread.
    pub(super) fn owner(&self) -> u64 {
        if self.serial { self.id } else { self.job.id() }
    }

    pub(super) fn slots(&self) -> usize {
        self.slots.load(Relaxed)
    }

    pub(super) fn has_enough_slots(&self) -> bool {
        self.serial && self.slots() >= SERIAL_SLOTS
    }

    pub(super) fn count_slots(&self, change: isize) {
        self.slots.store(self.slots().wrapping_add_signed(change), Relaxed);
    }
}

/// A stream of background transfers through one port.
///
/// Dropping it cancels those that are left and waits until they are released, so their host ends
/// need only outlive the channel.
pub(crate) struct Channel {
    engine: Arc<Engine>,
    port: Arc<Port>,
    transfers: VecDeque<Arc<Transfer>>,
    /// The thread that runs a serial source or sink, and the flag that ends it.
    server: Option<(JoinHandle<()>, Arc<AtomicBool>)>,
}

impl Channel {
    pub(crate) fn open(engine: &Arc<Engine>, port: Port) -> Result<Self> {
        let server = port.serial.then(|| {
            let (engine, owner, closed) =
                (engine.clone(), port.id, Arc::new(AtomicBool::new(false)));
            let flag = closed.clone();
            let serve = move || engine.serve(owner, || flag.load(Acquire));
            thread::Builder::new().name("pinflow-serial".into()).spawn(serve).map(|t| (t, closed))
        });
        let server = server.transpose().map_err(|e| Error::from(e).context("starting a thread"))?;
        Ok(Self {
            engine: engine.clone(),
            port: Arc::new(port),
            transfers: VecDeque::new(),
            server,
        })
    }

    /// Starts a transfer and returns at once.
    pub(crate) fn start(&mut self, request: Request<'_>) -> Result<Arc<Transfer>> {
        self.engine.driver().check()?;
        self.transfers.retain(|transfer| !transfer.is_released() || transfer.error().is_some());
        let transfer = self.engine.start(request, &self.port)?;
        self.transfers.push_back(transfer.clone());
        Ok(transfer)
    }

    /// The error of the oldest transfer that has failed so far.
    pub(crate) fn check(&self) -> Result<()> {
        self.transfers.iter().try_for_each(|transfer| transfer.result())
    }

    /// Waits until all transfers are released, or one has failed.
    pub(crate) fn finish(&self) -> Result<()> {
        self.engine.driver().check_process()?;
        self.engine.wait(self.port.job.id(), None, || self.is_idle() || self.check().is_err());
        self.check()
    }

    /// Stops the transfers that are left, and forgets those that failed. It does not wait.
    pub(crate) fn cancel(&mut self) {
        self.transfers.retain(|transfer| !transfer.is_released());
        if !self.transfers.is_empty() {
            let stopped = Error::new(ErrorKind::Cancelled, "the job was stopped");
            self.transfers.iter().for_each(|transfer| transfer.fail(stopped.clone()));
            self.engine.update(|_| {});
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.transfers.iter().all(|transfer| transfer.is_released())
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.engine.driver().is_forked() {
            return std::mem::forget(self.server.take());
        }
        self.cancel();
        self.engine.wait(self.port.job.id(), None, || self.is_idle());
        if let Some((thread, closed)) = self.server.take() {
            closed.store(true, Release);
            self.engine.wake_waiters();
            // Panics of the source or sink are caught where it is called.
            drop(thread.join());
        }
    }
}
