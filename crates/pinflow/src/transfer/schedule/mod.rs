//! What happens next to each transfer and chunk of one device: a state machine with no driver in it.
//!
//! It is told what has happened, and answers with [`Action`]s and with chunks to enqueue. A transfer
//! takes a slot, and enters a queue, only once it is admitted, which is when all that it depends on
//! is complete. So nothing in those queues ever waits, and a stalled caller holds up no other.
//!
//! No step looks at more than the oldest transfer of each caller, however many are pending.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::policy::{self, ChunkThreads, Options, Pace, Segment, Shape, Way};
use super::policy::{ChunkContext, Demand, Tuner, Workload};
use super::staging::{Priority, Ring, Slot};
use crate::copy::Store;
use crate::report::{Direction, Job, Stage};
use crate::sync::{lock, unique_id};
use crate::{Error, Hints};

/// Direct copies are queued this far ahead, so that other transfers get their turn in between.
const DIRECT_AHEAD: usize = 128 << 20;
/// A shorter one counts as this long, so that a driver's queue never fills.
const LEAST_DIRECT_CHARGE: usize = 2 << 20;
/// One slot to work in and one in flight are all that a single thread can use.
const SERIAL_SLOTS: usize = 2;

/// A caller, for one transfer or for a stream of them. Slots are shared fairly between clients.
pub(crate) struct Client {
    pub(super) id: u64,
    pub(super) job: Arc<Job>,
    /// Names, in the worker pool, the pieces that anyone who waits for it may run.
    pub(super) job_owner: u64,
    pub(super) pace: Pace,
    /// Whether its source or sink must be called by one thread, in order.
    pub(super) serial: bool,
    /// Whether the job moves bytes the other way too.
    pub(crate) two_way: bool,
    /// Whether to stage even memory that is pinned.
    pub(crate) always_stage: bool,
    /// Whether it moves tables of ours, which are no part of what the job reports.
    pub(crate) internal: bool,
    /// Its chunks that have a piece which no thread has begun.
    pub(super) waiting_chunks: AtomicUsize,
    /// The number of the probe that shows whether the device has room for its kernels, or 0.
    pub(super) probe: AtomicU64,
    /// In a serial stream, the oldest transfer that has failed since it was last cancelled, and why.
    pub(super) failed: Mutex<Option<(u64, Error)>>,
    load: Mutex<Load>,
}

/// What the schedule alone keeps of a client.
#[derive(Default)]
struct Load {
    slots: usize,
    /// Its transfers that are not yet admitted.
    blocked: usize,
    /// Those of its slots that only a straggler still holds.
    overtaken: usize,
    /// Its job's [count of waits](Job::waits) when a chunk last went to the workers.
    waits: usize,
}

impl Client {
    pub(super) fn new(job: &Arc<Job>, pace: Pace, hints: Hints) -> Self {
        Self {
            id: unique_id(),
            job: job.clone(),
            job_owner: job.id(),
            pace,
            serial: hints.is_serial(),
            two_way: false,
            always_stage: false,
            internal: false,
            waiting_chunks: AtomicUsize::new(0),
            probe: AtomicU64::new(0),
            failed: Mutex::default(),
            load: Mutex::default(),
        }
    }

    /// A client for a stream of transfers whose host ends have these hints.
    pub(crate) fn streaming(job: &Arc<Job>, hints: Hints) -> Self {
        Self::new(job, Pace::Streaming, hints)
    }

    /// Who may run its pieces, beside the workers. A serial client has one thread for that.
    pub(super) fn owner(&self) -> u64 {
        if self.serial { self.id } else { self.job_owner }
    }

    /// Transfers of one line take their turns in the order they were started.
    fn line(&self) -> u64 {
        if self.pace == Pace::Background { 0 } else { self.id }
    }
}

