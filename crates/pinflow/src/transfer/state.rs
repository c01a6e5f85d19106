//! What is behind the engine's lock: the schedule, and the transfers and events that it knows only
//! by number.
//!
//! Nothing here calls the driver or user code, not even by dropping the last share of an event.
//! Such work is left in [`Effects`], for after the lock.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::Transfer;
use super::policy::{Options, Pace, Segment, Way};
use super::schedule::{Chunk, Schedule, Via};
use super::stragglers::Stragglers;
use crate::backend::{Event, QueueHandle};
use crate::memory::Dependency;
use crate::report::{Choice, Direction, Tally};
use crate::sync::lock;
use crate::{Error, Route};

/// The place of a blocked transfer: its event's queue, that event's place there, and its own number.
/// Behind a fence that has no event yet, the queue is 0 and the place is that fence's number.
type Place = (u64, u64, u64);

/// Work that a step leaves for after the lock.
#[derive(Default)]
pub(super) struct Effects {
    pub released: SmallVec<[Arc<Transfer>; 2]>,
    pub spent_events: SmallVec<[Arc<Event>; 4]>,
    /// What to add each way to the bytes that the device's traffic has counted.
    pub traffic: [isize; 2],
    pub has_host_work: bool,
    pub settled: bool,
    /// Whether this thread leaves the next turn at a queue to a caller who waits.
    pub left_for_caller: bool,
    /// Set if a lost device may still have copies, to the bytes that this step leaked.
    pub abandoned: Option<usize>,
}

/// A transfer that is not yet released.
pub(super) struct Live {
    pub transfer: Arc<Transfer>,
    /// What it still waits for. The last write comes last, so that its failure is seen first.
    pub dependencies: SmallVec<[Dependency; 2]>,
    /// The elements that its job has counted and that are not yet in a queue, by route.
    pub uncrossed: [usize; Route::ALL.len()],
    /// What its job has counted for kernels that are not yet in a queue.
    pub unlaunched: Option<Tally>,
    /// What its staged chunks count as.
    pub staged_as: Choice,
    pub place: Option<Place>,
    pub last_event: Option<Arc<Event>>,
}

/// One direction's queue on the device.
#[derive(Default)]
struct Lane {
    /// The chunk that a thread is enqueueing. Only one does, so the queue keeps the same order.
    sending: Option<Chunk>,
    /// Its copies, and its awaited kernels, which are in a queue of their own. A chunk has no event
    /// only if the device is lost.
    in_flight: [VecDeque<(Chunk, Option<Arc<Event>>)>; 2],
}

/// A turn at a queue: the right and the duty to enqueue one chunk, and then to call `sent`.
pub(super) struct Turn {
    pub transfer: Arc<Transfer>,
    pub range: Range<usize>,
    pub via: Via,
}

/// What the threads that poll need to know.
#[derive(Clone, Copy, Default)]
pub(super) struct Status {
    pub idle: bool,
    pub copying: bool,
    /// Whether a chunk has been left for the next thread to enqueue.
    pub unsent: bool,
    /// Whether some transfer has no caller to drive it, and whether one has no stream either.
    pub unattended: bool,
    pub background: bool,
    /// If most transfers belong to streams that wait for kernels, about how long those will run.
    pub kernels_ahead: Option<Duration>,
}

// Apart from its lock's cache line, which waiting threads keep taking away.
#[repr(align(128))]
pub(super) struct State {
    pub schedule: Schedule,
    pub stragglers: Stragglers,
    live: BTreeMap<u64, Live>,
    /// How many of those have each pace.
    paces: [usize; 4],
    /// How many of them only finish another's upload.
    finishing: usize,
    blocked: BTreeMap<Place, Option<Arc<Event>>>,
    lanes: [Lane; 2],
    /// When a blocked transfer was last let go, and the recent mean time between two.
    unblocked: (Instant, Duration),
    /// Whether the device was lost with copies in its queues.
    has_abandoned: bool,
}

impl State {
    pub(super) fn new(options: Options) -> Self {
        Self {
            schedule: Schedule::new(options),
            stragglers: Stragglers::default(),
            live: BTreeMap::new(),
            paces: [0; 4],
            finishing: 0,
            blocked: BTreeMap::new(),
            lanes: Default::default(),
            unblocked: (Instant::now(), Duration::ZERO),
            has_abandoned: false,
        }
    }

