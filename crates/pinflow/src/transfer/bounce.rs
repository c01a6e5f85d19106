//! Transfers on the caller's thread alone, through a heap buffer and the driver's own copy.
//!
//! For a few kilobytes nothing is quicker. It also serves transfers that start inside a source or
//! sink, which must not wait for a slot or a worker: the transfer around them may hold them all.

use std::ptr::NonNull;
use std::time::Instant;

use super::host_end::in_callback;
use super::job::Choice;
use super::ticket::Span;
use super::{Direction, Engine, Job, Request, Route, Stage};
use crate::Result;
use crate::backend::omits;
use crate::copy::Store;
use crate::memory::{Fence, Mode};

/// The largest buffer that it takes.
const BUFFER: usize = 1 << 20;

/// Why a blocking request takes this way, if it does.
pub(super) fn choose(request: &Request<'_>) -> Option<Choice> {
    if request.block.is_mappable() {
        None
    } else if request.bytes() <= super::plan::knob(4) {
        Some(Choice(Route::Pageable, "a copy this small is quickest through the driver"))
    } else {
        let reason = "it started inside a source or sink, which holds the staging memory";
        in_callback().then_some(Choice(Route::Pageable, reason))
    }
}

impl Engine {
    pub(super) fn bounce(&self, request: &Request<'_>, choice: Choice, job: &Job) -> Result<()> {
        let (span, mode) = (request.span(), request.mode());
        for dependency in request.block.dependencies(mode) {
            if !omits!(self.driver(), SmallCopy) {
                self.wait_done(&dependency.fence, None)?;
            }
            dependency.check()?;
        }
        let result = self.through_heap(&span, job);
        if mode != Mode::Read {
            request.block.record(mode, Fence::settled(None, result.clone().err()));
        }
        self.count(job, &span, &span.range, choice);
        result
    }

    fn through_heap(&self, span: &Span, job: &Job) -> Result<()> {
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
            // SAFETY: the buffer is ours, holds `part`, and is used by the device only in `execute`.
            let exchange =
                || unsafe { span.end.exchange(part.clone(), window, span.dtype, Store::Cached) };
            if direction == Direction::Up {
                exchange()?;
                lap(span.end.stage());
            }
            let (queue, command) = (self.small_queue(), span.command(&part, window.as_ptr()));
            // SAFETY: every earlier use of the block is over, and the buffer is kept until this is.
            let copied =
                self.driver().call(|backend| unsafe { backend.execute(queue.raw(), command) });
            if copied.is_err() && queue.finish().is_err() {
                self.driver().leak(size_of_val(&buffer[..]));
                std::mem::forget(buffer);
                return copied;
            }
            copied?;
            lap(Stage::link(direction));
            if direction == Direction::Down {
                exchange()?;
                lap(span.end.stage());
            }
        }
        Ok(())
    }
}
