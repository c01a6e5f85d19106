//! Work in numbered pieces, which threads claim with no lock.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::sync::Countdown;

/// Something to do in numbered pieces. No method may panic.
pub(crate) trait Work: Send + Sync {
    /// Runs once for each piece, on any thread.
    fn run(&self, piece: usize);
    /// Runs once, after every piece, on the thread that ran the last.
    fn finish(&self);
    /// Whether more such work can wait for a worker to wake.
    fn has_slack(&self) -> bool {
        false
    }
}

pub(super) struct Batch<W: ?Sized = dyn Work> {
    pieces: usize,
    /// Only workers with a lower index take it, so that narrow jobs keep to the same warm threads.
    pub workers: usize,
    /// Attempts that came too late count too.
    claims: AtomicUsize,
    unfinished: Countdown,
    work: W,
}

impl Batch {
    pub(super) fn new(work: impl Work + 'static, pieces: usize, workers: usize) -> Arc<Self> {
        let (claims, unfinished) = (AtomicUsize::new(0), Countdown::new(pieces));
        Arc::new(Batch { pieces, workers, claims, unfinished, work })
    }

    pub(super) fn unclaimed(&self) -> usize {
        self.pieces.saturating_sub(self.claims.load(SeqCst))
    }

    pub(super) fn claim(self: &Arc<Self>) -> Option<ClaimedPiece> {
        let piece = self.claims.fetch_add(1, SeqCst);
        (piece < self.pieces).then(|| ClaimedPiece { batch: self.clone(), piece })
    }
}

/// The right and the duty to run one piece.
pub(super) struct ClaimedPiece {
    batch: Arc<Batch>,
    piece: usize,
}

impl ClaimedPiece {
    /// Whether it left no piece to claim.
    pub(super) fn is_last(&self) -> bool {
        self.piece + 1 == self.batch.pieces
    }

    /// Tells whether the work [has slack](Work::has_slack).
    pub(super) fn run(self) -> bool {
        self.batch.work.run(self.piece);
        if self.batch.unfinished.finish_one() {
            self.batch.work.finish();
        }
        self.batch.work.has_slack()
    }
}
