//! What happens next to each transfer and chunk of one device.
//!
//! This is the state behind the engine's lock. It calls no driver and no user code: it reads what
//! polls have already found, and leaves its decisions in an outbox and in [`Effects`].

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use super::backlog::Backlog;
use super::channel::Pace;
use super::chunk::{Chunk, Via};
use super::crew::Crew;
use super::entry::Entry;
use super::plan::Way;
use super::tuner::{Setting, Tuner};
use super::{Direction, Options, Stage, Transfer};
use crate::Error;
use crate::backend::Event;

/// Direct copies are queued this far ahead, so that other transfers get their turn in between.
const DIRECT_AHEAD: usize = 128 << 20;

/// One direction's queue.
#[derive(Default)]
struct Lane {
    /// Chunks whose next step is a driver call, in order.
    outbox: VecDeque<Chunk>,
    /// Whether a thread is making such a call. Only one does, so the queue keeps the same order.
    sending: bool,
    in_flight: VecDeque<(Arc<Event>, Chunk)>,
    direct_bytes: usize,
    /// The bytes of the chunks in flight.
    queued_bytes: usize,
}

impl Lane {
    fn is_ready(&self) -> bool {
        !self.sending && !self.outbox.is_empty()
    }
}

/// What the engine does on the schedule's behalf.
#[derive(Default)]
pub(super) struct Effects {
    /// Chunks that are ready for the workers, in order.
    pub host_work: SmallVec<[(Chunk, Crew); 4]>,
    pub released: SmallVec<[Arc<Transfer>; 2]>,
    /// Whether a fence settled.
    pub settled: bool,
    /// Set if a lost device was left with chunks, to the bytes that this leaked.
    pub abandoned: Option<usize>,
}

// Apart from its lock's cache line, which waiting threads keep taking away.
#[repr(align(128))]
pub(super) struct Schedule {
    options: Options,
    /// Transfers that are not yet released, oldest first, but for those in the backlog.
    entries: VecDeque<Entry>,
    backlog: Backlog,
    started: u64,
    background: usize,
    lanes: [Lane; 2],
    tuners: Vec<Tuner>,
    effects: Effects,
    now: Instant,
}

impl Schedule {
    pub(super) fn new(options: Options) -> Self {
        let (entries, backlog, lanes, tuners, effects) = Default::default();
        Self {
            options,
            entries,
            backlog,
            started: 0,
            background: 0,
            lanes,
            tuners,
            effects,
            now: Instant::now(),
        }
    }

    /// Sets the time for the calls that follow. It never goes back, though a thread may have read
    /// the clock long before it got the lock.
    pub(super) fn at(&mut self, now: Instant) -> &mut Self {
        self.now = now.max(self.now);
        self
    }

    pub(super) fn add(&mut self, mut entry: Entry) {
        self.started += 1;
        entry.serial = self.started;
        self.background += usize::from(entry.transfer.port.pace != Pace::Blocking);
        self.entries.push_back(entry);
    }

    /// Whether some transfer has no caller to drive it.
    pub(super) fn has_background(&self) -> bool {
        self.background > 0
    }

