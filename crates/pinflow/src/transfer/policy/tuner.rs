//! The two settings that are learnt while transfers run: how many threads, and which stores.
//!
//! The best of each differs between machines, and between a plain copy and a conversion, so each
//! kind of work has its own [`Tuner`]. It starts from a guess, so no transfer waits for a measurement.

use std::time::{Duration, Instant};

use super::MANY_THREADS;
use crate::copy::Store;
use crate::report::{BusyClock, Direction};

/// So many threads keep up with a PCIe 5 link in a plain copy, on a host that is not short of memory
/// bandwidth. On one that is, more threads mostly slow each other.
const ENOUGH_THREADS: usize = 9;
/// With fewer threads than this, an upload is bound by them, and streaming stores are the quicker.
const FEW_THREADS: usize = 8;
/// With this many chunks waiting the workers are behind, and with this many the next gets them all.
const BEHIND: usize = 2;
const FAR_BEHIND: usize = 6;
/// The bytes of one sample.
const SAMPLE: usize = 64 << 20;
/// After this many samples with one thread more than wanted, that one goes too.
const CALM_SAMPLES: u32 = 4;
/// The consumer sets the pace once it has lagged in this many samples. One is not enough, because
/// the batches that start an epoch all go out before the consumer can wait for any.
const LAGGING_SAMPLES: u32 = 2;
/// Ordinary stores are slow for this many samples, until the ring is back in the shared cache.
const WARMING_SAMPLES: u32 = 2;
/// How much faster another method must be.
const MARGIN: f64 = 1.03;
/// The most samples between trials of another method. One at half speed then costs a percent or two.
const LONGEST_REST: u32 = 128;

/// What distinguishes transfers that may want different settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Workload {
    pub direction: Direction,
    pub length: Length,
    pub in_memory: bool,
    pub contiguous: bool,
    pub converting: bool,
    /// Whether its job moves bytes the other way too.
    pub two_way: bool,
}

impl Workload {
    fn is_plain(self) -> bool {
        self.in_memory && self.contiguous && !self.converting && !self.two_way
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Length {
    /// Over too soon to be timed, so it keeps the first guess.
    Short,
    /// Mostly start and end, where the link waits for the workers, so it keeps all threads.
    Medium,
    Long,
    Stream,
    /// A stream whose transfers, all together, fit the workers' own caches.
    SmallStream,
}

/// What a chunk finds when it is handed to the workers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    /// Earlier chunks of its client that still have a piece which no thread has begun.
    pub waiting_chunks: usize,
    pub link_is_busy: bool,
    /// Whether its stream is ahead of the kernels or of the caller.
    pub consumer_lags: bool,
}

/// What has happened since a sample began.
#[derive(Clone, Copy, Default)]
struct Tally {
    bytes: usize,
    cpu_time: Duration,
    chunks: usize,
    /// Of those, how many found the workers behind, the link busy, and nothing but the workers to wait for.
    behind: usize,
    link_busy: usize,
    starved: usize,
}

impl Tally {
    fn mostly(&self, count: usize) -> bool {
        2 * count > self.chunks
    }

    /// Whether the link was mostly idle, and more often for the consumer than for the workers.
    fn consumer_lagged(&self) -> bool {
        let lagging = self.chunks - self.link_busy - self.starved;
        !self.mostly(self.link_busy) && lagging > self.starved
    }
}

pub(crate) struct Tuner {
    pub workload: Workload,
    /// Runs while a transfer of this kind is free to move, so that waits for kernels do not count.
    pub clock: BusyClock,
    /// When the sample began, and the clock's reading then.
    start: Option<(Instant, Duration)>,
    tally: Tally,
    threads: usize,
    most_threads: usize,
    calm_samples: u32,
    /// Rises with each sample in which the consumer lagged, and falls with each other one.
    lagging_samples: u32,
    search: Search,
}

impl Tuner {
    pub(crate) fn new(workload: Workload, most_threads: usize) -> Self {
        let Workload { direction, length, in_memory, contiguous, converting, two_way } = workload;
        let cached = match direction {
            _ if !in_memory => true,
            Direction::Up if !(converting || two_way || length == Length::SmallStream) => {
                most_threads >= if contiguous { FEW_THREADS } else { MANY_THREADS }
            }
            _ => false,
        };
        let starts_low = workload.is_plain() && matches!(length, Length::Long | Length::Stream);
        let may_spread =
            direction == Direction::Up && length != Length::Medium && most_threads >= MANY_THREADS;
        Self {
            workload,
            clock: BusyClock::default(),
            start: None,
            tally: Tally::default(),
            threads: if starts_low { most_threads.min(ENOUGH_THREADS) } else { most_threads },
            most_threads,
            calm_samples: 0,
            lagging_samples: 0,
            search: Search::new(
                if cached { Method::Cached } else { Method::Streaming },
                may_spread,
            ),
        }
    }

