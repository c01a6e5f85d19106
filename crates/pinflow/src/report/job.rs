//! The counters and clocks of one job. A job is one transfer, or all those of a pipeline or feed.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::trace::Activity;
use super::{Bottleneck, Report, Route, Wire};
use crate::memory::pinned_usage;
use crate::sync::{lock, unique_id};

/// If a job's transfers are idle for longer than this fraction of their busy time, they are not its
/// bottleneck.
const MOST_IDLE: f64 = 0.25;

/// Which way bytes move. It is also the index into arrays that have an entry for each way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Up,
    Down,
}

impl Direction {
    pub(crate) const BOTH: [Self; 2] = [Self::Up, Self::Down];

    pub(crate) fn stage(self) -> Stage {
        [Stage::Upload, Stage::Download][self as usize]
    }

    pub(crate) fn activity(self) -> Activity {
        [Activity::Upload, Activity::Download][self as usize]
    }
}

/// A part of the data path that can be busy while the others are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Source,
    CpuCopy,
    Upload,
    Kernel,
    Download,
    Sink,
    /// Any of the others but the kernel, or a wait for a slot or a worker.
    Moving,
}

impl Stage {
    const BOTTLENECKS: [(Self, Bottleneck); 6] = [
        (Self::Source, Bottleneck::Source),
        (Self::CpuCopy, Bottleneck::CpuCopy),
        (Self::Kernel, Bottleneck::Kernel),
        (Self::Sink, Bottleneck::Sink),
        (Self::Upload, Bottleneck::Link),
        (Self::Download, Bottleneck::Link),
    ];
}

/// The time during which at least one of some overlapping activities was going on.
#[derive(Clone, Copy, Default)]
pub(crate) struct BusyClock {
    active: usize,
    since: Option<Instant>,
    total: Duration,
}

impl BusyClock {
    pub(crate) fn begin(&mut self, now: Instant) {
        self.active += 1;
        self.since.get_or_insert(now);
    }

    pub(crate) fn end(&mut self, now: Instant) {
        self.active -= 1;
        if self.active == 0 {
            self.total = self.read(now);
            self.since = None;
        }
    }

    pub(crate) fn read(&self, now: Instant) -> Duration {
        self.total + self.since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }
}

/// A route, and why it was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Choice(pub Route, pub &'static str);

/// The size of some elements in bytes: `moved` on the link, `read` from their source, and
/// `delivered` on the device.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub moved: usize,
    pub read: usize,
    pub delivered: usize,
    pub wire: Wire,
}

impl Tally {
    pub(crate) fn times(self, count: usize) -> Self {
        let [moved, read, delivered] = [self.moved, self.read, self.delivered].map(|n| n * count);
        Self { moved, read, delivered, ..self }
    }
}

