//! Uploads while another process keeps every core busy, beside the driver's own call, which is the
//! one that PyTorch, CuPy and JAX make.

use std::io::Read;
use std::process::{Child, Command, Stdio};

use pinflow::Bytes;

use super::data::{self, value};
use super::{Bench, Link, Reference};
use crate::common::Result;

/// A run is this long at least, so that it includes the times when a thread has no core.
const LEAST_RUN: usize = 128 << 20;

pub fn run(bench: &mut Bench, link: Link) -> Result<()> {
    let values = data::pageable(bench.len, value);
    let whole = bench.bytes();
    let _spinner =
        Spinner::start().map_err(|e| pinflow::Error::from(e).context("a busy process"))?;
    for bytes in
        [1 << 20, 4 << 20, 16 << 20, 64 << 20].into_iter().filter(|&n| n < whole).chain([whole])
    {
        let len = bytes / 4;
        let values = &values[..(bytes.max(LEAST_RUN).min(whole) / bytes) * len];
        let mut buffer = bench.gpu.zeros::<f32>(len)?;
        let bound = bench.native.bind(&mut buffer)?;
        let driver = || values.chunks(len).rev().try_for_each(|part| bound.upload(0, part));
        let driver = bench.timer.with_few_runs().time(size_of_val(values), driver)?;
        let ours = bench.timer.time(size_of_val(values), || {
            values.chunks(len).try_for_each(|part| buffer.upload(part).and_then(|_| buffer.wait()))
        })?;
        bench.check("an upload", &mut buffer, |i| value(values.len() - len + i))?;
        let target = if bytes >= 1 << 30 { 3.0 } else { 1.0 };
        let job = format!("Every core busy, {}, up", Bytes(bytes));
        bench.rows.add(&job, ours, Reference::new("driver", driver).at_least(target))?;
        bench.rows.add_link(ours, link.up)?;
    }
    Ok(())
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
