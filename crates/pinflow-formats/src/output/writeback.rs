//! Sends a file to the disk while it is being written, so that little is left for the last sync.
//!
//! A thread syncs the file over and over. Writers that get too far ahead of it wait.

use std::fs::File;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use crate::cache::lock;
use crate::platform;

/// The least that is worth a sync of its own.
pub(super) const STEP: usize = 16 << 20;
/// The most that writers may be ahead of the disk.
const MAX_BACKLOG: usize = 256 << 20;

/// Dropping it ends the thread, and does not wait for that.
pub(super) struct Writeback {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Bytes that have been written and are not known to be on the disk.
    backlog: usize,
    closed: bool,
    /// The system reports a failed write to one sync only, so it has to be kept.
    error: Option<Arc<io::Error>>,
}

impl Writeback {
    /// `None` if no thread can be had. The last sync then does all the work.
    pub fn start(file: &File) -> Option<Self> {
        let file = file.try_clone().ok()?;
        Self::with(move || platform::sync(&file))
    }

    /// Like [`Writeback::start`], with `sync` as the call that sends the data to the disk.
    pub fn with(sync: impl FnMut() -> io::Result<()> + Send + 'static) -> Option<Self> {
        let shared = Arc::new(Shared::default());
        let own = shared.clone();
        let thread = thread::Builder::new().name("pinflow-sync".into());
        Some(Self { shared, thread: Some(thread.spawn(move || own.run(sync)).ok()?) })
    }

    /// Counts `len` bytes that have just been written.
    pub fn add(&self, len: usize) -> io::Result<()> {
        let mut state = lock(&self.shared.state);
        state.backlog += len;
        if (STEP..STEP + len).contains(&state.backlog) {
            self.shared.changed.notify_all();
        }
        self.shared.wait(state, |state| state.backlog <= MAX_BACKLOG).result()
    }

    /// Waits for the thread, and fails if any of its syncs did.
    pub fn finish(mut self) -> io::Result<()> {
        self.close();
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            return Err(io::Error::other("the thread that syncs it panicked"));
        }
        lock(&self.shared.state).result()
    }

    fn close(&self) {
        lock(&self.shared.state).closed = true;
        self.shared.changed.notify_all();
    }
}

impl Drop for Writeback {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    fn run(&self, mut sync: impl FnMut() -> io::Result<()>) {
        loop {
            let state = self.wait(lock(&self.state), |state| state.backlog >= STEP);
            if state.closed {
                return;
            }
            let covered = state.backlog;
            drop(state);
            let result = sync();
            let mut state = lock(&self.state);
            state.backlog -= covered;
            state.closed |= result.is_err();
            state.error = result.err().map(Arc::new);
            self.changed.notify_all();
        }
    }

    /// Waits until `ready` holds or the thread has been told to end.
    fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        ready: impl Fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        let waited = self.changed.wait_while(state, |state| !state.closed && !ready(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn result(&self) -> io::Result<()> {
        self.error.clone().map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writers_never_get_far_ahead_of_the_disk() {
        let writeback = Writeback::with(|| Ok(())).unwrap();
        for _ in 0..1000 {
            writeback.add(5 << 20).unwrap();
            assert!(lock(&writeback.shared.state).backlog <= MAX_BACKLOG);
        }
        writeback.finish().unwrap();
    }

    #[test]
    fn a_sync_that_fails_once_fails_the_writers_and_the_end() {
        let mut results = [Err(io::ErrorKind::StorageFull.into())].into_iter();
        let writeback = Writeback::with(move || results.next().unwrap_or(Ok(()))).unwrap();
        assert!(writeback.add(MAX_BACKLOG + 1).is_err());
        assert_eq!(writeback.finish().unwrap_err().kind(), io::ErrorKind::StorageFull);
    }
}
