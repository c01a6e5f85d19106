//! Queues, events, and which work is ordered before which.
//!
//! One operation precedes another if they share a queue, if a chain of waits joins them, or if the
//! host saw the first complete before it submitted the second. Work that the host has seen
//! therefore precedes all that is to come, and is forgotten. A new operation races with any
//! remembered one that its vector clock does not cover, whatever order they would have run in.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::POISON;
use super::op::{Access, Action, Op};
use super::world::World;
use crate::Result;
use crate::backend::{Command, RawEvent, RawQueue};

/// A point in a queue, with everything that precedes it.
#[derive(Clone, Default)]
pub(super) struct Point {
    /// For each queue, how many of its operations.
    pub counts: BTreeMap<usize, u64>,
    /// When it is reached on the virtual clock.
    pub time: Duration,
}

#[derive(Default)]
pub(super) struct Queue {
    /// The operations that the host has not seen complete; `seen` came before them.
    pub ops: VecDeque<Op>,
    pub seen: u64,
    pub ran: u64,
    pub end: Point,
    pub timed: bool,
    pub destroyed: bool,
}

pub(super) struct Event {
    pub point: Point,
    pub timed: bool,
    pub polls: usize,
    /// How many polls are answered "not yet" before anything runs.
    pub refusals: usize,
}

impl World {
    pub fn queue(&mut self, queue: RawQueue) -> Result<&mut Queue> {
        if self.queues.get(&queue.0).is_none_or(|lane| lane.destroyed) {
            return Err(self.violation(format!("queue {} is used, but does not exist", queue.0)));
        }
        Ok(self.queues.entry(queue.0).or_default())
    }

    pub fn event(&mut self, event: RawEvent) -> Result<&mut Event> {
        if !self.events.contains_key(&event.0) {
            return Err(self.violation(format!("event {} is used after its release", event.0)));
        }
        Ok(self.events.get_mut(&event.0).expect("checked above"))
    }

    pub fn record(&mut self, queue: RawQueue, timed: bool) -> Result<RawEvent> {
        let now = self.clock.now();
        let lane = self.queue(queue)?;
        if timed && !lane.timed {
            return Err(self.violation(format!("queue {} takes no timed events", queue.0)));
        }
        let point = Point { counts: lane.end.counts.clone(), time: lane.end.time.max(now) };
        let refusals = if self.config.seed == 0 { 2 } else { self.random(4) };
        let id = self.new_id();
        self.events.insert(id, Event { point, timed, polls: 0, refusals });
        Ok(RawEvent(id))
    }

    pub fn enqueue_wait(&mut self, queue: RawQueue, event: RawEvent) -> Result<()> {
        let point = self.event(event)?.point.clone();
        self.queue(queue)?;
        for (&other, &count) in &point.counts {
            let unseen = self.queues.get(&other).is_some_and(|lane| lane.seen < count);
            let end = &mut self.queue(queue)?.end;
            if unseen && end.counts.get(&other).is_none_or(|&known| known < count) {
                end.counts.insert(other, count);
                end.time = end.time.max(point.time);
                // SAFETY: a wait names no host memory.
                unsafe { self.submit(queue, Action::Wait { queue: other, count })? };
            }
        }
        Ok(())
    }

    /// Checks `action` against every rule, and queues it.
    ///
    /// # Safety
    /// Its host memory stays valid until the host has seen it complete.
    pub unsafe fn submit(&mut self, queue: RawQueue, action: Action) -> Result<()> {
        self.queue(queue)?;
        let mut op = Op {
            name: action.name(),
            queue: queue.0,
            call: self.stats.calls,
            accesses: action.accesses(),
            source_sum: None,
            opens: if let Action::Map(window) = &action { Some(window.clone()) } else { None },
            action: Some(action),
        };
        for access in &op.accesses {
            self.check_access(&op, access)?;
            self.check_unmapped(&op, access)?;
            self.check_ordered(&op, access)?;
        }
        if let Some(Action::Move(Command::Copy { .. } | Command::CopyRows { .. })) = op.action
            && op.accesses[0].conflicts_with(&op.accesses[1])
        {
            return Err(self.violation(format!("{op} overlaps itself")));
        }
        if let Some(&access) = op.accesses.iter().find(|access| access.on_host) {
            // SAFETY: the caller's promise is passed on.
            op.source_sum = unsafe { self.watch_host_memory(access) };
        }
        self.count(&op);
        let ready = self.queue(queue)?.end.time;
        let done = op.action.as_ref().map_or(ready, |action| self.clock.book(action, ready));
        let lane = self.queue(queue)?;
        lane.ops.push_back(op);
        lane.end.counts.insert(queue.0, lane.seen + lane.ops.len() as u64);
        lane.end.time = done;
        Ok(())
    }

