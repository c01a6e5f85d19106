//! Finds the chunks that wait for a straggler: a worker that has lost its core in the middle of a piece.
//!
//! On a busy machine that lasts a time slice, in which the link could move dozens of chunks. The
//! schedule then sends what is filled, and gives the rest to other threads.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::policy::ChunkThreads;
use super::schedule::Chunk;

/// A piece is late once it has taken this long, and this many times as long as the chunk's others.
const LEAST_PATIENCE: Duration = Duration::from_micros(300);
const PATIENCE_IN_PIECES: u32 = 4;

/// A chunk that the workers have, and how far they have come with it.
pub(super) struct OnHost {
    pub threads: ChunkThreads,
    /// Taken when the last piece ends.
    pub chunk: Mutex<Option<Chunk>>,
    /// One bit for each of the first 64 pieces that is finished.
    finished: AtomicU64,
    busy_nanos: AtomicU64,
    last_began: OnceLock<Instant>,
}

impl OnHost {
    pub(super) fn new(chunk: Chunk, threads: ChunkThreads) -> Arc<Self> {
        Arc::new(Self {
            threads,
            chunk: Mutex::new(Some(chunk)),
            finished: AtomicU64::new(0),
            busy_nanos: AtomicU64::new(0),
            last_began: OnceLock::new(),
        })
    }

    pub(super) fn begin_last_piece(&self, now: Instant) {
        self.last_began.get_or_init(|| now);
    }

    /// Notes that all of `piece` is written, so that any thread may send it.
    pub(super) fn finish_piece(&self, piece: usize, took: Duration) {
        self.busy_nanos.fetch_add(took.as_nanos() as u64, Relaxed);
        self.finished.fetch_or(bit(piece), Release);
    }

    /// The time of its finished pieces together.
    pub(super) fn busy(&self) -> Duration {
        Duration::from_nanos(self.busy_nanos.load(Relaxed))
    }

    /// The elements that a worker may still write.
    pub(super) fn unfinished(&self) -> Vec<Range<usize>> {
        let finished = self.finished.load(Acquire);
        let pieces = &self.threads.pieces;
        let unfinished = (0..pieces.count()).filter(|&piece| finished & bit(piece) == 0);
        unfinished.flat_map(|piece| pieces.runs(piece)).collect()
    }

    fn is_late(&self, now: Instant) -> bool {
        let began = self.last_began.get().copied().unwrap_or(now);
        let waited = now.saturating_duration_since(began);
        let usual = || self.busy() / self.finished.load(Relaxed).count_ones().max(1);
        waited > LEAST_PATIENCE && waited > PATIENCE_IN_PIECES * usual()
    }
}

fn bit(piece: usize) -> u64 {
    1u64.unbounded_shl(piece as u32)
}

/// The chunks that other threads could fill in a straggler's place, oldest first.
#[derive(Default)]
pub(super) struct Stragglers(VecDeque<Arc<OnHost>>);

impl Stragglers {
    pub(super) fn watch(&mut self, chunk: &Arc<OnHost>) {
        self.0.push_back(chunk.clone());
    }

    pub(super) fn forget(&mut self, chunk: &Arc<OnHost>) {
        self.0.retain(|watched| !Arc::ptr_eq(watched, chunk));
    }

    pub(super) fn has_late(&self, now: Instant) -> bool {
        self.0.iter().any(|chunk| chunk.is_late(now))
    }

    /// A chunk that is late, which is then no longer watched.
    pub(super) fn take_late(&mut self, now: Instant) -> Option<Arc<OnHost>> {
        self.0.remove(self.0.iter().position(|chunk| chunk.is_late(now))?)
    }
}
