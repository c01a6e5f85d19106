//! The worker pool that all devices of the process share.
//!
//! Work arrives as batches of pieces that are ready to run, so a worker never waits for anything
//! but work. A thread that waits for a job may run that job's pieces too, and no others: a pool
//! that lent it foreign tasks could re-enter pinflow while the thread holds staging memory.
//!
//! Devices share the workers equally, however long their pieces take. Each device's batches are
//! served oldest first.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::platform::{self, PerProcess};
use crate::sync::{Countdown, Signal, contain, lock, unique_id};

/// More threads than this only contend for memory bandwidth.
pub(crate) const MAX_THREADS: usize = 32;
/// How long a worker looks for more work before it sleeps: about what waking the pool costs.
const LINGER: Duration = Duration::from_micros(150);
/// Waking costs microseconds, so each thread wakes only a few, and they wake the rest.
const FAN_OUT: usize = 2;

/// Something to do in numbered pieces. Neither method may panic.
pub(crate) trait Work: Send + Sync {
    /// Runs once for each piece, on any thread.
    fn run(&self, piece: usize);
    /// Runs once, after every piece, on the thread that ran the last.
    fn finish(&self);
}

struct Batch<W: ?Sized> {
    unfinished: Countdown,
    work: W,
}

struct Queued {
    batch: Arc<Batch<dyn Work>>,
    unclaimed: std::ops::Range<usize>,
    device: u64,
    owner: u64,
    /// Only workers with a lower index take it, so that narrow jobs keep to the same warm threads.
    workers: usize,
    /// Whether no piece has been claimed since `is_neglected` last asked.
    noticed: bool,
}

// Apart from the lock's own cache line, which waiting threads keep taking away.
#[repr(align(128))]
struct State {
    queue: VecDeque<Queued>,
    /// One bit a worker that is asleep or not started.
    asleep: u64,
    /// One bit a worker that is awake and has no piece.
    searching: u64,
    threads: [Option<Thread>; MAX_THREADS],
    /// The device whose piece each worker has, or had last.
    serving: [u64; MAX_THREADS],
}

pub(crate) struct Workers {
    state: Mutex<State>,
    reach: Reach,
}

/// Zero if nothing is queued, else one more than the most workers that a queued batch allows.
/// Idle threads watch it, and so keep off the lock.
#[repr(align(128))]
struct Reach(AtomicUsize);

/// How many threads a job may keep busy, the caller's included.
pub(crate) fn default_threads() -> usize {
    platform::limits().cpus.min(MAX_THREADS)
}

pub(crate) fn workers() -> &'static Workers {
    static POOL: PerProcess<Workers> = PerProcess::new(|| Workers {
        state: Mutex::new(State {
            queue: VecDeque::new(),
            asleep: first_bits(MAX_THREADS),
            searching: 0,
            threads: [const { None }; MAX_THREADS],
            serving: [0; MAX_THREADS],
        }),
        reach: Reach(AtomicUsize::new(0)),
    });
    POOL.get()
}

fn first_bits(count: usize) -> u64 {
    (1 << count.min(MAX_THREADS)) - 1
}

impl Workers {
    /// Queues at least one piece of `device` for `owner` and up to `workers` workers. Call `wake` afterwards.
    pub(crate) fn push(
        &self,
        work: impl Work + 'static,
        pieces: usize,
        (device, owner): (u64, u64),
        workers: usize,
    ) {
        let batch = Arc::new(Batch { unfinished: Countdown::new(pieces), work });
        let mut state = lock(&self.state);
        let (unclaimed, noticed) = (0..pieces, false);
        state.queue.push_back(Queued { batch, unclaimed, device, owner, workers, noticed });
        self.reach.0.fetch_max(workers + 1, Release);
    }

    /// Wakes workers if queued pieces outnumber those that are looking for one.
    pub(crate) fn wake(&'static self) {
        self.wake_and_unlock(lock(&self.state));
    }

    /// Runs the oldest queued piece of `owner`, if there is one.
    pub(crate) fn help(&'static self, owner: u64) -> bool {
        if self.reach.0.load(Acquire) == 0 {
            return false;
        }
        let mut state = lock(&self.state);
        let oldest = state.queue.iter().position(|queued| queued.owner == owner);
        let Some(claim) = oldest.and_then(|position| state.claim(position)) else { return false };
        self.wake_and_unlock(state);
        claim.run();
        true
    }

    /// Whether the oldest batch of `owner` is just as it was when this was last asked.
    pub(crate) fn is_neglected(&self, owner: u64) -> bool {
        let mut state = lock(&self.state);
        let oldest = state.queue.iter_mut().find(|queued| queued.owner == owner);
        oldest.is_some_and(|queued| std::mem::replace(&mut queued.noticed, true))
    }

    /// Calls `body` with each number below `count`, on many threads, and waits for them all.
    pub(crate) fn for_each(
        &'static self,
        count: usize,
        body: impl Fn(usize) + Send + Sync + 'static,
    ) {
        struct Loop<F>(F, Arc<Signal>);
        impl<F: Fn(usize) + Send + Sync> Work for Loop<F> {
            fn run(&self, piece: usize) {
                self.0(piece);
            }
            fn finish(&self) {
                self.1.notify();
            }
        }

        if count < 2 {
            return (0..count).for_each(body);
        }
        let (owner, finished) = (unique_id(), Arc::new(Signal::default()));
        self.push(Loop(body, finished.clone()), count, (0, owner), default_threads() - 1);
        while self.help(owner) {}
        while finished.epoch() == 0 {
            finished.sleep(0, None);
        }
    }

