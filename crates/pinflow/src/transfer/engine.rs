//! Drives the schedule against a backend: starts transfers, hands out host work, makes the driver
//! calls, and waits.
//!
//! It has no thread of its own but the [progress thread](super::progress). Any thread that comes by
//! takes the next step: a caller that starts or waits, or a worker that has ended a chunk.
//!
//! A panic in any step loses the device, so that jobs fail and memory in flight is leaked. One in
//! the code that does so, or in a wait, ends the process.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::driver_copy::DriverCopy;
use super::policy::{self, ChunkThreads, Options, Pace, Segment, Shape, Way};
use super::progress::{Polled, ProgressThread};
use super::queues::Queues;
use super::request::Endpoints;
use super::schedule::{Action, Via};
use super::staging::{Ring, Staging};
use super::state::{Effects, Live, State, Turn};
use super::stragglers::OnHost;
use super::wait::{Awaited, Wait};
use super::wire::{Cutter, Finish, Wires};
use super::{Client, Request, Transfer, in_callback, panic_point};
use crate::backend::{Backend, Driver, Event, MapAccess, QueueHandle, SCHEDULE_LOCKED, omits};
use crate::copy::{Work, demote, workers};
use crate::memory::{Block, Dependency, DevicePool, Fence, HostPool, Lease, Mode};
use crate::report::trace::Tracer;
use crate::report::{Choice, Direction, Job, Tally};
use crate::sync::{AbortOnPanic, Backoff, Signal, catching, lock, unique_id};
use crate::{Error, ErrorKind, Result, Route, Traffic};

/// The most rounds of one poll. Small copies can land as fast as they are sent, and whoever polls
/// has a deadline or a transfer of their own to look at.
const POLL_ROUNDS: usize = 16;
/// Bounds the wait for workers at shutdown, which a waker or kernel may have begun on one of them.
const LONGEST_SHUTDOWN: Duration = Duration::from_secs(1);

/// What an earlier use of a block leaves a transfer to wait for.
pub(super) type Dependencies = SmallVec<[Dependency; 2]>;

/// A transfer that is planned. Nothing has started or been counted, and nothing can fail any more.
pub(super) struct Planned {
    live: Live,
    shape: Shape,
    segments: VecDeque<Segment>,
    ring: Option<Arc<Ring>>,
}

impl Planned {
    pub(super) fn transfer(&self) -> &Arc<Transfer> {
        &self.live.transfer
    }

    /// Has it wait for these too, once it has waited for those that it has.
    pub(super) fn follow(&mut self, dependencies: Dependencies) {
        self.live.dependencies.insert_many(0, dependencies);
    }
}

pub(crate) struct Engine {
    /// Names the device in the worker pool, and the pieces of its background transfers.
    pub(super) id: u64,
    pub(crate) options: Options,
    pub(crate) tracer: Tracer,
    pub(super) queues: Queues,
    /// Notified when a fence settles, a transfer is released, or there are pieces to help with.
    pub(super) changed: Signal,
    pub(super) progress: ProgressThread,
    pub(super) wires: Wires,
    pub(super) pool: Arc<HostPool>,
    staging: Staging,
    state: Mutex<State>,
    traffic: [AtomicUsize; 2],
    this: Weak<Self>,
}

impl Engine {
    pub(crate) fn new(
        pool: &Arc<HostPool>,
        landings: &Arc<DevicePool>,
        options: Options,
    ) -> Result<Arc<Self>> {
        let queues = Queues::new(pool.driver())?;
        Ok(Arc::new_cyclic(|this| Self {
            id: unique_id(),
            options,
            tracer: Tracer::default(),
            queues,
            changed: Signal::default(),
            progress: ProgressThread::default(),
            wires: Wires::new(landings),
            pool: pool.clone(),
            staging: Staging::new(pool, options.staging),
            state: Mutex::new(State::new(options)),
            traffic: Default::default(),
            this: this.clone(),
        }))
    }

