//! Polling, waiting, and the thread that does both for transfers that nobody is waiting for.
//!
//! Events are polled rather than waited on, because one thread must watch many, and a driver's
//! callback never comes after a device is lost. With nothing to watch, no thread wakes.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Engine;
use crate::copy::workers;
use crate::memory::Fence;
use crate::sync::{Backoff, Signal, lock};
use crate::{Error, ErrorKind, Result, platform};

/// The longest pause between polls while copies are in flight: about one chunk's time.
const NAP_WHILE_COPYING: Duration = Duration::from_micros(50);
/// The most rounds of one poll. Small copies can land as fast as they are sent, and whoever polls
/// has a deadline or a transfer of their own to look at.
const ROUNDS: usize = 16;
/// How long a transfer that nobody waits for may get no worker, before the progress thread steps in.
const NEGLECT: Duration = Duration::from_millis(10);
/// Bounds the wait for workers at shutdown, which a waker or kernel may have begun on one of them.
const LONGEST_FAREWELL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Progress {
    thread: Mutex<Option<JoinHandle<()>>>,
    wanted: Signal,
    closed: AtomicBool,
}

impl Progress {
    /// Starts the thread, if it is not running.
    pub(super) fn start(&self, engine: &Engine) -> Result<()> {
        let mut thread = lock(&self.thread);
        if let (None, Some(engine)) = (&*thread, engine.this.upgrade()) {
            let builder = thread::Builder::new().name("pinflow-progress".into());
            let spawned = builder.spawn(move || engine.make_progress());
            *thread = Some(spawned.map_err(|e| Error::from(e).context("starting a thread"))?);
        }
        Ok(())
    }

    pub(super) fn wake(&self) {
        self.wanted.notify();
    }
}

/// What a poll found.
pub(super) struct Found {
    pub moved: bool,
    watching: bool,
    copying: bool,
    background: bool,
    owned: bool,
}

impl Engine {
    /// Asks the driver about the awaited events, and acts on those that are complete.
    pub(super) fn poll(&self) -> Found {
        let mut moves = 0;
        loop {
            let schedule = lock(&self.schedule);
            let (events, idle) = (schedule.watched(), schedule.is_idle());
            let (watching, owned) = (!events.is_empty(), schedule.has_owned());
            let (copying, background) = (schedule.has_in_flight(), schedule.has_background());
            let unsent = schedule.has_unsent();
            drop(schedule);
            if unsent {
                self.update(|_| {});
            }
            let completed = events.iter().filter(|event| event.poll().unwrap_or(false)).count() > 0;
            if completed || (!idle && self.driver().lost().is_some()) {
                self.update(|_| {});
            }
            moves += usize::from(completed || unsent);
            if !(completed || unsent) || moves == ROUNDS {
                return Found { moved: moves > 0, watching, copying, background, owned };
            }
        }
    }

    /// Waits until `done` or the deadline, and tells which. Without a deadline, it works on the
    /// pieces of `owner` meanwhile.
    pub(crate) fn wait(
        &self,
        owner: u64,
        deadline: Option<Instant>,
        done: impl FnMut() -> bool,
    ) -> bool {
        self.wait_as(false, owner, deadline, done)
    }

    /// Like `wait`, for a caller whose own copies are moving: it stays awake while they land fast.
    pub(super) fn wait_for_copies(
        &self,
        owner: u64,
        deadline: Option<Instant>,
        done: impl FnMut() -> bool,
    ) -> bool {
        self.wait_as(true, owner, deadline, done)
    }