    pub(crate) fn has_spare_threads(&self) -> bool {
        self.threads < self.most_threads
    }

    fn is_consumer_paced(&self) -> bool {
        self.lagging_samples == LAGGING_SAMPLES
    }

    /// The threads and the store for the next chunk.
    pub(crate) fn next(&mut self, demand: Demand) -> (usize, Store) {
        self.tally.chunks += 1;
        self.tally.behind += usize::from(demand.waiting_chunks >= BEHIND);
        self.tally.link_busy += usize::from(demand.link_is_busy);
        self.tally.starved += usize::from(!demand.link_is_busy && !demand.consumer_lags);
        let threads =
            if demand.waiting_chunks < FAR_BEHIND { self.threads } else { self.most_threads };
        // A ring that is seldom full is rewritten while other cores still have it in their caches,
        // which doubles the cost of ordinary stores.
        match self.search.current() {
            _ if self.is_consumer_paced() && self.workload.in_memory => (threads, Store::Streaming),
            Method::Streaming => (threads, Store::Streaming),
            Method::Spread if !self.is_consumer_paced() => {
                (threads.max(MANY_THREADS), Store::Cached)
            }
            Method::Cached | Method::Spread => (threads, Store::Cached),
        }
    }

    /// Notes that the workers have finished `bytes` more, in `cpu_time` all together.
    pub(crate) fn count(&mut self, bytes: usize, cpu_time: Duration, now: Instant) {
        self.tally.bytes += bytes;
        self.tally.cpu_time += cpu_time;
        let is_due = self.tally.bytes >= SAMPLE || self.start.is_none();
        if !is_due || self.workload.length == Length::Short {
            return;
        }
        let tally = std::mem::take(&mut self.tally);
        let clock = self.clock.read(now);
        let earlier = self.start.replace((now, clock));
        let Some((began, clock_then)) = earlier.filter(|&(_, then)| then < clock) else { return };
        let moving = (clock - clock_then).as_secs_f64();
        match self.workload.length {
            Length::Short | Length::Medium => {}
            Length::Long => self.review_threads(tally, moving, moving),
            Length::Stream | Length::SmallStream => {
                self.review_threads(tally, moving, (now - began).as_secs_f64());
            }
        }
        if self.is_consumer_paced() {
            // This sample did not use the search's method.
            self.search.settling = WARMING_SAMPLES;
        } else if !tally.consumer_lagged() {
            self.search.observe(tally.bytes as f64 / moving);
        }
        self.lagging_samples = match tally.consumer_lagged() {
            true => LAGGING_SAMPLES.min(self.lagging_samples + 1),
            false => self.lagging_samples.saturating_sub(1),
        };
    }

    /// Moves towards the fewest threads that keep up. It changes seldom, because a worker that has
    /// slept comes back on a core whose cache is cold.
    fn review_threads(&mut self, tally: Tally, moving: f64, elapsed: f64) {
        let starved = tally.mostly(tally.starved);
        let behind = tally.mostly(tally.behind) && moving > 0.9 * elapsed;
        let in_use = tally.cpu_time.as_secs_f64() / elapsed;
        let lagged = tally.consumer_lagged();
        // Workers that only just keep up leave gaps on the link, which cost it a twentieth.
        let with_margin = (in_use + (in_use / 3.0).min(2.0)).ceil() as usize;
        let limit = if self.workload.is_plain() { ENOUGH_THREADS } else { usize::MAX };
        let wanted = with_margin.min(limit).max(in_use.ceil() as usize);
        // Two directions have the same workers, whose use cannot be judged from one.
        let too_few = !lagged && (wanted > self.threads || self.workload.two_way);
        self.calm_samples = if wanted < self.threads { self.calm_samples + 1 } else { 0 };
        let threads = if starved {
            (self.threads + 2).max(ENOUGH_THREADS)
        } else if behind || too_few {
            self.threads + 1
        } else if wanted + 1 < self.threads {
            (wanted + 1).max(self.threads * 2 / 3)
        } else if lagged || self.calm_samples >= CALM_SAMPLES {
            self.threads - 1
        } else {
            return;
        };
        self.threads = threads.clamp(1, self.most_threads);
        self.calm_samples = 0;
    }
}

/// What only a trial can choose between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    Streaming,
    Cached,
    /// Ordinary stores on more threads than the copy needs. On some CPUs the link then reads the
    /// ring a few percent faster.
    Spread,
}