    pub(crate) fn driver(&self) -> &Arc<Driver> {
        self.pool.driver()
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let [up, down] = self.traffic.each_ref().map(|bytes| bytes.load(Relaxed));
        Traffic { bytes_uploaded: up, bytes_downloaded: down }
    }

    /// Moves what `request` asks, and returns once its host end is no longer needed.
    pub(crate) fn run(&self, request: Request<'_>, job: &Arc<Job>, pace: Pace) -> Result<()> {
        self.driver().check()?;
        let ends = request.check()?;
        if ends.range.is_empty() {
            return Ok(());
        }
        let shape = ends.shape();
        let small = policy::reason_for_driver_copy(&shape, in_callback(), &self.options);
        if let Some(reason) = small.filter(|_| !request.block.is_mappable()) {
            return DriverCopy { engine: self, ends, job }.run(&request, shape.is_plain(), reason);
        }
        let client = Arc::new(Client::new(job, pace, shape.hints));
        match Cutter::new(self, &request, &ends, &client, false) {
            Some(cutter) => cutter.run(&request, &client),
            None => self.run_plain(request, ends, &client),
        }
    }

    pub(super) fn run_plain(
        &self,
        request: Request<'_>,
        ends: Endpoints,
        client: &Arc<Client>,
    ) -> Result<()> {
        self.wait_for_copies(&*self.start_plain(request, ends, client)?)
    }

    /// Works on a blocking transfer until it is released.
    pub(super) fn wait_for_copies(&self, transfer: &Transfer) -> Result<()> {
        self.wait_for_parcel(transfer, false);
        transfer.result()
    }

    /// The same for a transfer that others of its caller's may follow.
    pub(super) fn wait_for_parcel(&self, transfer: &Transfer, is_followed: bool) {
        let owner = transfer.with_uploads().last().map_or(0, |first| first.client.owner());
        let is_queued =
            || is_followed && transfer.landing_upload().is_some() && transfer.fence().is_settled();
        let wait = |awaited| Wait { awaited, owner, deadline: None };
        wait(Awaited::Copies).until(self, || transfer.is_released() || is_queued());
        if is_followed {
            wait(Awaited::QueuedCopies).until(self, || transfer.is_released());
        }
    }

    /// Starts a transfer that goes on with nobody waiting for it.
    pub(crate) fn start_background(
        &self,
        request: Request<'_>,
        job: &Arc<Job>,
    ) -> Result<Arc<Transfer>> {
        let mut client = Client::new(job, Pace::Background, request.end.hints);
        // Their host work is a plain copy, so whoever waits for one can safely help with them all.
        client.job_owner = self.id;
        self.start(request, &Arc::new(client), false)
    }

    /// Starts a transfer in whichever form suits it. After an error nothing has started. A stream
    /// that `ran_dry` has no other transfer under way.
    pub(super) fn start(
        &self,
        request: Request<'_>,
        client: &Arc<Client>,
        ran_dry: bool,
    ) -> Result<Arc<Transfer>> {
        self.driver().check()?;
        let ends = request.check()?;
        if ends.range.is_empty() {
            let transfer = Transfer::new(request, ends, client, Vec::new(), None);
            transfer.fence().settle(None, None);
            transfer.release();
            return Ok(transfer);
        }
        if let Some(cutter) = Cutter::new(self, &request, &ends, client, ran_dry)
            && let Some(transfer) = cutter.start(&request, client)?
        {
            return Ok(transfer);
        }
        self.start_plain(request, ends, client)
    }

    pub(super) fn start_plain(
        &self,
        request: Request<'_>,
        ends: Endpoints,
        client: &Arc<Client>,
    ) -> Result<Arc<Transfer>> {
        let (block, mode) = (request.block, request.mode());
        let planned = self.plan(request, ends, client, self.dependencies(block, mode)?, None)?;
        Ok(self.submit(planned, block, mode))
    }

