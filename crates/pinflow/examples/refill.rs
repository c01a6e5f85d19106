//! Upload, kernel, download, again and again. When may the input be refilled, and the output read?
//!
//! Whenever you have them. A transfer owns its host buffer and gives it back once the device has
//! let go, so the wrong order does not compile. Two sets of buffers keep the CPU and the GPU busy
//! at the same time.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use pinflow::{Device, Grid, KernelSource, Result};

const LEN: usize = 1 << 16;
const ROUNDS: u32 = 8;

fn main() -> Result<()> {
    let gpu = Device::best()?;
    let (queue, square) = (gpu.queue()?, gpu.kernel(&square())?);
    let (mut x, mut y) = (gpu.buffer::<u32>(LEN)?, gpu.buffer::<u32>(LEN)?);
    let pinned = || gpu.pinned::<u32>(LEN);
    let mut spare = vec![(pinned()?, pinned()?), (pinned()?, pinned()?)];
    let mut in_flight = VecDeque::new();

    let mut rounds = 0..ROUNDS;
    loop {
        if let Some((mut input, output)) = spare.pop()
            && let Some(round) = rounds.next()
        {
            input.iter_mut().zip(round..).for_each(|(value, number)| *value = number);
            let upload = x.start_upload(input);
            // SAFETY: the arguments match the kernel's, and it stays below `LEN`.
            queue.submit((x.read(), y.overwrite()), |stream, (x, y)| unsafe {
                stream.launch(
                    &square,
                    Grid::linear(LEN),
                    &[x.into(), y.into(), (LEN as u32).into()],
                )
            })?;
            in_flight.push_back((round, upload, y.start_download(output)));
        } else if let Some((round, upload, download)) = in_flight.pop_front() {
            let (input, output) = (upload.wait()?, download.wait()?);
            assert!(output.iter().zip(round..).all(|(&value, n)| value == n.wrapping_mul(n)));
            spare.push((input, output));
        } else {
            break;
        }
    }
    println!("{ROUNDS} rounds on {}: every result is right", gpu.info());
    Ok(())
}

fn square() -> KernelSource {
    KernelSource::new("square")
        .cuda(
            r#"extern "C" __global__ void square(const unsigned *x, unsigned *y, unsigned n) {
                unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
                if (i < n) y[i] = x[i] * x[i];
            }"#,
        )
        .opencl(
            "kernel void square(global const uint *x, global uint *y, uint n) {
                uint i = get_global_id(0);
                if (i < n) y[i] = x[i] * x[i];
            }",
        )
        .host(|args| {
            let (x, y) = (args.input::<u32>(0)?, args.output::<u32>(1)?);
            y.iter_mut().zip(x).for_each(|(y, x)| *y = x.wrapping_mul(*x));
            Ok(())
        })
}
