//! How long a job's steps kept the device busy, as seen from the host.

use std::collections::VecDeque;
use std::time::Instant;

use super::{Engine, Job, Stage};
use crate::Result;
use crate::memory::Fence;

/// A step is busy from when it was called, its data had arrived and the step before it was done,
/// until its own work is done.
#[derive(Default)]
pub(crate) struct KernelClock {
    running: VecDeque<Running>,
    last_done: Option<Instant>,
}

struct Running {
    called: Instant,
    returned: Instant,
    after: Vec<Fence>,
    done: Fence,
}

impl KernelClock {
    /// Notes a step that has just returned, whose work follows `after` and ends with `done`.
    pub(crate) fn add(&mut self, job: &Job, called: Instant, after: Vec<Fence>, done: Fence) {
        self.running.push_back(Running { called, returned: Instant::now(), after, done });
        self.charge(job);
    }

    /// Waits for the work of every step.
    pub(crate) fn finish(&mut self, engine: &Engine, job: &Job) -> Result<()> {
        while let Some(step) = self.running.front() {
            engine.wait_done(&step.done, None)?;
            self.charge(job);
        }
        Ok(())
    }

    fn charge(&mut self, job: &Job) {
        let done_at = |fence: &Fence| fence.event()?.done_at();
        while let Some(step) = self.running.pop_front_if(|step| step.done.poll().unwrap_or(false)) {
            let ready = step.after.iter().filter_map(done_at).chain(self.last_done);
            let start = ready.fold(step.returned, Instant::max);
            self.last_done = done_at(&step.done);
            let on_device = self.last_done.unwrap_or(start).saturating_duration_since(start);
            job.charge(Stage::Kernel, on_device.max(step.returned - step.called));
        }
    }
}
