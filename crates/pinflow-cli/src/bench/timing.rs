//! The median time of repeated runs, with their CPU time, their first run and their host memory.

use std::time::{Duration, Instant};

use pinflow::{Device, Result};

use super::memory::MemoryWatch;
use crate::common::{interrupt, platform};

/// Untimed runs after the first, in which the tuner and the CPU's clock settle.
const WARM_UP_RUNS: usize = 2;
/// No warm-up run starts once the job has run for this long.
const WARM_UP_TIME: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub bytes: usize,
    /// The median run.
    pub seconds: f64,
    /// The very first run, which allocates and starts what later ones reuse.
    pub first_seconds: f64,
    /// The mean over the timed runs, of all threads together, where the system tells.
    pub cpu_seconds: Option<f64>,
    /// The most that the job added to the process's resident memory, where that was measured.
    pub extra_memory: Option<usize>,
}

impl Timing {
    pub fn gigabytes_per_second(&self) -> f64 {
        self.bytes as f64 / 1e9 / self.seconds
    }
}

/// Times jobs on one device, and measures the host memory that each needs.
#[derive(Clone)]
pub struct Timer {
    pub gpu: Device,
    pub runs: usize,
    least_run: Duration,
}

impl Timer {
    pub fn new(gpu: &Device, runs: usize) -> Self {
        Self { gpu: gpu.clone(), runs, least_run: Duration::ZERO }
    }

    /// Each timed run repeats the job for this long, and gives the mean. It is for jobs of 1 MiB
    /// or more.
    pub fn with_least_run(self, least_run: Duration) -> Self {
        Self { least_run, ..self }
    }

    pub fn with_runs(&self, runs: usize) -> Self {
        Self { runs, ..self.clone() }
    }

    /// For slow jobs.
    pub fn with_few_runs(&self) -> Self {
        self.with_runs(self.runs.min(3))
    }

    /// Times a job that moves `bytes`, and has finished when it returns.
    pub fn time(&self, bytes: usize, job: impl FnMut() -> Result<()>) -> Result<Timing> {
        self.time_then(bytes, job, Ok)
    }

    /// Like `time`, giving each run's result to `after` once the clocks have stopped.
    pub fn time_then<T>(
        &self,
        bytes: usize,
        job: impl FnMut() -> Result<T>,
        after: impl FnMut(T) -> Result<()>,
    ) -> Result<Timing> {
        measure(Some(self.watch_memory()), self.runs, self.least_run, bytes, job, after)
    }

    /// Like `time`, for a job whose set-up already ran under `watch`.
    pub fn time_watched(
        &self,
        watch: MemoryWatch,
        bytes: usize,
        job: impl FnMut() -> Result<()>,
    ) -> Result<Timing> {
        measure(Some(watch), self.runs, self.least_run, bytes, job, Ok)
    }

    /// Times a single run, with no warm-up.
    pub fn time_once(&self, bytes: usize, job: impl FnOnce() -> Result<()>) -> Result<Timing> {
        interrupt::check()?;
        let watch = self.watch_memory();
        let cpu_before = platform::cpu_time();
        let start = Instant::now();
        job()?;
        let seconds = start.elapsed().as_secs_f64();
        let cpu_seconds = cpu_time_since(cpu_before);
        let extra_memory = watch.stop().growth();
        Ok(Timing { bytes, seconds, first_seconds: seconds, cpu_seconds, extra_memory })
    }

    /// Empties the device's pools first, so that the job allocates all that it uses.
    pub fn watch_memory(&self) -> MemoryWatch {
        self.gpu.trim();
        MemoryWatch::start()
    }
}

/// Times a job, and leaves out its memory.
pub fn repeat(runs: usize, bytes: usize, job: impl FnMut() -> Result<()>) -> Result<Timing> {
    measure(None, runs, Duration::ZERO, bytes, job, Ok)
}

fn cpu_time_since(before: Option<f64>) -> Option<f64> {
    before.and_then(|before| Some(platform::cpu_time()? - before))
}

fn measure<T>(
    watch: Option<MemoryWatch>,
    runs: usize,
    least_run: Duration,
    bytes: usize,
    mut job: impl FnMut() -> Result<T>,
    mut after: impl FnMut(T) -> Result<()>,
) -> Result<Timing> {
    // Reading the CPU clock visits every thread, which would disturb a short job. So such jobs are
    // charged all together, and their `after` must cost next to nothing.
    let is_short = bytes < 1 << 20;
    let mut run = |least: Duration| {
        interrupt::check()?;
        let cpu_before = (!is_short).then(platform::cpu_time).flatten();
        let start = Instant::now();
        let mut result = job()?;
        let mut jobs = 1.0;
        while start.elapsed() < least {
            result = job()?;
            jobs += 1.0;
        }
        let seconds = start.elapsed().as_secs_f64() / jobs;
        let cpu = cpu_time_since(cpu_before).map(|seconds| seconds / jobs);
        after(result).map(|()| (seconds, cpu))
    };
    let start = Instant::now();
    let first_seconds = run(Duration::ZERO)?.0;
    (0..WARM_UP_RUNS.min(runs - 1))
        .take_while(|_| start.elapsed() < WARM_UP_TIME)
        .try_for_each(|_| run(Duration::ZERO).map(drop))?;
    // The sampling thread would add to the timed runs' CPU time.
    let peak = watch.map(MemoryWatch::stop);

    let before = platform::cpu_time();
    let mut times = (0..runs).map(|_| run(least_run)).collect::<Result<Vec<_>>>()?;
    let together = cpu_time_since(before);
    let cpu_seconds = if is_short { together } else { times.iter().map(|run| run.1).sum() };
    times.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(Timing {
        bytes,
        seconds: times[runs / 2].0,
        first_seconds,
        cpu_seconds: cpu_seconds.map(|seconds| seconds / runs as f64),
        extra_memory: peak.and_then(|peak| peak.growth()),
    })
}
