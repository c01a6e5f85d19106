//! Turns a request into a transfer in the schedule: its routes, its dependencies and its fence.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::crew;
use super::entry::Entry;
use super::job::Choice;
use super::plan::{self, Segment, Way};
use super::ring::Ring;
use super::ticket::Span;
use super::tuner::Workload;
use super::{Engine, FORCED, Job, Pace, Port, Request, Route, Transfer};
use crate::Result;
use crate::backend::omits;
use crate::memory::{Dependency, Lease};

impl Engine {
    /// Moves what `request` asks, and returns once its host end is no longer needed.
    pub(crate) fn run(&self, request: Request<'_>, job: &Arc<Job>) -> Result<()> {
        self.run_blocking(request, job, false)
    }

    /// Like `run`, for one of many frames in a row.
    pub(crate) fn run_frame(&self, request: Request<'_>, job: &Arc<Job>) -> Result<()> {
        self.run_blocking(request, job, true)
    }

    fn run_blocking(&self, request: Request<'_>, job: &Arc<Job>, back_to_back: bool) -> Result<()> {
        self.driver().check()?;
        let span = request.span()?;
        if span.range.is_empty() {
            return Ok(());
        }
        if let Some(reason) = self.reason_to_bounce(&request, &span) {
            return self.bounce(&request, &span, reason, job);
        }
        let mut port = Port::new(job.clone(), Pace::Blocking, &request.end);
        port.back_to_back = back_to_back;
        port.steered = (!back_to_back && self.is_worth_steering(&span)).into();
        let port = Arc::new(port);
        let transfer = self.start_span(request, span, &port)?;
        self.steer(&port, || transfer.is_released());
        self.wait_for_copies(port.owner(), None, || transfer.is_released());
        transfer.result()
    }

    /// Starts a transfer. After an error nothing has started.
    pub(crate) fn start(&self, request: Request<'_>, port: &Arc<Port>) -> Result<Arc<Transfer>> {
        self.driver().check()?;
        let span = request.span()?;
        self.start_span(request, span, port)
    }

    fn start_span(
        &self,
        request: Request<'_>,
        span: Span,
        port: &Arc<Port>,
    ) -> Result<Arc<Transfer>> {
        let (block, mode, direction) = (request.block, request.mode(), span.end.direction());
        if span.range.is_empty() {
            let transfer = Transfer::new(request, span, port, Vec::new());
            transfer.fence.settle(None, None);
            transfer.release();
            return Ok(transfer);
        }
        let mut leases = Vec::new();
        let segments = self.segments(&span, port, block.is_mappable(), &mut leases);
        let staged = segments.iter().any(|segment| segment.way == Way::Staged);
        let ring = staged.then(|| self.staging.ring(direction)).transpose()?;
        let workload = workload(&span, port, &segments);
        if port.pace != Pace::Blocking {
            self.progress.start(self)?;
        }

        let mut dependencies = block.dependencies(mode);
        dependencies.iter().try_for_each(Dependency::check)?;
        // What is ahead in the same queue needs no wait, so parts of one array stream back to back.
        let queue = self.queues.lane(direction);
        dependencies.retain(|earlier| {
            let ahead = earlier.fence.event().is_some_and(|event| queue.follows(event));
            (!ahead || earlier.fence.error().is_some()) && !omits!(self.driver(), EarlierUse)
        });
        for segment in segments.iter().filter(|_| !port.internal) {
            let choice = choice(segment.way, &span, port, ring.as_deref());
            self.count(&port.job, &span, &segment.range, choice);
        }
        let transfer = Transfer::new(request, span, port, leases);
        block.record(mode, transfer.fence.clone());
        let entry = Entry::new(&transfer, dependencies, segments, ring, workload);
        self.update(|schedule| schedule.add(entry));
        Ok(transfer)
    }

    fn segments(
        &self,
        span: &Span,
        port: &Port,
        mappable: bool,
        leases: &mut Vec<Lease>,
    ) -> VecDeque<Segment> {
        let range = span.range.clone();
        if mappable {
            return [Segment { range, way: Way::InPlace }].into();
        }
        if port.always_stage || span.dtype != span.end.dtype {
            return [Segment { range, way: Way::Staged }].into();
        }
        let pinned = |address| {
            let lease = Lease::take(address)?;
            self.pinned_extent(address).inspect(|_| leases.push(lease))
        };
        plan::segments(range, span.dtype.size(), |first| span.end.memory(first), pinned)
    }

    pub(super) fn pinned_extent(&self, address: usize) -> Option<Range<usize>> {
        self.driver().call(|backend| Ok(backend.pinned_extent(address))).ok().flatten()
    }

    pub(super) fn count(&self, job: &Job, span: &Span, part: &Range<usize>, choice: Choice) {
        let direction = span.end.direction();
        job.count(direction, choice, span.bytes(part), span.bytes_read(part));
        self.traffic[direction as usize].fetch_add(span.bytes(part), Relaxed);
    }
}

/// The kind of host work in a transfer, if there is enough of it to share out.
fn workload(span: &Span, port: &Port, segments: &VecDeque<Segment>) -> Option<Workload> {
    let by_workers = segments.iter().filter(|segment| !matches!(segment.way, Way::Direct(_)));
    let bytes: usize = by_workers.map(|segment| span.bytes(&segment.range)).sum();
    let in_memory = span.end.hints.is_in_memory();
    let alone = if port.pace == Pace::Blocking && in_memory { plan::LARGEST_ALONE } else { 0 };
    (bytes > alone).then(|| Workload {
        direction: span.end.direction(),
        in_memory,
        contiguous: span
            .end
            .memory(span.range.start)
            .is_some_and(|run| run.len() >= bytes.min(1 << 20)),
        converting: span.dtype != span.end.dtype,
        two_way: port.two_way,
        short: port.pace != Pace::Streaming && bytes <= crew::SHORT,
    })
}

fn choice(way: Way, span: &Span, port: &Port, ring: Option<&Ring>) -> Choice {
    match way {
        Way::InPlace => Choice(Route::InPlace, "the device shares the host's memory"),
        Way::Direct(_) => Choice(Route::Direct, "the host memory is pinned"),
        Way::Staged if ring.is_some_and(|ring| !ring.is_pinned()) => {
            Choice(Route::Pageable, "no pinned host memory was to be had")
        }
        Way::Staged if port.always_stage => Choice(Route::Staged, FORCED),
        Way::Staged if span.dtype != span.end.dtype => {
            Choice(Route::Staged, "the elements are converted on the way")
        }
        Way::Staged if span.end.hints.is_in_memory() => {
            Choice(Route::Staged, "the host memory is pageable or scattered")
        }
        Way::Staged => Choice(Route::Staged, "the data is in a file, or made as it is needed"),
    }
}
