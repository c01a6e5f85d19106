//! How far a feed looks ahead after memory has run out, and when it tries for more again.

/// The batches after a first failure until the next try. A try that fails may wait for the whole
/// device, so each doubles the distance.
const FIRST_PAUSE: usize = 16;

#[derive(Default)]
pub(super) struct Shortage {
    /// How many batches there was room for, and how much of the budget was left then.
    last: Option<(usize, usize)>,
    pause: usize,
    batches_to_go: usize,
}

impl Shortage {
    pub(super) fn begin(&mut self, batches: usize, available: usize) {
        self.last = Some((batches, available));
        self.pause = self.pause.saturating_mul(2).max(FIRST_PAUSE);
        self.batches_to_go = self.pause;
    }

    /// The most batches to have on their way, if fewer than usual.
    pub(super) fn limit(&self) -> Option<usize> {
        self.last.map(|(batches, _)| batches)
    }

    /// Notes a delivered batch. What other libraries free shows in no budget, so it has to be tried.
    pub(super) fn count_batch(&mut self) {
        self.batches_to_go = self.batches_to_go.saturating_sub(1);
        self.last.take_if(|_| self.batches_to_go == 0);
    }

    /// Ends it if the budget has gained more than the `flight` bytes that every turn frees.
    pub(super) fn review(&mut self, flight: usize, available: impl FnOnce() -> usize) {
        self.last.take_if(|(_, left)| available().saturating_sub(*left) > flight.saturating_mul(2));
    }
}
