//! Work for the CPU, spread over its cores.

use std::sync::{Mutex, PoisonError};
use std::thread;

use pinflow::Result;

/// Calls `work` on every item, from as many threads as `PINFLOW_THREADS` or the process allows.
/// After an error, no further item is started.
pub(crate) fn for_each<I: ExactSizeIterator + Send>(
    items: I,
    work: impl Fn(I::Item) -> Result<()> + Sync,
) -> Result<()> {
    let chosen = std::env::var("PINFLOW_THREADS").ok().and_then(|text| text.trim().parse().ok());
    let threads = chosen.or_else(|| thread::available_parallelism().ok()).map_or(1, usize::from);
    let threads = threads.min(items.len());
    let state = Mutex::new(Ok(items));
    let lock = || state.lock().unwrap_or_else(PoisonError::into_inner);
    let next = || lock().as_mut().ok()?.next();
    let run = || {
        if let Err(error) = std::iter::from_fn(next).try_for_each(&work) {
            *lock() = Err(error);
        }
    };
    thread::scope(|scope| {
        // A thread that the system refuses only leaves more for the others.
        (1..threads).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, run)));
        run();
    });
    state.into_inner().unwrap_or_else(PoisonError::into_inner).map(drop)
}
