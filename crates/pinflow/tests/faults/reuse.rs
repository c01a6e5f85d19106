//! A new array in a block that its last owner's work still uses.

use pinflow::Device;
use pinflow::sim::Sim;

use crate::support::{KIB, assert_clean};

#[test]
fn reading_a_new_array_does_not_race_the_last_write_to_its_block() {
    let sim = Sim::builder().build();
    let gpu = sim.device_with(&Device::builder().memory(2 * KIB)).unwrap();
    let (first, second) = (gpu.queue().unwrap(), gpu.queue().unwrap());
    let (mut old, mut copy) = (gpu.buffer::<u8>(KIB).unwrap(), gpu.buffer::<u8>(KIB).unwrap());
    let stall = sim.stall(&first);
    first.submit(old.overwrite(), |stream, old| stream.zero(old)).unwrap();
    drop(old);
    let new = gpu.buffer::<u8>(KIB).unwrap();
    let copied = second.copy(&new, &mut copy);
    drop(stall);
    copied.unwrap();
    drop((new, copy, first, second, gpu));
    assert_clean(&sim);
}
