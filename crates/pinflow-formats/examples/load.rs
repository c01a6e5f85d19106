//! Loads each file or folder on the command line to the device, and prints the rate.
//!
//! The time runs from opening the file until the last byte is on the device. The first load also
//! starts the workers and pins the staging memory, so name a file twice to see both rates.

use std::time::Instant;

use pinflow::{Array, Bytes, Device, Result};
use pinflow_formats::{Format, Tensors};

fn main() -> Result<()> {
    let gpu = Device::best()?;
    for path in std::env::args_os().skip(1) {
        let start = Instant::now();
        let arrays: Vec<Array> = match pinflow_formats::detect(&path)? {
            Format::Safetensors => {
                Tensors::open(&path)?.load(&gpu)?.into_iter().map(|(_, array)| array).collect()
            }
            _ => vec![gpu.load(pinflow_formats::open(&path)?)?],
        };
        arrays.iter().try_for_each(Array::wait)?;
        let seconds = start.elapsed().as_secs_f64();
        let bytes: usize = arrays.iter().map(|array| array.layout().bytes()).sum();
        let (path, count, rate) = (path.display(), arrays.len(), bytes as f64 / seconds / 1e9);
        println!("{path}: {count} array(s), {} in {seconds:.3} s, {rate:.2} GB/s", Bytes(bytes));
    }
    Ok(())
}
