//! Records what a device and the threads that serve it did, and when.
//!
//! While nothing is being recorded, a hook is one load of a flag. A recording holds a bounded
//! number of spans and counts those that it leaves out. It never fails or holds up the work.

mod clock;
mod json;

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use clock::DeviceClock;

use crate::backend::{Event, QueueHandle};
use crate::sync::{Backoff, lock, unique_id};
use crate::{Error, Result};

/// About 30 MB in memory, and 60 MB of JSON, which Perfetto still opens in a browser.
const MOST_SPANS: usize = 500_000;
/// Spans whose work the device has not finished. Each holds two of the driver's events.
const MOST_UNFINISHED: usize = 8192;
/// How long the start and the end of a recording wait for the device.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// What was going on during a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Activity {
    Produce,
    Read,
    Fill,
    Step,
    Drain,
    Upload,
    Kernel,
    Download,
}

/// Where a span is drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Track {
    Thread(u64),
    Queue(Activity, u64),
}

#[derive(Clone, Copy, Debug)]
struct Span {
    track: Track,
    activity: Activity,
    start: Instant,
    end: Instant,
    bytes: usize,
}

/// What a recording holds.
pub(crate) struct Timeline {
    started: Instant,
    spans: Vec<Span>,
    thread_names: HashMap<u64, Option<String>>,
    limit: usize,
    /// How many spans were dropped for lack of room or of timestamps.
    pub left_out: usize,
}

impl Timeline {
    fn new(limit: usize) -> Self {
        let thread_names = HashMap::new();
        Self { started: Instant::now(), spans: Vec::new(), thread_names, limit, left_out: 0 }
    }

    fn add(&mut self, span: Span) -> bool {
        let room = self.spans.len() < self.limit;
        if room {
            self.spans.push(span);
        }
        self.left_out += usize::from(!room);
        room
    }
}

/// The start of a span of work in a queue.
pub(crate) struct OpenSpan {
    /// Just before the stamp was enqueued.
    enqueued: Instant,
    start: Option<Arc<Event>>,
}

impl OpenSpan {
    fn begin(queue: &QueueHandle) -> Self {
        Self { enqueued: Instant::now(), start: queue.stamp() }
    }
}

struct Unfinished {
    enqueued: Instant,
    stamps: [Arc<Event>; 2],
    bytes: usize,
}

/// The spans that still wait for the device's timestamps, oldest first on each track.
#[derive(Default)]
struct Backlog {
    clock: DeviceClock,
    tracks: HashMap<(Activity, u64), VecDeque<Unfinished>>,
}

impl Backlog {
    fn len(&self) -> usize {
        self.tracks.values().map(VecDeque::len).sum()
    }
}

/// One device's recorder. Lock `backlog` before `timeline`, and call no driver while `timeline` is locked.
#[derive(Default)]
pub(crate) struct Tracer {
    on: AtomicBool,
    backlog: Mutex<Option<Backlog>>,
    timeline: Mutex<Option<Timeline>>,
}

impl Tracer {
    /// Starts to record. `idle` is an empty queue, whose timestamps align the two clocks.
    pub(crate) fn start(&self, idle: &QueueHandle) -> Result<()> {
        let mut backlog = lock(&self.backlog);
        if backlog.is_some() {
            return Err(Error::invalid("the device is being traced already: end that trace first"));
        }
        let clock = &mut backlog.insert(Backlog::default()).clock;
        // Several, because the first stamps are delayed while the driver allocates and starts threads.
        for _ in 0..4 {
            if let OpenSpan { enqueued, start: Some(stamp) } = OpenSpan::begin(idle)
                && wait_until(|| stamp.poll().unwrap_or(true))
            {
                clock.place(enqueued, [&stamp, &stamp]);
            }
        }
        *lock(&self.timeline) = Some(Timeline::new(MOST_SPANS));
        self.on.store(true, Relaxed);
        Ok(())
    }

