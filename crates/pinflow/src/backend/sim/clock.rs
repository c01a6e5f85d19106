//! The virtual clock.
//!
//! The device has three engines (upload, download, compute), each of which takes work in the order
//! of submission. Work starts when its queue, its waits and its engine allow, and no earlier than
//! the host submitted it. The host itself is infinitely fast.
//!
//! That needs care, since one thread may poll an event while another, starved of CPU, has yet to
//! submit what would have overlapped with it. So when costs are set, time moves only while the host
//! is idle: each thread that uses the device is asleep, or keeps polling without success.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::op::Action;
use super::profile::Config;
use crate::backend::Command;

const LINK_RATE: usize = 25_000_000_000;
const KERNEL_TIME: Duration = Duration::from_micros(10);

/// Longer than a thread sleeps between two polls.
const QUIET: Duration = Duration::from_millis(2);
/// A thread that stays busy this long without a driver call is not working for the device.
const LONGEST_BUSY: Duration = Duration::from_millis(500);
/// More polls than a thread makes between learning something and acting on it.
const IDLE_AFTER_POLLS: usize = 12;

pub(super) struct Clock {
    now: Duration,
    link_rate: usize,
    kernel_time: Duration,
    /// When each engine is next free.
    engines: [Duration; 3],
    pace: Option<Pace>,
}

struct Pace {
    /// The moments to come at which some work ends.
    ends: BTreeSet<Duration>,
    last_activity: Instant,
    threads: HashMap<ThreadId, Caller>,
}

/// A thread that has used the device.
struct Caller {
    /// Its `stat` file, on Linux.
    stat: Option<PathBuf>,
    failed_polls: usize,
}

impl Clock {
    pub fn new(config: &Config) -> Self {
        let paced = config.link_rate.is_some() || config.kernel_time.is_some();
        Self {
            now: Duration::ZERO,
            link_rate: config.link_rate.unwrap_or(LINK_RATE).max(1),
            kernel_time: config.kernel_time.unwrap_or(KERNEL_TIME),
            engines: [Duration::ZERO; 3],
            pace: paced.then(|| Pace {
                ends: BTreeSet::new(),
                last_activity: Instant::now(),
                threads: HashMap::new(),
            }),
        }
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    /// Books an engine for work whose queue is `ready` at that time, and says when it ends.
    pub fn book(&mut self, action: &Action, ready: Duration) -> Duration {
        let link = |bytes: usize| {
            let nanos = (bytes as u128 * 1_000_000_000).div_ceil(self.link_rate as u128);
            Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
        };
        let start = ready.max(self.now);
        let (engine, cost) = match *action {
            Action::Move(Command::Upload { bytes, .. }) => (0, link(bytes)),
            Action::Move(Command::Download { bytes, .. }) => (1, link(bytes)),
            Action::Launch(..) => (2, self.kernel_time),
            _ => return start,
        };
        let end = start.max(self.engines[engine]).saturating_add(cost);
        self.engines[engine] = end;
        if let Some(pace) = &mut self.pace {
            pace.ends.insert(end);
        }
        end
    }

    /// Notes that the host has made a call or learnt something, so that it may have more to do.
    pub fn note_activity(&mut self) {
        if let Some(pace) = &mut self.pace {
            pace.caller();
            pace.last_activity = Instant::now();
            pace.threads.values_mut().for_each(|caller| caller.failed_polls = 0);
        }
    }

    /// Whether the host may see work that ends at `time`. Asking moves an idle host's clock on.
    pub fn allows(&mut self, time: Duration) -> bool {
        let Some(pace) = self.pace.as_mut().filter(|_| time > self.now) else { return true };
        pace.caller().failed_polls += 1;
        if pace.host_is_idle() {
            self.now = self.now.max(pace.ends.pop_first().unwrap_or(time));
            self.note_activity();
        }
        time <= self.now
    }

    /// The host has seen work that ends at `time`.
    pub fn advance_to(&mut self, time: Duration) {
        self.now = self.now.max(time);
        self.note_activity();
    }
}

impl Pace {
    fn caller(&mut self) -> &mut Caller {
        self.threads.entry(thread::current().id()).or_insert_with(|| Caller {
            stat: std::fs::canonicalize("/proc/thread-self/stat").ok(),
            failed_polls: 0,
        })
    }

    fn host_is_idle(&mut self) -> bool {
        let quiet = self.last_activity.elapsed();
        let all_idle = |pace: &Self| pace.threads.values().all(Caller::is_idle);
        // A second look catches a thread that was woken by one which then went to sleep.
        quiet > LONGEST_BUSY || quiet > QUIET && all_idle(self) && all_idle(self)
    }
}

impl Caller {
    fn is_idle(&self) -> bool {
        let state = || {
            let stat = std::fs::read_to_string(self.stat.as_ref()?).ok()?;
            stat.rsplit_once(") ")?.1.chars().next()
        };
        self.failed_polls >= IDLE_AFTER_POLLS || !matches!(state(), Some('R' | 'D'))
    }
}
