//! How many threads work on one chunk, with which stores, and in what pattern. A pure function.
//!
//! A device reaches what is in one core's own cache at under half the link's speed. Stripes spread
//! the bytes that it has in flight over several cores. In a steady upload the later chunks also
//! push the earlier ones out in time, which nothing does at the end of a transfer.

use super::Direction;
use super::tuner::{MANY_THREADS, Setting};
use crate::Hints;
use crate::copy::Store;

/// A transfer up to this size fits the workers' own caches, and is over before it is steady.
pub(super) const SHORT: usize = 16 << 20;
/// The end of a longer upload that nothing pushes out of those caches.
const TAIL: usize = 20 << 20;
/// Demoting nearly doubles the work, so it waits until the link has this many bytes to go on with.
pub(super) const LEAD_TO_DEMOTE: usize = 8 << 20;
/// An upload has stripes for this far from either end. In between they would only slow the workers.
const STRIPED_ENDS: usize = 32 << 20;
/// Up to this size a transfer waits for the workers more than for the link, and has no stripes.
const LARGEST_UNSTRIPED: usize = 4 << 20;
/// A few stripes fit what a device has in flight. Shorter ones slow the CPU's copy.
const STRIPE: usize = 8 << 10;

/// A chunk, and where it lies in its transfer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position {
    /// The transfer's bytes, unless it is one of a stream, which hides its start and end.
    pub total: Option<usize>,
    /// The bytes from the chunk's start to the transfer's end.
    pub left: usize,
    /// Which way the chunk crosses the link, if it does.
    pub staged: Option<Direction>,
    pub hints: Hints,
    /// Whether its job moves bytes the other way too, which leaves no thread to spare.
    pub two_way: bool,
    /// Whether another transfer's chunks come after it, and will push it out of the caches.
    pub followed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Crew {
    pub threads: usize,
    pub store: Store,
    /// The bytes after which another piece takes over, if pieces interleave.
    pub stripe: Option<usize>,
    pub demote: bool,
}

impl Crew {
    pub(super) fn new(setting: Setting, position: Position) -> Self {
        let Position { total, left, staged, hints, two_way, followed } = position;
        let Setting { mut threads, mut store, .. } = setting;
        if let Some(total) = total.filter(|_| hints.is_in_memory()) {
            // Each thread adds a fixed cost and takes a share of the work, which balance at the root.
            threads = threads.min((total / (16 << 10)).isqrt() + 1);
        }
        let up_to = |bytes| total.is_some_and(|total| total <= bytes);
        let spare = setting.threads >= MANY_THREADS && !two_way;
        let cuts_anywhere = hints.is_in_memory() && hints.granule() == 1;
        let may_stripe = spare && cuts_anywhere && !up_to(LARGEST_UNSTRIPED);
        if staged == Some(Direction::Up) && threads > 1 && up_to(SHORT) && !may_stripe {
            store = Store::Streaming;
        }
        let (striped, demote) = match (staged, store, total) {
            (Some(Direction::Up), Store::Cached, Some(total)) => {
                (total - left < STRIPED_ENDS || left <= STRIPED_ENDS, left <= TAIL && !followed)
            }
            // Streaming stores push nothing out of a cache, so the ring stays in the workers' own.
            (Some(Direction::Down), Store::Streaming, _) => (true, false),
            _ => (false, false),
        };
        let stripe = (striped && may_stripe).then_some(STRIPE);
        Self { threads, store, stripe, demote: demote && spare }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Store::{Cached, Streaming};

    const MIB: usize = 1 << 20;
    const MANY: Setting = Setting { store: Cached, threads: 16, chunk: 4 * MIB };

    fn at(direction: Direction, total: usize, left: usize) -> Position {
        let (total, left, hints) =
            (Some(total * MIB), left * MIB, Hints::new().with_in_memory(true));
        Position { total, left, staged: Some(direction), hints, two_way: false, followed: false }
    }

    /// Whether it has stripes, and whether it demotes.
    fn remedies(setting: Setting, position: Position) -> (bool, bool) {
        let crew = Crew::new(setting, position);
        (crew.stripe.is_some(), crew.demote)
    }

    #[test]
    fn a_short_upload_bypasses_the_caches_with_fewer_threads() {
        let crew = Crew::new(MANY, at(Direction::Up, 1, 1));
        assert_eq!(crew, Crew { threads: 9, store: Streaming, stripe: None, demote: false });
    }

    #[test]
    fn an_upload_that_fits_the_workers_caches_is_striped_or_else_bypasses_them() {
        let crew = |threads| Crew::new(Setting { threads, ..MANY }, at(Direction::Up, 16, 16));
        assert_eq!((crew(16).store, crew(16).stripe), (Cached, Some(STRIPE)));
        assert_eq!((crew(8).store, crew(8).stripe), (Streaming, None));
    }

    #[test]
    fn a_long_upload_has_stripes_at_both_ends_and_demotes_its_tail() {
        let along = [1024, 500, 30, 8].map(|left| remedies(MANY, at(Direction::Up, 1024, left)));
        assert_eq!(along, [(true, false), (false, false), (true, false), (true, true)]);
        let crew = |left| Crew::new(MANY, at(Direction::Up, 1024, left));
        assert_eq!(crew(100), Crew { threads: 16, store: Cached, stripe: None, demote: false });
        assert_eq!((crew(8).threads, crew(8).store), (16, Cached));
    }

    #[test]
    fn an_upload_that_another_follows_is_not_demoted() {
        let tail = at(Direction::Up, 32, 8);
        let Crew { threads, store, demote, .. } =
            Crew::new(MANY, Position { followed: true, ..tail });
        assert_eq!((threads, store, demote), (16, Cached, false));
        assert!(!Crew::new(MANY, Position { total: None, ..tail }).demote);
    }

    #[test]
    fn files_and_transposes_are_never_cut_into_stripes() {
        let tail = at(Direction::Up, 32, 8);
        for hints in [Hints::new(), tail.hints.with_granule(4096)] {
            assert_eq!(remedies(MANY, Position { hints, ..tail }), (false, true));
        }
    }

    #[test]
    fn a_download_has_stripes_only_if_it_is_long_and_has_threads_to_spare() {
        let (streaming, long) = (Setting { store: Streaming, ..MANY }, at(Direction::Down, 64, 40));
        assert_eq!(remedies(streaming, long), (true, false));
        for (setting, position) in [
            (streaming, at(Direction::Down, 4, 4)),
            (streaming, Position { two_way: true, ..long }),
            (streaming, Position { staged: None, ..long }),
            (Setting { threads: 8, ..streaming }, long),
        ] {
            assert_eq!(remedies(setting, position), (false, false));
        }
    }
}
