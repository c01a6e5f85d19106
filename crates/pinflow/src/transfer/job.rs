//! The running account of one job: one transfer, or all those of a pipeline or feed.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::{Bottleneck, Direction, Report, Route};
use crate::memory::pinned_usage;
use crate::sync::{lock, unique_id};

/// A part of the data path that can be busy while the others are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Source,
    CpuCopy,
    Upload,
    Kernel,
    Download,
    Sink,
}

impl Stage {
    const ALL: [Self; 6] =
        [Self::Source, Self::CpuCopy, Self::Upload, Self::Kernel, Self::Download, Self::Sink];

    pub(super) fn link(direction: Direction) -> Self {
        match direction {
            Direction::Up => Self::Upload,
            Direction::Down => Self::Download,
        }
    }

    fn as_bottleneck(self) -> Bottleneck {
        match self {
            Self::Source => Bottleneck::Source,
            Self::CpuCopy => Bottleneck::CpuCopy,
            Self::Upload | Self::Download => Bottleneck::Link,
            Self::Kernel => Bottleneck::Kernel,
            Self::Sink => Bottleneck::Sink,
        }
    }
}

/// The time during which at least one of some overlapping activities was going on.
#[derive(Clone, Copy, Default)]
pub(super) struct BusyClock {
    active: usize,
    since: Option<Instant>,
    total: Duration,
}

impl BusyClock {
    pub(super) fn begin(&mut self, now: Instant) {
        self.active += 1;
        self.since.get_or_insert(now);
    }

    pub(super) fn end(&mut self, now: Instant) {
        self.active -= 1;
        if self.active == 0 {
            self.total = self.read(now);
            self.since = None;
        }
    }

    pub(super) fn read(&self, now: Instant) -> Duration {
        self.total + self.since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }
}

/// A route, and why it was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Choice(pub Route, pub &'static str);

#[derive(Default)]
struct Account {
    busy: [BusyClock; Stage::ALL.len()],
    read: usize,
    moved: [usize; 2],
    routes: [(usize, &'static str); Route::ALL.len()],
}

pub(crate) struct Job {
    id: u64,
    started: Instant,
    account: Mutex<Account>,
}

impl Job {
    pub(crate) fn new() -> Self {
        Self { id: unique_id(), started: Instant::now(), account: Mutex::default() }
    }

    /// Names the job's pieces in the worker pool, for whoever waits for it to help with.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(super) fn begin(&self, stage: Stage, now: Instant) {
        lock(&self.account).busy[stage as usize].begin(now);
    }

    pub(super) fn end(&self, stage: Stage, now: Instant) {
        lock(&self.account).busy[stage as usize].end(now);
    }

    /// Adds busy time that was measured elsewhere.
    pub(crate) fn charge(&self, stage: Stage, time: Duration) {
        lock(&self.account).busy[stage as usize].total += time;
    }

    /// How long `stage` has been busy so far.
    pub(crate) fn busy(&self, stage: Stage) -> Duration {
        lock(&self.account).busy[stage as usize].read(Instant::now())
    }

    /// Counts `moved` bytes on the device's side, made from `read` bytes of a source.
    pub(super) fn count(&self, direction: Direction, choice: Choice, moved: usize, read: usize) {
        let mut account = lock(&self.account);
        account.read += read;
        account.moved[direction as usize] += moved;
        let (bytes, reason) = &mut account.routes[choice.0 as usize];
        (*bytes, *reason) = (*bytes + moved, choice.1);
    }

    pub(crate) fn report(&self, records: usize, peak_device_bytes: usize) -> Report {
        let now = Instant::now();
        let account = lock(&self.account);
        let bytes_by = |route: Route| account.routes[route as usize].0;
        let route = Route::ALL.into_iter().rev().max_by_key(|&route| bytes_by(route));
        let route = route.unwrap_or(Route::Staged);
        let busiest = Stage::ALL.into_iter().max_by_key(|&s| account.busy[s as usize].read(now));
        Report {
            records,
            elapsed: now - self.started,
            bytes_read: account.read,
            bytes_uploaded: account.moved[Direction::Up as usize],
            bytes_downloaded: account.moved[Direction::Down as usize],
            bytes_staged: bytes_by(Route::Staged) + bytes_by(Route::Pageable),
            cache_hits: 0,
            peak_pinned_bytes: pinned_usage().peak,
            peak_device_bytes,
            route,
            reason: match account.routes[route as usize] {
                (0, _) => "there was nothing to move",
                (_, reason) => reason,
            },
            bottleneck: busiest.map_or(Bottleneck::Link, Stage::as_bottleneck),
        }
    }
}
