//! Carries out the schedule: makes the driver calls and hands out host work.
//!
//! No driver call and no user code runs under the schedule's lock.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::chunk::{Chunk, HostWork, Via};
use super::crew::Crew;
use super::plan::Pieces;
use super::progress::Progress;
use super::queues::{self, Queues};
use super::schedule::{Effects, Schedule};
use super::staging::Staging;
use super::{Pace, Traffic, Transfer};
use crate::Result;
use crate::backend::{Driver, Event, QueueHandle, RawEvent, omits};
use crate::copy::workers;
use crate::memory::HostPool;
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
    pub(super) queues: Queues,
    pub(super) staging: Staging,
    tracer: Tracer,
    pub(super) schedule: Mutex<Schedule>,
    /// Notified when a fence settles, a transfer is released, or there are pieces to help with.
    pub(super) changed: Signal,
    pub(super) progress: Progress,
    pub(super) traffic: [AtomicUsize; 2],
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
        let pieces = match (helpers, crew.stripe) {
            (0, _) => Pieces::whole(range),
            (_, None) => Pieces::new(range, size, granule, shares),
            (_, Some(bytes)) => Pieces::new(range, size, granule, shares).striped(bytes / size),
        };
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