#[derive(Default)]
struct Counters {
    busy: [BusyClock; Stage::Moving as usize + 1],
    /// When the caller got its first and its latest batch or chunk, each with the busy time of
    /// [`Stage::Moving`] until then.
    deliveries: Option<[(Instant, Duration); 2]>,
    /// Whether the device measured the kernels' busy time.
    steps_are_timed: bool,
    read: usize,
    moved: [usize; 2],
    delivered: [[usize; Wire::ALL.len()]; 2],
    routes: [(usize, &'static str); Route::ALL.len()],
}

impl Counters {
    /// The busiest stage. Kernels that were not timed are inferred from the transfers' idle time.
    fn bottleneck(&self, now: Instant) -> Bottleneck {
        let moving = self.busy[Stage::Moving as usize].read(now);
        if let Some([(start, moving_before), (end, moving_after)]) = self.deliveries {
            let idle = (end - start).saturating_sub(moving_after.saturating_sub(moving_before));
            if !self.steps_are_timed && idle > moving.mul_f64(MOST_IDLE) {
                return Bottleneck::Kernel;
            }
        }
        let busiest =
            Stage::BOTTLENECKS.into_iter().max_by_key(|&(s, _)| self.busy[s as usize].read(now));
        busiest.map_or(Bottleneck::Link, |(_, bottleneck)| bottleneck)
    }
}

pub(crate) struct Job {
    id: u64,
    started: Instant,
    waits: AtomicUsize,
    counters: Mutex<Counters>,
}

impl Job {
    pub(crate) fn new() -> Self {
        Self {
            id: unique_id(),
            started: Instant::now(),
            waits: 0.into(),
            counters: Mutex::default(),
        }
    }

    /// Tags the job's pieces in the worker pool, so that a thread waiting for the job can run them.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// Runs `wait`, in which the caller waits for a batch or a chunk, and counts it.
    pub(crate) fn waiting<R>(&self, wait: impl FnOnce() -> R) -> R {
        self.waits.fetch_add(1, Relaxed);
        let result = wait();
        self.waits.fetch_add(1, Relaxed);
        result
    }

    /// The number of waits begun plus the number ended. It is odd during a wait.
    pub(crate) fn waits(&self) -> usize {
        self.waits.load(Relaxed)
    }

    /// Starts the clock of a stage that moves data.
    pub(crate) fn begin(&self, stage: Stage, now: Instant) {
        let busy = &mut lock(&self.counters).busy;
        [stage, Stage::Moving].into_iter().for_each(|stage| busy[stage as usize].begin(now));
    }

    pub(crate) fn end(&self, stage: Stage, now: Instant) {
        let busy = &mut lock(&self.counters).busy;
        [stage, Stage::Moving].into_iter().for_each(|stage| busy[stage as usize].end(now));
    }

    /// Adds busy time that was measured elsewhere.
    pub(crate) fn add_busy_time(&self, stage: Stage, time: Duration) {
        let busy = &mut lock(&self.counters).busy;
        busy[stage as usize].total += time;
        if stage != Stage::Kernel {
            busy[Stage::Moving as usize].total += time;
        }
    }

    /// Adds a step's time, as the device measured it.
    pub(crate) fn add_timed_step(&self, time: Duration) {
        let mut counters = lock(&self.counters);
        counters.busy[Stage::Kernel as usize].total += time;
        counters.steps_are_timed = true;
    }

    /// Notes that the caller has received a batch or a chunk.
    pub(crate) fn note_delivery(&self) {
        let mut counters = lock(&self.counters);
        let now = Instant::now();
        let delivery = (now, counters.busy[Stage::Moving as usize].read(now));
        counters.deliveries.get_or_insert([delivery; 2])[1] = delivery;
    }

    /// How long `stage` has been busy so far.
    pub(crate) fn busy(&self, stage: Stage) -> Duration {
        lock(&self.counters).busy[stage as usize].read(Instant::now())
    }

    pub(crate) fn count(&self, direction: Direction, choice: Choice, tally: Tally) {
        let mut counters = lock(&self.counters);
        counters.read += tally.read;
        counters.moved[direction as usize] += tally.moved;
        counters.delivered[direction as usize][tally.wire as usize] += tally.delivered;
        let route = &mut counters.routes[choice.0 as usize];
        if tally.moved > 0 {
            *route = (route.0 + tally.moved, choice.1);
        }
    }

    /// Reverses `count` for the bytes of a cancelled transfer that never crossed the link.
    pub(crate) fn uncount(&self, direction: Direction, route: Route, tally: Tally) {
        let mut counters = lock(&self.counters);
        counters.read -= tally.read;
        counters.moved[direction as usize] -= tally.moved;
        counters.delivered[direction as usize][tally.wire as usize] -= tally.delivered;
        counters.routes[route as usize].0 -= tally.moved;
    }

    pub(crate) fn report(&self, records: usize, peak_device_bytes: usize) -> Report {
        let now = Instant::now();
        let counters = lock(&self.counters);
        let bytes_by = |route: Route| counters.routes[route as usize].0;
        let route = Route::ALL.into_iter().rev().max_by_key(|&route| bytes_by(route));
        let route = route.unwrap_or(Route::Staged);
        let commonest = |bytes: &[usize; Wire::ALL.len()]| {
            Wire::ALL.into_iter().rev().max_by_key(|&wire| bytes[wire as usize])
        };
        let wire =
            counters.delivered.iter().filter_map(commonest).find(|&wire| wire != Wire::Plain);
        Report {
            records,
            elapsed: now - self.started,
            bytes_read: counters.read,
            bytes_uploaded: counters.moved[Direction::Up as usize],
            bytes_downloaded: counters.moved[Direction::Down as usize],
            bytes_staged: bytes_by(Route::Staged) + bytes_by(Route::Pageable),
            bytes_delivered: counters.delivered.as_flattened().iter().sum(),
            wire: wire.unwrap_or_default(),
            cache_hits: 0,
            peak_pinned_bytes: pinned_usage().peak,
            peak_device_bytes,
            route,
            reason: match counters.routes[route as usize] {
                (0, _) => "there was nothing to move",
                (_, reason) => reason,
            },
            bottleneck: counters.bottleneck(now),
            shuffle_block: None,
        }
    }
}
