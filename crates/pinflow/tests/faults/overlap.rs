//! A pipeline overlaps its three stages, on the virtual clock.

use std::time::Duration;

use pinflow::sim::Sim;

use crate::support::{Increment, assert_ramp, ramp};

const CHUNK: usize = 16 << 10;
const STAGE: Duration = Duration::from_millis(1);

/// A GPU on which a chunk's upload, kernel and download take equally long.
fn balanced() -> Sim {
    Sim::builder().link_rate(CHUNK * size_of::<u32>() * 1000).kernel_time(STAGE).build()
}

fn share_of_serial_time(sim: &Sim, chunks: usize) -> f64 {
    sim.now().div_duration_f64(STAGE * 3 * chunks as u32)
}

#[test]
fn sixty_four_equal_chunks_take_under_45_percent_of_the_serial_time() {
    let sim = balanced();
    let gpu = sim.device().unwrap();
    let (increment, mut output) = (Increment::new(&gpu).unwrap(), vec![0u32; 64 * CHUNK]);
    let pipeline = gpu.pipeline().input(ramp(64 * CHUNK)).output(&mut output).chunk(CHUNK);
    pipeline.run(|step| increment.run(step.queue, &step.inputs[0], &mut step.outputs[0])).unwrap();
    assert_ramp(&output, 1);
    let share = share_of_serial_time(&sim, 64);
    println!("{share:.3} of the serial time");
    assert!((1.0 / 3.0..0.45).contains(&share));
}

#[test]
fn a_loop_that_waits_for_each_chunk_takes_all_of_the_serial_time() {
    let sim = balanced();
    let gpu = sim.device().unwrap();
    let (increment, queue) = (Increment::new(&gpu).unwrap(), gpu.queue().unwrap());
    for _ in 0..8 {
        let mut y = gpu.buffer::<u32>(CHUNK).unwrap();
        increment.run(&queue, &gpu.upload(&ramp(CHUNK)).unwrap(), &mut y).unwrap();
        assert_ramp(&y.to_vec().unwrap(), 1);
    }
    let share = share_of_serial_time(&sim, 8);
    assert!((share - 1.0).abs() < 0.001, "{share}");
}
