//! Many threads on one device, and transfers inside other work.

use std::ops::Range;
use std::time::Instant;

use pinflow::{Buffer, Device, Fill, Layout, Result, Source};
use rayon::prelude::*;

use crate::support::*;

/// One transfer each way, whose size and kind follow from `seed`.
fn round_trip(gpu: &Device, seed: u32) {
    let len = [100, 5000, large() / 40, large() / 4][seed as usize % 4];
    let values = pattern(len, seed);
    let mut buffer = gpu.buffer::<u32>(len).unwrap();
    match seed / 4 % 3 {
        0 => drop(buffer.upload(&values).unwrap()),
        1 => drop(buffer.start_upload(values.clone())),
        _ => {
            let mut pinned = gpu.pinned::<u32>(len).unwrap();
            pinned.copy_from_slice(&values);
            drop(buffer.start_upload(pinned));
        }
    }
    match seed / 12 % 3 {
        0 => assert_same(&buffer.to_vec().unwrap(), &values),
        1 => assert_same(&buffer.start_download(vec![0u32; len]).wait().unwrap(), &values),
        _ => assert_same(&buffer.to_pinned().unwrap(), &values),
    }
}

#[test]
fn transfers_inside_a_rayon_loop_do_not_deadlock() {
    let gpu = gpu();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(6).build().unwrap();
    pool.install(|| (0..36).into_par_iter().for_each(|seed| round_trip(&gpu, seed)));
}

#[test]
fn transfers_inside_a_step_do_not_deadlock() {
    let gpu = gpu();
    let values = pattern(large(), 1);
    let mut result = vec![0u32; large()];
    let pipeline = gpu.pipeline().route(pinflow::Route::Staged).chunk(large() / 7);
    let report = pipeline.input(&values).output(&mut result).run(|step| {
        let mut chunk = vec![0u32; step.records.len()];
        step.inputs[0].download(&mut chunk)?;
        step.outputs[0].upload(&chunk).map(drop)
    });
    report.unwrap();
    assert_same(&result, &values);
}

#[test]
fn transfers_inside_a_source_do_not_deadlock() {
    struct OnDevice(Buffer<u32>);
    impl Source for OnDevice {
        fn layout(&self) -> Layout {
            self.0.layout().clone()
        }
        fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
            let mut part = vec![0u32; range.len()];
            self.0.download_at(range.start, &mut part)?;
            out.put(&self.0.device().upload(&part)?.to_vec()?)
        }
    }
    let gpu = gpu();
    let values = pattern(large(), 1);
    let copy = gpu.load(OnDevice(gpu.upload(&values).unwrap())).unwrap();
    assert_same(&copy.typed::<u32>().unwrap().to_vec().unwrap(), &values);
}

#[test]
#[ignore = "runs for a minute"]
fn sixteen_threads_share_a_device_for_a_minute_in_level_memory() {
    let gpu = gpu();
    let (start, mut device_peaks) = (Instant::now(), Vec::new());
    for half in [30, 60] {
        let rounds: usize = std::thread::scope(|scope| {
            let work = |thread: u32| {
                let seeds = (thread * 1_000_003..).take_while(|_| start.elapsed().as_secs() < half);
                seeds.map(|seed| round_trip(&gpu, seed)).count()
            };
            let threads: Vec<_> = (0..16).map(|thread| scope.spawn(move || work(thread))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        println!("{rounds} round trips; {:?}; pinned {:?}", gpu.usage(), pinflow::pinned_usage());
        device_peaks.push(gpu.usage().peak);
    }
    // No more than one block of each size for each thread, however long it runs.
    let bound = 17 * 4 * (100 + 5000 + large() / 40 + large() / 4);
    assert!(device_peaks.iter().all(|&peak| peak <= bound), "{device_peaks:?}");
    assert!(pinflow::pinned_usage().peak <= 2 * bound + (64 << 20));
    assert_eq!(gpu.leaked_bytes(), 0);
}
