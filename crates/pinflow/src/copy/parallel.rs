//! A parallel loop on the worker pool, and how many threads a job may use.
#![allow(unsafe_code)]

use std::num::NonZero;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::workers::{MAX_THREADS, Work, workers};
use crate::platform;
use crate::sync::{Signal, catching, lock, unique_id};
use crate::{Error, Result};

/// The most threads that a job keeps busy unless told otherwise, the caller's included:
/// `PINFLOW_THREADS`, or else this process's share of the machine's cores, up to 32.
pub fn default_threads() -> Result<usize> {
    let Some(text) = platform::variable("PINFLOW_THREADS") else {
        return Ok(platform::cores().min(MAX_THREADS));
    };
    text.parse().map(NonZero::get).map_err(|_| {
        Error::invalid(format!("PINFLOW_THREADS is {text:?}, but should be a whole number from 1"))
    })
}

/// Calls `work` on every item, on up to [`default_threads`] threads: this one and pinflow's workers.
///
/// After an error or a panic no further item is started, and the first error is returned. Transfers
/// share those workers, so an item should compute or read, and not wait for a device.
///
/// ```
/// let mut values = vec![1.0f32; 1 << 20];
/// pinflow::parallel_for(values.chunks_mut(1 << 16), |part| {
///     part.iter_mut().for_each(|value| *value *= 2.0);
///     Ok(())
/// })?;
/// assert!(values.iter().all(|&value| value == 2.0));
/// # Ok::<(), pinflow::Error>(())
/// ```
pub fn parallel_for<I>(items: I, work: impl Fn(I::Item) -> Result<()> + Sync) -> Result<()>
where
    I: ExactSizeIterator + Send,
{
    let count = items.len();
    let rest = Mutex::new(Ok(items));
    let next = || lock(&rest).as_mut().ok()?.next();
    repeat(count, &|| {
        if let Err(error) = catching("a parallel loop", || next().map_or(Ok(()), &work))
            && let rest @ Ok(_) = &mut *lock(&rest)
        {
            *rest = Err(error);
        }
    });
    lock(&rest).as_ref().map(drop).map_err(Error::clone)
}

struct Repeat {
    body: NonNull<dyn Fn() + Sync>,
    finished: Arc<Signal>,
}

// SAFETY: the body is `Sync`, and only shared references to it are made.
unsafe impl Send for Repeat {}
// SAFETY: as above.
unsafe impl Sync for Repeat {}

impl Work for Repeat {
    fn run(&self, _: usize) {
        // SAFETY: `repeat` keeps the body borrowed until every piece has run.
        unsafe { self.body.as_ref()() }
    }

    fn finish(&self) {
        self.finished.notify();
    }
}

/// Calls `body`, which does not panic, `count` times.
fn repeat(count: usize, body: &(dyn Fn() + Sync)) {
    // Opening a device is what reports a bad `PINFLOW_THREADS`.
    let threads = default_threads().unwrap_or(1);
    if count < 2 || threads < 2 {
        return (0..count).for_each(|_| body());
    }
    // SAFETY: only the lifetime changes, and this call outlasts the pieces.
    let body: &'static (dyn Fn() + Sync) = unsafe { std::mem::transmute(body) };
    let owner = unique_id();
    let finished = Arc::new(Signal::default());
    let work = Repeat { body: body.into(), finished: finished.clone() };
    workers().push(work, count, (0, owner), threads - 1);
    while workers().help(owner) {}
    while finished.epoch() == 0 {
        finished.sleep(0, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_the_error_of_the_loop() {
        let work = |item| if item == 7 { panic!("item {item}") } else { Ok(()) };
        assert!(parallel_for(0..1000, work).unwrap_err().to_string().ends_with("item 7"));
    }
}
