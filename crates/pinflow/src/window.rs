//! The read-ahead window under pipelines and feeds: work whose data is on its way, oldest first.
//!
//! An item leaves once its transfers are all in a queue, which is when it is known that none has
//! failed. The caller's kernels then wait for them on the device.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use crate::memory::Fence;
use crate::report::Job;
use crate::transfer::Transfer;
use crate::{Device, Error, Result};

/// A batch or a chunk, and what it waits for.
pub(crate) struct Ahead<T> {
    pub item: T,
    pub transfers: Vec<Arc<Transfer>>,
    /// Uses of its arrays that must be over, where no transfer waits for them.
    pub earlier_uses: Vec<Fence>,
    /// Why not all of its transfers started.
    pub error: Option<Error>,
}

impl<T> Ahead<T> {
    pub(crate) fn new(item: T) -> Self {
        Self { item, transfers: Vec::new(), earlier_uses: Vec::new(), error: None }
    }
}

pub(crate) struct Window<T> {
    pub items: VecDeque<Ahead<T>>,
    pub job: Arc<Job>,
    pub device: Device,
}

impl<T> Window<T> {
    pub(crate) fn new(device: &Device, job: Arc<Job>) -> Self {
        Self { items: VecDeque::new(), job, device: device.clone() }
    }

    fn oldest_is_ready(&self) -> bool {
        self.items.front().is_none_or(|oldest| {
            oldest.transfers.iter().all(|transfer| transfer.fence().is_settled())
                && oldest.earlier_uses.iter().all(|fence| fence.poll().unwrap_or(true))
        })
    }

    /// Waits until the oldest item is ready or for the deadline, and tells which. A caller who
    /// `works` meanwhile looks at the deadline only between pieces.
    pub(crate) fn wait(&self, deadline: Option<Instant>, works: bool) -> bool {
        let is_late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
        let done = || self.oldest_is_ready() || is_late();
        let wait = || self.device.engine().wait(self.job.id(), deadline.filter(|_| !works), done);
        self.oldest_is_ready() || (self.job.waiting(wait) && self.oldest_is_ready())
    }

    /// The oldest item once it is ready, or why it failed. It stays in the window.
    pub(crate) fn oldest(&mut self) -> Result<Option<&mut T>> {
        self.wait(None, true);
        let Some(oldest) = self.items.front_mut() else { return Ok(None) };
        oldest.error.clone().map_or(Ok(()), Err)?;
        oldest.transfers.iter().try_for_each(|transfer| transfer.result())?;
        Ok(Some(&mut oldest.item))
    }
}