/// A part of a transfer. Whoever holds it alone may touch the memory that it names.
pub(super) struct Chunk {
    pub transfer: u64,
    pub range: Range<usize>,
    pub via: Via,
    pub slot: Option<Slot>,
    /// Whether other threads may fill it again, in the place of a straggler.
    pub may_overtake: bool,
    client: Arc<Client>,
    direction: Direction,
    bytes: usize,
    /// Whether its transfer's fence still waits for it.
    unsent: bool,
    /// Whether its transfer's release still waits for it.
    holding: bool,
}

/// Where the host's copy of a chunk is, and so what the device does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Via {
    /// In its slot, at this address.
    Staged(usize),
    /// In the host end's own pinned memory, at this address.
    Direct(usize),
    /// In device memory that is still to be mapped.
    Unmapped,
    /// In device memory that is mapped at this address, or about to be.
    Mapped(usize),
    /// In device memory whose unmapping is in the queue.
    Unmapping,
    /// Nowhere: this is the kernels of a wire form. If they are `awaited`, the transfer goes on only
    /// once they are complete.
    Kernels { awaited: bool },
}

impl Via {
    fn crosses_link(self) -> bool {
        matches!(self, Self::Staged(_) | Self::Direct(_) | Self::Kernels { awaited: true })
    }

    pub(super) fn is_kernels(self) -> bool {
        matches!(self, Self::Kernels { .. })
    }
}

/// What the engine does on the schedule's behalf, in order.
pub(super) enum Action {
    /// Has the chunk filled or drained, and answers with `host_work_done`. The time is `charged`
    /// to the job unless threads were held back, in which case it cannot be what sets the pace.
    HostWork { chunk: Chunk, threads: ChunkThreads, charged: bool },
    /// Nothing more of this transfer will be enqueued.
    Settle(u64),
    /// Nothing uses this transfer's host end any more.
    Release(u64),
}

/// How far one transfer has come.
struct Entry {
    client: Arc<Client>,
    shape: Shape,
    /// What is not yet cut into chunks.
    segments: VecDeque<Segment>,
    /// The end of the furthest chunk so far.
    cut_to: usize,
    /// Present if any segment is staged.
    ring: Option<Arc<Ring>>,
    /// Present if the host's work is large enough to share out.
    tuner: Option<usize>,
    admitted: bool,
    /// Whether its time counts as the job's, as in [`Action::HostWork`].
    charged: bool,
    settled: bool,
    /// Chunks that still have something to enqueue, and chunks that still use the host end.
    unsent: usize,
    holding: usize,
}

/// One direction's share of the schedule.
#[derive(Default)]
struct Lane {
    /// The line and number of each transfer that wants a turn. A serial one keeps its place from
    /// the start, and until its mapping is done. Any other has one once it is admitted.
    in_line: BTreeSet<(u64, u64)>,
    /// Chunks whose next step is a driver call, in order.
    outbox: VecDeque<Chunk>,
    /// How many chunks are in the device's queue.
    queued: usize,
    direct_charge: usize,
}

pub(super) struct Schedule {
    options: Options,
    entries: BTreeMap<u64, Entry>,
    lanes: [Lane; 2],
    tuners: Vec<Tuner>,
    actions: VecDeque<Action>,
    now: Instant,
}

impl Schedule {
    pub(super) fn new(options: Options) -> Self {
        Self {
            options,
            entries: BTreeMap::new(),
            lanes: Default::default(),
            tuners: Vec::new(),
            actions: VecDeque::new(),
            now: Instant::now(),
        }
    }

    /// Sets the time for the calls that follow. It never goes back, though a thread may have read
    /// the clock long before it got the lock.
    pub(super) fn set_time(&mut self, now: Instant) {
        self.now = now.max(self.now);
    }