    /// What a transfer must wait for before it uses `block`, the last write last.
    pub(super) fn dependencies(&self, block: &Block, mode: Mode) -> Result<Dependencies> {
        let mut dependencies = block.direct_dependencies(mode);
        dependencies.iter().try_for_each(Dependency::check)?;
        dependencies.retain(|_| !omits!(self.driver(), EarlierUse));
        dependencies.reverse();
        Ok(dependencies)
    }

    /// Gives each part of a transfer its route. An upload with a `finish` has none yet: its kernels
    /// deliver the elements, and it sends only those that they leave.
    pub(super) fn plan(
        &self,
        request: Request<'_>,
        ends: Endpoints,
        client: &Arc<Client>,
        dependencies: Dependencies,
        finish: Option<Finish>,
    ) -> Result<Planned> {
        let shape = ends.shape();
        let mut leases = Vec::new();
        let pinned = |address| {
            let lease = Lease::take(address)?;
            self.pinned_extent(address).inspect(|_| leases.push(lease))
        };
        let memory = |first| ends.host.memory(first);
        let segments = match (&finish, shape.direction) {
            (Some(_), Direction::Up) => VecDeque::new(),
            _ => policy::plan(
                &shape,
                request.block.is_mappable(),
                client.always_stage,
                memory,
                pinned,
            ),
        };
        let staged = segments.iter().any(|segment| segment.way == Way::Staged)
            || finish.as_ref().is_some_and(Finish::may_leave_elements);
        let ring = staged.then(|| self.staging.ring(shape.direction)).transpose()?;
        if !client.pace.blocks() {
            self.progress.start(&self.this)?;
        }
        let is_pinned = ring.as_ref().is_none_or(|ring| ring.is_pinned);
        let live = Live {
            unlaunched: finish.as_ref().map(|finish| finish.tally),
            transfer: Transfer::new(request, ends, client, leases, finish),
            dependencies,
            uncrossed: [0; Route::ALL.len()],
            staged_as: policy::explain(Way::Staged, &shape, client.always_stage, is_pinned),
            place: None,
            last_event: None,
        };
        Ok(Planned { live, shape, segments, ring })
    }

    /// Counts a transfer, leaves its fence on the block, and adds it to the schedule.
    pub(super) fn submit(&self, planned: Planned, block: &Block, mode: Mode) -> Arc<Transfer> {
        let Planned { mut live, shape, segments, ring } = planned;
        let transfer = live.transfer.clone();
        let Transfer { id, ends, client, .. } = &*transfer;
        for Segment { range, way } in segments.iter().filter(|_| !client.internal) {
            let choice = match way {
                Way::Staged => live.staged_as,
                _ => policy::explain(*way, &shape, false, true),
            };
            self.count(&client.job, shape.direction, choice, ends.each.times(range.len()));
            live.uncrossed[choice.0 as usize] += range.len();
        }
        live.unlaunched
            .inspect(|&tally| self.count(&client.job, shape.direction, policy::GATHERED, tally));
        self.guard(|| block.record(mode, transfer.fence().clone()));
        self.update(|state, effects| {
            state.register(live);
            panic_point(self);
            state.schedule.add(*id, client.clone(), shape, segments, ring);
            state.review(*id, self.queues.lanes(), effects);
        });
        if client.pace == Pace::Background {
            self.progress.wake();
        }
        transfer
    }

    /// Stops transfers. It does not wait.
    pub(super) fn cancel(&self, transfers: &VecDeque<Arc<Transfer>>) {
        let all = || transfers.iter().flat_map(|transfer| transfer.with_uploads());
        if !transfers.is_empty() {
            let stopped = Error::new(ErrorKind::Cancelled, "the job was stopped");
            all().for_each(|transfer| transfer.fail(stopped.clone()));
            self.update(|state, effects| {
                all().for_each(|transfer| state.cancel(transfer.id, effects))
            });
        }
    }