    pub(super) fn status(&self) -> Status {
        let copying = self.lanes.iter().any(|lane| lane.in_flight.iter().any(|q| !q.is_empty()));
        let streaming = self.paces[Pace::Streaming as usize];
        let background = self.paces[Pace::Background as usize] > 0;
        let blocked = self.blocked.len().saturating_sub(self.finishing);
        let waits_for_kernels =
            streaming == self.live.len() && 2 * blocked > streaming - self.finishing;
        Status {
            idle: self.live.is_empty() && !copying,
            copying,
            unsent: self.free_lane().is_some(),
            unattended: background || streaming > 0,
            background,
            kernels_ahead: waits_for_kernels.then(|| self.unblocked.1 * blocked as u32),
        }
    }

    /// The events whose completion would let something move: the oldest in each queue.
    pub(super) fn watched(&self) -> SmallVec<[Arc<Event>; 4]> {
        let queues = self.lanes.iter().flat_map(|lane| &lane.in_flight);
        let copies = queues.filter_map(|in_flight| in_flight.front()?.1.as_ref());
        copies.chain(self.oldest_blocked().map(|(_, event)| event)).cloned().collect()
    }

    fn oldest_blocked(&self) -> impl Iterator<Item = (&Place, &Arc<Event>)> {
        let after = |queue: u64| self.blocked.range((queue + 1, 0, 0)..).next();
        let oldest = std::iter::successors(after(0), move |(place, _)| after(place.0));
        oldest.filter_map(|(place, event)| Some((place, event.as_ref()?)))
    }

    pub(super) fn transfer(&self, id: u64) -> &Arc<Transfer> {
        &self.live[&id].transfer
    }

    pub(super) fn register(&mut self, live: Live) {
        self.paces[live.transfer.client.pace as usize] += 1;
        self.finishing += usize::from(live.transfer.landing_upload().is_some());
        self.live.insert(live.transfer.id, live);
    }

    /// Admits, fails or blocks a transfer, by the dependencies that it has left. `lanes` are the
    /// copy queues: what is ahead in its own needs no wait, so parts of an array go back to back.
    pub(super) fn review(&mut self, id: u64, lanes: [&QueueHandle; 2], effects: &mut Effects) {
        let Some(live) = self.live.get_mut(&id) else { return };
        let lane = lanes[live.transfer.ends.host.direction() as usize];
        while let Some(dependency @ Dependency { fence, .. }) = live.dependencies.last() {
            // Read first: a fence that is done has its final error.
            let is_ahead = match live.transfer.landing_upload() {
                // The kernels' queue waits for that upload's copies, which wait for nothing.
                Some(upload) if upload.fence().id() == fence.id() => fence.is_settled(),
                Some(_) => fence.is_done(),
                None => fence.is_done() || fence.event().is_some_and(|event| lane.follows(event)),
            };
            if let Err(error) = dependency.check().and_then(|()| live.transfer.result()) {
                live.transfer.fail(error);
                return self.cancel(id, effects);
            }
            if !is_ahead {
                let (queue, mark) = fence.event().map_or((0, fence.id()), |event| event.position());
                self.blocked.insert(*live.place.insert((queue, mark, id)), fence.event().cloned());
                return;
            }
            effects.spent_events.extend(fence.event().cloned());
            live.dependencies.pop();
        }
        live.place = None;
        match &live.transfer.finish {
            Some(finish) => self.schedule.admit_kernels(id, finish.is_awaited()),
            None => self.schedule.admit(id),
        }
    }

    /// Stops a transfer that has failed.
    pub(super) fn cancel(&mut self, id: u64, effects: &mut Effects) {
        if let Some(live) = self.live.get_mut(&id) {
            live.place.take().and_then(|place| self.blocked.remove(&place));
            live.drop_dependencies(effects);
            self.schedule.cancel(id);
        }
    }

    pub(super) fn cancel_all(&mut self, error: &Error, effects: &mut Effects) {
        for id in Vec::from_iter(self.live.keys().copied()) {
            self.transfer(id).fail(error.clone());
            self.cancel(id, effects);
        }
    }

