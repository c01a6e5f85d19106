//! One stalled queue or source holds up nothing else.

use std::ops::Range;
use std::sync::{Barrier, RwLock};
use std::time::Duration;

use pinflow::sim::Sim;
use pinflow::{Device, ErrorKind, Fill, Layout, Result, Source};

const LEN: usize = 200_000;

fn small_ring(sim: &Sim) -> Device {
    sim.device_with(&Device::builder().staging(256 << 10)).unwrap()
}

fn round_trip(gpu: &Device) {
    let values: Vec<u32> = (0..LEN as u32).collect();
    let mut buffer = gpu.upload(&values).unwrap();
    assert!(buffer.to_vec().unwrap() == values);
    let zeros = buffer.start_upload(vec![7u32; LEN]).wait().unwrap();
    assert!(buffer.start_download(values).wait().unwrap() == zeros);
}

#[test]
fn a_thousand_temporaries_wait_behind_a_stalled_queue_and_others_pass_them() {
    let sim = Sim::builder().build();
    let gpu = small_ring(&sim);
    let queue = gpu.queue().unwrap();
    let mut blocks: Vec<_> = (0..1000).map(|_| gpu.zeros::<u32>(300).unwrap()).collect();
    let stall = sim.stall(&queue);
    queue
        .submit(blocks.iter().map(|block| block.read()).collect::<Vec<_>>(), |_, _| Ok(()))
        .unwrap();
    let last =
        blocks.iter_mut().zip(0u32..).map(|(block, i)| block.start_upload(vec![i; 300])).last();

    round_trip(&gpu);
    assert!(!last.unwrap().is_done());
    drop(stall);
    for (block, i) in blocks.iter().zip(0u32..) {
        assert_eq!(block.to_vec().unwrap(), [i; 300]);
    }
}

#[test]
fn a_source_that_blocks_every_worker_leaves_a_way_through() {
    struct Stuck(RwLock<()>, Barrier);
    impl Source for Stuck {
        fn layout(&self) -> Layout {
            Layout::of(&vec![0u32; LEN])
        }
        fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
            if range.start == 0 {
                self.1.wait();
            }
            drop(self.0.read());
            out.put(&vec![1u32; range.len()])
        }
    }
    let gpu = small_ring(&Sim::builder().build());
    let stuck = Stuck(RwLock::new(()), Barrier::new(2));
    let gate = stuck.0.write().unwrap();
    std::thread::scope(|scope| {
        let job = scope.spawn(|| gpu.pipeline().input(&stuck).run(|_| Ok(())));
        stuck.1.wait();
        round_trip(&gpu);
        // Nobody lends a thread to these.
        let mut small = gpu.buffer::<u32>(1000).unwrap();
        let first = small.start_upload(vec![3u32; 1000]);
        let second = small.start_download(vec![0u32; 1000]);
        let done = second.wait_timeout(Duration::from_secs(30)) && first.is_done();
        drop(gate);
        assert!(done && second.wait().unwrap() == [3; 1000]);
        assert_eq!(job.join().unwrap().unwrap().records, LEN);
    });
}

#[test]
fn a_long_line_of_background_transfers_ends_whether_the_device_goes_on_or_is_lost() {
    for lost in [false, true] {
        let sim = Sim::builder().build();
        let gpu = small_ring(&sim);
        let mut blocks: Vec<_> = (0..500).map(|_| gpu.buffer::<u32>(300).unwrap()).collect();
        let stall = sim.stall_uploads();
        let uploads: Vec<_> = blocks
            .iter_mut()
            .zip(0u32..)
            .map(|(block, i)| block.start_upload(vec![i; 300]))
            .collect();
        let downloads: Vec<_> =
            blocks.iter().map(|block| block.start_download(vec![0u32; 300])).collect();
        if lost {
            sim.lose_device_at(200);
        }
        drop(stall);
        let mut failed = 0;
        for (i, (upload, download)) in uploads.into_iter().zip(downloads).enumerate().rev() {
            match upload.wait().and_then(|_| download.wait()) {
                Ok(values) => assert_eq!(values, [i as u32; 300]),
                Err(failure) => {
                    assert_eq!(failure.error.kind(), ErrorKind::DeviceLost);
                    failed += 1;
                }
            }
        }
        assert!(if lost { failed > 300 } else { failed == 0 }, "{failed} failed");
        assert_eq!(sim.violations(), [""; 0]);
    }
}
