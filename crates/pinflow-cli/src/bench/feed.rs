//! Feeds from pageable memory in random order. Rates are of the bytes delivered in batches.
//!
//! Each job is timed with a step that only waits for its batch, and then run once more to check
//! every batch.

use std::ops::Range;
use std::time::Instant;

use pinflow::{Array, Device, Feed, FeedBuilder, Grid, KernelSource, Order, Queue, Route, View};
use pinflow::{Fill, Hints, Layout, Source};

use super::data::{self, value};
use super::rows::Reference;
use super::timing::repeat;
use super::{Bench, Link, Timer, Timing};
use crate::common::Result;

/// A projection of 1248 x 960.
pub const FRAMES: Shape = Shape { name: "4.8 MB frames", record: 1248 * 960, batch: 1 };
const ROWS: Shape = Shape { name: "4 KiB rows", record: 1024, batch: 16_384 };
const FEW_ROWS: Shape = Shape { name: "4 KiB rows, 256 a batch", record: 1024, batch: 256 };
const SHORT_ROWS: Shape = Shape { name: "512 B rows, 1,024 a batch", record: 128, batch: 1024 };
/// The epochs of one run through a warm cache.
const CACHED_EPOCHS: usize = 4;

#[derive(Clone, Copy)]
pub struct Shape {
    name: &'static str,
    /// The elements of a record.
    pub record: usize,
    /// The records of a batch.
    batch: usize,
}

impl Shape {
    /// As many whole records as `values` has.
    fn whole(self, values: &[f32]) -> &[f32] {
        &values[..values.len() / self.record * self.record]
    }

    fn feed<'a>(self, gpu: &Device, values: &'a [f32]) -> pinflow::Result<FeedBuilder<'a>> {
        let records = View::new(values).shaped(&[values.len() / self.record, self.record])?;
        Ok(gpu.feed(Unshared(records)).batch_size(self.batch).order(Order::shuffled(0)))
    }
}

/// Memory that nothing but the feed uses meanwhile, so that the feed may choose to register it.
struct Unshared<'a>(View<'a>);

impl Source for Unshared<'_> {
    fn layout(&self) -> Layout {
        self.0.layout()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> pinflow::Result<()> {
        self.0.fill_range(range, out)
    }

    fn hints(&self) -> Hints {
        self.0.hints()
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        self.0.memory(first)
    }

    fn owns_memory(&self) -> bool {
        true
    }
}

pub fn run(bench: &mut Bench, link: Link) -> Result<()> {
    let values = data::pageable(bench.len, value);
    let timer = bench.timer.clone();
    let queue = bench.gpu.queue()?;
    for (shape, target) in [(FRAMES, 0.92), (ROWS, 0.85), (FEW_ROWS, 0.65), (SHORT_ROWS, 0.35)] {
        let timing = time_epochs(bench, &timer, shape, &values)?;
        bench.rows.add(&format!("Feed, {}", shape.name), timing, link.up.at_least(target))?;
    }
    for (shape, link) in [(FRAMES, link.up.at_least(1.6)), (ROWS, link.up)] {
        let timing = cached(bench, &queue, shape, shape.whole(&values))?;
        bench.rows.add(&format!("Feed, {}, half cached", shape.name), timing, link)?;
    }
    [2, 10]
        .into_iter()
        .try_for_each(|times| paced_by_step(bench, &queue, FRAMES.whole(&values), times))
}

/// Times shuffled epochs of the whole records in `values`, and then checks one.
pub fn time_epochs(
    bench: &mut Bench,
    timer: &Timer,
    shape: Shape,
    values: &[f32],
) -> Result<Timing> {
    let values = shape.whole(values);
    let queue = timer.gpu.queue()?;
    let job = || shape.feed(&timer.gpu, values)?.run(|mut feed| consume(&queue, &mut feed));
    let timing = timer.time(size_of_val(values), job)?;
    shape.feed(&timer.gpu, values)?.run(|mut feed| check(bench, &mut feed))?;
    Ok(timing)
}

/// The first run fills the cache.
fn cached(bench: &mut Bench, queue: &Queue, shape: Shape, values: &[f32]) -> Result<Timing> {
    let bytes = size_of_val(values);
    let watch = bench.timer.watch_memory();
    Ok(shape.feed(&bench.gpu, values)?.cache(bytes / 2).run(|mut feed| {
        let mut seed = 0;
        let timing = bench.timer.time_watched(watch, CACHED_EPOCHS * bytes, || {
            seed += 1;
            feed.restart(Order::shuffled(seed).epochs(CACHED_EPOCHS))?;
            consume(queue, &mut feed)
        })?;
        feed.restart(Order::shuffled(0))?;
        check(bench, &mut feed).map(|()| timing)
    })?)
}

