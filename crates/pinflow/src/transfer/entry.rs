//! How far one transfer has come: what it still waits for, what is left to cut, and what is out.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;

use super::chunk::{Chunk, Via};
use super::plan::{self, Segment, Way};
use super::ring::{Claim, Ring};
use super::tuner::Workload;
use super::{Direction, Pace, Transfer};
use crate::backend::Event;
use crate::memory::Dependency;

/// Long enough that the cost of a copy does not show, short enough for others to get in between.
const DIRECT_CHUNK: usize = 32 << 20;
/// A pushed frame goes in two copies, unless that would make them shorter than this.
const SMALLEST_HALF: usize = 512 << 10;

pub(super) struct Entry {
    pub serial: u64,
    pub transfer: Arc<Transfer>,
    /// Present if the workers' part is large enough to share out and to tune.
    pub workload: Option<Workload>,
    pub tuner: Option<usize>,
    /// The last write comes last.
    dependencies: SmallVec<[Dependency; 2]>,
    admitted: bool,
    /// What is not yet cut into chunks.
    segments: VecDeque<Segment>,
    ring: Option<Arc<Ring>>,
    /// Chunks that still have something to enqueue.
    unsent: usize,
    /// Chunks that still use the host end.
    holding: usize,
    last_event: Option<Arc<Event>>,
    /// Whether its chunk is cut, but reaches the workers only once it is mapped.
    pub mapping: bool,
}

impl Entry {
    /// `ring` is present if any segment is staged.
    pub(super) fn new(
        transfer: &Arc<Transfer>,
        mut dependencies: SmallVec<[Dependency; 2]>,
        segments: VecDeque<Segment>,
        ring: Option<Arc<Ring>>,
        workload: Option<Workload>,
    ) -> Self {
        dependencies.reverse();
        Self {
            serial: 0,
            transfer: transfer.clone(),
            workload,
            tuner: None,
            dependencies,
            admitted: false,
            segments,
            ring,
            unsent: 0,
            holding: 0,
            last_event: None,
            mapping: false,
        }
    }

    /// The event that keeps it from starting, if that has been recorded yet.
    pub(super) fn awaited(&self) -> Option<&Arc<Event>> {
        self.dependencies.last()?.fence.event()
    }

    pub(super) fn is_admitted(&self) -> bool {
        self.admitted
    }

    /// Drops the dependencies that are over. Returns `true` once, when the last has gone.
    pub(super) fn admit(&mut self) -> bool {
        // One at a time, as a backlog on one array gives each of its transfers a long list. Only the
        // last write can fail the transfer, and that is looked at first.
        while let Some(dependency) = self.dependencies.last() {
            // Read first: a fence that is done has its final error.
            let done = dependency.fence.is_done();
            if let Err(error) = dependency.check() {
                self.transfer.fail(error);
            }
            if !done {
                break;
            }
            self.dependencies.pop();
        }
        if self.transfer.error().is_some() {
            self.segments.clear();
            self.dependencies.clear();
            return false;
        }
        self.dependencies.is_empty() && !mem::replace(&mut self.admitted, true)
    }

    pub(super) fn next_way(&self) -> Option<Way> {
        self.segments.front().map(|segment| segment.way)
    }

    /// A blocking call keeps two direct copies queued, however much else is.
    pub(super) fn may_jump_the_queue(&self) -> bool {
        self.transfer.port.pace == Pace::Blocking && self.holding < 2
    }

    /// The next chunk, of about `largest` bytes and never over `limit`, if the ring has room.
    pub(super) fn cut_staged(&mut self, largest: usize, limit: Option<usize>) -> Option<Chunk> {
        let (span, port) = (&self.transfer.span, &self.transfer.port);
        let (left, size) = (&self.segments.front()?.range, span.dtype.size());
        let granule = span.end.hints.granule();
        let bytes = if port.pace == Pace::Streaming || port.serial {
            largest
        } else if port.back_to_back {
            // The frame before keeps the link busy, so tapering would only add copies.
            let half = span.bytes(&span.range).div_ceil(2).next_multiple_of(4096);
            half.max(SMALLEST_HALF).max(granule.saturating_mul(size)).min(largest)
        } else {
            let done = span.bytes(&(span.range.start..left.start));
            let tapered = plan::tapered(done, span.bytes(left), largest);
            tapered.max(granule.saturating_mul(size).min(largest))
        };
        let bytes = plan::without_stub(bytes, span.bytes(left)).min(limit.unwrap_or(usize::MAX));
        let claim = match (port.slots(), port.pace) {
            (0, Pace::Blocking) => Claim::FirstBlocking,
            (0, _) => Claim::First,
            _ => Claim::More,
        };
        let slot = self.ring.as_ref()?.take(bytes, claim)?;
        let end = plan::cut(left, (slot.bytes().min(bytes) / size).max(1), granule);
        port.count_slots(1);
        self.cut(end, Via::Slot(slot))
    }

    pub(super) fn cut_direct(&mut self, address: usize) -> Option<Chunk> {
        let (span, segment) = (&self.transfer.span, self.segments.front_mut()?);
        let end = plan::cut(&segment.range, DIRECT_CHUNK / span.dtype.size(), 1);
        segment.way = Way::Direct(address + span.bytes(&(segment.range.start..end)));
        self.cut(end, Via::Direct(address))
    }

    pub(super) fn cut_in_place(&mut self) -> Option<Chunk> {
        self.mapping = true;
        self.cut(self.segments.front()?.range.end, Via::Unmapped)
    }

    fn cut(&mut self, end: usize, via: Via) -> Option<Chunk> {
        let left = &mut self.segments.front_mut()?.range;
        let range = mem::replace(&mut left.start, end)..end;
        if left.start == left.end {
            self.segments.pop_front();
        }
        self.unsent += 1;
        self.holding += 1;
        let (transfer, serial) = (self.transfer.clone(), self.serial);
        Some(Chunk { transfer, serial, range, via, unsent: true, holding: true })
    }

    /// Notes that an operation of `chunk` is in the queue, with `event` behind it.
    pub(super) fn sent(&mut self, chunk: &mut Chunk, event: &Arc<Event>) {
        self.last_event = Some(event.clone());
        // A mapped chunk has yet to be unmapped.
        if !matches!(chunk.via, Via::Mapped(_)) {
            self.unsent -= usize::from(mem::take(&mut chunk.unsent));
        }
        // A blocking upload returns once its source has been read, while the rest is on its way.
        let early = (self.transfer.port.pace, chunk.direction()) == (Pace::Blocking, Direction::Up);
        if early && matches!(chunk.via, Via::Slot(_) | Via::Unmapping) {
            self.holding -= usize::from(mem::take(&mut chunk.holding));
        }
    }

    pub(super) fn retire(&mut self, chunk: &mut Chunk) {
        self.unsent -= usize::from(mem::take(&mut chunk.unsent));
        self.holding -= usize::from(mem::take(&mut chunk.holding));
    }

    /// Settles the fence if nothing is left to enqueue. Returns `true` once.
    pub(super) fn settle(&mut self) -> bool {
        let fence = &self.transfer.fence;
        let due = self.segments.is_empty() && self.unsent == 0 && !fence.is_settled();
        if due {
            fence.settle(self.last_event.take(), self.transfer.error().cloned());
        }
        due
    }

    pub(super) fn is_finished(&self) -> bool {
        self.holding == 0 && self.transfer.fence.is_settled()
    }
}
