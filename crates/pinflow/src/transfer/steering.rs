//! A blocking caller as the only thread that calls the driver, for a short transfer.
//!
//! A copy takes 2 to 5 microseconds to enqueue from the core that enqueued the last, and 10 to 40
//! from a worker's. With idle workers at hand, that is worth more than the caller's share of the
//! pieces. It is only a hint: any poll enqueues what was left, and the caller polls until the end.

use std::sync::atomic::Ordering::Relaxed;

use super::crew::SHORT;
use super::plan::LARGEST_ALONE;
use super::ticket::Span;
use super::tuner::MANY_THREADS;
use super::{Engine, Port};
use crate::copy::workers;
use crate::sync::Backoff;

impl Engine {
    pub(super) fn is_worth_steering(&self, span: &Span) -> bool {
        let is_copy = span.end.hints.is_in_memory() && !span.end.hints.is_serial();
        self.options().threads >= MANY_THREADS
            && (4 * LARGEST_ALONE..=SHORT).contains(&span.bytes(&span.range))
            && is_copy
            && span.dtype == span.end.dtype
            && workers().idle() >= MANY_THREADS / 2
    }

    /// If the port is steered, polls until `done` or until nothing has moved for a moment.
    pub(super) fn steer(&self, port: &Port, done: impl Fn() -> bool) {
        let mut backoff = Backoff::new();
        while port.steered.load(Relaxed) && !done() {
            if self.poll().moved {
                backoff = Backoff::new();
            } else if backoff.is_brief() {
                std::thread::yield_now();
            } else {
                port.steered.store(false, Relaxed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::{HostEnd, Job, Pace};
    use super::*;
    use crate::Device;
    use crate::sim::Sim;

    /// Starts a steered upload with `threads`, and has `finish` see it through.
    fn upload(threads: usize, finish: impl Fn(&Engine, &Port, &dyn Fn() -> bool)) {
        let gpu = Sim::builder().build().device_with(&Device::builder().threads(threads)).unwrap();
        let values: Vec<u32> = (1..=1 << 20).collect();
        let array = gpu.zeros::<u32>(values.len()).unwrap();
        // SAFETY: the transfer is released before `values` is dropped.
        let end = unsafe { HostEnd::source(&values) };
        let port = Arc::new(Port::new(Arc::new(Job::new()), Pace::Blocking, &end));
        port.steered.store(true, Relaxed);
        let transfer = gpu.engine().start(array.request(end, 0), &port).unwrap();
        finish(gpu.engine(), &port, &|| transfer.is_released());
        assert!(transfer.is_released() && array.to_vec().unwrap() == values);
    }

    #[test]
    fn polling_alone_enqueues_what_the_workers_leave() {
        upload(3, |engine, _, done| {
            while !done() {
                engine.poll();
            }
        });
    }

    #[test]
    fn a_caller_whom_no_worker_joins_stops_steering_and_does_the_work() {
        upload(1, |engine, port, done| {
            engine.steer(port, done);
            assert!(!done() && !port.steered.load(Relaxed));
            engine.wait(port.owner(), None, done);
        });
    }
}
