//! How long a job's steps kept their queue busy, by the device's own timestamps.
//!
//! A step starts once its data has arrived and the step before it is done, and includes the time
//! that the queue waited for the caller's code. When anyone gets round to looking does not matter.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backend::{Event, QueueHandle};
use crate::memory::{Block, Fence, Mode};
use crate::report::{Job, Stage};
use crate::transfer::Engine;
use crate::{Api, Result};

pub(super) struct StepClock {
    running: VecDeque<QueuedStep>,
    /// Whether the queue's timestamps are real time. A borrowed OpenCL queue may have none.
    timed: bool,
}

/// A step that is about to be called.
pub(super) struct Begun(Instant, Option<Arc<Event>>);

struct QueuedStep {
    start: Option<Arc<Event>>,
    on_host: Duration,
    done: Fence,
}

impl StepClock {
    pub(super) fn new(api: Api) -> Self {
        Self { running: VecDeque::new(), timed: api != Api::Sim }
    }

    /// Puts the waits that the next step needs for `block` ahead of its start.
    pub(super) fn follow(&self, queue: &QueueHandle, block: &Block, mode: Mode) -> Result<()> {
        if !self.timed {
            return Ok(());
        }
        queue.check()?;
        let earlier = block.dependencies(mode);
        earlier.iter().filter_map(|e| e.fence.event()).try_for_each(|event| queue.wait_for(event))
    }

    pub(super) fn begin(&self, queue: &QueueHandle) -> Result<Begun> {
        queue.check()?;
        Ok(Begun(Instant::now(), self.timed.then(|| queue.stamp()).flatten()))
    }

    /// Notes that the step has returned.
    pub(super) fn end(&mut self, job: &Job, queue: &QueueHandle, step: Begun) -> Result<()> {
        queue.check()?;
        let (Begun(called, start), returned) = (step, Instant::now());
        let end = start.as_ref().and_then(|_| queue.stamp());
        let start = start.filter(|_| end.is_some());
        let done = Fence::settled(Some(end.map_or_else(|| queue.mark(), Ok)?), None);
        self.running.push_back(QueuedStep { start, on_host: returned - called, done });
        job.note_delivery();
        self.charge(job);
        Ok(())
    }

    /// Waits for the work of every step.
    pub(super) fn finish(&mut self, engine: &Engine, job: &Job) -> Result<()> {
        while let Some(step) = self.running.front() {
            engine.wait_done(&step.done, None)?;
            self.charge(job);
        }
        Ok(())
    }

    fn charge(&mut self, job: &Job) {
        while let Some(step) = self.running.pop_front_if(|step| step.done.poll().unwrap_or(false)) {
            let on_device = step.start.and_then(|start| step.done.event()?.since(&start));
            // Some OpenCL drivers answer every question about time with zero.
            match on_device.filter(|time| !time.is_zero()) {
                Some(time) => job.add_timed_step(time),
                None => job.add_busy_time(Stage::Kernel, step.on_host),
            }
            self.timed &= on_device.is_some();
        }
    }
}
