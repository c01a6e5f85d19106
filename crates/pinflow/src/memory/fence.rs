//! The end of one use of device memory.
//!
//! A fence is unsubmitted until all of its work is in a queue: a staged transfer has no event
//! before then, and CUDA would count an unrecorded one as complete. It then settles, once, on the
//! event behind that work. A failed use has an event too, since part of it may still be running.

use std::sync::{Arc, OnceLock};

use crate::backend::Event;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Fence(Arc<Inner>);

struct Inner {
    owner: u64,
    always_waits: bool,
    outcome: OnceLock<(Option<Arc<Event>>, Option<Error>)>,
}

impl Fence {
    /// A fence that the pieces of `owner` will settle. If it `always_waits`, that happens only after
    /// the uses that it follows, even in a failure, unless the device is closed or lost.
    pub(crate) fn unsubmitted(owner: u64, always_waits: bool) -> Self {
        Self(Arc::new(Inner { owner, always_waits, outcome: OnceLock::new() }))
    }

    pub(crate) fn settled(event: Option<Arc<Event>>, error: Option<Error>) -> Self {
        let outcome = OnceLock::from((event, error));
        Self(Arc::new(Inner { owner: 0, always_waits: false, outcome }))
    }

    /// With no event, nothing is running, or else the device is lost.
    pub(crate) fn settle(&self, event: Option<Arc<Event>>, error: Option<Error>) {
        self.0.outcome.get_or_init(|| (event, error));
    }

    /// The job that will settle it, or zero. A thread that waits for the fence helps that job.
    pub(crate) fn owner(&self) -> u64 {
        self.0.owner
    }

    pub(super) fn always_waits(&self) -> bool {
        self.0.always_waits
    }

    /// A number that no other living fence has.
    pub(crate) fn id(&self) -> u64 {
        Arc::as_ptr(&self.0).addr() as u64
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.0.outcome.get().is_some()
    }

    pub(crate) fn event(&self) -> Option<&Arc<Event>> {
        self.0.outcome.get()?.0.as_ref()
    }

    pub(crate) fn error(&self) -> Option<&Error> {
        self.0.outcome.get()?.1.as_ref()
    }

    /// Whether the use is known to be over, without asking the driver.
    pub(crate) fn is_done(&self) -> bool {
        self.is_settled() && self.event().is_none_or(|event| event.is_done())
    }

    /// Whether the use is over. An error means that the device is lost.
    pub(crate) fn poll(&self) -> Result<bool> {
        Ok(self.is_settled() && self.event().map_or(Ok(true), |event| event.poll())?)
    }
}