    pub(super) fn pinned_extent(&self, address: usize) -> Option<Range<usize>> {
        self.driver().call(|backend| Ok(backend.pinned_extent(address))).ok().flatten()
    }

    pub(super) fn count(&self, job: &Job, direction: Direction, choice: Choice, tally: Tally) {
        job.count(direction, choice, tally);
        self.traffic[direction as usize].fetch_add(tally.moved, Relaxed);
    }

    /// Runs code of the engine's own. If that panics, the device is lost and the result is `None`.
    pub(super) fn guard<R>(&self, work: impl FnOnce() -> R) -> Option<R> {
        let outcome = catching("pinflow's transfer engine", || Ok(work()));
        outcome.map_err(|panic| self.driver().lose(panic)).ok()
    }

    /// Applies `change` under the lock, and does everything that this makes possible.
    pub(super) fn update(&self, change: impl FnOnce(&mut State, &mut Effects)) {
        let _abort = AbortOnPanic::new();
        let mut effects = Effects::default();
        let mut next = self.step(&mut effects, change);
        while let Some(mut turn) = next {
            let event = self.guard(|| self.send(&mut turn)).flatten();
            next = self.step(&mut effects, |state, effects| {
                match event.is_some() || self.driver().lost().is_some() {
                    true => state.sent(&turn, event, effects),
                    false => state.not_sent(&turn, effects),
                }
            });
        }
        // Releasing runs user code, so it waits until this thread has no turn at a queue.
        if !effects.released.is_empty() {
            effects.released.iter().for_each(|transfer| transfer.release());
            self.changed.notify();
            // Last, because a waker may run its task at once, and that may wait for any of these.
            effects.released.iter().for_each(|transfer| transfer.wake());
        }
    }

    /// One visit to the lock. It may end with a turn at a queue for this thread.
    fn step(
        &self,
        effects: &mut Effects,
        change: impl FnOnce(&mut State, &mut Effects),
    ) -> Option<Turn> {
        let now = Instant::now();
        let mut state = lock(&self.state);
        SCHEDULE_LOCKED.set(true);
        let turn = self.guard(|| {
            state.schedule.set_time(now);
            if self.queues.must_change_over(self.tracer.is_on()) && state.status().idle {
                self.queues.change_over(self.tracer.is_on());
            }
            change(&mut state, effects);
            self.driver().lost().is_none().then(|| self.advance(&mut state, now, effects))?;
            (!effects.left_for_caller).then(|| state.take_turn())?
        });
        self.driver().lost().inspect(|error| state.abandon(error, effects));
        let unattended = state.status().unattended;
        for (traffic, bytes) in self.traffic.iter().zip(&mut effects.traffic) {
            if *bytes != 0 {
                traffic.fetch_add(std::mem::take(bytes).cast_unsigned(), Relaxed);
            }
        }
        SCHEDULE_LOCKED.set(false);
        drop(state);

        let has_host_work = std::mem::take(&mut effects.has_host_work);
        if has_host_work {
            workers().wake();
        }
        if std::mem::take(&mut effects.settled) || has_host_work || effects.left_for_caller {
            self.changed.notify();
        }
        if unattended {
            self.progress.wake_if_listening();
        }
        if let Some(leaked) = effects.abandoned.take() {
            self.give_up_on_queues(leaked);
        }
        turn.flatten()
    }

