//! Carries out the schedule: starts transfers, makes the driver calls and hands out host work.
//!
//! No driver call and no user code runs under the schedule's lock.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::chunk::{Chunk, HostWork, Via};
use super::crew::{self, Crew};
use super::entry::Entry;
use super::job::Choice;
use super::plan::{self, Pieces, Segment, Way};
use super::progress::Progress;
use super::queues::{self, Queues};
use super::ring::Ring;
use super::schedule::{Effects, Schedule};
use super::staging::Staging;
use super::ticket::Span;
use super::tuner::Workload;
use super::{FORCED, Job, Pace, Port, Request, Route, Traffic, Transfer};
use crate::Result;
use crate::backend::{Driver, Event, QueueHandle, RawEvent, omits};
use crate::copy::workers;
use crate::memory::{Dependency, HostPool, Lease};
use crate::sync::{Signal, lock};
use crate::trace::Tracer;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    /// The most threads that a transfer keeps busy, the caller's included.
    pub threads: usize,
    /// A fixed size for staged chunks, in place of the measured one.
    pub chunk: Option<usize>,
    /// The size of both rings together.
    pub staging: usize,
}

pub(crate) struct Engine {
    pool: Arc<HostPool>,
    options: Options,
    queues: Queues,
    staging: Staging,
    tracer: Tracer,
    pub(super) schedule: Mutex<Schedule>,
    /// Notified when a fence settles, a transfer is released, or there are pieces to help with.
    pub(super) changed: Signal,
    pub(super) progress: Progress,
    traffic: [AtomicUsize; 2],
    /// The schedule's [lead](Schedule::lead), for workers to read with no lock.
    pub(super) lead: AtomicUsize,
    pub(super) this: std::sync::Weak<Self>,
}

impl Engine {
    pub(crate) fn new(pool: &Arc<HostPool>, options: Options) -> Result<Arc<Self>> {
        let queues = Queues::new(pool.driver())?;
        Ok(Arc::new_cyclic(|this| Self {
            pool: pool.clone(),
            options,
            queues,
            staging: Staging::new(pool, options.staging),
            tracer: Tracer::default(),
            schedule: Mutex::new(Schedule::new(options)),
            changed: Signal::default(),
            progress: Progress::default(),
            traffic: Default::default(),
            lead: AtomicUsize::new(0),
            this: this.clone(),
        }))
    }

    pub(crate) fn driver(&self) -> &Arc<Driver> {
        self.pool.driver()
    }

    /// The queue for small blocking copies.
    pub(super) fn small_queue(&self) -> &QueueHandle {
        self.queues.small(self.tracer.is_on())
    }

    /// Whether `event` stands behind copies of ours, which wait for nothing.
    pub(super) fn is_copying(&self, event: &Event) -> bool {
        self.queues.all().any(|queue| queue.follows(event))
    }

    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    pub(crate) fn tracer(&self) -> &Tracer {
        &self.tracer
    }

    /// Whether a new queue of ours should keep time: it is free, or a trace needs it.
    pub(crate) fn wants_timing(&self) -> bool {
        self.tracer.is_on() || !queues::time_costs(self.driver())
    }

    /// Starts to record, and gives transfers a moment to reach queues that keep time.
    pub(crate) fn start_trace(&self) -> Result<()> {
        self.queues.prepare_timed(self.driver())?;
        self.tracer.start(self.queues.small(true))?;
        self.wait(0, Some(Instant::now() + Duration::from_secs(1)), || {
            self.update(|_| {});
            !self.queues.lag(true)
        });
        Ok(())
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let [up, down] = self.traffic.each_ref().map(|bytes| bytes.load(Relaxed));
        Traffic { bytes_uploaded: up, bytes_downloaded: down }
    }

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

    /// Frees each ring that no transfer is using.
    pub(crate) fn trim(&self) {
        while self.poll().moved {}
        self.staging.trim();
    }

    pub(super) fn host_work_done(&self, chunk: Chunk) {
        let steered = chunk.transfer.port.steered.load(Relaxed);
        self.update_as(!steered, |schedule| schedule.host_work_done(chunk));
        if steered {
            // In case its caller has just given that up.
            self.changed.notify();
        } else {
            // A worker is awake anyway, and may free a slot sooner than any sleeper would.
            self.poll();
        }
    }

    /// Applies `change` to the schedule, and does everything that this makes possible.
    pub(super) fn update(&self, change: impl FnOnce(&mut Schedule)) {
        self.update_as(true, change);
    }