    /// Takes in a transfer, which does not move until it is admitted.
    pub(super) fn add(
        &mut self,
        id: u64,
        client: Arc<Client>,
        shape: Shape,
        segments: VecDeque<Segment>,
        ring: Option<Arc<Ring>>,
    ) {
        let workload = policy::workload(&shape, &segments, client.pace, client.two_way);
        let tuner = workload.map(|workload| self.tuner_for(workload));
        if client.serial {
            self.lanes[shape.direction as usize].in_line.insert((client.line(), id));
        }
        lock(&client.load).blocked += 1;
        let entry = Entry {
            client,
            shape,
            segments,
            cut_to: 0,
            ring,
            tuner,
            admitted: false,
            charged: false,
            settled: false,
            unsent: 0,
            holding: 0,
        };
        self.entries.insert(id, entry);
    }

    fn tuner_for(&mut self, workload: Workload) -> usize {
        self.tuners.iter().position(|tuner| tuner.workload == workload).unwrap_or_else(|| {
            self.tuners.push(Tuner::new(workload, self.options.threads));
            self.tuners.len() - 1
        })
    }

    /// Everything that the kernels of a transfer depend on is complete, or can be waited for on the
    /// device. Its own chunks are admitted after them.
    pub(super) fn admit_kernels(&mut self, id: u64, awaited: bool) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let chunk = entry.chunk(id, 0..0, Via::Kernels { awaited }, None);
        self.lanes[chunk.direction as usize].outbox.push_back(chunk);
    }

    /// Gives a transfer whose kernels are complete the segments that they have left to it.
    pub(super) fn set_segments(&mut self, id: u64, segments: VecDeque<Segment>) {
        let Some(Entry { client, shape, .. }) = self.entries.get(&id) else { return };
        let workload = policy::workload(shape, &segments, client.pace, client.two_way);
        let tuner = workload.map(|workload| self.tuner_for(workload));
        self.entries
            .entry(id)
            .and_modify(|entry| (entry.segments, entry.tuner) = (segments, tuner));
    }

    /// Everything that the transfer depends on is complete.
    pub(super) fn admit(&mut self, id: u64) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        lock(&entry.client.load).blocked -= 1;
        entry.admitted = true;
        entry.charged = !entry.tuner.is_some_and(|tuner| self.tuners[tuner].has_spare_threads());
        if entry.charged {
            entry.client.job.begin(Stage::Moving, self.now);
        }
        entry.tuner.inspect(|&tuner| self.tuners[tuner].clock.begin(self.now));
        self.lanes[entry.shape.direction as usize].in_line.insert((entry.client.line(), id));
    }

    /// Cuts no more chunks from a transfer that has failed. Those that are out still come back.
    pub(super) fn cancel(&mut self, id: u64) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.segments.clear();
            self.lanes[entry.shape.direction as usize].in_line.remove(&(entry.client.line(), id));
            self.conclude(id);
        }
    }

    /// Forgets every transfer, and every chunk that is not out.
    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.actions.clear();
        for lane in &mut self.lanes {
            lane.in_line.clear();
            lane.outbox.clear();
        }
    }

    /// The next thing to do, after cutting whatever chunks there is room for.
    pub(super) fn next_action(&mut self) -> Option<Action> {
        while self.actions.is_empty() && Direction::BOTH.into_iter().any(|d| self.cut_next(d)) {}
        self.actions.pop_front()
    }

    pub(super) fn has_chunk_to_send(&self, direction: Direction) -> bool {
        !self.lanes[direction as usize].outbox.is_empty()
    }

    /// A chunk to enqueue. The caller answers with `sent`, or with `retire` if that failed.
    pub(super) fn next_to_send(&mut self, direction: Direction) -> Option<Chunk> {
        self.lanes[direction as usize].outbox.pop_front()
    }

    /// The chunk's operation is in the queue. The caller answers with `landed` once it is complete.
    pub(super) fn sent(&mut self, chunk: &mut Chunk) {
        self.lanes[chunk.direction as usize].queued += usize::from(!chunk.via.is_kernels());
        if chunk.via.crosses_link() {
            chunk.client.job.begin(chunk.direction.stage(), self.now);
        }
        // A blocking upload returns once its source has been read, while the rest is on its way.
        let returns_early = chunk.client.pace.blocks() && chunk.direction == Direction::Up;
        match chunk.via {
            Via::Mapped(_) | Via::Kernels { .. } => {}
            Via::Direct(_) => self.count_down(chunk, false),
            _ => self.count_down(chunk, returns_early),
        }
    }

    pub(super) fn landed(&mut self, chunk: Chunk) {
        self.lanes[chunk.direction as usize].queued -= usize::from(!chunk.via.is_kernels());
        if chunk.via.crosses_link() {
            chunk.client.job.end(chunk.direction.stage(), self.now);
        }
        match (chunk.via, chunk.direction) {
            (Via::Staged(_), Direction::Down) | (Via::Mapped(_), _) => self.hand_to_workers(chunk),
            (Via::Kernels { .. }, _) => {
                if self.entries.get(&chunk.transfer).is_some_and(|entry| !entry.segments.is_empty())
                {
                    self.admit(chunk.transfer);
                }
                self.retire(chunk);
            }
            _ => self.retire(chunk),
        }
    }

    /// The chunk has been filled or drained, which kept threads `busy` for so long together.
    pub(super) fn host_work_done(&mut self, chunk: Chunk, busy: Duration) {
        if let Some(tuner) = self.entries.get(&chunk.transfer).and_then(|entry| entry.tuner) {
            self.tuners[tuner].count(chunk.bytes, busy, self.now);
        }
        match (chunk.via, chunk.direction) {
            (Via::Staged(_), Direction::Down) => self.retire(chunk),
            (Via::Staged(_), Direction::Up) if !chunk.unsent => {
                lock(&chunk.client.load).overtaken -= 1;
                self.retire(chunk);
            }
            (_, direction) => self.lanes[direction as usize].outbox.push_back(chunk),
        }
    }

    /// Stops waiting for the stragglers who may still write the elements `unfinished` of `chunk`.
    ///
    /// The units of its slot that they do not touch are sent. The elements of the others are cut
    /// again, so nothing that a straggler writes is ever read. It keeps those units and the host end.
    pub(super) fn overtake(&mut self, chunk: &mut Chunk, unfinished: &[Range<usize>]) {
        let Some(entry) = self.entries.get_mut(&chunk.transfer) else { return };
        let (Via::Staged(address), Some(slot)) = (chunk.via, &mut chunk.slot) else { return };
        // A blocking call cannot return while a straggler reads its source, so its end gains nothing.
        if entry.client.pace.blocks() && entry.segments.is_empty() {
            return;
        }
        let lane = &mut self.lanes[Direction::Up as usize];
        let Range { start, end } = chunk.range;
        let size = entry.shape.size;
        let unit = slot.unit_bytes() / size;
        let is_late = |&first: &usize| {
            unfinished.iter().any(|run| run.start < first + unit && first < run.end)
        };
        let units = Vec::from_iter((start..end).step_by(unit));
        for run in units.chunk_by(|a, b| is_late(a) == is_late(b)).rev() {
            let range = run[0]..end.min(run[0] + run.len() * unit);
            if is_late(&range.start) {
                entry.segments.push_front(Segment { range, way: Way::Staged });
                lane.in_line.insert((entry.client.line(), chunk.transfer));
            } else {
                let address = address + (range.start - start) * size;
                let part = slot.split_off(address..address + range.len() * size);
                lock(&entry.client.load).slots += 1;
                let via = Via::Staged(address);
                lane.outbox.push_back(entry.chunk(chunk.transfer, range, via, Some(part)));
            }
        }
        lock(&entry.client.load).overtaken += 1;
        self.count_down(chunk, false);
    }

    /// Ends a chunk that neither the workers nor the device have.
    pub(super) fn retire(&mut self, mut chunk: Chunk) {
        match chunk.via {
            Via::Staged(_) => lock(&chunk.client.load).slots -= 1,
            Via::Direct(_) => {
                self.lanes[chunk.direction as usize].direct_charge -=
                    chunk.bytes.max(LEAST_DIRECT_CHARGE);
            }
            Via::Unmapped => self.leave_line(&chunk),
            _ => {}
        }
        self.count_down(&mut chunk, true);
    }

    /// Notes that the chunk has nothing more to enqueue, and perhaps has `let_go` of the host end.
    fn count_down(&mut self, chunk: &mut Chunk, let_go: bool) {
        if let Some(entry) = self.entries.get_mut(&chunk.transfer) {
            entry.unsent -= usize::from(mem::take(&mut chunk.unsent));
            entry.holding -= usize::from(let_go && mem::take(&mut chunk.holding));
            self.conclude(chunk.transfer);
        }
    }

    /// Settles and releases the transfer, if it has come that far.
    fn conclude(&mut self, id: u64) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if !entry.segments.is_empty() || entry.unsent > 0 {
            return;
        }
        if !mem::replace(&mut entry.settled, true) {
            self.actions.push_back(Action::Settle(id));
        }
        if entry.holding > 0 {
            return;
        }
        if entry.charged {
            entry.client.job.end(Stage::Moving, self.now);
        }
        match (entry.admitted, entry.tuner) {
            (false, _) => lock(&entry.client.load).blocked -= 1,
            (true, Some(tuner)) => self.tuners[tuner].clock.end(self.now),
            (true, None) => {}
        }
        self.entries.remove(&id);
        self.actions.push_back(Action::Release(id));
    }

    /// Cuts one chunk if there is room, for the client that has the fewest slots.
    fn cut_next(&mut self, direction: Direction) -> bool {
        let lane = &mut self.lanes[direction as usize];
        let mut heads = SmallVec::<[_; 8]>::new();
        let mut head = lane.in_line.first();
        while let Some(&(line, id)) = head {
            let Entry { client, admitted, .. } = &self.entries[&id];
            let slots = lock(&client.load).slots;
            if *admitted && !(client.serial && slots >= SERIAL_SLOTS) {
                heads.push((slots, !client.pace.blocks(), id));
            }
            head = lane.in_line.range((line + 1, 0)..).next();
        }
        heads.sort_unstable();
        let mut ring_is_full = false;
        let cut = |(slots, _, id)| {
            let entry: &mut Entry = self.entries.get_mut(&id)?;
            let Segment { range, way } = entry.segments.front()?.clone();
            let (end, via, slot) = match way {
                Way::Staged if ring_is_full => return None,
                Way::Staged => {
                    let taken = entry.take_slot(&range, slots);
                    ring_is_full = taken.is_none();
                    taken.map(|(end, slot)| (end, Via::Staged(slot.address()), Some(slot)))?
                }
                Way::Direct(address) => {
                    // A blocking call keeps two copies queued, however much else is.
                    let urgent = entry.client.pace.blocks() && entry.holding < 2;
                    (urgent || lane.direct_charge < DIRECT_AHEAD).then_some(())?;
                    let end = policy::cut(&range, policy::DIRECT_CHUNK / entry.shape.size, 1);
                    let bytes = (end - range.start) * entry.shape.size;
                    lane.direct_charge += bytes.max(LEAST_DIRECT_CHARGE);
                    entry.segments[0].way = Way::Direct(address + bytes);
                    (end, Via::Direct(address), None)
                }
                Way::InPlace => (range.end, Via::Unmapped, None),
            };
            let chunk = entry.cut(id, end, via, slot);
            // A staged upload is filled at once, and would overtake one that is still being mapped.
            let keeps_place = entry.client.serial && via == Via::Unmapped;
            if entry.segments.is_empty() && !keeps_place {
                lane.in_line.remove(&(entry.client.line(), id));
            }
            Some(chunk)
        };
        let Some(chunk) = heads.into_iter().find_map(cut) else { return false };
        match (chunk.via, direction) {
            (Via::Staged(_), Direction::Up) => self.hand_to_workers(chunk),
            _ => lane.outbox.push_back(chunk),
        }
        true
    }

    fn leave_line(&mut self, chunk: &Chunk) {
        self.lanes[chunk.direction as usize].in_line.remove(&(chunk.client.line(), chunk.transfer));
    }

    fn hand_to_workers(&mut self, chunk: Chunk) {
        if let Via::Mapped(_) = chunk.via {
            self.leave_line(&chunk);
        }
        let Entry { client, shape, tuner, .. } = &self.entries[&chunk.transfer];
        let lane = &self.lanes[chunk.direction as usize];
        let mut load = lock(&client.load);
        let waits = client.job.waits();
        let is_awaited = mem::replace(&mut load.waits, waits) != waits || waits % 2 == 1;
        let demand = Demand {
            waiting_chunks: client.waiting_chunks.fetch_add(1, Relaxed),
            link_is_busy: lane.queued >= 2,
            consumer_lags: client.pace == Pace::Streaming && (load.blocked > 0 || !is_awaited),
        };
        let (count, store) = tuner.map_or((1, Store::Cached), |t| self.tuners[t].next(demand));
        let is_own = |&(line, id): &(u64, u64)| id == chunk.transfer || line == client.id;
        let context = ChunkContext {
            range: chunk.range.clone(),
            pace: client.pace,
            staged: chunk.via.crosses_link(),
            two_way: client.two_way,
            has_slack: demand.consumer_lags && !demand.link_is_busy,
            may_demote: demand.link_is_busy && lane.in_line.iter().all(is_own),
        };
        let threads = ChunkThreads::new(shape, context, count, store);
        let charged = count >= self.options.threads.min(threads.pieces.count());
        self.actions.push_back(Action::HostWork { chunk, threads, charged });
    }
}