    /// Moves everything as far as it can go without the driver or the workers.
    fn advance(&self, state: &mut State, now: Instant, effects: &mut Effects) {
        panic_point(self);
        state.collect(now, self.queues.lanes(), effects);
        while let Some(action) = state.schedule.next_action() {
            panic_point(self);
            match action {
                Action::Settle(id) => state.settle(id, self.queues.lanes(), effects),
                Action::Release(id) => state.release(id, effects),
                // Pushed under the lock, so that a serial source or sink gets its chunks in order.
                Action::HostWork { chunk, threads, charged } => {
                    let transfer = state.transfer(chunk.transfer).clone();
                    let engine = self.this.upgrade().expect("a running engine is alive");
                    let (Via::Staged(window) | Via::Mapped(window)) = chunk.via else {
                        unreachable!("only chunks in host memory need workers");
                    };
                    let pieces = threads.pieces.count();
                    let helpers = threads.workers;
                    let owner = transfer.client.owner();
                    let first = chunk.range.start;
                    transfer.on_host.fetch_add(1, Relaxed);
                    let may_overtake = chunk.may_overtake;
                    let on_host = OnHost::new(chunk, threads);
                    if may_overtake {
                        state.stragglers.watch(&on_host);
                    }
                    let work = HostWork { transfer, on_host, charged, window, first, engine };
                    workers().push(work, pieces, (self.id, owner), helpers);
                    effects.has_host_work = true;
                }
            }
        }
    }

    /// Enqueues the turn's operation, and gives the event behind it. Without one, the transfer has
    /// failed, and unless the device is lost nothing was enqueued.
    fn send(&self, turn: &mut Turn) -> Option<Arc<Event>> {
        let Turn { transfer, range, via } = turn;
        if let Some(finish) = transfer.finish.as_ref().filter(|_| via.is_kernels()) {
            return finish.send(self, transfer);
        }
        let ends = &transfer.ends;
        let direction = ends.host.direction();
        let queue = self.queues.lanes()[direction as usize];
        let was_mapped = matches!(via, Via::Mapped(_));
        // A trace shows copies, and the places where a driver would hide one.
        let is_traced = !matches!(
            (*via, direction),
            (Via::Unmapped, Direction::Up) | (Via::Mapped(_), Direction::Down)
        );
        let span = is_traced.then(|| self.tracer.begin_span(queue)).flatten();
        // SAFETY: the transfer is admitted, so earlier uses of its block are complete or ahead in
        // the queue. The block outlives its fence, a slot is kept until the event is complete, and
        // direct memory stays lent until the transfer is released, which waits for this chunk.
        let mut enqueue = |backend: &dyn Backend| unsafe {
            match (*via, &ends.mapping) {
                (Via::Staged(address) | Via::Direct(address), _) => {
                    return backend.enqueue_with_event(queue.raw(), ends.command(range, address));
                }
                (Via::Unmapped, Some(mapping)) => {
                    let access = [MapAccess::Overwrite, MapAccess::Read][direction as usize];
                    let start = ends.place(range).offset;
                    let window =
                        mapping.map(queue.raw(), start..start + ends.bytes(range), access)?;
                    *via = Via::Mapped(window.as_ptr() as usize);
                }
                (Via::Mapped(address), Some(mapping)) => {
                    let window = NonNull::new_unchecked(address as *mut u8);
                    mapping.unmap(queue.raw(), window)?;
                    *via = Via::Unmapping;
                }
                _ => unreachable!("only mappable blocks are mapped, and each chunk once"),
            }
            Ok(None)
        };
        panic_point(self);
        let own_event = match was_mapped {
            // What was mapped is unmapped, whatever happened in between.
            true => self.driver().insist(&mut enqueue),
            false => transfer.result().and_then(|()| self.driver().call(&mut enqueue)),
        };
        let own_event = own_event.map_err(|error| transfer.fail(error)).ok()?;
        if is_traced {
            self.tracer.on_device(span, queue, direction.activity(), ends.bytes(range));
        }
        let event = queue.mark_with(own_event).ok()?;
        panic_point(self);
        if omits!(self.driver(), Slot) {
            event.set_done();
        }
        Some(event)
    }