    /// Acts on the events that polls have found complete.
    pub(super) fn collect(
        &mut self,
        now: Instant,
        lanes: [&QueueHandle; 2],
        effects: &mut Effects,
    ) {
        let is_done = |(_, event): &mut (Chunk, Option<Arc<Event>>)| {
            event.as_ref().is_some_and(|e| e.is_done())
        };
        for in_flight in self.lanes.iter_mut().flat_map(|lane| &mut lane.in_flight) {
            while let Some((chunk, event)) = in_flight.pop_front_if(is_done) {
                effects.spent_events.extend(event);
                let live = self.live.get_mut(&chunk.transfer).filter(|_| chunk.via.is_kernels());
                if let Some(segments) = live.and_then(|live| live.take_leftovers(effects)) {
                    self.schedule.set_segments(chunk.transfer, segments);
                }
                self.schedule.landed(chunk);
            }
        }
        while let Some(place) = self.first_unblocked() {
            let (last, mean) = self.unblocked;
            let interval = now.saturating_duration_since(last).min(Duration::from_millis(10));
            self.unblocked = (now, (3 * mean + interval) / 4);
            self.blocked.remove(&place);
            self.review(place.2, lanes, effects);
        }
    }

    fn first_unblocked(&self) -> Option<Place> {
        self.oldest_blocked().find(|(_, event)| event.is_done()).map(|(place, _)| *place)
    }

    /// Has other threads do the work of the workers that are late.
    pub(super) fn overtake_stragglers(&mut self, now: Instant) {
        while let Some(late) = self.stragglers.take_late(now) {
            let is_wanted = |chunk: &&mut Chunk| {
                self.live.get(&chunk.transfer).is_some_and(|live| live.transfer.error().is_none())
            };
            if let Some(chunk) = lock(&late.chunk).as_mut().filter(is_wanted) {
                self.schedule.overtake(chunk, &late.unfinished());
            }
        }
    }

    /// Settles a transfer's fence, and reviews those that waited for it.
    pub(super) fn settle(&mut self, id: u64, lanes: [&QueueHandle; 2], effects: &mut Effects) {
        let Some(live) = self.live.get_mut(&id) else { return };
        live.settle(effects);
        let fence = live.transfer.fence().id();
        let waiting = self.blocked.extract_if((0, fence, 0)..(0, fence + 1, 0), |_, _| true);
        for (place, _) in SmallVec::<[_; 4]>::from_iter(waiting) {
            self.review(place.2, lanes, effects);
        }
    }

    pub(super) fn release(&mut self, id: u64, effects: &mut Effects) {
        if let Some(live) = self.live.remove(&id) {
            self.paces[live.transfer.client.pace as usize] -= 1;
            self.finishing -= usize::from(live.transfer.landing_upload().is_some());
            effects.released.push(live.transfer);
        }
    }

    fn free_lane(&self) -> Option<Direction> {
        let is_free = |&d: &Direction| self.lanes[d as usize].sending.is_none();
        Direction::BOTH.into_iter().filter(is_free).find(|&d| self.schedule.has_chunk_to_send(d))
    }

    pub(super) fn take_turn(&mut self) -> Option<Turn> {
        let direction = self.free_lane()?;
        let chunk = self.schedule.next_to_send(direction)?;
        let transfer = self.transfer(chunk.transfer).clone();
        let turn = Turn { transfer, range: chunk.range.clone(), via: chunk.via };
        self.lanes[direction as usize].sending = Some(chunk);
        Some(turn)
    }

    /// Ends a turn whose operation is in the queue with `event` behind it, or on a lost device may be.
    pub(super) fn sent(&mut self, turn: &Turn, event: Option<Arc<Event>>, effects: &mut Effects) {
        let lane = &mut self.lanes[turn.transfer.ends.host.direction() as usize];
        let in_flight = &mut lane.in_flight[usize::from(turn.via.is_kernels())];
        in_flight.extend(lane.sending.take().map(|chunk| (chunk, event)));
        let Some((chunk, Some(event))) = in_flight.back_mut() else { return };
        let Some(live) = self.live.get_mut(&chunk.transfer) else { return };
        chunk.via = turn.via;
        effects.spent_events.extend(live.last_event.replace(event.clone()));
        let route = match chunk.via {
            Via::Staged(_) => live.staged_as.0,
            Via::Direct(_) => Route::Direct,
            _ => Route::InPlace,
        };
        if !matches!(chunk.via, Via::Mapped(_)) {
            let uncrossed = &mut live.uncrossed[route as usize];
            *uncrossed = uncrossed.saturating_sub(chunk.range.len());
        }
        live.unlaunched.take_if(|_| live.transfer.error().is_none());
        self.schedule.sent(chunk);
        // The fence has the event, so the blocks are safe without anyone watching it.
        if chunk.via == (Via::Kernels { awaited: false }) {
            in_flight.pop_back().into_iter().for_each(|(chunk, _)| self.schedule.retire(chunk));
        }
    }

