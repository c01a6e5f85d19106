//! Solves `A x = b` by block Kaczmarz steps, with a matrix four times the device's memory budget.
//!
//! Each step takes some random rows, measures how far `x` is from each row's equation, and moves it
//! halfway to each. The feed has the next rows on their way meanwhile, and keeps some on the device.
#![allow(unsafe_code)]

use pinflow::{Device, Grid, KernelSource, Order, Result, View};

const ROWS: usize = 8192;
const COLUMNS: usize = 128;
const BATCH: usize = 64;
const EPOCHS: usize = 3;
const BUDGET: usize = ROWS * COLUMNS * size_of::<f32>() / 4;

fn main() -> Result<()> {
    // Entries of one size give rows of length one, which spares the steps a division.
    let sign = |i: usize| if (i.pow(2) % 1_000_003) & 1 == 0 { 1.0 } else { -1.0 };
    let a: Vec<f32> = (0..ROWS * COLUMNS).map(|i| sign(i) / (COLUMNS as f32).sqrt()).collect();
    let truth: Vec<f32> = (0..COLUMNS).map(|j| (j as f32).sin()).collect();
    let b: Vec<f32> = a.chunks(COLUMNS).map(|row| dot(row, &truth)).collect();

    let gpu = Device::builder().memory(BUDGET).best()?;
    let (queue, measure, correct) =
        (gpu.queue()?, gpu.kernel(&measure())?, gpu.kernel(&correct())?);
    let (mut x, mut r) = (gpu.zeros::<f32>(COLUMNS)?, gpu.buffer::<f32>(BATCH)?);

    let feed = gpu.feed(View::new(&a).shaped(&[ROWS, COLUMNS])?).source(&b);
    let feed = feed.order(Order::shuffled(1).epochs(EPOCHS)).batch_size(BATCH).drop_last(true);
    let report = feed.cache(BUDGET / 2).run(|mut feed| {
        for batch in &mut feed {
            let batch = batch?;
            let (a, b) = (&batch.arrays()[0], &batch.arrays()[1]);
            let access = (a.read(), b.read(), x.write(), r.overwrite());
            // SAFETY: the arguments match the kernels', which stay inside a full batch.
            queue.submit(access, |stream, (a, b, x, r)| unsafe {
                let args = [a.into(), b.into(), x.into(), r.into()];
                stream.launch(&measure, Grid::linear(BATCH), &args)?;
                stream.launch(&correct, Grid::linear(COLUMNS), &args)
            })?;
        }
        Ok(feed.report())
    })?;

    let misses: Vec<f32> = x.to_vec()?.iter().zip(&truth).map(|(x, truth)| x - truth).collect();
    let error = (dot(&misses, &misses) / dot(&truth, &truth)).sqrt();
    assert!(error < 1e-4 && report.cache_hits > 0, "relative error {error}, {report:?}");
    println!("Relative error {error:.1e} after {EPOCHS} epochs on {}", gpu.info());
    println!("{} of {} rows came from the cache. {report}", report.cache_hits, report.records);
    Ok(())
}

fn dot(x: &[f32], y: &[f32]) -> f32 {
    x.iter().zip(y).map(|(x, y)| x * y).sum()
}

/// `r = b - A x`
fn measure() -> KernelSource {
    let body = "if (i >= M) return;
                float sum = b[i];
                for (int j = 0; j < N; j++) sum -= a[i * N + j] * x[j];
                r[i] = sum;";
    kernel("measure", body).host(|args| {
        let (a, b, x) = (args.input(0)?, args.input::<f32>(1)?, args.input(2)?);
        let r = args.output::<f32>(3)?;
        (0..BATCH).for_each(|i| r[i] = b[i] - dot(&a[i * COLUMNS..], x));
        Ok(())
    })
}

/// `x += A' r / 2`
fn correct() -> KernelSource {
    let body = "for (int k = 0; i < N && k < M; k++) x[i] += 0.5f * r[k] * a[k * N + i];";
    kernel("correct", body).host(|args| {
        let (a, x, r) = (args.input::<f32>(0)?, args.output::<f32>(2)?, args.input::<f32>(3)?);
        for (row, r) in a.chunks(COLUMNS).zip(r) {
            x.iter_mut().zip(row).for_each(|(x, a)| *x += 0.5 * r * a);
        }
        Ok(())
    })
}

/// One body for CUDA and OpenCL, in which `i` is the thread's number.
fn kernel(name: &str, body: &str) -> KernelSource {
    let source = |kernel: &str, global: &str, thread: &str| {
        format!(
            "{kernel} void {name}({global} const float *a, {global} const float *b,
                                  {global} float *x, {global} float *r) {{
                 const int M = {BATCH}, N = {COLUMNS}, i = {thread};
                 {body}
             }}"
        )
    };
    KernelSource::new(name)
        .cuda(source("extern \"C\" __global__", "", "blockIdx.x * blockDim.x + threadIdx.x"))
        .opencl(source("kernel", "global", "get_global_id(0)"))
}