    /// Asks the driver about the awaited events, and acts on those that are complete.
    pub(super) fn poll(&self) -> Polled {
        let mut polled = Polled::default();
        for _ in 0..POLL_ROUNDS {
            let now = Instant::now();
            let state = lock(&self.state);
            let events = state.watched();
            // Filling a piece twice pays only when the workers have nothing else to do.
            let has_stragglers = workers().is_idle() && state.stragglers.has_late(now);
            polled.status = state.status();
            drop(state);
            polled.watching = !events.is_empty();
            let landed = self.guard(|| {
                panic_point(self);
                events.iter().filter(|event| event.poll().unwrap_or(false)).count() > 0
            });
            let moves = landed == Some(true) || polled.status.unsent || has_stragglers;
            if moves || (!polled.status.idle && self.driver().lost().is_some()) {
                self.update(|state, _| {
                    if has_stragglers {
                        state.overtake_stragglers(now);
                    }
                });
            }
            if !moves {
                break;
            }
            polled.moved = true;
        }
        polled
    }

    /// Waits until `done` or the deadline, and tells which. Without a deadline, it works on the
    /// pieces of `owner` meanwhile.
    pub(crate) fn wait(
        &self,
        owner: u64,
        deadline: Option<Instant>,
        done: impl FnMut() -> bool,
    ) -> bool {
        Wait { awaited: Awaited::Transfers, owner, deadline }.until(self, done)
    }

    /// Waits until `transfer` is released or the deadline has passed, and tells which.
    pub(crate) fn wait_released(&self, transfer: &Transfer, deadline: Option<Instant>) -> bool {
        self.wait(transfer.client.job_owner, deadline, || transfer.is_released())
    }

    /// Waits until `fence` has all of its work in a queue.
    pub(crate) fn wait_settled(&self, fence: &Fence) {
        if !fence.is_settled() {
            self.wait(fence.owner(), None, || fence.is_settled());
        }
    }

    /// Waits until the use behind `fence` is over. An error means that the device is lost.
    pub(crate) fn wait_done(&self, fence: &Fence, deadline: Option<Instant>) -> Result<bool> {
        if !fence.is_done() {
            let is_copy = |event: &Arc<Event>| self.queues.all().any(|queue| queue.follows(event));
            let awaited =
                if fence.event().is_some_and(is_copy) { Awaited::Copies } else { Awaited::Event };
            let wait = Wait { awaited, owner: fence.owner(), deadline };
            wait.until(self, || fence.poll().unwrap_or(true));
        }
        fence.poll()
    }

    /// Waits on the host for all that a use of `block` in `mode` must follow.
    pub(super) fn wait_for_earlier_uses(&self, block: &Block, mode: Mode) -> Result<()> {
        block.dependencies(mode).iter().try_for_each(|earlier| {
            if !omits!(self.driver(), SmallCopy) {
                self.wait_done(&earlier.fence, None)?;
            }
            earlier.check()
        })
    }

    /// A queue for short work of our own. It keeps time only if that is free or a trace is running.
    pub(crate) fn untimed_queue(&self) -> Result<QueueHandle> {
        QueueHandle::with_timing(self.driver(), self.tracer.is_on() || self.queues.time_is_free)
    }

    /// Starts to record, and gives transfers a moment to reach queues that keep time.
    pub(crate) fn start_trace(&self) -> Result<()> {
        self.queues.prepare_timed(self.driver())?;
        self.tracer.start(self.queues.small(true))?;
        self.wait(0, Some(Instant::now() + Duration::from_secs(1)), || {
            self.update(|_, _| {});
            !self.queues.must_change_over(true)
        });
        Ok(())
    }

    /// Borrowed memory cannot be leaked, so a lost device is asked once more to finish with it.
    pub(super) fn give_up_on_queues(&self, leaked: usize) {
        for queue in self.queues.all() {
            // SAFETY: the queue is live.
            self.guard(|| self.driver().clean_up(|backend| unsafe { backend.finish(queue.raw()) }));
        }
        if leaked > 0 {
            self.driver().leak(leaked);
        }
    }

