//! Whole arrays, up and down, from each kind of host memory.

use pinflow::{DType, Device, Layout, View};

use super::data::{self, value};
use super::{Bench, Link, Reference, Timer};
use crate::common::Result;

/// The elements in a 2 KiB row of the strided view, which takes every other such row.
const ROW: usize = 512;
/// The elements in the staging buffer of the one-thread baseline: two halves of 4 MiB.
const ONE_THREAD_STAGING: usize = 2 << 20;

pub fn run(bench: &mut Bench, link: Link) -> Result<()> {
    let values = data::pageable(bench.len, value);
    let mut existing = data::pageable(bench.len, |_| -1.0);
    let with_targets =
        |link: Reference| link.at_least(0.93).within_cpu(0.18).within_memory(96 << 20);
    let links = [link.up, link.down].map(with_targets);
    pageable(bench, &bench.gpu.clone(), ", pinflow", &values, &mut existing, links)?;
    baselines(bench, &values, &mut existing, link)?;
    drop(existing);
    pinned(bench, link)?;
    new_vector(bench, &values, link)?;
    drop(values);

    let twice = data::pageable(2 * bench.len, value);
    let rows = Layout::new(DType::F32, &[bench.len / ROW, ROW])?;
    let view = View::strided(bytemuck::cast_slice(&twice), rows, 0, &[8 * ROW as isize, 4])?;
    let strided = |i| value(i / ROW * 2 * ROW + i % ROW);
    bench.upload("Strided view (rows of 2 KiB), up", view, strided, link.up.at_least(0.7))?;
    drop(twice);

    let doubles = data::pageable(bench.len, |i| f64::from(value(i)));
    bench.upload("f64 to f32, up", &doubles, value, link.up.at_least(0.55)).map(drop)
}

pub fn with_few_threads(bench: &mut Bench, link: Link) -> Result<()> {
    let values = data::pageable(bench.len, value);
    let mut existing = data::pageable(bench.len, |_| -1.0);
    for threads in [2, 4, 8] {
        let gpu = Device::builder().threads(threads).open(&bench.gpu.info().id())?;
        let suffix = format!(", {threads} threads");
        let up = if threads == 4 { link.up.at_least(0.6) } else { link.up };
        pageable(bench, &gpu, &suffix, &values, &mut existing, [up, link.down])?;
    }
    Ok(())
}

/// Up and back on `gpu`.
fn pageable(
    bench: &mut Bench,
    gpu: &Device,
    suffix: &str,
    values: &[f32],
    existing: &mut [f32],
    [link_up, link_down]: [Reference; 2],
) -> Result<()> {
    let timer = Timer::new(gpu, bench.timer.runs);
    let mut buffer = gpu.zeros::<f32>(bench.len)?;
    buffer.wait()?;
    data::fill(existing, |_| -1.0);
    let up = timer.time(bench.bytes(), || buffer.upload(values).and_then(|_| buffer.wait()))?;
    let down = timer.time(bench.bytes(), || buffer.download(&mut *existing).map(drop))?;
    data::check("the pageable round trip", existing, value)?;
    bench.rows.add(&format!("Pageable, up{suffix}"), up, link_up)?;
    bench.rows.add(&format!("Pageable, down{suffix}"), down, link_down)
}

fn baselines(bench: &mut Bench, values: &[f32], existing: &mut [f32], link: Link) -> Result<()> {
    let timer = bench.timer.with_few_runs();
    let bytes = bench.bytes();
    let mut direct = bench.gpu.zeros::<f32>(bench.len)?;
    let mut staged = bench.gpu.zeros::<f32>(bench.len)?;
    data::fill(existing, |_| -1.0);
    let bound = bench.native.bind(&mut direct)?;
    let up = timer.time(bytes, || bound.upload(0, values))?;
    let down = timer.time(bytes, || bound.download(existing))?;
    data::check("the driver's round trip", existing, value)?;
    let bound = bench.native.bind(&mut staged)?;
    let staging = &mut bench.pinned[1][..ONE_THREAD_STAGING];
    let one_thread = timer.time(bytes, || bound.upload_staged(values, staging))?;
    bench.check("one-thread staging", &mut staged, value)?;
    bench.rows.add("Pageable, up, the driver's own copy", up, link.up)?;
    bench.rows.add("Pageable, up, staged by one thread", one_thread, link.up)?;
    bench.rows.add("Pageable, down, the driver's own copy", down, link.down)
}

fn pinned(bench: &mut Bench, link: Link) -> Result<()> {
    let timer = bench.timer.clone();
    let bytes = bench.bytes();
    let mut buffer = bench.gpu.zeros::<f32>(bench.len)?;
    let [from, to] = &mut bench.pinned;
    data::fill(to, |_| -1.0);
    let up = timer.time(bytes, || buffer.upload(&*from).and_then(|_| buffer.wait()))?;
    let down = timer.time(bytes, || buffer.download(&mut *to).map(drop))?;
    data::check("the pinned round trip", to, value)?;
    bench.rows.add("Pinned, up", up, link.up.at_least(0.97))?;
    bench.rows.add("Pinned, down", down, link.down.at_least(0.97))?;

    let ordinary = data::pageable(bench.len, value);
    let [vector, pinned] = [&ordinary[..], &bench.pinned[1]].map(|values| {
        timer.with_few_runs().time(bytes, || {
            let sum = values.iter().fold(0u32, |sum, value| sum.wrapping_add(value.to_bits()));
            std::hint::black_box(sum);
            Ok(())
        })
    });
    let vector = Reference::new("Vec", vector?).at_least(0.9);
    bench.rows.add("One core sums a downloaded pinned buffer", pinned?, vector)
}

fn new_vector(bench: &mut Bench, values: &[f32], link: Link) -> Result<()> {
    let buffer = bench.gpu.upload(values)?;
    let timing = bench.timer.time_then(
        bench.bytes(),
        || buffer.to_vec(),
        |vector| data::check("the new vector", &vector, value),
    )?;
    bench.rows.add("Down into a new Vec", timing, link.down.at_least(0.4))
}
