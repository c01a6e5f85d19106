//! A hard limit on bytes, charged before they are allocated and refunded after they are freed.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// How much of a memory budget is taken, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The budget.
    pub limit: usize,
    /// Allocated now, idle blocks that a trim would free included.
    pub used: usize,
    /// The most that was ever allocated at once.
    pub peak: usize,
}

pub(crate) struct Budget {
    limit: AtomicUsize,
    used: AtomicUsize,
    peak: AtomicUsize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit: limit.into(), used: 0.into(), peak: 0.into() })
    }

    pub(crate) fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    pub(crate) fn usage(&self) -> Usage {
        let [limit, used, peak] = [&self.limit, &self.used, &self.peak].map(|n| n.load(Relaxed));
        Usage { limit, used, peak }
    }

    /// Takes `bytes` if they fit. It never waits.
    pub(crate) fn charge(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        let add = |used: usize| used.checked_add(bytes).filter(|&n| n <= self.limit.load(Relaxed));
        let before = self.used.fetch_update(Relaxed, Relaxed, add).ok()?;
        self.peak.fetch_max(before + bytes, Relaxed);
        Some(Charge { budget: self.clone(), bytes })
    }
}

/// Bytes taken from a budget, until dropped.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}
