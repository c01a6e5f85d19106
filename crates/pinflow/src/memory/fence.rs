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
    job: u64,
    outcome: OnceLock<(Option<Arc<Event>>, Option<Error>)>,
}

impl Fence {
    /// A fence that the workers of `job` will settle.
    pub(crate) fn unsubmitted(job: u64) -> Self {
        Self(Arc::new(Inner { job, outcome: OnceLock::new() }))
    }

    pub(crate) fn settled(event: Option<Arc<Event>>, error: Option<Error>) -> Self {
        Self(Arc::new(Inner { job: 0, outcome: OnceLock::from((event, error)) }))
    }

    /// With no event, nothing is running, or else the device is lost.
    pub(crate) fn settle(&self, event: Option<Arc<Event>>, error: Option<Error>) {
        self.0.outcome.get_or_init(|| (event, error));
    }

    /// The job to help while waiting for this fence.
    pub(crate) fn job(&self) -> u64 {
        self.0.job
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