impl Entry {
    /// A slot for the next chunk of the elements `left`, and where that chunk ends. The client has
    /// `slots` already.
    fn take_slot(&self, left: &Range<usize>, slots: usize) -> Option<(usize, Slot)> {
        let bytes = policy::chunk_bytes(&self.shape, self.client.pace, left);
        let priority = match slots {
            0 if self.client.pace.blocks() => Priority::FirstBlocking,
            0 => Priority::First,
            _ if lock(&self.client.load).overtaken > 0 => Priority::AnySize,
            _ => Priority::More,
        };
        let slot = self.ring.as_ref()?.take(bytes, priority)?;
        lock(&self.client.load).slots += 1;
        let elements = (slot.bytes().min(bytes) / self.shape.size).max(1);
        Some((policy::cut(left, elements, self.shape.hints.granule()), slot))
    }

    /// The chunk that takes the first segment up to element `end`.
    fn cut(&mut self, transfer: u64, end: usize, via: Via, slot: Option<Slot>) -> Chunk {
        let range = mem::replace(&mut self.segments[0].range.start, end)..end;
        self.segments.pop_front_if(|segment| segment.range.is_empty());
        // Only memory is sure to give the same elements twice. They are cut again only once, so a
        // source that is slow for every thread cannot take all the workers. A job that also
        // downloads may work in place, and would then overwrite what a straggler still reads.
        let may_overtake = matches!((via, self.shape.direction), (Via::Staged(_), Direction::Up))
            && self.shape.is_in_ram()
            && range.start >= self.cut_to
            && !self.client.two_way;
        self.cut_to = self.cut_to.max(end);
        Chunk { may_overtake, ..self.chunk(transfer, range, via, slot) }
    }

    fn chunk(&mut self, transfer: u64, range: Range<usize>, via: Via, slot: Option<Slot>) -> Chunk {
        self.unsent += 1;
        self.holding += 1;
        Chunk {
            transfer,
            bytes: range.len() * self.shape.size,
            range,
            via,
            slot,
            may_overtake: false,
            client: self.client.clone(),
            direction: self.shape.direction,
            unsent: true,
            holding: true,
        }
    }
}