    fn wait_as(
        &self,
        eager: bool,
        owner: u64,
        deadline: Option<Instant>,
        mut done: impl FnMut() -> bool,
    ) -> bool {
        let mut backoff = Backoff::new();
        loop {
            let seen = self.changed.epoch();
            if done() {
                return true;
            }
            if deadline.is_none() && workers().help(owner) {
                backoff = Backoff::new();
                continue;
            }
            let found = self.poll();
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return done();
            }
            if backoff.is_brief() {
                if eager && found.moved {
                    backoff = Backoff::new();
                }
                thread::yield_now();
            } else if !found.moved {
                let nap = found.nap(&backoff);
                self.changed.sleep(seen, Some(left.map_or(nap, |left| left.min(nap))));
            }
        }
    }

    /// Waits until `fence` has all of its work in a queue.
    pub(crate) fn wait_settled(&self, fence: &Fence) {
        if !fence.is_settled() {
            self.wait(fence.job(), None, || fence.is_settled());
        }
    }

    /// Waits until the use behind `fence` is over. An error means that the device is lost.
    pub(crate) fn wait_done(&self, fence: &Fence, deadline: Option<Instant>) -> Result<bool> {
        if !fence.is_done() {
            let eager = fence.event().is_some_and(|event| self.is_copying(event));
            self.wait_as(eager, fence.job(), deadline, || fence.poll().unwrap_or(true));
        }
        fence.poll()
    }

    /// Runs the pieces of `owner` until `closed`, and sleeps in between.
    pub(super) fn serve(&self, owner: u64, closed: impl Fn() -> bool) {
        loop {
            let seen = self.changed.epoch();
            if closed() {
                return;
            }
            if !workers().help(owner) {
                self.changed.sleep(seen, None);
            }
        }
    }

    pub(super) fn wake_waiters(&self) {
        self.changed.notify();
    }

    fn make_progress(&self) {
        platform::sharpen_timers();
        let (mut backoff, mut looked, mut neglected) = (Backoff::new(), Instant::now(), Vec::new());
        loop {
            let seen = self.progress.wanted.epoch();
            if self.progress.closed.load(Acquire) {
                return;
            }
            let found = self.poll();
            if found.moved {
                backoff = Backoff::new();
            }
            if !found.owned {
                neglected.clear();
            } else if looked.elapsed() >= NEGLECT {
                (neglected, looked) = (self.neglected(&neglected), Instant::now());
            }
            if neglected.iter().any(|&owner| workers().help(owner)) {
                continue;
            }
            if !(found.background && found.watching) {
                self.progress.wanted.sleep(seen, found.owned.then_some(NEGLECT));
                backoff = Backoff::new();
            } else if found.copying {
                // Not on the signal: every chunk would then cost a worker a system call.
                thread::sleep(found.nap(&backoff));
            } else {
                self.progress.wanted.sleep(seen, Some(found.nap(&backoff)));
            }
        }
    }

    /// The owned transfers whose workers are stuck in another job's source or sink, or `known` to
    /// have been. Their work is a plain copy, which cannot get the progress thread stuck in turn.
    fn neglected(&self, known: &[u64]) -> Vec<u64> {
        let mut owners = lock(&self.schedule).owners_of_owned();
        owners.sort_unstable();
        owners.dedup();
        owners.retain(|&owner| known.contains(&owner) || workers().is_neglected(owner));
        owners
    }

    /// Cancels what is left, waits for copies in flight, and ends the progress thread.
    ///
    /// Those copies depend on nothing, so the wait is short.
    pub(crate) fn shut_down(self: &Arc<Self>) {
        let closed = Error::new(ErrorKind::Cancelled, "the device was closed");
        self.update(|schedule| schedule.fail_all(&closed));
        self.wait(0, None, || {
            // This thread may be the only worker, so it clears the cancelled pieces itself.
            let owners = lock(&self.schedule).owners();
            owners.into_iter().for_each(|owner| while workers().help(owner) {});
            lock(&self.schedule).is_idle()
        });
        self.progress.closed.store(true, Release);
        self.progress.wake();
        let thread = lock(&self.progress.thread).take();
        if let Some(thread) = thread.filter(|t| t.thread().id() != thread::current().id()) {
            // The thread runs no user code without catching its panics.
            drop(thread.join());
        }
        // A worker may still be leaving its last chunk. Its share must not be the one that destroys
        // our queues, since a borrowed context may end as soon as this returns.
        let patience = Instant::now() + LONGEST_FAREWELL;
        while Arc::strong_count(self) > 1 && Instant::now() < patience {
            thread::sleep(Backoff::SHORTEST);
        }
        self.trim();
    }
}

impl Found {
    fn nap(&self, backoff: &Backoff) -> Duration {
        if self.copying { backoff.nap().min(NAP_WHILE_COPYING) } else { backoff.nap() }
    }
}