    /// Unless it `sends`, the driver calls are left to the next poll.
    fn update_as(&self, sends: bool, change: impl FnOnce(&mut Schedule)) {
        let mut released = Vec::new();
        let mut next = self.step(sends, change, &mut released);
        while let Some(mut chunk) = next {
            next = if let Ok(own) = self.send(&mut chunk) {
                let event = self.queues.lane(chunk.direction()).mark_with(own).ok();
                if omits!(self.driver(), Slot) {
                    event.iter().for_each(|event| event.set_done());
                }
                self.step(true, |schedule| schedule.sent(chunk, event), &mut released)
            } else {
                self.step(true, |schedule| schedule.not_sent(chunk), &mut released)
            };
        }
        // Releasing runs user code, so it waits until this thread has no turn at a queue.
        if !released.is_empty() {
            released.iter().for_each(|transfer| transfer.release());
            self.changed.notify();
            // Last, because a waker may run its task at once, and that may wait for any of these.
            released.iter().for_each(|transfer| transfer.wake());
        }
    }

    fn step(
        &self,
        sends: bool,
        change: impl FnOnce(&mut Schedule),
        released: &mut Vec<Arc<Transfer>>,
    ) -> Option<Chunk> {
        let now = Instant::now();
        let mut schedule = lock(&self.schedule);
        let traced = self.tracer.is_on();
        if self.queues.lag(traced) && schedule.is_idle() {
            self.queues.change_over(traced);
        }
        change(schedule.at(now));
        let Effects { host_work, released: done, settled, abandoned } =
            schedule.advance(self.driver().lost());
        let shared_out = !host_work.is_empty();
        // Pushed under the lock, so that a serial source or sink gets its chunks in order.
        host_work.into_iter().for_each(|(chunk, crew)| self.share_out(chunk, crew));
        let next = sends.then(|| schedule.next_to_send()).flatten();
        let background = schedule.has_background();
        self.lead.store(schedule.lead(), Relaxed);
        drop(schedule);

        if shared_out {
            workers().wake();
        }
        if shared_out || settled {
            self.changed.notify();
        }
        if background {
            self.progress.wake();
        }
        if let Some(leaked) = abandoned {
            self.give_up_on_queues(leaked);
        }
        released.extend(done);
        next
    }

    fn share_out(&self, chunk: Chunk, crew: Crew) {
        let (Some(engine), Some(window)) = (self.this.upgrade(), chunk.window()) else {
            unreachable!("a running engine is alive, and only chunks with a window need workers");
        };
        let (span, port) = (&chunk.transfer.span, &chunk.transfer.port);
        let helpers = match port.pace {
            _ if port.serial => 0,
            Pace::Blocking => crew.threads - 1,
            Pace::Owned | Pace::Streaming => (crew.threads - 1).max(1),
        };
        let (range, size, granule) =
            (chunk.range.clone(), span.dtype.size(), span.end.hints.granule());
        // Every frame ends with a wait for its slowest piece, so those are smaller.
        let shares = (helpers + 1) << usize::from(port.back_to_back);
        let pieces = match helpers {
            0 => Pieces::whole(range),
            _ => Pieces::new(range, size, granule, shares),
        };
        let pieces = crew.stripe.iter().fold(pieces, |pieces, bytes| pieces.striped(bytes / size));
        let (count, owner) = (pieces.count(), port.owner());
        let work = HostWork::new(engine, chunk, window, pieces, crew);
        workers().push(work, count, (self.queues.small(false).id(), owner), helpers);
    }

    /// Enqueues the chunk's next operation, and gives that operation's own event, if any.
    fn send(&self, chunk: &mut Chunk) -> Result<Option<RawEvent>> {
        let (queue, transfer) = (self.queues.lane(chunk.direction()), chunk.transfer.clone());
        let activity = chunk.activity();
        let lap = activity.and_then(|_| self.tracer.lap(queue));
        let mapped = matches!(chunk.via, Via::Mapped(_));
        // SAFETY: the schedule cuts chunks only from admitted transfers, and keeps each in flight.
        let mut enqueue = |backend: &_| unsafe { chunk.enqueue(backend, queue.raw()) };
        let sent = if mapped {
            // What was mapped is unmapped, whatever happened in between.
            self.driver().insist(|b| enqueue(b))
        } else {
            transfer.result().and_then(|()| self.driver().call(|b| enqueue(b)))
        };
        if let Some(activity) = activity.filter(|_| sent.is_ok()) {
            self.tracer.on_device(lap, queue, activity, chunk.bytes());
        }
        sent.inspect_err(|error| transfer.fail(error.clone()))
    }

    /// Borrowed memory cannot be leaked, so a lost device is asked once more to finish with it.
    pub(super) fn give_up_on_queues(&self, leaked: usize) {
        for queue in self.queues.all() {
            // SAFETY: the queue is live.
            drop(self.driver().clean_up(|backend| unsafe { backend.finish(queue.raw()) }));
        }
        if leaked > 0 {
            self.driver().leak(leaked);
        }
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
