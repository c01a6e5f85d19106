//! One chunk of a transfer, and the host's and the device's work on it.
//!
//! A chunk is a value that moves: whoever holds it alone may touch the memory it names.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::crew::{Crew, LEAD_TO_DEMOTE, Position};
use super::plan::Pieces;
use super::ring::Slot;
use super::{Direction, Engine, Pace, Transfer};
use crate::Result;
use crate::backend::{Backend, MapAccess, RawEvent, RawQueue};
use crate::copy::{Work, demote};
use crate::sync::lock;
use crate::trace::Activity;

pub(super) struct Chunk {
    pub transfer: Arc<Transfer>,
    /// The number that the schedule knows the transfer by.
    pub serial: u64,
    pub range: Range<usize>,
    pub via: Via,
    /// Whether its transfer's fence still waits for it.
    pub unsent: bool,
    /// Whether its transfer's release still waits for it.
    pub holding: bool,
}

/// Where the host's copy of the chunk is, and so what the device does next.
pub(super) enum Via {
    Slot(Slot),
    /// The host end's own pinned memory, at this address.
    Direct(usize),
    /// Device memory that is still to be mapped.
    Unmapped,
    /// Device memory that is mapped at this address, or about to be.
    Mapped(usize),
    /// Device memory whose unmapping is in the queue.
    Unmapping,
}

impl Chunk {
    pub(super) fn bytes(&self) -> usize {
        self.transfer.span.bytes(&self.range)
    }

    pub(super) fn direction(&self) -> Direction {
        self.transfer.span.end.direction()
    }

    /// Whether it crosses the link, which mapping does not.
    pub(super) fn is_copied(&self) -> bool {
        matches!(self.via, Via::Slot(_) | Via::Direct(_))
    }

    pub(super) fn position(&self, followed: bool) -> Position {
        let span = &self.transfer.span;
        let streaming = self.transfer.port.pace == Pace::Streaming;
        Position {
            total: (!streaming).then(|| span.bytes(&span.range)),
            left: span.bytes(&(self.range.start..span.range.end)),
            staged: self.is_copied().then(|| self.direction()),
            hints: span.end.hints,
            two_way: self.transfer.port.two_way,
            followed,
        }
    }

    /// What a trace calls its next device operation: a copy, or where a driver would hide one.
    pub(super) fn activity(&self) -> Option<Activity> {
        match (&self.via, self.direction()) {
            (Via::Unmapped, Direction::Up) | (Via::Mapped(_), Direction::Down) => None,
            (_, direction) => Some(direction.activity()),
        }
    }

    /// Where workers fill or drain it.
    pub(super) fn window(&self) -> Option<usize> {
        match &self.via {
            Via::Slot(slot) => Some(slot.ptr().as_ptr() as usize),
            Via::Mapped(address) => Some(*address),
            _ => None,
        }
    }

    /// Enqueues its next device operation, and returns that operation's own event, if any.
    ///
    /// # Safety
    /// The transfer's dependencies are complete or ahead in `queue`, and the chunk is kept until
    /// the operation is.
    pub(super) unsafe fn enqueue(
        &mut self,
        backend: &dyn Backend,
        queue: RawQueue,
    ) -> Result<Option<RawEvent>> {
        let span = &self.transfer.span;
        let place = span.place(&self.range);
        let access = match self.direction() {
            Direction::Up => MapAccess::Overwrite,
            Direction::Down => MapAccess::Read,
        };
        // SAFETY: the block outlives the transfer's fence. A slot is the chunk's own, and direct
        // memory stays lent until the transfer is released, which waits for this chunk.
        unsafe {
            let copy = |host| backend.enqueue_with_event(queue, span.command(&self.range, host));
            match (&self.via, backend.mapping()) {
                (Via::Slot(slot), _) => copy(slot.ptr().as_ptr()),
                (Via::Direct(address), _) => copy(*address as *mut u8),
                (Via::Unmapped, Some(mapping)) => {
                    let window = mapping.map(queue, place, self.bytes(), access)?;
                    self.via = Via::Mapped(window.as_ptr() as usize);
                    Ok(None)
                }
                (Via::Mapped(address), Some(mapping)) => {
                    mapping.unmap(
                        queue,
                        place.memory,
                        NonNull::new_unchecked(*address as *mut u8),
                    )?;
                    self.via = Via::Unmapping;
                    Ok(None)
                }
                _ => unreachable!("only mappable blocks are mapped, and each chunk once"),
            }
        }
    }
}

/// A chunk while the workers fill or drain it. The last of them hands it back to the engine.
pub(super) struct HostWork {
    transfer: Arc<Transfer>,
    pieces: Pieces,
    first: usize,
    window: usize,
    crew: Crew,
    chunk: Mutex<Option<Chunk>>,
    /// Declared last: a closing device waits for this share, and so for the events above.
    engine: Arc<Engine>,
}

impl HostWork {
    /// `window` is the chunk's, and the device is not using it.
    pub(super) fn new(
        engine: Arc<Engine>,
        chunk: Chunk,
        window: usize,
        pieces: Pieces,
        crew: Crew,
    ) -> Self {
        let (transfer, first) = (chunk.transfer.clone(), chunk.range.start);
        Self { engine, transfer, pieces, first, window, crew, chunk: Mutex::new(Some(chunk)) }
    }
}

impl Work for HostWork {
    fn run(&self, piece: usize) {
        // Not before: the time that it waits for a worker is that of other stages.
        if piece == 0 {
            self.transfer.port.job.begin(self.transfer.span.end.stage(), Instant::now());
        }
        if self.transfer.error().is_some() {
            return;
        }
        let (span, began, mut bytes) = (&self.transfer.span, self.engine.tracer().now(), 0);
        let demotes = self.crew.demote && self.engine.lead.load(Relaxed) >= LEAD_TO_DEMOTE;
        let result = self.pieces.runs(piece).try_for_each(|run| {
            let (window, len) =
                (self.window + span.bytes(&(self.first..run.start)), span.bytes(&run));
            bytes += len;
            // SAFETY: the runs are disjoint parts of the window, which `self.chunk` keeps for us.
            unsafe {
                let window = NonNull::new_unchecked(window as *mut u8);
                span.end.exchange(run, window, span.dtype, self.crew.store)?;
            }
            if demotes {
                demote(std::ptr::slice_from_raw_parts(window as *const u8, len));
            }
            Ok(())
        });
        self.engine.tracer().on_host(began, span.end.activity(), bytes);
        if let Err(error) = result {
            self.transfer.fail(error);
        }
    }

    fn finish(&self) {
        let chunk = lock(&self.chunk).take();
        if let Some(chunk) = chunk {
            self.engine.host_work_done(chunk);
        }
    }
}