    fn wake_and_unlock(&'static self, mut state: MutexGuard<'_, State>) {
        let reach = state.queue.iter().map(|queued| queued.workers + 1).max().unwrap_or(0);
        if self.reach.0.load(Acquire) != reach {
            self.reach.0.store(reach, Release);
        }
        let (mut pieces, mut eligible) = (0, 0);
        for queued in state.queue.iter().filter(|queued| queued.workers > 0) {
            pieces += queued.unclaimed.len();
            eligible |= first_bits(queued.workers);
        }
        let wanted = pieces.saturating_sub((state.searching & eligible).count_ones() as usize);
        let mut chosen = [const { None }; FAN_OUT];
        for choice in chosen.iter_mut().take(wanted) {
            if state.asleep & eligible != 0 {
                let index = (state.asleep & eligible).trailing_zeros() as usize;
                state.asleep &= !(1 << index);
                state.searching |= 1 << index;
                *choice = Some((index, state.threads[index].clone()));
            }
        }
        drop(state);
        for (index, thread) in chosen.into_iter().flatten() {
            match thread {
                Some(thread) => thread.unpark(),
                None => self.spawn(index),
            }
        }
    }

    fn spawn(&'static self, index: usize) {
        let builder = thread::Builder::new().name(format!("pinflow-copy-{index}"));
        if let Err(error) = builder.spawn(move || self.serve(index)) {
            // Whoever waits for a job runs its pieces too, and the next wake tries again.
            contain(|| tracing::debug!("could not start a worker: {error}"));
            lock(&self.state).put_to_sleep(index);
        }
    }

    fn serve(&'static self, index: usize) {
        lock(&self.state).threads[index] = Some(thread::current());
        let mut idle_since = Instant::now();
        loop {
            let mut state = lock(&self.state);
            if let Some(claim) = state.claim_fairly(index) {
                state.searching &= !(1 << index);
                self.wake_and_unlock(state);
                claim.run();
                idle_since = Instant::now();
            } else if idle_since.elapsed() < LINGER {
                state.searching |= 1 << index;
                drop(state);
                while self.reach.0.load(Acquire) <= index + 1 && idle_since.elapsed() < LINGER {
                    thread::yield_now();
                }
            } else {
                state.put_to_sleep(index);
                drop(state);
                while lock(&self.state).asleep & 1 << index != 0 {
                    thread::park();
                }
                idle_since = Instant::now();
            }
        }
    }
}

impl State {
    /// A piece for worker `index`, of the device that the fewest other workers are busy with. Among
    /// equals it takes turns.
    fn claim_fairly(&mut self, index: usize) -> Option<Claim> {
        let busy = !(self.asleep | self.searching | 1 << index);
        let served = |device: u64| {
            let serves = |&other: &usize| busy & 1 << other != 0 && self.serving[other] == device;
            ((0..MAX_THREADS).filter(serves).count(), self.serving[index] == device)
        };
        let suitable = self.queue.iter().enumerate().filter(|(_, queued)| index < queued.workers);
        let candidates = suitable.map(|(position, queued)| (position, queued.device));
        let (position, device) = candidates.reduce(|best, next| {
            if next.1 != best.1 && served(next.1) < served(best.1) { next } else { best }
        })?;
        self.serving[index] = device;
        self.claim(position)
    }

    fn claim(&mut self, position: usize) -> Option<Claim> {
        let queued = &mut self.queue[position];
        let claim = Claim { piece: queued.unclaimed.next()?, batch: queued.batch.clone() };
        queued.noticed = false;
        if queued.unclaimed.is_empty() {
            self.queue.remove(position);
        }
        Some(claim)
    }

    fn put_to_sleep(&mut self, index: usize) {
        self.searching &= !(1 << index);
        self.asleep |= 1 << index;
    }
}

/// The right and the duty to run one piece.
struct Claim {
    batch: Arc<Batch<dyn Work>>,
    piece: usize,
}

impl Claim {
    fn run(self) {
        self.batch.work.run(self.piece);
        if self.batch.unfinished.finish_one() {
            self.batch.work.finish();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Nothing;

    impl Work for Nothing {
        fn run(&self, _: usize) {}
        fn finish(&self) {}
    }

    /// The device that each claim serves, when device 1 has queued all its work before device 2.
    fn served(claimants: &[usize]) -> Vec<u64> {
        let queued = |device| {
            let batch = Arc::new(Batch { unfinished: Countdown::new(99), work: Nothing });
            let (unclaimed, workers) = (0..99, MAX_THREADS);
            Queued { batch, unclaimed, device, owner: device, workers, noticed: false }
        };
        let mut state = State {
            queue: [1, 1, 2].map(queued).into(),
            asleep: 0,
            searching: 0,
            threads: [const { None }; MAX_THREADS],
            serving: [0; MAX_THREADS],
        };
        let claim = |&index: &usize| state.claim_fairly(index).map(|_| state.serving[index]);
        claimants.iter().filter_map(claim).collect()
    }

    #[test]
    fn one_worker_serves_two_devices_in_turn() {
        assert_eq!(served(&[0, 0, 0, 0]), [1, 2, 1, 2]);
    }

    #[test]
    fn a_device_with_slow_pieces_does_not_draw_in_the_other_ones_workers() {
        assert_eq!(served(&[0, 1, 2, 3, 1, 3, 1, 3]), [1, 2, 1, 2, 2, 2, 2, 2]);
    }
}
