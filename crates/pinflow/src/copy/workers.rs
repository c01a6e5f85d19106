//! The worker pool that all devices of the process share.
//!
//! Work arrives as batches of pieces that are ready to run, so a worker never waits for anything
//! but work. A thread that waits for a job may run that job's pieces too, and no others: a pool
//! that lent it foreign tasks could re-enter pinflow while the thread holds staging memory.
//!
//! Devices share the workers equally, however long their pieces take. Each device's batches are
//! served oldest first.
//!
//! An idle worker spins briefly and then sleeps. It never yields: where other programs want the
//! cores too, that gives its own away for milliseconds, while the pool counts it as available.
//!
//! The pool's lock passes between cores about once a microsecond, so a dozen workers that all went
//! for it at once would start a short transfer late. Idle ones get the next batch as an [`Offer`].

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::platform::PerProcess;
use crate::sync::{AbortOnPanic, Countdown, contain, lock};

/// More threads than this only contend for memory bandwidth.
pub(crate) const MAX_THREADS: usize = 32;
/// How long a worker looks for more work before it sleeps: about what waking the pool costs.
const LINGER: Duration = Duration::from_micros(150);
/// The same after work that [has slack](Work::has_slack).
const SHORT_LINGER: Duration = Duration::from_micros(30);
/// How many workers one thread wakes, before it leaves the rest to them. Each costs it a microsecond
/// or two, and takes fifty or more to start.
const FAN_OUT: usize = 8;

/// Something to do in numbered pieces. No method may panic.
pub(crate) trait Work: Send + Sync {
    /// Runs once for each piece, on any thread.
    fn run(&self, piece: usize);
    /// Runs once, after every piece, on the thread that ran the last.
    fn finish(&self);
    /// Whether more such work can wait for a worker to wake.
    fn has_slack(&self) -> bool {
        false
    }
}

/// Work whose pieces threads claim with no lock.
struct Batch<W: ?Sized = dyn Work> {
    pieces: usize,
    /// Only workers with a lower index take it, so that narrow jobs keep to the same warm threads.
    workers: usize,
    /// Attempts that came too late count too.
    claims: AtomicUsize,
    unfinished: Countdown,
    work: W,
}

impl Batch {
    fn new(work: impl Work + 'static, pieces: usize, workers: usize) -> Arc<Self> {
        let (claims, unfinished) = (AtomicUsize::new(0), Countdown::new(pieces));
        Arc::new(Batch { pieces, workers, claims, unfinished, work })
    }

    fn unclaimed(&self) -> usize {
        self.pieces.saturating_sub(self.claims.load(SeqCst))
    }

    fn claim(self: &Arc<Self>) -> Option<ClaimedPiece> {
        let piece = self.claims.fetch_add(1, SeqCst);
        (piece < self.pieces).then(|| ClaimedPiece { batch: self.clone(), piece })
    }
}

/// The right and the duty to run one piece.
struct ClaimedPiece {
    batch: Arc<Batch>,
    piece: usize,
}

impl ClaimedPiece {
    /// Whether it left no piece to claim.
    fn is_last(&self) -> bool {
        self.piece + 1 == self.batch.pieces
    }

    /// Tells whether the work [has slack](Work::has_slack).
    fn run(self) -> bool {
        self.batch.work.run(self.piece);
        if self.batch.unfinished.finish_one() {
            self.batch.work.finish();
        }
        self.batch.work.has_slack()
    }
}

/// Where the next batch for workers appears, for those that found none.
type Offer = Arc<OnceLock<Weak<Batch>>>;

struct Queued {
    /// Never the last share, whose drop may run user code: the last piece's claimant outlasts it.
    batch: Arc<Batch>,
    device: u64,
    owner: u64,
    /// How many pieces were unclaimed when `is_neglected` last asked.
    noticed: Option<usize>,
}

// Apart from the lock's own cache line, which waiting threads keep taking away.
#[repr(align(128))]
struct State {
    queue: VecDeque<Queued>,
    offer: Option<Offer>,
    /// One bit a worker that is asleep or not started.
    asleep: u64,
    threads: [Option<Thread>; MAX_THREADS],
    /// The device whose piece each worker has, or had last.
    serving: [u64; MAX_THREADS],
}

pub(crate) struct Workers {
    state: Mutex<State>,
    /// Zero if nothing is queued, else one more than the most workers that a queued batch allows.
    /// Idle threads watch it, and so keep off the lock.
    reach: Apart<AtomicUsize>,
    /// One bit a worker that is awake and has no piece.
    searching: Apart<AtomicU64>,
}

/// On cache lines of its own, which threads that want its neighbours do not take away.
#[repr(align(128))]
struct Apart<T>(T);