    fn check_ordered(&mut self, op: &Op, access: &Access) -> Result<()> {
        #[cfg(test)]
        let access = &self.widen_write(*access);
        let counts = &self.queues[&op.queue].end.counts;
        let mut unordered = self.queues.iter().flat_map(|(id, lane)| {
            let ordered = counts.get(id).map_or(0, |count| count.saturating_sub(lane.seen));
            lane.ops.range(ordered as usize..)
        });
        let Some((earlier, its)) = unordered.find_map(|other| conflict(other, access)) else {
            return Ok(());
        };
        let message = format!(
            "race: {op} {} {}, while {earlier} {} {}, and no wait orders the two",
            access.verb(),
            self.memory.describe(access),
            its.verb(),
            self.memory.describe(its),
        );
        Err(self.violation(message))
    }

    /// An operation that the host has not seen complete, and that conflicts with `access`.
    pub fn unseen_conflict(&self, access: &Access) -> Option<(&Op, &Access)> {
        self.queues.values().flat_map(|lane| &lane.ops).find_map(|op| conflict(op, access))
    }

    /// Makes the host's early use of a copy's memory show: poisons a destination, or gives the
    /// checksum of a source. Memory that earlier queued copies still need is left alone.
    unsafe fn watch_host_memory(&mut self, access: Access) -> Option<u64> {
        if self.unseen_conflict(&access).is_none() {
            // SAFETY: the memory is valid, and is the device's from now on.
            unsafe {
                if !access.writes {
                    return Some(access.checksum());
                }
                (access.start as *mut u8).write_bytes(POISON, access.bytes);
            }
        } else if access.writes {
            // This download may rightly change the source of an upload that precedes it.
            let ops = self.queues.values_mut().flat_map(|lane| &mut lane.ops);
            ops.filter(|op| conflict(op, &access).is_some()).for_each(|op| op.source_sum = None);
        }
        None
    }

    fn count(&mut self, op: &Op) {
        match op.action {
            Some(Action::Move(Command::Upload { bytes, .. })) => self.stats.bytes_uploaded += bytes,
            Some(Action::Move(Command::Download { bytes, .. })) => {
                self.stats.bytes_downloaded += bytes
            }
            Some(Action::Launch(..)) => self.stats.launches += 1,
            _ => {}
        }
        let pageable = |a: &&Access| a.on_host && self.memory.pinned.holding(a.start).is_none();
        self.stats.bytes_pageable += op.accesses.iter().find(pageable).map_or(0, |a| a.bytes);
    }

    pub fn has_seen(&self, point: &Point) -> bool {
        point.counts.iter().all(|(id, &n)| self.queues.get(id).is_none_or(|lane| lane.seen >= n))
    }

    /// Tells the host that `point`, which has run, is complete.
    pub fn mark_seen(&mut self, point: &Point) -> Result<()> {
        self.clock.advance_to(point.time);
        for (id, &count) in &point.counts {
            while let Some(lane) = self.queues.get_mut(id).filter(|lane| lane.seen < count) {
                lane.seen += 1;
                if let Some(op) = lane.ops.pop_front() {
                    self.check_returned_memory(&op)?;
                }
            }
        }
        self.forget_finished_queues();
        Ok(())
    }

    pub fn forget_finished_queues(&mut self) {
        self.queues.retain(|_, lane| !lane.destroyed || !lane.ops.is_empty());
    }

    /// Checks that the host has not touched the memory that `op` now returns to it.
    fn check_returned_memory(&mut self, op: &Op) -> Result<()> {
        // SAFETY: an upload's source, its first access, is valid until this very call returns.
        if op.source_sum.is_some_and(|sum| sum != unsafe { op.accesses[0].checksum() }) {
            let place = self.memory.describe(&op.accesses[0]);
            return Err(
                self.violation(format!("race: the host changed {place}, while {op} reads it"))
            );
        }
        if let Some(window) = &op.opens {
            // SAFETY: the host is told of the map only when this call returns.
            if !unsafe { window.is_untouched() } {
                let place = self.memory.describe(&window.access);
                let message = format!("race: the host wrote {place}, before it saw {op} complete");
                return Err(self.violation(message));
            }
            if self.memory.windows.iter().any(|open| std::sync::Arc::ptr_eq(open, window)) {
                // SAFETY: the memory is still mapped, so it is allocated and no work writes it.
                unsafe { window.open() };
            }
        }
        Ok(())
    }
}

fn conflict<'a>(op: &'a Op, access: &Access) -> Option<(&'a Op, &'a Access)> {
    op.accesses.iter().find(|other| other.conflicts_with(access)).map(|other| (op, other))
}
