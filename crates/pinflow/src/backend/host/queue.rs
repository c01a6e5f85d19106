//! An in-order queue on a thread of its own.
//!
//! The thread starts with the first job, sleeps while there is none, and ends once the queue is
//! closed and empty. Jobs are numbered, so an event is a count of jobs. After the device is lost,
//! jobs count as completed without running, so that nothing waits for ever.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::Instant;

use super::{Closure, Machine, lock, memory};
use crate::backend::{Command, RawArg};
use crate::{Error, ErrorKind, Result};

pub(super) enum Job {
    Move(Command),
    Launch(Closure, Vec<RawArg>),
    Wait(Point),
    Stamp(Arc<OnceLock<Instant>>),
}

/// The moment at which a queue has completed a number of jobs.
#[derive(Clone)]
pub(super) struct Point {
    queue: Arc<Queue>,
    jobs: u64,
}

impl Point {
    pub fn is_reached(&self) -> bool {
        self.queue.completed.load(Ordering::Acquire) >= self.jobs
    }

    pub fn wait(&self) {
        let mut state = lock(&self.queue.state);
        state.waiters += 1;
        let state = self.queue.progress.wait_while(state, |_| !self.is_reached());
        state.unwrap_or_else(PoisonError::into_inner).waiters -= 1;
    }
}

pub(super) struct Queue {
    machine: Arc<Machine>,
    state: Mutex<State>,
    /// Changes only under `state`'s lock.
    completed: AtomicU64,
    work: Condvar,
    progress: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    submitted: u64,
    waiters: usize,
    running: bool,
    started: bool,
    closed: bool,
}

impl Queue {
    pub fn new(machine: Arc<Machine>) -> Arc<Self> {
        Arc::new(Self {
            machine,
            state: Mutex::default(),
            completed: AtomicU64::new(0),
            work: Condvar::new(),
            progress: Condvar::new(),
        })
    }

    /// The point after everything submitted so far.
    pub fn end(self: &Arc<Self>) -> Point {
        Point { queue: self.clone(), jobs: lock(&self.state).submitted }
    }

    /// # Safety
    /// The job's memory is valid and free of conflicting access when its turn comes.
    pub unsafe fn push(self: &Arc<Self>, job: Job) -> Result<()> {
        self.machine.check()?;
        let mut state = lock(&self.state);
        if !state.started {
            let queue = self.clone();
            let thread = thread::Builder::new().name("pinflow-host".into());
            thread.spawn(move || queue.serve()).map_err(|error| {
                Error::new(ErrorKind::Driver, format!("cannot start a queue's thread: {error}"))
            })?;
            state.started = true;
        }
        state.submitted += 1;
        state.jobs.push_back(job);
        drop(state);
        self.work.notify_one();
        Ok(())
    }

    /// Runs `command` on the calling thread if the queue is idle, and says whether it did.
    ///
    /// # Safety
    /// As for `push`.
    pub unsafe fn run_if_idle(&self, command: Command) -> bool {
        let mut state = lock(&self.state);
        if state.running || !state.jobs.is_empty() {
            return false;
        }
        state.submitted += 1;
        state.running = true;
        drop(state);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run(&Job::Move(command)) };
        true
    }

    /// Lets the thread end once it has run what is queued.
    pub fn close(&self) {
        lock(&self.state).closed = true;
        self.work.notify_one();
    }

    fn serve(&self) {
        loop {
            let idle = |state: &mut State| state.running || state.jobs.is_empty() && !state.closed;
            let state = self.work.wait_while(lock(&self.state), idle);
            let mut state = state.unwrap_or_else(PoisonError::into_inner);
            let Some(job) = state.jobs.pop_front() else { return };
            state.running = true;
            drop(state);
            // SAFETY: `push`'s caller vouched for the job, and its turn has come.
            unsafe { self.run(&job) };
            // The job is dropped only now, because a closure may own things that wait for it.
        }
    }

    /// Runs the job whose turn it is, and counts it as completed.
    unsafe fn run(&self, job: &Job) {
        if self.machine.check().is_ok() {
            match job {
                // SAFETY: the caller vouches for the job's memory.
                Job::Move(command) => unsafe { memory::run(*command) },
                Job::Launch(kernel, args) => {
                    // SAFETY: as above.
                    if let Err(error) = unsafe { kernel.run(args) } {
                        self.machine.lost.get_or_init(|| error);
                    }
                }
                Job::Wait(point) => point.wait(),
                Job::Stamp(time) => _ = time.set(Instant::now()),
            }
        }
        let mut state = lock(&self.state);
        state.running = false;
        self.completed.fetch_add(1, Ordering::Release);
        if state.waiters > 0 {
            self.progress.notify_all();
        }
        if !state.jobs.is_empty() || state.closed {
            self.work.notify_one();
        }
    }
}
