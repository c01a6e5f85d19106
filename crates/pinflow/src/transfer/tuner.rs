//! Chooses the kind of store, the thread count and the chunk size by measuring real transfers.
//!
//! The best setting differs between machines, and between a plain copy and a conversion, so each
//! kind of work has its own tuner. It starts from a good guess, so the first transfer waits for
//! nothing. Then it times a neighbouring setting now and then, and moves only to one that has
//! clearly won twice. The longer the guess holds, the rarer the trials.

use std::time::{Duration, Instant};

use super::job::BusyClock;
use super::{Direction, Options};
use crate::copy::Store;

/// Bytes that pass after a change before timing starts: the ring's worth in the old setting.
const SETTLE: usize = 32 << 20;
/// The same for a change to ordinary stores, which are slow until the ring is back in the cache.
const SETTLE_IN_CACHE: usize = 96 << 20;
/// Bytes timed for one sample.
const SAMPLE: usize = 64 << 20;
/// How much faster a trial must be.
const MARGIN: f64 = 1.04;
/// A trial that is slower than this has cost enough to put the next one far off.
const ROUT: f64 = 0.9;
const WINS_NEEDED: u32 = 2;
/// The most samples between trials. A trial at half speed then costs one or two percent.
const LONGEST_REST: u32 = 128;
const CHUNKS: std::ops::RangeInclusive<usize> = 1 << 20..=8 << 20;
/// This many threads copy faster than a link moves, and have time to spare.
pub(super) const MANY_THREADS: usize = 12;

/// What distinguishes transfers that may want different settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Workload {
    pub direction: Direction,
    pub in_memory: bool,
    pub contiguous: bool,
    pub converting: bool,
    /// Whether its job moves bytes the other way too.
    pub two_way: bool,
    /// Whether it is over too soon to be timed. Such work keeps the first guess.
    pub short: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Setting {
    pub store: Store,
    /// The caller's included.
    pub threads: usize,
    pub chunk: usize,
}

impl Setting {
    /// For a transfer so small that waking a worker would take longer than the work.
    pub(super) const ALONE: Self = Self { store: Store::Cached, threads: 1, chunk: 1 << 20 };

    fn guess(workload: Workload, options: &Options) -> Self {
        let cached = match workload {
            Workload { in_memory: false, .. } => true,
            Workload { direction: Direction::Down, .. } => false,
            Workload { converting, two_way, .. } if converting || two_way => false,
            Workload { contiguous, .. } => contiguous || options.threads >= MANY_THREADS,
        };
        let store = if cached { Store::Cached } else { Store::Streaming };
        Self { store, threads: options.threads, chunk: options.chunk.unwrap_or(4 << 20) }
    }

    /// The store matters most, so every other move changes it.
    fn neighbour(self, turn: usize, options: &Options) -> Self {
        let other = if self.store == Store::Cached { Store::Streaming } else { Store::Cached };
        let step = options.threads.div_ceil(4);
        let resized = |chunk| if CHUNKS.contains(&chunk) { chunk } else { self.chunk };
        let chunk = |chunk| options.chunk.unwrap_or(resized(chunk));
        match turn % 8 {
            1 => Self { chunk: chunk(self.chunk * 2), ..self },
            3 => Self { threads: self.threads.saturating_sub(step).max(1), ..self },
            5 => Self { chunk: chunk(self.chunk / 2), ..self },
            7 => Self { threads: (self.threads + step).min(options.threads), ..self },
            _ => Self { store: other, ..self },
        }
    }
}

/// The search itself: a pure function of the rates that it is told.
struct Search {
    best: Setting,
    /// The latest rate of `best`, and the one before.
    rates: [f64; 2],
    trial: Option<Setting>,
    turn: usize,
    wins: u32,
    rest: u32,
    rested: u32,
}

impl Search {
    fn new(best: Setting) -> Self {
        Self { best, rates: [0.0; 2], trial: None, turn: 0, wins: 0, rest: 2, rested: 0 }
    }

    fn setting(&self) -> Setting {
        self.trial.unwrap_or(self.best)
    }

    fn observe(&mut self, rate: f64, options: &Options) {
        let Some(trial) = self.trial.take() else {
            self.rates = [rate, self.rates[0]];
            self.rested += 1;
            if self.wins > 0 || self.rested >= self.rest {
                while self.best.neighbour(self.turn, options) == self.best {
                    self.turn += 1;
                }
                self.trial = Some(self.best.neighbour(self.turn, options));
            }
            return;
        };
        self.rested = 0;
        // Noise only ever slows a sample, so the better of two is the truer.
        let standing = self.rates[0].max(self.rates[1]);
        if rate <= standing * MARGIN {
            (self.wins, self.turn) = (0, self.turn + 1);
            let longer = if rate < standing * ROUT { 3 * self.rest } else { self.rest / 2 };
            self.rest = (self.rest + longer).min(LONGEST_REST);
        } else if self.wins + 1 < WINS_NEEDED {
            self.wins += 1;
        } else {
            (self.best, self.rates) = (trial, [rate; 2]);
            (self.wins, self.turn, self.rest) = (0, self.turn + 1, 4);
        }
    }
}

