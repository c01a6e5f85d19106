//! Frames arrive one call at a time, as doubles, and are summed on the device as floats.
//!
//! `push` converts each frame straight into staging memory, so the caller's one buffer is free
//! again on return. The kernel runs once for each chunk of frames, while the next ones cross.
#![allow(unsafe_code)]

use pinflow::{DType, Device, Grid, KernelSource, Layout, Result};

const SHAPE: [usize; 2] = [96, 125];
const PIXELS: usize = SHAPE[0] * SHAPE[1];
const FRAMES: usize = 50;

fn main() -> Result<()> {
    let gpu = Device::best()?;
    let accumulate = gpu.kernel(&accumulate())?;
    let mut total = gpu.zeros::<f32>(PIXELS)?;

    let mut frames = gpu.pipeline().chunk(8).start(Layout::new(DType::F32, &SHAPE)?, |step| {
        let (pixels, count) = (PIXELS as u32, step.records.len() as u32);
        // SAFETY: the arguments match the kernel's, and it stays inside `count` frames.
        step.queue.submit((step.inputs[0].read(), total.write()), |stream, (chunk, total)| unsafe {
            let args = [chunk.into(), total.into(), pixels.into(), count.into()];
            stream.launch(&accumulate, Grid::linear(PIXELS), &args)
        })
    })?;

    let mut frame = vec![0.0f64; PIXELS];
    for number in 0..FRAMES {
        frame.iter_mut().enumerate().for_each(|(i, pixel)| *pixel = (i + number) as f64);
        frames.push(&frame)?;
    }
    let report = frames.finish()?;

    let expected = |i: usize| (FRAMES * i + FRAMES * (FRAMES - 1) / 2) as f32;
    assert!(total.to_vec()?.iter().enumerate().all(|(i, &sum)| sum == expected(i)));
    println!("{FRAMES} frames on {}: the sum is right\n{report}", gpu.info());
    Ok(())
}

fn accumulate() -> KernelSource {
    KernelSource::new("accumulate")
        .cuda(
            r#"extern "C" __global__
            void accumulate(const float *chunk, float *total, unsigned pixels, unsigned count) {
                unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
                for (unsigned f = 0; i < pixels && f < count; f++) total[i] += chunk[f * pixels + i];
            }"#,
        )
        .opencl(
            "kernel void accumulate(global const float *chunk, global float *total, uint pixels, uint count) {
                uint i = get_global_id(0);
                for (uint f = 0; i < pixels && f < count; f++) total[i] += chunk[f * pixels + i];
            }",
        )
        .host(|args| {
            let total = args.output::<f32>(1)?;
            for frame in args.input::<f32>(0)?.chunks(PIXELS) {
                total.iter_mut().zip(frame).for_each(|(sum, pixel)| *sum += pixel);
            }
            Ok(())
        })
}
