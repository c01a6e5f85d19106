//! Keeping several loads in flight.
//!
//! One load alone leaves the workers or the link idle while it allocates, starts and ends. So a few
//! run at once and fill each other's gaps. A load waits for the device, which the shared workers
//! must never do, so these are threads of their own.

use std::collections::VecDeque;
use std::sync::{Mutex, OnceLock};
use std::thread;

use pinflow::Result;

use crate::cache::lock;

/// Below this size, a load's fixed cost is larger than its copy.
const SMALL: usize = 1 << 20;
const LARGE_AT_ONCE: usize = 3;

/// Calls `load` with the position of each of `sizes`, until one call fails.
///
/// This thread begins with the small tensors, and the others with the large ones: however many
/// small ones lie side by side, the large keep streaming. Each kind is taken in its stored order.
pub(super) fn overlapped<T: Send + Sync>(
    sizes: &[usize],
    load: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (small, large): (Vec<_>, Vec<_>) = (0..sizes.len()).partition(|&at| sizes[at] < SMALL);
    let queue = Mutex::new(VecDeque::from_iter(small.iter().chain(large.iter().rev()).copied()));
    let results: Vec<_> = sizes.iter().map(|_| OnceLock::new()).collect();
    let work = |from_front: bool| {
        let take = || lock(&queue).pop_front_if(|&mut at| from_front && sizes[at] < SMALL);
        while let Some(at) = take().or_else(|| lock(&queue).pop_back()) {
            if results[at].get_or_init(|| load(at)).is_err() {
                lock(&queue).clear();
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..LARGE_AT_ONCE.min(large.len()) {
            // Should no thread start, this one does everything.
            let thread = thread::Builder::new().name("pinflow-load".into());
            let _ = thread.spawn_scoped(scope, || work(false));
        }
        work(true);
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
