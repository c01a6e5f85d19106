//! How long a thread that polls may pause, and the thread that polls when no caller does.
//!
//! Events are polled rather than waited on, because one thread must watch many, and a driver's
//! callback never comes after a device is lost. With nothing to watch, no thread wakes.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Engine;
use super::state::Status;
use crate::copy::workers;
use crate::sync::{AbortOnPanic, Backoff, Signal, lock};
use crate::{Error, Result, platform};

/// The longest pause between polls while copies are in flight: about one chunk's time.
const NAP_WHILE_COPYING: Duration = Duration::from_micros(50);
/// A shorter one would overrun by a large share of itself.
const SHORTEST_RELAXED_NAP: Duration = Duration::from_micros(120);
/// How long background transfers may get no worker, before the progress thread steps in.
const NEGLECT: Duration = Duration::from_millis(10);

/// What a poll found.
#[derive(Default)]
pub(super) struct Polled {
    pub moved: bool,
    pub watching: bool,
    pub status: Status,
}

impl Polled {
    /// Streams that wait for kernels have several of those queued, so a late look costs no time.
    pub(super) fn relaxed_nap(&self) -> Option<Duration> {
        let nap = self.status.kernels_ahead? / 8;
        (nap >= SHORTEST_RELAXED_NAP).then(|| nap.min(Backoff::LONGEST))
    }

    pub(super) fn nap(&self, backoff: &Backoff) -> Duration {
        backoff.nap().min(if self.status.copying { NAP_WHILE_COPYING } else { Backoff::LONGEST })
    }
}

#[derive(Default)]
pub(super) struct ProgressThread {
    thread: Mutex<Option<JoinHandle<()>>>,
    wanted: Signal,
    /// Whether each step must wake it. That costs a system call, so during short naps none does.
    listening: AtomicBool,
    /// Whether a waiting caller has polled since the thread last did.
    others_poll: AtomicBool,
    closed: AtomicBool,
}

impl ProgressThread {
    /// Starts the thread, if it is not running.
    pub(super) fn start(&self, engine: &Weak<Engine>) -> Result<()> {
        let mut thread = lock(&self.thread);
        if thread.is_none()
            && let Some(engine) = engine.upgrade()
        {
            let builder = thread::Builder::new().name("pinflow-progress".into());
            let spawned = builder.spawn(move || engine.progress.run(&engine));
            *thread = Some(spawned.map_err(|e| Error::from(e).context("starting a thread"))?);
        }
        Ok(())
    }

    pub(super) fn stop(&self) {
        self.closed.store(true, SeqCst);
        self.wake();
        let thread = lock(&self.thread).take();
        if let Some(thread) = thread.filter(|t| t.thread().id() != thread::current().id()) {
            // The thread runs no user code without catching its panics.
            drop(thread.join());
        }
    }

    pub(super) fn wake(&self) {
        self.wanted.notify();
    }

    pub(super) fn wake_if_listening(&self) {
        if self.listening.load(SeqCst) {
            self.wake();
        }
    }

    pub(super) fn note_other_poller(&self) {
        self.others_poll.store(true, Relaxed);
    }

    fn run(&self, engine: &Engine) {
        let _abort = AbortOnPanic::new();
        platform::sharpen_timers();
        let mut backoff = Backoff::new();
        let mut deferral = Duration::ZERO;
        let mut looked = Instant::now();
        let mut helping = false;
        loop {
            let seen = self.wanted.epoch();
            if self.closed.load(SeqCst) {
                return;
            }
            self.listening.store(true, SeqCst);
            let polled = engine.poll();
            let Status { unattended, background, copying, .. } = polled.status;
            if polled.moved || !polled.watching {
                backoff = Backoff::new();
            }
            // The workers may all be stuck in another job's source or sink. The work of background
            // transfers is a plain copy, which cannot get this thread stuck in turn.
            if background && looked.elapsed() >= NEGLECT {
                helping |= workers().is_neglected(engine.id);
                looked = Instant::now();
            }
            helping &= background;
            if helping && workers().help(engine.id) {
                continue;
            }
            // While a stream's own caller polls, this thread looks ever less often.
            deferral = match self.others_poll.swap(false, Relaxed) && !background {
                true => (2 * deferral).clamp(NAP_WHILE_COPYING, Backoff::LONGEST),
                false => Duration::ZERO,
            };
            let nap = (unattended && polled.watching)
                .then(|| polled.relaxed_nap().unwrap_or(polled.nap(&backoff)));
            if !deferral.is_zero() || (nap.is_some() && copying) {
                self.listening.store(false, SeqCst);
                self.wanted.sleep(self.wanted.epoch(), Some(nap.unwrap_or_default().max(deferral)));
            } else {
                self.wanted.sleep(seen, nap.or(background.then_some(NEGLECT)));
            }
        }
    }
}
