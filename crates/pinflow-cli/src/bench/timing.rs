//! Medians of repeated runs, with the first run and the CPU time kept apart.

use std::time::Instant;

use pinflow::Result;

use crate::common::{interrupt, platform};

/// Untimed runs after the first, in which the tuner and the CPU's clock settle.
const WARM_UP: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub bytes: usize,
    /// The median run.
    pub seconds: f64,
    /// The very first run, which allocates and starts what later ones reuse.
    pub first_seconds: f64,
    /// The mean over the timed runs, of all threads together, where the system tells.
    pub cpu_seconds: Option<f64>,
    /// How much the process's peak resident memory grew, where that was measured.
    pub extra_memory: Option<usize>,
}

impl Timing {
    pub fn gigabytes_per_second(&self) -> f64 {
        self.bytes as f64 / 1e9 / self.seconds
    }
}

pub fn repeat(runs: usize, bytes: usize, job: impl FnMut() -> Result<()>) -> Result<Timing> {
    repeat_then(runs, bytes, job, Ok)
}

/// Like `repeat`, giving each run's result to `after` once the clocks have stopped.
pub fn repeat_then<T>(
    runs: usize,
    bytes: usize,
    mut job: impl FnMut() -> Result<T>,
    mut after: impl FnMut(T) -> Result<()>,
) -> Result<Timing> {
    // Reading the CPU clock visits every thread, which would disturb a short job. So such jobs are
    // charged all together, and their `after` must cost next to nothing.
    let is_short = bytes < 1 << 20;
    let mut once = || {
        interrupt::check()?;
        let cpu_time = || (!is_short).then(platform::cpu_time).flatten();
        let (cpu, start) = (cpu_time(), Instant::now());
        let result = job()?;
        let seconds = start.elapsed().as_secs_f64();
        let cpu = cpu_time().zip(cpu).map(|(after, before)| after - before);
        after(result).map(|()| (seconds, cpu))
    };
    let first_seconds = once()?.0;
    (0..WARM_UP.min(runs - 1)).try_for_each(|_| once().map(drop))?;
    let before = platform::cpu_time();
    let mut times = (0..runs).map(|_| once()).collect::<Result<Vec<_>>>()?;
    let together = platform::cpu_time().zip(before).map(|(after, before)| after - before);
    let cpu_seconds = if is_short { together } else { times.iter().map(|run| run.1).sum() };
    let cpu_seconds = cpu_seconds.map(|seconds| seconds / runs as f64);
    times.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(Timing { bytes, seconds: times[runs / 2].0, first_seconds, cpu_seconds, extra_memory: None })
}

/// Watches the peak of resident memory from now on, on Linux.
pub struct MemoryWatch(Option<usize>);

impl MemoryWatch {
    pub fn start() -> Self {
        Self(platform::restart_peak_resident())
    }

    pub fn growth(&self) -> Option<usize> {
        Some(platform::peak_resident()?.saturating_sub(self.0?))
    }
}