/// Feeds a step that takes about `times` as long as its frame's upload, beside the same steps on a
/// frame that is on the device. Their ratio is the share of the time that the device is busy.
#[allow(unsafe_code)]
fn paced_by_step(bench: &mut Bench, queue: &Queue, values: &[f32], times: u32) -> Result<()> {
    let gpu = bench.gpu.clone();
    let kernel = gpu.kernel(&compute())?;
    let mut sums = gpu.zeros::<f32>(FRAMES.record)?;
    let mut step = |frame: &Array, rounds: u32| {
        // SAFETY: the arguments match the kernel's, and both arrays have `len` elements.
        queue.submit((frame.read(), sums.write()), |stream, (x, y)| unsafe {
            let args = [x.into(), y.into(), (y.len() as u32).into(), rounds.into()];
            stream.launch(&kernel, Grid::linear(y.len()), &args)
        })
    };
    let frames = values.len() / FRAMES.record;
    let bytes = size_of_val(values);
    let feed = || FRAMES.feed(&gpu, values);
    let crossing = repeat(1, bytes, || feed()?.run(|mut feed| consume(queue, &mut feed)))?.seconds;
    let resident = gpu.upload(&values[..FRAMES.record])?;
    let mut alone =
        |rounds| (0..frames).try_for_each(|_| step(&resident, rounds)).and(queue.wait());
    alone(1)?;
    let mut rounds = 1;
    loop {
        let start = Instant::now();
        alone(rounds)?;
        let short_by = f64::from(times) * crossing / start.elapsed().as_secs_f64();
        if short_by < 1.2 {
            break;
        }
        rounds = (f64::from(rounds) * short_by).ceil() as u32;
    }
    let alone = bench.timer.time(bytes, || alone(rounds))?;
    let fed = bench.timer.time(bytes, || {
        feed()?.run(|mut feed| feed.try_for_each(|frame| step(&*frame?, rounds)))?;
        queue.wait()
    })?;
    let alone = Reference::new("step", alone).at_least(0.95).within_cpu(0.2);
    bench.rows.add(&format!("Feed, a step {times} times as long as its upload"), fed, alone)
}

pub fn compute() -> KernelSource {
    let source = pinflow::portable_kernel("compute", include_str!("kernels/compute.cu"));
    source.ptx(include_str!("kernels/compute.ptx")).host(|args| {
        let (x, y) = (args.input::<f32>(0)?, args.output::<f32>(1)?);
        for _ in 0..args.value::<u32>(3)? {
            y.iter_mut().zip(x).for_each(|(y, x)| *y = *y * 0.5 + x);
        }
        Ok(())
    })
}

/// The automatic route beside each forced one. The times include registering and unregistering.
pub fn routes(bench: &mut Bench, link: Link) -> Result<()> {
    let values = data::pageable(bench.len, value);
    let values = FRAMES.whole(&values);
    let few = Device::builder().threads(2).open(&bench.gpu.info().id())?;
    for (gpu, threads) in [(few, "2 threads"), (bench.gpu.clone(), "all threads")] {
        let queue = gpu.queue()?;
        let timer = Timer::new(&gpu, bench.timer.runs);
        for (uses, label) in [(1, "1 use"), (20, "20 uses")] {
            let mut time = |route: Option<Route>| {
                let feed = || {
                    let feed = FRAMES.feed(&gpu, values)?;
                    Ok::<_, pinflow::Error>(route.into_iter().fold(feed, FeedBuilder::route))
                };
                let mut taken = Route::Staged;
                let job = || {
                    feed()?.order(Order::shuffled(0).epochs(uses)).run(|mut feed| {
                        consume(&queue, &mut feed).map(|()| taken = feed.report().route)
                    })
                };
                let bytes = uses * size_of_val(values);
                // A run of many epochs is long enough to need no median.
                let timing =
                    if uses == 1 { timer.time(bytes, job) } else { timer.time_once(bytes, job) }?;
                feed()?.run(|mut feed| check(bench, &mut feed))?;
                let how = if route.is_some() { "forced" } else { "automatic" };
                Ok::<_, pinflow::Error>((format!("{threads}, {label}, {how}: {taken}"), timing))
            };
            let forced = [time(Some(Route::Staged))?, time(Some(Route::Registered))?];
            let (job, automatic) = time(None)?;
            forced.iter().try_for_each(|(job, timing)| bench.rows.add(job, *timing, link.up))?;
            let [a, b] = forced.map(|(_, timing)| timing);
            let best = Reference::new("best", if a.seconds < b.seconds { a } else { b });
            bench.rows.add(&job, automatic, best.at_least(0.9))?;
            bench.rows.add_link(automatic, link.up)?;
        }
    }
    Ok(())
}

/// Returns when every batch has arrived.
fn consume(queue: &Queue, feed: &mut Feed) -> pinflow::Result<()> {
    feed.try_for_each(|batch| queue.submit(batch?.read(), |_, _| Ok(())))?;
    queue.wait()
}

fn check(bench: &mut Bench, feed: &mut Feed) -> pinflow::Result<()> {
    let arrived = &mut bench.pinned[1];
    let mut order = Vec::new();
    let mut record = 0;
    for batch in feed {
        let batch = batch?;
        record = batch.layout().record().len();
        batch.download(&mut arrived[order.len() * record..][..batch.len()])?;
        order.extend_from_slice(batch.indices());
    }
    let expected = |i: usize| value(order[i / record] * record + i % record);
    data::check("the feed", &arrived[..order.len() * record], expected)
}