pub(super) struct Tuner {
    pub workload: Workload,
    /// Runs while a transfer of this kind is free to move, so that waits for kernels do not count.
    pub clock: BusyClock,
    search: Search,
    bytes: usize,
    sample_start: Option<Duration>,
    settle: usize,
}

impl Tuner {
    pub(super) fn new(workload: Workload, options: &Options) -> Self {
        let search = Search::new(Setting::guess(workload, options));
        let clock = BusyClock::default();
        Self { workload, clock, search, bytes: 0, sample_start: None, settle: SETTLE }
    }

    pub(super) fn setting(&self) -> Setting {
        self.search.setting()
    }

    /// Notes that the workers have finished `bytes` more.
    pub(super) fn count(&mut self, bytes: usize, now: Instant, options: &Options) {
        self.bytes += bytes;
        if self.bytes < if self.sample_start.is_some() { SAMPLE } else { self.settle }
            || self.workload.short
        {
            return;
        }
        let (busy, before) = (self.clock.read(now), self.setting());
        if let Some(start) = self.sample_start.filter(|&start| start < busy) {
            self.search.observe(self.bytes as f64 / (busy - start).as_secs_f64(), options);
        }
        self.sample_start = (self.setting() == before).then_some(busy);
        let to_cached = (before.store, self.setting().store) == (Store::Streaming, Store::Cached);
        (self.bytes, self.settle) = (0, if to_cached { SETTLE_IN_CACHE } else { SETTLE });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPTIONS: Options = Options { threads: 16, chunk: None, staging: 64 << 20 };
    const START: Setting = Setting { store: Store::Cached, threads: 16, chunk: 4 << 20 };
    const DOWNLOAD: Workload = Workload {
        direction: Direction::Down,
        in_memory: true,
        contiguous: true,
        converting: false,
        two_way: false,
        short: false,
    };

    /// The setting of each of 2,000 samples.
    fn history(options: &Options, rate: impl Fn(Setting, usize) -> f64) -> Vec<Setting> {
        let mut search = Search::new(START);
        let sample = |index| {
            let setting = search.setting();
            search.observe(rate(setting, index), options);
            setting
        };
        (0..2000).map(sample).collect()
    }

    #[test]
    fn it_finds_the_best_setting_and_then_rarely_leaves_it() {
        let best = Setting { store: Store::Streaming, threads: 12, chunk: 8 << 20 };
        let history = history(&OPTIONS, |s, _| {
            let right = [s.store == best.store, s.threads == best.threads, s.chunk == best.chunk];
            30.0 + 5.0 * right.iter().filter(|&&right| right).count() as f64
        });
        assert_eq!(history[6].store, Store::Streaming);
        assert!(history[1000..].iter().filter(|&&setting| setting != best).count() <= 10);
    }

    #[test]
    fn occasional_slow_samples_do_not_move_it() {
        let history = history(&OPTIONS, |setting, index| {
            let rate = if setting == START { 50.0 } else { 45.0 };
            if index % 3 == 0 { rate / 2.0 } else { rate }
        });
        assert!(history.iter().filter(|&&setting| setting != START).count() < 40);
    }

    #[test]
    fn a_sample_that_ends_no_later_than_it_began_is_dropped() {
        for late in [0, 5].map(Duration::from_millis) {
            let (mut tuner, start) = (Tuner::new(DOWNLOAD, &OPTIONS), Instant::now());
            let now = start + Duration::from_millis(10);
            tuner.clock.begin(start);
            tuner.count(SETTLE, now, &OPTIONS);
            tuner.count(SAMPLE, now - late, &OPTIONS);
            assert_eq!(tuner.search.rates, [0.0; 2]);
        }
    }

    #[test]
    fn ordinary_stores_are_timed_only_once_they_have_warmed_the_ring() {
        let (mut tuner, mut now, mut cached_mib) =
            (Tuner::new(DOWNLOAD, &OPTIONS), Instant::now(), 0);
        assert_eq!(tuner.setting().store, Store::Streaming);
        tuner.clock.begin(now);
        for _ in 0..1000 {
            cached_mib = if tuner.setting().store == Store::Cached { cached_mib + 4 } else { 0 };
            now += Duration::from_micros(match cached_mib {
                0 => 100,
                1..=80 => 160,
                _ => 80,
            });
            tuner.count(4 << 20, now, &OPTIONS);
        }
        assert_eq!(tuner.search.best.store, Store::Cached);
    }

    #[test]
    fn a_trial_that_loses_by_far_puts_the_next_one_further_off() {
        let trials = |loser: f64| {
            let history =
                history(&OPTIONS, |setting, _| if setting == START { 50.0 } else { loser });
            history[..200].iter().filter(|&&setting| setting != START).count()
        };
        assert_eq!((trials(49.0), trials(25.0)), (10, 4));
    }

    #[test]
    fn a_chunk_size_that_the_caller_set_stays() {
        let options = Options { chunk: Some(START.chunk), ..OPTIONS };
        let history = history(&options, |setting, _| setting.chunk as f64);
        assert!(history.iter().all(|setting| setting.chunk == START.chunk));
    }
}