    /// Frees each ring that no transfer is using.
    pub(crate) fn trim(&self) {
        while self.poll().moved {}
        self.staging.trim();
    }

    /// Cancels what is left, waits for copies in flight, and ends the progress thread.
    ///
    /// Those copies depend on nothing, so the wait is short.
    pub(crate) fn shut_down(&self) {
        let closed = Error::new(ErrorKind::Cancelled, "the device was closed");
        self.update(|state, effects| state.cancel_all(&closed, effects));
        self.wait(self.id, None, || lock(&self.state).status().idle);
        self.progress.stop();
        // A worker may still be leaving its last chunk. Its share must not be the one that destroys
        // our queues, since a borrowed context may end as soon as this returns.
        let deadline = Instant::now() + LONGEST_SHUTDOWN;
        while self.this.strong_count() > 1 && Instant::now() < deadline {
            std::thread::sleep(Backoff::SHORTEST);
        }
        self.trim();
    }
}

/// A chunk while the workers fill or drain it. The last of them hands it back to the engine.
struct HostWork {
    transfer: Arc<Transfer>,
    on_host: Arc<OnHost>,
    charged: bool,
    /// The address of the chunk's first element, and that element's number.
    window: usize,
    first: usize,
    /// Declared last: a closing device waits for this share, and so for the events above.
    engine: Arc<Engine>,
}

impl HostWork {
    fn run_piece(&self, piece: usize) -> Result<()> {
        let Transfer { ends, client, .. } = &*self.transfer;
        let ChunkThreads { pieces, store, demote: demotes, .. } = &self.on_host.threads;
        let began = Instant::now();
        // Not before: the time that it waits for a worker is that of other stages.
        if piece == 0 && self.charged {
            client.job.begin(ends.host.stage(), began);
        }
        if piece + 1 == pieces.count() {
            self.on_host.begin_last_piece(began);
            client.waiting_chunks.fetch_sub(1, Relaxed);
        }
        panic_point(&self.engine);
        self.transfer.check_host_end()?;
        let traced = self.engine.tracer.now();
        let mut bytes = 0;
        for run in pieces.runs(piece) {
            let window = self.window + ends.bytes(&(self.first..run.start));
            let len = ends.bytes(&run);
            bytes += len;
            // SAFETY: pieces are disjoint parts of the window, which the chunk keeps for us.
            unsafe { ends.host.exchange(run, window, ends.dtype, *store) }?;
            if *demotes {
                demote(std::ptr::slice_from_raw_parts(window as *const u8, len));
            }
        }
        self.on_host.finish_piece(piece, began.elapsed());
        self.engine.tracer.on_host(traced, ends.host.activity(), bytes);
        Ok(())
    }
}

impl Work for HostWork {
    fn run(&self, piece: usize) {
        if let Some(Err(error)) = self.engine.guard(|| self.run_piece(piece)) {
            self.transfer.fail(error);
        }
    }

    fn has_slack(&self) -> bool {
        // A device that runs on the CPU has a better use for the core.
        self.on_host.threads.has_slack || !self.engine.driver().info().is_gpu
    }

    fn finish(&self) {
        let Self { transfer, on_host, engine, .. } = self;
        let Some(chunk) = lock(&on_host.chunk).take() else { return };
        engine.update(|state, effects| {
            effects.left_for_caller = on_host.threads.caller_sends;
            transfer.on_host.fetch_sub(1, Release);
            if self.charged {
                transfer.client.job.end(transfer.ends.host.stage(), Instant::now());
            }
            if transfer.error().is_some() {
                state.cancel(transfer.id, effects);
            }
            state.stragglers.forget(on_host);
            state.schedule.host_work_done(chunk, on_host.busy());
        });
        // A worker is awake anyway, and may free a slot sooner than any sleeper would.
        if !on_host.threads.caller_sends {
            engine.poll();
        }
    }
}
