//! A vector that the CPU and the GPU both use, with no copy, and if possible at one address for life.
//!
//! Those are separate guarantees: a Mali with neither SVM nor imports gives only the first. Ask for
//! both, and the error says which is missing.
#![allow(unsafe_code)]

use pinflow::{Device, ErrorKind, Grid, KernelSource, Placement, Result, Shared};

const CAPACITY: usize = 4000;

fn main() -> Result<()> {
    let gpu = Device::best()?;
    let (queue, twice) = (gpu.queue()?, gpu.kernel(&twice())?);
    let mut numbers = best_vector(&gpu)?;
    let (address, mut expected) = (numbers.address(), Vec::new());

    while numbers.len() < CAPACITY {
        for number in 0..1000 {
            numbers.push(number)?;
        }
        // SAFETY: the arguments match the kernel's, and it stays below the length.
        queue.submit(numbers.write(), |stream, x| unsafe {
            stream.launch(&twice, Grid::linear(x.len()), &[x.into(), (x.len() as u32).into()])
        })?;
        expected = expected.into_iter().chain(0..1000).map(|number| 2 * number).collect();

        let slice = numbers.host()?;
        assert_eq!(slice, expected);
        assert!(address.is_none_or(|first| slice.as_ptr() == first.as_ptr()));
    }

    let moved = gpu.traffic();
    assert_eq!(moved.bytes_uploaded + moved.bytes_downloaded == 0, numbers.is_zero_copy());
    println!("{}: {}, because {}", gpu.info(), numbers.placement(), numbers.reason());
    println!("zero copy: {}, lasting address: {}", numbers.is_zero_copy(), address.is_some());
    Ok(())
}

/// An empty vector with both guarantees, or failing that, one of them.
fn best_vector(gpu: &Device) -> Result<Shared<u32>> {
    // Without `avoid`, a Jetson older than Xavier gives both, in managed memory.
    let any = gpu.shared_builder().capacity(CAPACITY).avoid(Placement::Managed);
    let (zero_copy, lasting) = (any.clone().zero_copy(), any.lasting_address());
    match zero_copy.clone().lasting_address().zeros(0) {
        Err(missing) if missing.kind() == ErrorKind::Unsupported => {
            println!("{missing}");
            zero_copy.zeros(0).or_else(|_| lasting.zeros(0))
        }
        outcome => outcome,
    }
}

fn twice() -> KernelSource {
    KernelSource::new("twice")
        .cuda(
            r#"extern "C" __global__ void twice(unsigned *x, unsigned n) {
                unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
                if (i < n) x[i] *= 2;
            }"#,
        )
        .opencl(
            "kernel void twice(global uint *x, uint n) {
                if (get_global_id(0) < n) x[get_global_id(0)] *= 2;
            }",
        )
        .host(|args| {
            args.output::<u32>(0)?.iter_mut().for_each(|x| *x *= 2);
            Ok(())
        })
}