    pub(super) fn has_in_flight(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.in_flight.is_empty())
    }

    /// How far the workers are ahead of the link, in bytes that it has yet to take up.
    pub(super) fn lead(&self) -> usize {
        self.lanes[Direction::Up as usize].queued_bytes
    }

    /// Whether a chunk has been left for the next thread to enqueue.
    pub(super) fn has_unsent(&self) -> bool {
        self.lanes.iter().any(Lane::is_ready)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.entries.is_empty() && !self.has_in_flight()
    }

    pub(super) fn fail_all(&mut self, error: &Error) {
        let all = self.entries.iter().chain(self.backlog.entries());
        all.for_each(|entry| entry.transfer.fail(error.clone()));
    }

    /// Who may run the pieces of each transfer.
    pub(super) fn owners(&self) -> Vec<u64> {
        self.entries.iter().map(|entry| entry.transfer.port.owner()).collect()
    }

    /// Whether some transfer has neither a caller nor a stream behind it.
    pub(super) fn has_owned(&self) -> bool {
        self.backlog.has_active()
    }

    /// Who may run the pieces of each such transfer.
    pub(super) fn owners_of_owned(&self) -> Vec<u64> {
        let ports = self.entries.iter().map(|entry| &entry.transfer.port);
        ports.filter(|port| port.pace == Pace::Owned).map(|port| port.owner()).collect()
    }

    /// The events whose completion would let something move.
    pub(super) fn watched(&self) -> SmallVec<[Arc<Event>; 8]> {
        let heads = self.lanes.iter().filter_map(|lane| Some(&lane.in_flight.front()?.0));
        let mut events: SmallVec<_> =
            heads.chain(self.entries.iter().filter_map(Entry::awaited)).cloned().collect();
        // Many transfers may wait for one kernel, and each event costs a driver call a poll.
        events.dedup_by(|a, b| Arc::ptr_eq(a, b));
        events
    }

    /// Moves everything as far as it can go without the driver or the workers.
    pub(super) fn advance(&mut self, lost: Option<&Error>) -> Effects {
        if let Some(error) = lost {
            self.fail_all(error);
        }
        for lane in 0..self.lanes.len() {
            while let Some((event, _)) = self.lanes[lane].in_flight.front()
                && (event.is_done() || lost.is_some())
                && let Some((event, chunk)) = self.lanes[lane].in_flight.pop_front()
            {
                self.lanes[lane].queued_bytes -= chunk.bytes();
                if chunk.is_copied() {
                    chunk.transfer.port.job.end(Stage::link(chunk.direction()), self.now);
                }
                if event.is_done() { self.landed(chunk) } else { self.abandon(chunk) }
            }
        }
        loop {
            self.admit();
            self.plan(Direction::Up);
            self.plan(Direction::Down);
            if !self.conclude() {
                return std::mem::take(&mut self.effects);
            }
        }
    }

    /// A chunk to enqueue. The caller answers with `sent` or `not_sent`.
    pub(super) fn next_to_send(&mut self) -> Option<Chunk> {
        let lane = self.lanes.iter_mut().find(|lane| lane.is_ready())?;
        lane.sending = true;
        lane.outbox.pop_front()
    }

    /// The chunk's operation is in the queue, with `event` behind it, or else the device is lost.
    pub(super) fn sent(&mut self, mut chunk: Chunk, event: Option<Arc<Event>>) {
        let direction = chunk.direction();
        self.lanes[direction as usize].sending = false;
        let Some(event) = event else { return self.abandon(chunk) };
        if let Some(entry) = find(&mut self.entries, &chunk) {
            entry.sent(&mut chunk, &event);
        }
        if chunk.is_copied() {
            chunk.transfer.port.job.begin(Stage::link(direction), self.now);
        }
        let lane = &mut self.lanes[direction as usize];
        lane.queued_bytes += chunk.bytes();
        lane.in_flight.push_back((event, chunk));
    }

    /// The chunk's transfer has failed, and nothing of the chunk is in the queue.
    pub(super) fn not_sent(&mut self, mut chunk: Chunk) {
        self.lanes[chunk.direction() as usize].sending = false;
        self.retire(&mut chunk);
    }

    pub(super) fn host_work_done(&mut self, mut chunk: Chunk) {
        chunk.transfer.port.job.end(chunk.transfer.span.end.stage(), self.now);
        if let Some(tuner) = find(&mut self.entries, &chunk).and_then(|entry| entry.tuner) {
            self.tuners[tuner].count(chunk.bytes(), self.now, &self.options);
        }
        match (&chunk.via, chunk.direction()) {
            (Via::Slot(_), Direction::Down) => self.retire(&mut chunk),
            (_, direction) => self.lanes[direction as usize].outbox.push_back(chunk),
        }
    }

    fn landed(&mut self, mut chunk: Chunk) {
        match (&chunk.via, chunk.direction()) {
            (Via::Slot(_), Direction::Down) | (Via::Mapped(_), _) => self.start_host_work(chunk),
            _ => self.retire(&mut chunk),
        }
    }

    /// Leaks what the lost device may still be using of a chunk in its queue.
    fn abandon(&mut self, mut chunk: Chunk) {
        self.retire(&mut chunk);
        *self.effects.abandoned.get_or_insert(0) += match chunk.via {
            Via::Slot(slot) => slot.leak(),
            Via::Direct(_) => chunk.transfer.strand(),
            _ => 0,
        };
    }

    fn retire(&mut self, chunk: &mut Chunk) {
        match chunk.via {
            Via::Slot(_) => chunk.transfer.port.count_slots(-1),
            Via::Direct(_) => self.lanes[chunk.direction() as usize].direct_bytes -= chunk.bytes(),
            _ => {}
        }
        if let Some(entry) = find(&mut self.entries, chunk) {
            entry.retire(chunk);
        }
    }

    fn start_host_work(&mut self, chunk: Chunk) {
        let tuner = find(&mut self.entries, &chunk).and_then(|entry| {
            entry.mapping = false;
            entry.tuner
        });
        let setting = tuner.map_or(Setting::ALONE, |tuner| self.tuners[tuner].setting());
        let others = self.entries.iter().filter(|entry| entry.serial != chunk.serial);
        let followed = others
            .filter(|entry| entry.transfer.span.end.direction() == chunk.direction())
            .any(|entry| entry.is_admitted() && entry.next_way() == Some(Way::Staged));
        let crew = Crew::new(setting, chunk.position(followed));
        self.effects.host_work.push((chunk, crew));
    }

    /// Lets the transfers whose dependencies are over begin.
    fn admit(&mut self) {
        let mut next = 0;
        while let Some(entry) = self.entries.get_mut(next) {
            next += 1;
            if !entry.admit() {
                continue;
            }
            entry.transfer.port.job.begin(Stage::Moving, self.now);
            if let Some(workload) = entry.workload {
                let known = self.tuners.iter().position(|tuner| tuner.workload == workload);
                let tuner = known.unwrap_or_else(|| {
                    self.tuners.push(Tuner::new(workload, &self.options));
                    self.tuners.len() - 1
                });
                self.tuners[tuner].clock.begin(self.now);
                entry.tuner = Some(tuner);
            }
            if !self.backlog.lets_in(entry) {
                next -= 1;
                self.entries.remove(next).into_iter().for_each(|entry| self.backlog.keep(entry));
            }
        }
    }

    /// Cuts chunks while there is room, each time for the caller that has the fewest slots.
    fn plan(&mut self, direction: Direction) {
        loop {
            let mut heads = self.heads(direction);
            heads.sort_by_key(|&index| {
                let port = &self.entries[index].transfer.port;
                (port.slots(), port.pace != Pace::Blocking)
            });
            let mut ring_is_full = false;
            let chunk = heads.into_iter().find_map(|index| {
                let entry = &mut self.entries[index];
                let setting = entry.tuner.map_or(Setting::ALONE, |t| self.tuners[t].setting());
                match entry.next_way()? {
                    Way::Staged if ring_is_full => None,
                    Way::Staged => {
                        let chunk = entry.cut_staged(setting.chunk, self.options.chunk);
                        ring_is_full = chunk.is_none();
                        chunk
                    }
                    Way::Direct(address) => {
                        let queued = &mut self.lanes[direction as usize].direct_bytes;
                        let room = *queued < DIRECT_AHEAD || entry.may_jump_the_queue();
                        let chunk = room.then(|| entry.cut_direct(address))??;
                        *queued += chunk.bytes();
                        Some(chunk)
                    }
                    Way::InPlace => entry.cut_in_place(),
                }
            });
            match chunk {
                None => return,
                Some(chunk) if direction == Direction::Up && chunk.window().is_some() => {
                    self.start_host_work(chunk);
                }
                Some(chunk) => self.lanes[direction as usize].outbox.push_back(chunk),
            }
        }
    }

    /// The oldest transfer of each line that can move. A serial line keeps strictly to its order.
    fn heads(&self, direction: Direction) -> SmallVec<[usize; 8]> {
        let mut taken = SmallVec::<[u64; 8]>::new();
        let mut heads = SmallVec::new();
        for (index, entry) in self.entries.iter().enumerate() {
            let (port, end) = (&entry.transfer.port, &entry.transfer.span.end);
            // A staged upload is filled at once, and would overtake one that is still being mapped.
            let unfilled = entry.next_way().is_some() || (entry.mapping && port.serial);
            let competes = unfilled && (entry.is_admitted() || port.serial);
            if competes && end.direction() == direction && !taken.contains(&port.line()) {
                taken.push(port.line());
                if entry.is_admitted() && !port.has_enough_slots() {
                    heads.push(index);
                }
            }
        }
        heads
    }

    /// Settles fences and releases transfers. Tells whether that may let another transfer move.
    fn conclude(&mut self) -> bool {
        let (mut settled, mut successors) = (false, Vec::new());
        self.entries.retain_mut(|entry| {
            settled |= entry.settle();
            if !entry.is_finished() {
                return true;
            }
            if entry.is_admitted() {
                entry.transfer.port.job.end(Stage::Moving, self.now);
                successors.extend(self.backlog.successor(entry));
            }
            if let Some(tuner) = entry.tuner {
                self.tuners[tuner].clock.end(self.now);
            }
            self.background -= usize::from(entry.transfer.port.pace != Pace::Blocking);
            self.effects.released.push(entry.transfer.clone());
            false
        });
        self.effects.settled |= settled;
        let again = settled || !successors.is_empty();
        for entry in successors {
            let place = self.entries.partition_point(|older| older.serial < entry.serial);
            self.entries.insert(place, entry);
        }
        again
    }
}

/// The entry of the chunk's transfer. A blocking upload is released before its last chunks land.
fn find<'a>(entries: &'a mut VecDeque<Entry>, chunk: &Chunk) -> Option<&'a mut Entry> {
    let index = entries.binary_search_by_key(&chunk.serial, |entry| entry.serial).ok()?;
    entries.get_mut(index)
}