    /// Ends the recording. If the timeline is `wanted`, it first waits briefly for unfinished work.
    pub(crate) fn stop(&self, wanted: bool) -> Option<Timeline> {
        self.on.store(false, Relaxed);
        wait_until(|| !wanted || lock(&self.backlog).as_mut().is_none_or(|b| self.collect(b) == 0));
        let mut backlog = lock(&self.backlog);
        let unfinished = backlog.take()?.len();
        let mut timeline = lock(&self.timeline).take()?;
        timeline.left_out += unfinished;
        Some(timeline)
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.on.load(Relaxed)
    }

    /// The time, if anything is being recorded.
    #[inline]
    pub(crate) fn now(&self) -> Option<Instant> {
        self.is_on().then(Instant::now)
    }

    /// Records what this thread has been doing since `start`.
    #[inline]
    pub(crate) fn on_host(&self, start: Option<Instant>, activity: Activity, bytes: usize) {
        if let Some(start) = start {
            self.add_host_span(start, activity, bytes);
        }
    }

    /// Stamps the start of what is enqueued next, if anything is being recorded.
    #[inline]
    pub(crate) fn begin_span(&self, queue: &QueueHandle) -> Option<OpenSpan> {
        self.is_on().then(|| OpenSpan::begin(queue))
    }

    /// Records what has been put into `queue` since `span` began.
    #[inline]
    pub(crate) fn on_device(
        &self,
        span: Option<OpenSpan>,
        queue: &QueueHandle,
        activity: Activity,
        bytes: usize,
    ) {
        if let Some(span) = span.filter(|_| !queue.is_forked()) {
            self.add_device_span(span, queue, activity, bytes);
        }
    }

    #[cold]
    fn add_host_span(&self, start: Instant, activity: Activity, bytes: usize) {
        thread_local!(static THREAD: u64 = unique_id());
        let id = THREAD.with(|id| *id);
        let span = Span { track: Track::Thread(id), activity, start, end: Instant::now(), bytes };
        if let Some(timeline) = &mut *lock(&self.timeline)
            && timeline.add(span)
        {
            let name = || thread::current().name().map(Into::into);
            timeline.thread_names.entry(id).or_insert_with(name);
        }
    }

    #[cold]
    fn add_device_span(
        &self,
        span: OpenSpan,
        queue: &QueueHandle,
        activity: Activity,
        bytes: usize,
    ) {
        let stamps = span.start.zip(queue.stamp()).map(<[_; 2]>::from);
        let mut backlog = lock(&self.backlog);
        let Some(backlog) = &mut *backlog else { return };
        let room = self.collect(backlog) < MOST_UNFINISHED;
        match stamps.filter(|_| room) {
            Some(stamps) => {
                let track = backlog.tracks.entry((activity, queue.id())).or_default();
                track.push_back(Unfinished { enqueued: span.enqueued, stamps, bytes });
            }
            None => self.leave_out(),
        }
    }

    /// Moves finished work to the timeline, and tells how much is left.
    fn collect(&self, backlog: &mut Backlog) -> usize {
        let Backlog { clock, tracks } = backlog;
        let is_over = |work: &mut Unfinished| work.stamps[1].poll().unwrap_or(true);
        tracks.retain(|&(activity, queue), track| {
            while let Some(Unfinished { enqueued, stamps, bytes }) = track.pop_front_if(is_over) {
                let Some([start, end]) = clock.place(enqueued, stamps.each_ref()) else {
                    self.leave_out();
                    continue;
                };
                let track = Track::Queue(activity, queue);
                if let Some(timeline) = &mut *lock(&self.timeline) {
                    timeline.add(Span { track, activity, start, end, bytes });
                }
            }
            !track.is_empty()
        });
        backlog.len()
    }

    fn leave_out(&self) {
        lock(&self.timeline).iter_mut().for_each(|timeline| timeline.left_out += 1);
    }
}

/// Polls `done`, and tells whether it became true within [`LONGEST_WAIT`].
fn wait_until(mut done: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + LONGEST_WAIT;
    let backoff = Backoff::new();
    while !done() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(backoff.nap());
    }
    true
}
