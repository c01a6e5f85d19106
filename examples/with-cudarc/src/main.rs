//! Keep your CUDA library: cudarc owns the stream and launches the kernel, and pinflow moves the
//! data around it. Both work in the primary context. It needs a CUDA 13 driver and NVRTC.
#![allow(unsafe_code)]

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use pinflow::{Device, Error};

const KERNEL: &str = r#"
extern "C" __global__ void halve(const float *x, float *y, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] / 2;
}"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // First, because a missing driver is an error here and a panic in cudarc.
    let gpu = Device::open("cuda:0")?;
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let halve = context.load_module(cudarc::nvrtc::compile_ptx(KERNEL)?)?.load_function("halve")?;
    // SAFETY: `stream` is this device's, and is dropped after `queue`.
    let queue = unsafe { gpu.borrow_queue(stream.cu_stream().cast()) }?;

    let input: Vec<f32> = (0..50_000_000).map(|i| i as f32).collect();
    let mut output = vec![0.0f32; input.len()];
    let report = gpu.pipeline().queue(&queue).input(&input).output(&mut output).run(|step| {
        step.queue.submit((step.inputs[0].read(), step.outputs[0].overwrite()), |_, (x, y)| {
            let (n, x, y) = (x.len() as u32, x.native() as u64, y.native() as u64);
            let mut launch = stream.launch_builder(&halve);
            launch.arg(&x).arg(&y).arg(&n);
            // SAFETY: the arguments match the kernel's, and it stays below `n`.
            unsafe { launch.launch(LaunchConfig::for_num_elems(n)) }.map_err(Error::callback)?;
            Ok(())
        })
    })?;

    assert!(output.iter().zip(&input).all(|(y, x)| *y == x / 2.0));
    println!("cudarc's kernel halved every element\n{report}");
    Ok(())
}
