//! A pool of events, so that recording one costs a single driver call.
//!
//! An idle event may still be pending. Recording it again is safe, because a stream that waits on
//! an event has already taken what it needs from it.

use std::collections::HashSet;
use std::sync::Mutex;

use super::api::*;
use super::context::Entered;
use super::status::call;
use crate::Result;
use crate::sync::lock;

#[derive(Default)]
pub(super) struct EventPool(Mutex<Events>);

#[derive(Default)]
struct Events {
    /// Untimed, then timed.
    idle: [Vec<CUevent>; 2],
    /// Every timed event, idle or not.
    timed: HashSet<CUevent>,
}

impl EventPool {
    pub fn take(&self, cuda: &Entered<'_>, timed: bool) -> Result<CUevent> {
        if let Some(event) = lock(&self.0).idle[usize::from(timed)].pop() {
            return Ok(event);
        }
        let flags = if timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING };
        let mut event = 0;
        // SAFETY: the driver writes one handle.
        unsafe { call!(cuda, cuEventCreate(&mut event, flags), "create an event")? };
        if timed {
            lock(&self.0).timed.insert(event);
        }
        Ok(event)
    }

    pub fn put(&self, event: CUevent) {
        let mut events = lock(&self.0);
        let timed = events.timed.contains(&event);
        events.idle[usize::from(timed)].push(event);
    }

    pub fn destroy(&mut self, cuda: &Entered<'_>) {
        for event in std::mem::take(&mut *lock(&self.0)).idle.into_iter().flatten() {
            // SAFETY: nobody else holds an idle event, and the driver lets a pending one finish.
            unsafe { cuda.cuEventDestroy_v2(event) };
        }
    }
}
