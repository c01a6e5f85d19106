//! Transfers on the caller's thread alone, by the driver's own blocking copy.

use std::ops::Range;
use std::time::Instant;

use super::policy::LARGEST_DRIVER_COPY;
use super::request::Endpoints;
use super::{Engine, Request, panic_point};
use crate::copy::Store;
use crate::memory::{Fence, Lease, Mode};
use crate::report::{Choice, Direction, Job};
use crate::sync::abandon;
use crate::{Result, Route};

/// The largest heap buffer that it takes.
const BUFFER: usize = 1 << 20;

pub(super) struct DriverCopy<'a> {
    pub engine: &'a Engine,
    pub ends: Endpoints,
    pub job: &'a Job,
}

impl DriverCopy<'_> {
    /// `is_plain` tells whether the host's side is one run of memory that needs no conversion.
    pub(super) fn run(
        &self,
        request: &Request<'_>,
        is_plain: bool,
        reason: &'static str,
    ) -> Result<()> {
        let mode = request.mode();
        self.engine.wait_for_earlier_uses(request.block, mode)?;
        let route =
            is_plain.then(|| self.as_is()).flatten().map_or_else(|| self.through_heap(), Ok);
        if mode != Mode::Read {
            request.block.record(mode, Fence::settled(None, route.clone().err()));
        }
        let tally = self.ends.each.times(self.ends.range.len());
        self.engine.count(self.job, self.ends.host.direction(), Choice(route?, reason), tally);
        Ok(())
    }

    /// Gives the driver the caller's own memory. CUDA refuses that if only a part is pinned.
    fn as_is(&self) -> Option<Route> {
        let Endpoints { host, range, .. } = &self.ends;
        let run = host.memory(range.start).filter(|run| run.len() >= self.ends.bytes(range))?;
        let address = run.cast::<u8>().as_ptr() as usize;
        let _lease = Lease::take(address)?;
        // SAFETY: the memory is the host end's, and stays borrowed until this call has returned.
        unsafe { self.execute(range, address) }.ok()?;
        // Asking whether the memory is pinned would add a twentieth to the smallest copies.
        let asks = self.ends.bytes(range) > LARGEST_DRIVER_COPY;
        let pinned = asks && self.engine.pinned_extent(address).is_some();
        Some(if pinned { Route::Direct } else { Route::Pageable })
    }

    fn through_heap(&self) -> Result<Route> {
        let Endpoints { host, range, dtype, .. } = &self.ends;
        let driver = self.engine.driver();
        driver.check()?;
        // The widest element decides the alignment.
        let mut buffer = vec![0u128; self.ends.bytes(range).min(BUFFER).div_ceil(16)];
        let window = buffer.as_mut_ptr() as usize;
        for start in range.clone().step_by(BUFFER / dtype.size()) {
            let part = start..range.end.min(start + BUFFER / dtype.size());
            let exchange = || {
                let began = Instant::now();
                let traced = self.engine.tracer.now();
                // SAFETY: the buffer is ours, holds `part`, and the device uses it only in `execute`.
                unsafe { host.exchange(part.clone(), window, *dtype, Store::Cached) }?;
                self.engine.tracer.on_host(traced, host.activity(), self.ends.bytes(&part));
                self.job.add_busy_time(host.stage(), began.elapsed());
                Result::<()>::Ok(())
            };
            if host.direction() == Direction::Up {
                exchange()?;
            }
            // SAFETY: the buffer is kept until the copy is over, or for ever if the device is lost.
            if let Err(error) = unsafe { self.execute(&part, window) } {
                if driver.lost().is_some() {
                    driver.leak(size_of_val(&buffer[..]));
                    abandon(buffer);
                }
                return Err(error);
            }
            if host.direction() == Direction::Down {
                exchange()?;
            }
        }
        Ok(Route::Pageable)
    }

    /// Runs one copy. Even after an error it is over, unless the device is lost.
    ///
    /// # Safety
    /// Every earlier use of the device memory is over, and the host memory is free for this copy.
    unsafe fn execute(&self, part: &Range<usize>, address: usize) -> Result<()> {
        let Self { engine, ends, job } = self;
        let direction = ends.host.direction();
        let queue = engine.queues.small(engine.tracer.is_on());
        let began = Instant::now();
        let span = engine.tracer.begin_span(queue);
        let copied = engine.guard(|| {
            panic_point(engine);
            // SAFETY: the caller vouches for the memory, and the queue is live.
            engine.driver().call(|b| unsafe { b.execute(queue.raw(), ends.command(part, address)) })
        });
        let copied = copied.unwrap_or_else(|| engine.driver().check());
        if copied.is_err() && queue.finish().is_err() {
            engine.give_up_on_queues(0);
        }
        job.add_busy_time(direction.stage(), began.elapsed());
        copied
            .map(|()| engine.tracer.on_device(span, queue, direction.activity(), ends.bytes(part)))
    }
}
