//! Each iteration the GPU overwrites an array and the CPU reads it. One program suits every device.
//!
//! Saying *overwrite* means that the CPU's old copy never travels back. A card with memory of its
//! own downloads once an iteration, behind the next kernel. A Jetson or a Mali moves nothing.
#![allow(unsafe_code)]

use pinflow::{Array, Bytes, Device, Grid, KernelSource, Placement, Result};

const LEN: usize = 1 << 16;
const ITERATIONS: u32 = 8;

fn main() -> Result<()> {
    let gpu = Device::best()?;
    let (queue, kernel) = (gpu.queue()?, gpu.kernel(&advance())?);
    let advance = |x: &mut Array| {
        // SAFETY: the arguments match the kernel's, and it stays below `LEN`.
        queue.submit(x.write(), |stream, x| unsafe {
            stream.launch(&kernel, Grid::linear(LEN), &[x.into(), (LEN as u32).into()])
        })
    };
    let (mut a, mut unrelated) = (gpu.zeros::<u32>(LEN)?, gpu.zeros::<u32>(LEN)?);
    // `gpu.shared(LEN)` is the same, except that a Jetson older than Xavier gets managed memory.
    let mut b = gpu.shared_builder().avoid(Placement::Managed).zeros::<u32>(LEN)?;

    for iteration in 1..=ITERATIONS {
        advance(&mut a)?;
        b.copy_from(&queue, &a)?;
        b.prefetch_to_host(..)?;
        advance(&mut unrelated)?;
        assert!(b.host()?.iter().zip(0..).all(|(&value, i)| value == iteration * i));
    }

    let traffic = gpu.traffic();
    let downloads = if b.is_zero_copy() { 0 } else { ITERATIONS as usize };
    assert_eq!((traffic.bytes_uploaded, traffic.bytes_downloaded), (0, downloads * LEN * 4));
    println!("{}: {}, because {}", gpu.info(), b.placement(), b.reason());
    let (up, down) = (Bytes(traffic.bytes_uploaded), Bytes(traffic.bytes_downloaded));
    println!("{ITERATIONS} right results, with {up} uploaded and {down} downloaded");
    Ok(())
}

fn advance() -> KernelSource {
    KernelSource::new("advance")
        .cuda(
            r#"extern "C" __global__ void advance(unsigned *x, unsigned n) {
                unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
                if (i < n) x[i] += i;
            }"#,
        )
        .opencl(
            "kernel void advance(global uint *x, uint n) {
                uint i = get_global_id(0);
                if (i < n) x[i] += i;
            }",
        )
        .host(|args| {
            args.output::<u32>(0)?.iter_mut().zip(0..).for_each(|(x, i)| *x += i);
            Ok(())
        })
}
