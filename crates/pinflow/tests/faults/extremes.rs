//! Settings and backlogs far beyond the usual.

use pinflow::Device;
use pinflow::sim::Sim;

use crate::support::{LEN, assert_clean, assert_ramp, open, ramp, watched};

#[test]
fn the_smallest_and_the_largest_settings_move_data_exactly() {
    for (threads, staging) in [(1, 0), (usize::MAX, 1 << 20)] {
        watched("extreme settings", move || {
            let builder = Device::builder().threads(threads).staging(staging);
            let gpu = Sim::builder().build().device_with(&builder).unwrap();
            let input = ramp(LEN);
            let mut output = vec![0u32; input.len()];
            let pipeline = gpu.pipeline().input(&input).output(&mut output);
            pipeline.run(|step| step.queue.copy(&step.inputs[0], &mut step.outputs[0])).unwrap();
            assert_ramp(&output, 0);
        });
    }
}

#[test]
fn a_long_backlog_of_transfers_on_one_array_runs_in_order() {
    watched("a long backlog", || {
        let sim = Sim::builder().build();
        let gpu = open(&sim).unwrap();
        let (queue, mut array) = (gpu.queue().unwrap(), gpu.zeros::<u32>(4).unwrap());
        let stall = sim.stall(&queue);
        queue.submit(array.write(), |_, _| Ok(())).unwrap();
        let round_trip = |value| {
            drop(array.start_upload(vec![value; 4]));
            array.start_download(vec![0u32; 4])
        };
        let downloads: Vec<_> = (0..600u32).map(round_trip).collect();
        drop(stall);
        for (download, value) in downloads.into_iter().zip(0..) {
            assert_eq!(download.wait().unwrap(), [value; 4]);
        }
        drop((array, queue, gpu));
        assert_clean(&sim);
    });
}

#[test]
fn a_hoard_of_idle_blocks_is_reused_and_does_not_hold_up_other_sizes() {
    watched("a hoard", || {
        const COUNT: usize = 50_000;
        let gpu = Device::open("host").unwrap();
        let many = |len| (0..COUNT).map(|_| gpu.buffer::<u8>(len).unwrap()).collect::<Vec<_>>();
        for len in [512, 1024, 512, 1024] {
            drop(many(len));
        }
        assert_eq!(gpu.usage().peak, COUNT * (512 + 1024));
        gpu.trim();
        assert_eq!(gpu.usage().used, 0);
    });
}