    /// Ends a turn that enqueued nothing, because its transfer has failed.
    pub(super) fn not_sent(&mut self, turn: &Turn, effects: &mut Effects) {
        let chunk = self.lanes[turn.transfer.ends.host.direction() as usize].sending.take();
        self.cancel(turn.transfer.id, effects);
        chunk.into_iter().for_each(|chunk| self.schedule.retire(chunk));
    }

    /// Fails every transfer of a lost device, leaks what its queues may hold, and releases each
    /// transfer that no thread is using. It asks the schedule nothing, since a panic may have left
    /// that in any state.
    pub(super) fn abandon(&mut self, error: &Error, effects: &mut Effects) {
        self.schedule.clear();
        self.stragglers = Stragglers::default();
        self.blocked.clear();
        self.live.values().for_each(|live| live.transfer.fail(error.clone()));
        if self.lanes.iter().any(|lane| lane.sending.is_some()) {
            return;
        }
        let mut leaked = 0;
        let queues = self.lanes.iter_mut().flat_map(|lane| &mut lane.in_flight);
        for (chunk, event) in queues.flat_map(|in_flight| in_flight.drain(..)) {
            if !event.as_ref().is_some_and(|event| event.is_done()) {
                self.has_abandoned = true;
                leaked += match (chunk.slot, chunk.via, self.live.get(&chunk.transfer)) {
                    (Some(slot), ..) => slot.leak(),
                    (_, Via::Direct(_) | Via::Kernels { awaited: true }, Some(live)) => {
                        live.transfer.leak()
                    }
                    _ => 0,
                };
            }
            effects.spent_events.extend(event);
        }
        let unused = |_: &u64, live: &mut Live| live.transfer.on_host.load(Acquire) == 0;
        for (_, mut live) in self.live.extract_if(.., unused) {
            live.drop_dependencies(effects);
            live.settle(effects);
            self.paces[live.transfer.client.pace as usize] -= 1;
            self.finishing -= usize::from(live.transfer.landing_upload().is_some());
            effects.released.push(live.transfer);
        }
        if self.has_abandoned && (leaked > 0 || !effects.released.is_empty()) {
            *effects.abandoned.get_or_insert(0) += leaked;
        }
    }
}

impl Live {
    fn drop_dependencies(&mut self, effects: &mut Effects) {
        let fences = self.dependencies.drain(..).map(|dependency| dependency.fence);
        effects.spent_events.extend(fences.filter_map(|fence| fence.event().cloned()));
    }

    /// Counts and gives the elements that an upload's kernels, which are complete, did not deliver.
    fn take_leftovers(&mut self, effects: &mut Effects) -> Option<VecDeque<Segment>> {
        let Transfer { ends, client, finish, .. } = &*self.transfer;
        let is_upload = ends.host.direction() == Direction::Up;
        let finish = finish.as_ref().filter(|_| is_upload && self.transfer.error().is_none())?;
        let ranges = finish.leftovers();
        let elements = ranges.iter().map(Range::len).sum();
        let tally = ends.each.times(elements);
        client.job.count(Direction::Up, self.staged_as, tally);
        effects.traffic[Direction::Up as usize] += tally.moved as isize;
        self.uncrossed[self.staged_as.0 as usize] += elements;
        Some(ranges.into_iter().map(|range| Segment { range, way: Way::Staged }).collect())
    }

    /// Settles the fence, once. What has not crossed by now never will, so it is not reported.
    fn settle(&mut self, effects: &mut Effects) {
        let Transfer { ends, client, .. } = &*self.transfer;
        let uncrossed = Route::ALL.into_iter().zip(std::mem::take(&mut self.uncrossed));
        let uncrossed = uncrossed.filter(|&(_, count)| count > 0);
        let uncrossed = uncrossed.map(|(route, count)| (route, ends.each.times(count)));
        for (route, tally) in uncrossed.chain(self.unlaunched.take().map(|t| (Route::Direct, t))) {
            client.job.uncount(ends.host.direction(), route, tally);
            effects.traffic[ends.host.direction() as usize] -= tally.moved as isize;
        }
        self.transfer.fence().settle(self.last_event.take(), self.transfer.error().cloned());
        effects.settled = true;
    }
}