pub(crate) fn workers() -> &'static Workers {
    static POOL: PerProcess<Workers> = PerProcess::new(Workers::new);
    POOL.get()
}

fn first_bits(count: usize) -> u64 {
    (1 << count.min(MAX_THREADS)) - 1
}

fn indices(bits: u64) -> impl Iterator<Item = usize> {
    (0..MAX_THREADS).filter(move |index| bits & 1 << index != 0)
}

impl Workers {
    fn new() -> Self {
        let state = State {
            queue: VecDeque::new(),
            offer: None,
            asleep: first_bits(MAX_THREADS),
            threads: [const { None }; MAX_THREADS],
            serving: [0; MAX_THREADS],
        };
        Self { state: Mutex::new(state), reach: Apart(0.into()), searching: Apart(0.into()) }
    }

    /// Queues at least one piece of `device` for `owner` and up to `workers` workers. Call `wake` afterwards.
    pub(crate) fn push(
        &self,
        work: impl Work + 'static,
        pieces: usize,
        (device, owner): (u64, u64),
        workers: usize,
    ) {
        let batch = Batch::new(work, pieces, workers);
        let mut state = lock(&self.state);
        if let Some(offer) = state.offer.take_if(|_| workers > 0) {
            offer.get_or_init(|| Arc::downgrade(&batch));
            let takers = self.searching.0.load(SeqCst) & first_bits(workers);
            indices(takers).for_each(|index| state.serving[index] = device);
        }
        state.queue.push_back(Queued { batch, device, owner, noticed: None });
        self.reach.0.fetch_max(workers + 1, Release);
    }

    /// Wakes workers if queued pieces outnumber those that are looking for one.
    pub(crate) fn wake(&'static self) {
        self.wake_and_unlock(lock(&self.state));
    }

    /// Runs the oldest queued piece of `owner`, if there is one.
    pub(crate) fn help(&'static self, owner: u64) -> bool {
        if self.is_idle() {
            return false;
        }
        let state = lock(&self.state);
        let mut own = state.queue.iter().filter(|queued| queued.owner == owner);
        let Some(claim) = own.find_map(|queued| queued.batch.claim()) else { return false };
        let _abort = AbortOnPanic::new();
        self.wake_and_unlock(state);
        claim.run();
        true
    }

    /// Whether no piece is waiting for a thread.
    pub(crate) fn is_idle(&self) -> bool {
        self.reach.0.load(Acquire) == 0
    }

    /// Whether the oldest batch of `owner` is just as it was when this was last asked.
    pub(crate) fn is_neglected(&self, owner: u64) -> bool {
        let mut state = lock(&self.state);
        state.queue.iter_mut().find(|queued| queued.owner == owner).is_some_and(|oldest| {
            let unclaimed = oldest.batch.unclaimed();
            oldest.noticed.replace(unclaimed) == Some(unclaimed)
        })
    }

    /// Also forgets the batches that have no piece left.
    fn wake_and_unlock(&'static self, mut state: MutexGuard<'_, State>) {
        let (mut reach, mut pieces) = (0, 0);
        state.queue.retain(|Queued { batch, .. }| {
            let unclaimed = batch.unclaimed();
            if unclaimed > 0 {
                reach = reach.max(batch.workers + 1);
                pieces += if batch.workers > 0 { unclaimed } else { 0 };
            }
            unclaimed > 0
        });
        if self.reach.0.load(Acquire) != reach {
            self.reach.0.store(reach, Release);
        }
        let eligible = first_bits(reach.saturating_sub(1));
        if state.asleep & eligible == 0 {
            return;
        }
        // Read after the pieces. A worker stops searching before it claims, so none counts twice.
        let searching = (self.searching.0.load(SeqCst) & eligible).count_ones() as usize;
        let sleepers = indices(state.asleep & eligible).take(pieces.saturating_sub(searching));
        let mut chosen = [const { None }; FAN_OUT];
        for (choice, index) in chosen.iter_mut().zip(sleepers) {
            state.asleep &= !(1 << index);
            self.set_searching(index, true);
            *choice = Some((index, state.threads[index].clone()));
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
            self.put_to_sleep(index, lock(&self.state));
        }
    }

    fn serve(&'static self, index: usize) {
        let _abort = AbortOnPanic::new();
        lock(&self.state).threads[index] = Some(thread::current());
        let mut idle_since = Instant::now();
        let mut has_slack = false;
        loop {
            let linger = if has_slack { SHORT_LINGER } else { LINGER };
            let mut state = lock(&self.state);
            if let Some(claim) = state.claim_fairly(index, || self.searching.0.load(SeqCst)) {
                self.set_searching(index, false);
                self.wake_and_unlock(state);
                has_slack = claim.run();
            } else if idle_since.elapsed() < linger {
                let offer = self.search(index, state);
                while self.reach.0.load(Acquire) <= index + 1 && idle_since.elapsed() < linger {
                    (0..8).for_each(|_| std::hint::spin_loop());
                }
                let Some(claim) = self.accept(index, &offer) else { continue };
                has_slack = claim.run();
            } else {
                self.put_to_sleep(index, state);
                while lock(&self.state).asleep & 1 << index != 0 {
                    thread::park();
                }
            }
            idle_since = Instant::now();
        }
    }

