//! What a caller does while it waits: it runs its own pieces, polls, and then spins or sleeps.

use std::time::{Duration, Instant};

use super::Engine;
use crate::copy::workers;
use crate::sync::{AbortOnPanic, Backoff};

/// Shorter than the smallest parcel takes to cross.
const NAP_BEHIND_COPIES: Duration = Duration::from_micros(70);

/// What a caller waits for, which decides how long it stays awake.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Awaited {
    /// Copies of its own, so it stays awake for as long as they keep landing.
    Copies,
    /// Copies of its own that have others queued behind them, so a late look costs no time.
    QueuedCopies,
    /// Some other event, whose end it should see promptly.
    Event,
    /// Work in the background, which it need not watch closely while kernels are queued.
    Transfers,
}

pub(super) struct Wait {
    pub awaited: Awaited,
    /// Whose pieces the caller runs meanwhile, if it has no deadline.
    pub owner: u64,
    pub deadline: Option<Instant>,
}

impl Wait {
    /// Waits until `done` or the deadline, and tells whether it is done.
    pub(super) fn until(self, engine: &Engine, mut done: impl FnMut() -> bool) -> bool {
        let Self { awaited, owner, deadline } = self;
        let _abort = AbortOnPanic::new();
        let mut backoff = Backoff::new();
        loop {
            let seen = engine.changed.epoch();
            if done() {
                return true;
            }
            if deadline.is_none() && workers().help(owner) {
                backoff = Backoff::new();
                continue;
            }
            engine.progress.note_other_poller();
            let polled = engine.poll();
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return done();
            }
            let relaxed = polled.relaxed_nap().filter(|_| awaited == Awaited::Transfers);
            if backoff.is_brief() && relaxed.is_none() && awaited != Awaited::QueuedCopies {
                if polled.moved && awaited == Awaited::Copies {
                    backoff = Backoff::new();
                } else if engine.driver().info().is_gpu {
                    // Yielding would give a busy core away for milliseconds.
                    engine.changed.spin(seen);
                } else {
                    std::thread::yield_now();
                }
            } else if !polled.moved {
                let nap = match awaited {
                    Awaited::QueuedCopies => NAP_BEHIND_COPIES,
                    _ => relaxed.unwrap_or(polled.nap(&backoff)),
                };
                engine.changed.sleep(seen, Some(left.map_or(nap, |left| left.min(nap))));
            }
        }
    }
}
