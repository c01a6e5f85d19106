//! How many threads work on one chunk, and with which stores. A pure function.
//!
//! The tuner finds the setting for a long, steady stream. The ends of a transfer differ: a device
//! reads what is still in a core's own cache at under half the link's speed, and in a steady
//! stream it is the later chunks that push the earlier ones out in time.

use super::tuner::Setting;
use crate::copy::Store;

/// A transfer up to this size fits the workers' own caches, and is over before it is steady.
pub(super) const SHORT: usize = 16 << 20;
/// The end of a longer upload that nothing pushes out of those caches.
const TAIL: usize = 20 << 20;
/// Demoting nearly doubles the work, so it pays only with threads to spare.
const THREADS_TO_DEMOTE: usize = 12;

/// Where a chunk lies in a transfer that someone waits for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position {
    pub total: usize,
    /// The bytes from the chunk's start to the transfer's end.
    pub left: usize,
    /// Whether the device will read the chunk from a slot.
    pub staged_upload: bool,
    /// Whether the work is a copy in memory, rather than reading or decoding.
    pub in_memory: bool,
    /// Whether another transfer's chunks come after it, and will push it out of the caches.
    pub followed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Crew {
    pub threads: usize,
    pub store: Store,
    pub demote: bool,
}

impl Crew {
    /// `position` is absent in a stream of transfers.
    pub(super) fn new(setting: Setting, position: Option<Position>) -> Self {
        let Setting { mut threads, store, .. } = setting;
        let Some(Position { total, left, staged_upload, in_memory, followed }) = position else {
            return Self { threads, store, demote: false };
        };
        if in_memory {
            // Each thread adds a fixed cost and takes a share of the work, which balance at the root.
            threads = threads.min((total / (16 << 10)).isqrt() + 1);
        }
        let store =
            if staged_upload && threads > 1 && total <= SHORT { Store::Streaming } else { store };
        let demote = staged_upload && store == Store::Cached && left <= TAIL && !followed;
        Self { threads, store, demote: demote && threads >= THREADS_TO_DEMOTE }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn upload(total: usize, left: usize, followed: bool) -> (usize, Store, bool) {
        let setting = Setting { store: Store::Cached, threads: 16, chunk: 4 * MIB };
        let position = Position { total, left, staged_upload: true, in_memory: true, followed };
        let Crew { threads, store, demote } = Crew::new(setting, Some(position));
        (threads, store, demote)
    }

    #[test]
    fn the_end_of_an_upload_is_never_left_in_the_workers_caches() {
        assert_eq!(upload(MIB, MIB, false), (9, Store::Streaming, false));
        assert_eq!(upload(1024 * MIB, 100 * MIB, false), (16, Store::Cached, false));
        assert_eq!(upload(1024 * MIB, 8 * MIB, false), (16, Store::Cached, true));
    }

    #[test]
    fn an_upload_that_another_follows_is_not_demoted() {
        assert_eq!(upload(32 * MIB, 8 * MIB, true), (16, Store::Cached, false));
    }
}
