//! Threads that run background transfers.
//!
//! A lane starts its tasks in order. Two run at once, so that one keeps the link busy while the
//! other begins or ends.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;

use crate::place::Place;
use crate::sync::lock;

const THREADS: usize = 2;
/// A thread with no task ends after this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

type Task = Box<dyn FnOnce() + Send>;

/// Tasks with equal keys share a lane. They wait for the same streams and use the link in the same
/// direction, so queueing them delays none.
#[derive(Clone, PartialEq)]
pub struct Key {
    pub place: &'static Place,
    pub is_upload: bool,
    /// The streams whose earlier work the tasks wait for.
    pub streams: Vec<usize>,
}

/// Locked only with the GIL, so that a forked child finds it unlocked.
static LANES: Mutex<Vec<(Key, Weak<Lane>)>> = Mutex::new(Vec::new());

#[derive(Default)]
struct Lane {
    state: Mutex<State>,
    has_task: Condvar,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    threads: usize,
    idle: usize,
}

/// Runs `task` in the lane of `key`, or else on a thread of its own.
pub fn submit(_py: Python<'_>, key: Option<Key>, task: Task) -> std::io::Result<()> {
    let lane = key.map_or_else(Arc::default, find);
    let mut state = lock(&lane.state);
    if state.tasks.len() >= state.idle && state.threads < THREADS {
        let lane = lane.clone();
        thread::Builder::new().name("pinflow-lane".into()).spawn(move || lane.serve())?;
        state.threads += 1;
    }
    state.tasks.push_back(task);
    lane.has_task.notify_one();
    Ok(())
}

fn find(key: Key) -> Arc<Lane> {
    let mut lanes = lock(&LANES);
    lanes.retain(|(_, lane)| lane.strong_count() > 0);
    let known = lanes.iter().filter(|(seen, _)| *seen == key).find_map(|(_, lane)| lane.upgrade());
    known.unwrap_or_else(|| {
        let lane = Arc::default();
        lanes.push((key, Arc::downgrade(&lane)));
        lane
    })
}

impl Lane {
    fn serve(&self) {
        while let Some(task) = self.next() {
            task();
        }
    }

    fn next(&self) -> Option<Task> {
        let mut state = lock(&self.state);
        state.idle += 1;
        let waited =
            self.has_task.wait_timeout_while(state, IDLE_TIMEOUT, |state| state.tasks.is_empty());
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.idle -= 1;
        let task = state.tasks.pop_front();
        state.threads -= usize::from(task.is_none());
        task
    }
}
