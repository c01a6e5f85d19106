//! The device pool: how much it keeps, and blocks that their last owner's work still uses.

use pinflow::Device;
use pinflow::sim::Sim;

use crate::support::{KIB, MIB, assert_clean, assert_ramp, open, ramp};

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

#[test]
fn arrays_of_changing_size_share_a_few_blocks_and_none_is_freed() {
    let growing = (1..=300).map(|step| step * 4 * MIB / 300);
    let erratic = (1..=300).map(|step| step * 2_654_435_761 % (4 * MIB));
    for sizes in [Vec::from_iter(growing), Vec::from_iter(erratic)] {
        let sim = Sim::builder().build();
        let gpu = sim.device().unwrap();
        sizes.iter().for_each(|&size| drop(gpu.buffer::<u8>(size).unwrap()));
        let usage = gpu.usage();
        assert!(usage.peak <= 18 * MIB && usage.used == usage.peak, "{usage:?}");
        let allocations = sim.stats().allocations;
        assert!(allocations < 20, "{allocations}");
        sizes.iter().for_each(|&size| drop(gpu.buffer::<u8>(size).unwrap()));
        assert_eq!(sim.stats().allocations, allocations);
    }
}

#[test]
fn a_caller_that_runs_ahead_with_changing_sizes_holds_little_more_than_is_in_flight() {
    const AHEAD: usize = 12;
    for step in [7013, -7013] {
        let sim = Sim::builder().build();
        let gpu = sim.device().unwrap();
        let queues = Vec::from_iter((0..AHEAD).map(|_| gpu.queue().unwrap()));
        let mut stalls = Vec::from_iter((0..AHEAD).map(|_| None));
        for turn in 0..300 {
            let queue = &queues[turn % AHEAD];
            stalls[turn % AHEAD] = None;
            queue.wait().unwrap();
            stalls[turn % AHEAD] = Some(sim.stall(queue));
            let size = (3 * MIB).strict_add_signed((turn as isize - 150) * step * 9 / 10);
            let mut array = gpu.buffer::<u8>(size).unwrap();
            queue.submit(array.overwrite(), |_, _| Ok(())).unwrap();
        }
        assert!(gpu.usage().peak <= (AHEAD + 2) * 4 * MIB, "{:?}", gpu.usage());
        drop(stalls);
    }
}

#[test]
fn where_memory_is_scarce_blocks_are_exact_and_the_surplus_is_freed() {
    let gpu = Device::builder().memory(1024 * MIB).open("host").unwrap();
    let _held = gpu.buffer::<u8>(33 * MIB).unwrap();
    for size in (16 * MIB..32 * MIB).step_by(MIB / 2) {
        let before = gpu.usage().used;
        let _array = gpu.buffer::<u8>(size).unwrap();
        assert!([before + size, 33 * MIB + size].contains(&gpu.usage().used));
    }
    assert!(gpu.usage().peak < 360 * MIB, "{:?}", gpu.usage());
}

#[test]
fn sizes_too_far_apart_to_share_blocks_keep_a_few_times_what_was_in_use() {
    let gpu = Device::builder().memory(1024 * MIB).open("host").unwrap();
    gpu.buffer::<u8>(1025 * MIB).unwrap_err();
    for size in (0..12).map(|doublings| (4 * KIB) << doublings) {
        drop(Vec::from_iter((0..16 * MIB / size).map(|_| gpu.buffer::<u8>(size).unwrap())));
    }
    assert!(gpu.usage().peak <= 7 * 16 * MIB, "{:?}", gpu.usage());
}

#[test]
fn blocks_that_a_stalled_queue_holds_hide_no_free_one_and_make_the_pool_free_nothing() {
    let sim = Sim::builder().build();
    let gpu = sim.device().unwrap();
    let queue = gpu.queue().unwrap();
    drop(gpu.buffer::<u8>(MIB).unwrap());
    let stall = sim.stall(&queue);
    for _ in 0..400 {
        let mut array = gpu.buffer::<u8>(64 * KIB).unwrap();
        queue.submit(array.overwrite(), |stream, array| stream.zero(array)).unwrap();
    }
    assert_eq!(gpu.usage().used, MIB + 400 * 64 * KIB);

    drop(gpu.buffer::<u8>(64 * KIB).unwrap());
    let allocations = sim.stats().allocations;
    gpu.zeros::<u8>(64 * KIB).unwrap().wait().unwrap();
    assert_eq!(sim.stats().allocations, allocations, "the free block lies behind the busy ones");
    drop((stall, queue, gpu));
    assert_clean(&sim);
}

#[test]
#[allow(unsafe_code)]
fn memory_that_another_allocator_has_cached_is_borrowed_and_given_back() {
    const LEN: usize = 1 << 16;
    let sim = Sim::builder().memory(6 * LEN).build();
    let gpu = open(&sim).unwrap();
    let other = open(&sim).unwrap();
    let cached = other.zeros::<u32>(LEN).unwrap();
    cached.wait().unwrap();
    let memory = other.queue().unwrap().submit(cached.read(), |_, it| Ok(it.native() as usize));
    let memory = memory.unwrap();
    assert_eq!(gpu.buffer::<u32>(LEN).unwrap_err().kind(), pinflow::ErrorKind::OutOfMemory);

    let loans = std::sync::Arc::new(());
    let lender = std::sync::Arc::downgrade(&loans);
    // SAFETY: `cached` outlives the one loan, and is not used meanwhile.
    unsafe { gpu.set_fallback_allocator(move |_| Some((memory as _, lender.upgrade()?))) };
    assert_ramp(&gpu.upload(&ramp(LEN)).unwrap().to_vec().unwrap(), 0);
    assert_eq!((std::sync::Arc::strong_count(&loans), gpu.usage().used), (2, 4 * LEN));
    gpu.trim();
    assert_eq!((std::sync::Arc::strong_count(&loans), gpu.usage().used), (1, 0));
    drop((cached, other, gpu));
    assert_clean(&sim);
}

#[test]
fn arrays_that_are_dropped_during_their_uploads_share_a_few_blocks() {
    // With seed 0, each copy runs as late as it may.
    let sim = Sim::builder().build();
    let gpu = sim.device().unwrap();
    let values = vec![1u8; 2 * MIB];
    (0..60).for_each(|step| drop(gpu.upload(&values[..MIB + step * 16 * KIB]).unwrap()));
    assert!(gpu.usage().peak <= 9 * MIB, "{:?}", gpu.usage());
    drop(gpu);
    assert_clean(&sim);
}
