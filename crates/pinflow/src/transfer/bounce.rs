//! Transfers on the caller's thread alone, by the driver's own blocking copy.
//!
//! For small ones nothing is quicker. It also serves transfers that start inside a source or sink,
//! which must not wait for a slot or a worker: the transfer around them may hold them all.

use std::ops::Range;
use std::ptr::NonNull;
use std::time::Instant;

use super::host_end::in_callback;
use super::job::Choice;
use super::ticket::Span;
use super::{Direction, Engine, Job, Request, Route, Stage};
use crate::Result;
use crate::backend::omits;
use crate::copy::Store;
use crate::memory::{Fence, Lease, Mode, abandon};

/// Up to this size the driver's copy beats staging.
const SMALL: usize = 32 << 10;
/// The same for a download into contiguous memory, which staging must wait for and then copy.
const SMALL_DOWNLOAD: usize = 256 << 10;
/// The largest heap buffer that it takes.
const BUFFER: usize = 1 << 20;

impl Engine {
    /// Why a blocking request takes this way, if it does.
    pub(super) fn reason_to_bounce(
        &self,
        request: &Request<'_>,
        span: &Span,
    ) -> Option<&'static str> {
        let bytes = span.bytes(&span.range);
        let small = match span.end.direction() {
            Direction::Down if bytes > SMALL && span.as_is().is_some() => SMALL_DOWNLOAD,
            _ => SMALL,
        };
        if request.block.is_mappable() {
            None
        } else if bytes <= small.min(self.options().staging / 64) {
            Some("a copy this small is quickest through the driver")
        } else {
            in_callback()
                .then_some("it started inside a source or sink, which holds the staging memory")
        }
    }

    pub(super) fn bounce(
        &self,
        request: &Request<'_>,
        span: &Span,
        reason: &'static str,
        job: &Job,
    ) -> Result<()> {
        let mode = request.mode();
        for dependency in request.block.dependencies(mode) {
            if !omits!(self.driver(), SmallCopy) {
                self.wait_done(&dependency.fence, None)?;
            }
            dependency.check()?;
        }
        let route = self.as_is(span, job).map_or_else(|| self.through_heap(span, job), Ok);
        if mode != Mode::Read {
            request.block.record(mode, Fence::settled(None, route.clone().err()));
        }
        self.count(job, span, &span.range, Choice(route?, reason));
        Ok(())
    }

    /// Gives the driver the caller's own memory. CUDA refuses that if only a part is pinned.
    fn as_is(&self, span: &Span, job: &Job) -> Option<Route> {
        let (memory, start) = (span.as_is()?.as_ptr(), Instant::now());
        let _lease = Lease::take(memory as usize)?;
        // SAFETY: the memory is the span's, and stays borrowed until this call has returned.
        unsafe { self.execute(span, &span.range, memory) }.ok()?;
        job.charge(Stage::link(span.end.direction()), start.elapsed());
        // Asking whether the memory is pinned would add a twentieth to the smallest copies.
        let asks = span.bytes(&span.range) > SMALL;
        let pinned = asks && self.pinned_extent(memory as usize).is_some();
        Some(if pinned { Route::Direct } else { Route::Pageable })
    }

    fn through_heap(&self, span: &Span, job: &Job) -> Result<Route> {
        self.driver().check()?;
        let direction = span.end.direction();
        let per_round = BUFFER / span.dtype.size();
        // The widest element decides the alignment.
        let mut buffer = vec![0u128; span.bytes(&span.range).min(BUFFER).div_ceil(16)];
        let window = NonNull::from(&mut buffer[..]).cast::<u8>();
        let mut clock = Instant::now();
        let mut lap = |stage| {
            let before = std::mem::replace(&mut clock, Instant::now());
            job.charge(stage, clock - before);
        };
        for start in span.range.clone().step_by(per_round) {
            let part = start..span.range.end.min(start + per_round);
            let exchange = || {
                let began = self.tracer().now();
                // SAFETY: the buffer is ours, holds `part`, and the device uses it only in `execute`.
                unsafe { span.end.exchange(part.clone(), window, span.dtype, Store::Cached) }?;
                self.tracer().on_host(began, span.end.activity(), span.bytes(&part));
                Result::<()>::Ok(())
            };
            if direction == Direction::Up {
                exchange()?;
                lap(span.end.stage());
            }
            // SAFETY: the buffer is kept until the copy is over, or for ever if the device is lost.
            if let Err(error) = unsafe { self.execute(span, &part, window.as_ptr()) } {
                if self.driver().lost().is_some() {
                    self.driver().leak(size_of_val(&buffer[..]));
                    abandon(buffer);
                }
                return Err(error);
            }
            lap(Stage::link(direction));
            if direction == Direction::Down {
                exchange()?;
                lap(span.end.stage());
            }
        }
        Ok(Route::Pageable)
    }

    /// Runs one copy. Even after an error it is over, unless the device is lost.
    ///
    /// # Safety
    /// Every earlier use of the device memory is over, and the host memory is free for this copy.
    unsafe fn execute(&self, span: &Span, part: &Range<usize>, host: *mut u8) -> Result<()> {
        let (queue, command) = (self.small_queue(), span.command(part, host));
        let lap = self.tracer().lap(queue);
        // SAFETY: the caller vouches for the memory, and the queue is live.
        let copied = self.driver().call(|backend| unsafe { backend.execute(queue.raw(), command) });
        if copied.is_err() && queue.finish().is_err() {
            self.give_up_on_queues(0);
        }
        let activity = span.end.direction().activity();
        copied.map(|()| self.tracer().on_device(lap, queue, activity, span.bytes(part)))
    }
}