/// Tries another method now and then, and changes over once that has won twice in a row. The longer
/// the choice holds, the rarer the trials.
struct Search {
    best: Method,
    may_spread: bool,
    /// The latest rate of `best`, and the one before.
    rates: [f64; 2],
    trial: Option<Method>,
    won_once: bool,
    lost_trials: u32,
    /// Samples that do not count, because the ring still holds what another method wrote.
    settling: u32,
    /// The samples since the last trial.
    rested: u32,
}

impl Search {
    fn new(best: Method, may_spread: bool) -> Self {
        Self {
            best,
            may_spread,
            rates: [0.0; 2],
            trial: None,
            won_once: false,
            lost_trials: 0,
            settling: 1,
            rested: 0,
        }
    }

    fn current(&self) -> Method {
        self.trial.unwrap_or(self.best)
    }

    fn rival(&self) -> Method {
        match self.best {
            Method::Cached if self.may_spread && self.lost_trials.is_multiple_of(2) => {
                Method::Spread
            }
            Method::Cached => Method::Streaming,
            Method::Streaming | Method::Spread => Method::Cached,
        }
    }

    fn observe(&mut self, rate: f64) {
        if self.settling > 0 {
            self.settling -= 1;
            return;
        }
        let before = self.current();
        if let Some(trial) = self.trial.take() {
            // Fewer threads need only be as fast. Noise only ever slows a sample, so the better of
            // two is the truer.
            let margin = if self.best == Method::Spread { 1.0 / MARGIN.sqrt() } else { MARGIN };
            let won = rate > self.rates[0].max(self.rates[1]) * margin;
            if won && self.won_once {
                self.best = trial;
                self.rates = [rate; 2];
            }
            self.lost_trials += u32::from(!won);
            self.won_once = won && !self.won_once;
            self.rested = 0;
        } else {
            self.rates = [rate, self.rates[0]];
            self.rested += 1;
            let rest = 3u32.saturating_pow(self.lost_trials + 1).min(LONGEST_REST);
            self.trial = (self.won_once || self.rested >= rest).then(|| self.rival());
        }
        self.settling = match (before, self.current()) {
            (before, now) if before == now => 0,
            (Method::Streaming, _) => WARMING_SAMPLES,
            _ => 1,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Store::{Cached, Streaming};

    const CHUNK: usize = 4 << 20;
    const DOWNLOAD: Workload = Workload {
        direction: Direction::Down,
        length: Length::Long,
        in_memory: true,
        contiguous: true,
        converting: false,
        two_way: false,
    };

    /// The method of each of 2,000 samples. `rate` is also told the sample's number, and for how
    /// many samples the method has been the same.
    fn history(first: Method, rate: impl Fn(Method, usize, usize) -> f64) -> Vec<Method> {
        let mut search = Search::new(first, true);
        let mut age = 0;
        let sample = |index| {
            let method = search.current();
            search.observe(rate(method, index, age));
            age = if search.current() == method { age + 1 } else { 0 };
            method
        };
        (0..2000).map(sample).collect()
    }

    fn count(history: &[Method], method: Method) -> usize {
        history.iter().filter(|&&other| other == method).count()
    }

    #[test]
    fn ordinary_stores_win_if_they_are_faster_once_the_ring_is_warm_and_then_rarely_go() {
        let history = history(Method::Streaming, |method, _, age| match method {
            Method::Streaming => 40.0,
            _ if age < 2 && method == Method::Cached => 25.0,
            _ => 50.0,
        });
        assert!(history[4] == Method::Cached && count(&history, Method::Cached) > 1940);
    }

    #[test]
    fn occasional_slow_samples_do_not_move_it_and_each_lost_trial_puts_the_next_further_off() {
        let history = history(Method::Streaming, |method, index, _| {
            let rate = if method == Method::Streaming { 50.0 } else { 45.0 };
            if index % 3 == 0 { rate / 2.0 } else { rate }
        });
        let trials = Vec::from_iter(
            (1..2000).filter(|&i| history[i - 1..=i] == [Method::Streaming, Method::Cached]),
        );
        assert!(trials[..3] == [4, 17, 48] && count(&history, Method::Cached) < 60, "{trials:?}");
    }

    #[test]
    fn extra_threads_stay_only_while_they_make_the_link_faster() {
        let history = history(Method::Cached, |method, index, _| match method {
            Method::Streaming => 40.0,
            Method::Cached if index < 1000 => 48.0,
            _ => 52.0,
        });
        assert!(count(&history[..1000], Method::Spread) > 950);
        assert!(count(&history[1200..], Method::Spread) < 10);
    }

    #[test]
    fn a_sample_that_ends_no_later_than_it_began_is_dropped() {
        for late in [0, 5].map(Duration::from_millis) {
            let mut tuner = Tuner::new(DOWNLOAD, 16);
            let start = Instant::now();
            let now = start + Duration::from_millis(10);
            tuner.clock.begin(start);
            tuner.count(CHUNK, late, now);
            tuner.count(SAMPLE, late, now - late);
            assert_eq!((tuner.search.settling, tuner.threads), (1, ENOUGH_THREADS));
        }
    }

    #[test]
    fn threads_follow_what_the_link_needs_down_and_up_again() {
        let mut tuner = Tuner::new(DOWNLOAD, 16);
        let mut now = Instant::now();
        let mut backlog = 0.0f64;
        tuner.clock.begin(now);
        for need in [7.5, 2.2, 13.0] {
            let chunk = |_| {
                let waiting_chunks = backlog.ceil() as usize;
                let demand = Demand { waiting_chunks, link_is_busy: true, consumer_lags: false };
                let threads = tuner.next(demand).0 as f64;
                backlog = (backlog + 1.0 - threads / need).max(0.0);
                now += Duration::from_micros(80);
                tuner.count(CHUNK, Duration::from_micros(80).mul_f64(need), now);
                threads
            };
            let mean = (0..1000).map(chunk).collect::<Vec<_>>()[500..].iter().sum::<f64>() / 500.0;
            assert!((need - 0.1..=need + 2.0).contains(&mean), "{mean} threads for {need}");
        }
    }

    #[test]
    fn a_stream_sheds_threads_unless_its_caller_waits_for_every_batch() {
        for (consumer_lags, expected) in [(true, (1, Streaming)), (false, (16, Cached))] {
            let stream = Workload { direction: Direction::Up, length: Length::Stream, ..DOWNLOAD };
            let mut tuner = Tuner::new(stream, 16);
            let mut now = Instant::now();
            let batch = |_| {
                let setting =
                    tuner.next(Demand { waiting_chunks: 0, link_is_busy: false, consumer_lags });
                tuner.clock.begin(now);
                now += Duration::from_micros(600);
                tuner.count(CHUNK, Duration::from_micros(600), now);
                tuner.clock.end(now);
                now += Duration::from_millis(1);
                setting
            };
            assert_eq!((0..200).map(batch).collect::<Vec<_>>()[199], expected);
        }
    }

    const STARVED: Demand = Demand { waiting_chunks: 2, link_is_busy: false, consumer_lags: false };
    const LINK_BUSY: Demand = Demand { link_is_busy: true, ..STARVED };
    const LAGGING: Demand = Demand { consumer_lags: true, ..STARVED };

    /// The share of 200 samples' chunks that get ordinary stores, which are the faster by half.
    /// `demand` is told each chunk's number.
    fn share_of_ordinary_stores(
        length: Length,
        threads: usize,
        demand: fn(usize) -> Demand,
    ) -> f64 {
        let mut tuner =
            Tuner::new(Workload { direction: Direction::Up, length, ..DOWNLOAD }, threads);
        let mut now = Instant::now();
        tuner.clock.begin(now);
        tuner.count(0, Duration::ZERO, now);
        let chunks = 200 * SAMPLE / CHUNK;
        let is_ordinary = |&chunk: &usize| {
            let (threads, store) = tuner.next(demand(chunk));
            let took = Duration::from_micros(if store == Cached { 100 } else { 150 });
            now += took;
            tuner.count(CHUNK, took * threads as u32, now);
            store == Cached
        };
        (0..chunks).filter(is_ordinary).count() as f64 / chunks as f64
    }

    #[test]
    fn workers_that_only_just_keep_the_link_busy_keep_the_faster_stores() {
        let share = share_of_ordinary_stores(Length::Long, 16, |n| [STARVED, LINK_BUSY][n % 2]);
        assert!(share > 0.9, "{share}");
    }

    #[test]
    fn the_batches_that_start_each_epoch_are_not_taken_for_a_slow_consumer() {
        let share = share_of_ordinary_stores(Length::Stream, 2, |chunk| {
            if chunk % 64 < 16 { LAGGING } else { STARVED }
        });
        assert!(share > 0.85, "{share}");
    }

    #[test]
    fn samples_with_a_slow_consumers_stores_do_not_count_against_the_faster_ones() {
        // The consumer is slow for six samples in every twelve, which forces five.
        let share = share_of_ordinary_stores(Length::Stream, 16, |chunk| {
            if chunk % 192 < 96 { LAGGING } else { STARVED }
        });
        assert!((0.5..0.6).contains(&share), "{share}");
    }
}
