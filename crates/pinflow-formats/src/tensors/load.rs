//! Keeping several loads in flight.
//!
//! One load alone leaves the workers or the link idle while it allocates, starts and ends. So a few
//! run at once and fill each other's gaps. A load waits for the device, which the shared workers
//! must never do, so these are threads of their own.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use pinflow::Result;

/// Below this size, a load's fixed cost is larger than its copy.
const SMALL: usize = 1 << 20;
const LARGE_AT_ONCE: usize = 3;
/// A small load is too short for the workers to share, and one thread reads a cached file at a
/// fraction of a link's rate.
const SMALL_AT_ONCE: usize = 6;
/// A further thread is started for each this many small loads.
const SMALL_LOADS_PER_THREAD: usize = 32;

/// Calls `load` with the position of each of `sizes`, until one call fails.
///
/// Some threads begin with the small tensors, and the others with the large ones: however many
/// small ones lie side by side, the large keep streaming. Each kind is taken in its stored order.
pub(super) fn overlapped<T: Send + Sync>(
    sizes: &[usize],
    load: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (small, large): (Vec<_>, Vec<_>) = (0..sizes.len()).partition(|&at| sizes[at] < SMALL);
    let results: Vec<_> = sizes.iter().map(|_| OnceLock::new()).collect();
    let has_failed = AtomicBool::new(false);
    let work = |positions: &[usize], taken: &AtomicUsize| {
        while !has_failed.load(Relaxed)
            && let Some(&at) = positions.get(taken.fetch_add(1, Relaxed))
        {
            if results[at].get_or_init(|| load(at)).is_err() {
                has_failed.store(true, Relaxed);
            }
        }
    };
    let small_taken = AtomicUsize::new(0);
    let large_taken = AtomicUsize::new(0);
    let load_small = || work(&small, &small_taken);
    let load_large = || work(&large, &large_taken);
    let cores = pinflow::default_threads()?;
    thread::scope(|scope| {
        // Should no thread start, this one does everything.
        let thread = || thread::Builder::new().name("pinflow-load".into());
        for _ in 0..LARGE_AT_ONCE.min(large.len()) {
            let _ = thread().spawn_scoped(scope, load_large);
        }
        for _ in 1..SMALL_AT_ONCE.min(cores).min(small.len() / SMALL_LOADS_PER_THREAD) {
            let _ = thread().spawn_scoped(scope, load_small);
        }
        load_small();
        load_large();
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

#[cfg(test)]
mod tests {
    use pinflow::Error;

    use super::*;

    fn mixed() -> Vec<usize> {
        (0..1000).map(|at| if at % 7 == 0 { SMALL } else { 1 }).collect()
    }

    #[test]
    fn every_tensor_is_loaded_once_and_comes_back_in_its_place() {
        let calls = AtomicUsize::new(0);
        let load = |at| Ok((calls.fetch_add(1, Relaxed), at).1);
        assert_eq!(overlapped(&mixed(), load).unwrap(), Vec::from_iter(0..1000));
        assert_eq!(calls.into_inner(), 1000);
    }

    #[test]
    fn one_failure_fails_the_whole() {
        for bad in [0, 1, 500, 994, 999] {
            let load = |at| if at == bad { Err(Error::invalid("bad")) } else { Ok(()) };
            assert!(overlapped(&mixed(), load).is_err());
        }
    }
}
