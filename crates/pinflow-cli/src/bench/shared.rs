//! The device overwrites a shared array and the CPU reads it, while an unrelated kernel runs.
//!
//! A loop's rate is the array's size over the time of one iteration.

use std::cell::RefCell;
use std::time::Instant;

use pinflow::{Array, Bytes, Error, ErrorKind, Grid, Kernel, Placement, Queue};

use super::data::{self, value};
use super::timing::repeat;
use super::{Bench, Link};
use crate::common::{Result, console};

/// The elements of the unrelated kernel: enough to occupy a large GPU.
const UNRELATED: usize = 1 << 20;
/// How many times as long as a download that kernel takes.
const LONGER: f64 = 1.5;

pub fn run(bench: &mut Bench, link: Link) -> Result<()> {
    let gpu = bench.gpu.clone();
    let timer = bench.timer.clone();
    let len = bench.len;
    let bytes = bench.bytes();
    let queue = gpu.queue()?;
    let mut plain = gpu.buffer::<f32>(len)?;
    let x = gpu.upload(&bench.pinned[0])?;
    let mut a = gpu.zeros::<f32>(len)?;
    let b = RefCell::new(gpu.shared_builder().avoid(Placement::Managed).zeros::<f32>(len)?);
    let placement = b.borrow().placement();
    console::say(format!("  {} in {placement}: {}", Bytes(bytes), b.borrow().reason()));

    // Both copies follow a download, in which the GPU's cores have gone idle.
    let own = || queue.copy(&x, &mut plain).and_then(|()| poll(&queue));
    let own = timer.time_then(bytes, own, |()| x.download(&mut bench.pinned[1]).map(drop))?;
    let own = bench.rows.reference("copy", "Copy between two device arrays", own)?;
    let copy = || b.borrow_mut().copy_from(&queue, &x).and_then(|()| poll(&queue));
    let read = || b.borrow_mut().host().map(drop);
    let into = timer.time_then(bytes, copy, |()| read())?;
    bench.rows.add("Copy into a shared array that the CPU has read", into, own.at_least(0.95))?;
    copy()?;
    let down = timer.time_then(bytes, read, |()| copy())?;
    if placement == Placement::Mirrored {
        bench.rows.add("Download for the CPU to read", down, link.down.at_least(0.95))?;
    }
    let mut b = b.into_inner();
    data::check("the shared array", b.host()?, value)?;

    let compute = Compute { queue: &queue, kernel: gpu.kernel(&super::feed::compute())? };
    let mut other = gpu.zeros::<f32>(UNRELATED)?;
    let host = &mut bench.pinned[1];
    let download = repeat(1, bytes, || x.download(&mut *host).map(drop))?;
    let rounds = compute.rounds_in(LONGER * download.seconds, &x, &mut other)?;
    let mut iterate = |hand_over: &mut dyn FnMut(&Array) -> pinflow::Result<()>| {
        compute.run(&x, &mut a, 1)?;
        hand_over(&a)?;
        compute.run(&x, &mut other, rounds)
    };

    let job = || iterate(&mut |a| queue.copy(a, &mut plain)).and_then(|()| queue.wait());
    let alone = timer.time(bytes, job)?;
    let alone = bench.rows.reference("alone", "Loop: kernel, copy, longer kernel", alone)?;

    let blocking = timer.time(bytes, || {
        iterate(&mut |a| {
            bench.native.bind(&mut plain)?.upload(0, host)?;
            queue.copy(a, &mut plain)?;
            bench.native.bind(&mut plain)?.download(host)
        })?;
        queue.wait()
    })?;
    bench.rows.add("Loop, with a blocking copy each way", blocking, alone)?;

    let before = gpu.traffic();
    let mut iterations = 0;
    let shared = timer.time(bytes, || {
        iterations += 1;
        iterate(&mut |a| b.copy_from(&queue, a).and_then(|()| b.prefetch_to_host(..)))?;
        b.host().and_then(|_| queue.wait())
    })?;
    let after = gpu.traffic();
    let moved = [
        after.bytes_uploaded - before.bytes_uploaded,
        after.bytes_downloaded - before.bytes_downloaded,
    ];
    let [up, down] = moved.map(|bytes| Bytes(bytes / iterations));
    if moved != [0, if placement == Placement::Mirrored { iterations * bytes } else { 0 }] {
        let message = format!("the shared array moved {up} up and {down} down in an iteration");
        return Err(Error::new(ErrorKind::Driver, message).into());
    }
    let result = b.host()?;
    bench.check("the loop", &mut a, |at| result[at])?;
    bench.rows.add(&format!("Loop, shared: {up} up, {down} down"), shared, alone.at_least(0.97))
}

/// Waits without sleeping, since one sleep would add a tenth to a copy on the device.
fn poll(queue: &Queue) -> pinflow::Result<()> {
    let end = queue.record()?;
    while !end.is_done()? {
        std::thread::yield_now();
    }
    Ok(())
}

struct Compute<'a> {
    queue: &'a Queue,
    kernel: Kernel,
}

impl Compute<'_> {
    /// `x` is at least as long as `y`.
    #[allow(unsafe_code)]
    fn run(&self, x: &Array, y: &mut Array, rounds: u32) -> pinflow::Result<()> {
        let len = y.len().min(u32::MAX as usize);
        // SAFETY: the arguments match the kernel's, and both arrays have `len` elements.
        self.queue.submit((x.read(), y.write()), |stream, (x, y)| unsafe {
            let args = [x.into(), y.into(), (len as u32).into(), rounds.into()];
            stream.launch(&self.kernel, Grid::linear(len), &args)
        })
    }

    /// How many rounds take about `seconds`.
    fn rounds_in(&self, seconds: f64, x: &Array, y: &mut Array) -> pinflow::Result<u32> {
        (0..5).try_fold(4, |rounds: u32, _| {
            let start = Instant::now();
            self.run(x, y, rounds).and_then(|()| self.queue.wait())?;
            Ok((f64::from(rounds) * seconds / start.elapsed().as_secs_f64()).ceil() as u32)
        })
    }
}
