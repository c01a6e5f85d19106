//! Uploads while another process keeps every core busy, beside the driver's own call, which is the
//! one that PyTorch, CuPy and JAX make.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use pinflow::Bytes;

use super::data::{self, value};
use super::{Bench, Link, Reference, Timer, Timing, feed};
use crate::common::Result;

/// A run of a full-size job lasts this long, so that it includes times when a thread has no core.
const LEAST_RUN: Duration = Duration::from_millis(300);
const FULL_SIZE: usize = 1 << 30;

pub fn run(bench: &mut Bench, link: Link) -> Result<()> {
    let values = data::pageable(bench.len, value);
    let whole = bench.bytes();
    let least_run = LEAST_RUN.mul_f64(whole.min(FULL_SIZE) as f64 / FULL_SIZE as f64);
    let timer = bench.timer.with_few_runs().with_least_run(least_run);
    let _spinner =
        Spinner::start().map_err(|e| pinflow::Error::from(e).context("a busy process"))?;
    let parts = [1 << 20, 4 << 20, 16 << 20, 64 << 20].into_iter().filter(|&bytes| bytes < whole);
    for bytes in parts.chain([whole]) {
        let len = bytes / 4;
        let driver = time_driver(bench, &timer, &values, len)?;
        let mut buffer = bench.gpu.zeros::<f32>(len)?;
        let mut start = 0;
        let ours = timer.time(bytes, || {
            start = next_part(start, len, &values);
            buffer.upload(&values[start..][..len]).and_then(|_| buffer.wait())
        })?;
        bench.check("an upload", &mut buffer, |i| value(start + i))?;
        let driver =
            Reference::new("driver", driver).at_least(if bytes >= FULL_SIZE { 3.0 } else { 1.0 });
        bench.rows.add(&format!("Every core busy, {}, up", Bytes(bytes)), ours, driver)?;
        bench.rows.add_link(ours, link.up)?;
    }
    let driver = time_driver(bench, &timer, &values, feed::FRAMES.record)?;
    let ours = feed::time_epochs(bench, &timer, feed::FRAMES, &values)?;
    let driver = Reference::new("driver", driver).at_least(1.0);
    bench.rows.add("Every core busy, a feed of 4.8 MB frames", ours, driver)?;
    bench.rows.add_link(ours, link.up)
}

/// Times the driver's copies of `len` elements.
fn time_driver(bench: &Bench, timer: &Timer, values: &[f32], len: usize) -> Result<Timing> {
    let mut buffer = bench.gpu.zeros::<f32>(len)?;
    let bound = bench.native.bind(&mut buffer)?;
    let mut start = 0;
    Ok(timer.time(4 * len, || {
        start = next_part(start, len, values);
        bound.upload(0, &values[start..][..len])
    })?)
}

/// Where the part after the one at `start` begins. Going round `values` keeps it out of the cache.
fn next_part(start: usize, len: usize, values: &[f32]) -> usize {
    if start + 2 * len <= values.len() { start + len } else { 0 }
}

/// This program again, in [`spin`].
struct Spinner(Child);

impl Spinner {
    fn start() -> std::io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["bench", "--spin"]).stdin(Stdio::piped()).stdout(Stdio::null());
        command.spawn().map(Self)
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        // Waiting closes its input first.
        drop(self.0.wait());
    }
}

/// Keeps every core busy until the standard input closes, as it does however the parent ends.
pub fn spin() -> ! {
    for _ in 0..super::cores() {
        // With no pause instruction, which would let a virtual machine's host take the core away.
        std::thread::spawn(|| while std::hint::black_box(true) {});
    }
    drop(std::io::stdin().read(&mut [0]));
    std::process::exit(0)
}