    fn search(&self, index: usize, mut state: MutexGuard<'_, State>) -> Offer {
        self.set_searching(index, true);
        state.offer.get_or_insert_default().clone()
    }

    /// A piece of what was offered, if there is one for worker `index`.
    fn accept(&'static self, index: usize, offer: &Offer) -> Option<ClaimedPiece> {
        let batch = offer.get()?.upgrade().filter(|batch| index < batch.workers)?;
        self.set_searching(index, false);
        let claim = batch.claim()?;
        if claim.is_last() {
            self.wake();
        }
        Some(claim)
    }

    fn set_searching(&self, index: usize, searching: bool) {
        if (self.searching.0.load(SeqCst) & 1 << index != 0) != searching {
            self.searching.0.fetch_xor(1 << index, SeqCst);
        }
    }

    fn put_to_sleep(&self, index: usize, mut state: MutexGuard<'_, State>) {
        self.set_searching(index, false);
        state.asleep |= 1 << index;
    }
}

impl State {
    /// A piece for worker `index`, of the device that the fewest other workers are busy with. Among
    /// equals it takes turns.
    fn claim_fairly(&mut self, index: usize, searching: impl Fn() -> u64) -> Option<ClaimedPiece> {
        let served = |device: u64| {
            let busy = indices(!(self.asleep | searching() | 1 << index));
            let others = busy.filter(|&other| self.serving[other] == device);
            (others.count(), self.serving[index] == device)
        };
        let suits = |queued: &&Queued| index < queued.batch.workers && queued.batch.unclaimed() > 0;
        // An offer may take the last piece meanwhile.
        let (claim, device) = loop {
            let queued = self.queue.iter().filter(suits).reduce(|best, next| {
                let fairer =
                    next.device != best.device && served(next.device) < served(best.device);
                if fairer { next } else { best }
            })?;
            if let Some(claim) = queued.batch.claim() {
                break (claim, queued.device);
            }
        };
        if self.serving[index] != device {
            self.serving[index] = device;
        }
        Some(claim)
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

    /// A pool whose workers all count as awake, so that it starts no thread.
    fn pool() -> &'static Workers {
        let pool = Box::leak(Box::new(Workers::new()));
        lock(&pool.state).asleep = 0;
        pool
    }

    /// The device that each claim serves, when device 1 has queued all its work before device 2.
    fn served(claimants: &[usize]) -> Vec<u64> {
        let pool = pool();
        for device in [1, 1, 2] {
            pool.push(Nothing, 99, (device, device), MAX_THREADS);
        }
        let mut state = lock(&pool.state);
        let claim = |&index: &usize| state.claim_fairly(index, || 0).map(|_| state.serving[index]);
        claimants.iter().filter_map(claim).collect()
    }

    #[test]
    fn idle_workers_take_an_offer_while_the_lock_is_held_and_the_last_clears_the_queue() {
        let pool = pool();
        let offers = [0, 1, 2, 3].map(|index| pool.search(index, lock(&pool.state)));
        pool.push(Nothing, 2, (7, 7), 3);
        let held = lock(&pool.state);
        assert!(pool.accept(3, &offers[3]).is_none(), "the batch is for three workers");
        assert!(pool.accept(0, &offers[0]).is_some());
        assert_eq!((held.serving[0], pool.searching.0.load(SeqCst)), (7, 0b1110));
        drop(held);
        let last = pool.accept(1, &offers[1]).unwrap();
        assert!(pool.accept(2, &offers[2]).is_none() && !pool.help(7));
        assert_eq!((lock(&pool.state).queue.len(), pool.reach.0.load(SeqCst)), (0, 0));
        drop(last);
        assert!(offers[0].get().unwrap().upgrade().is_none(), "an offer keeps no work alive");
    }

    #[test]
    fn a_batch_that_no_worker_may_take_does_not_use_up_the_offer() {
        let pool = pool();
        let offer = pool.search(0, lock(&pool.state));
        pool.push(Nothing, 1, (1, 1), 0);
        assert!(pool.accept(0, &offer).is_none());
        pool.push(Nothing, 1, (1, 2), 1);
        assert!(pool.accept(0, &offer).is_some() && pool.help(1) && !pool.help(2));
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
