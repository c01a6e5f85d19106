//! A feed inside a program that calls the CUDA driver itself.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use pinflow::{Order, Route, View};

use super::{check, expected};
use crate::application::{GLOBAL_CAPTURE, Handle, application, cuda};
use crate::support::{Kernels, assert_same, gpu, pattern, sum};

#[test]
#[ignore = "needs a CUDA GPU"]
fn batches_dropped_right_after_a_slow_launch_on_a_foreign_stream_stay_intact() {
    const LEN: usize = 1 << 20;
    let (gpu, values) = (gpu(), pattern(5 * LEN, 1));
    let (kernels, (_driver, stream)) = (Kernels::new(&gpu), application(&gpu));
    // SAFETY: the stream is never destroyed.
    let queue = unsafe { gpu.borrow_queue(stream) }.unwrap();
    let mut spins = Vec::new();
    let mut totals = [(); 5].map(|()| gpu.zeros::<u32>(LEN).unwrap());
    let feed = gpu.feed(View::new(&values).shaped(&[5, LEN]).unwrap()).prefetch(2);
    let steps = feed.order(Order::shuffled(0).epochs(100)).run(|mut feed| {
        feed.try_for_each(|batch| {
            let batch = batch?;
            spins.push(kernels.spin(&queue, 200_000));
            kernels.add(&queue, &batch, &mut totals[batch.indices()[0]])
        })
    });
    steps.unwrap();
    for (total, record) in totals.iter().zip(values.chunks(LEN)) {
        let expected = (0..100).fold(vec![0; LEN], |total, _| sum(&total, record));
        assert_same(&total.to_vec().unwrap(), &expected);
    }
    assert!(gpu.usage().peak < (5 + 7) * LEN * 4, "{:?}", gpu.usage());
}

#[test]
#[ignore = "needs a CUDA GPU, and a process in which no other test runs"]
fn feeds_on_other_threads_invalidate_no_graph_capture() {
    const RECORD: usize = 1 << 18;
    let (gpu, values) = (gpu(), expected(&(0..32).collect::<Vec<_>>(), RECORD));
    let ((driver, stream), mut target) = (application(&gpu), 0u64);
    assert_eq!(cuda!(driver, cuMemAlloc_v2(&mut target => *mut u64, 16 => usize)), 0);
    let capture = |meanwhile: &dyn Fn()| {
        let mut graph = null_mut();
        cuda!(driver, cuStreamBeginCapture_v2(stream => Handle, GLOBAL_CAPTURE => u32));
        cuda!(driver, cuMemsetD8Async(target => u64, 0 => u8, 16 => usize, stream => Handle));
        meanwhile();
        cuda!(driver, cuStreamEndCapture(stream => Handle, &mut graph => *mut Handle)) == 0
            && cuda!(driver, cuGraphDestroy(graph => Handle)) == 0
    };
    let careless = || {
        let (driver, mut memory) = (application(&gpu).0, 0u64);
        cuda!(driver, cuMemAlloc_v2(&mut memory => *mut u64, 16 => usize));
    };
    assert!(!capture(&|| thread::scope(|scope| drop(scope.spawn(careless)))), "it cannot fail");

    let (batches, done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let run_feeds = |route| {
        let values = values.clone();
        while !done.load(Relaxed) {
            let feed = gpu.feed(View::new(&values).shaped(&[32, RECORD])?).route(route);
            feed.order(Order::shuffled(0).epochs(3)).batch_size(12).cache(16 * RECORD).run(
                |mut feed| {
                    feed.try_for_each(|batch| {
                        batches.fetch_add(1, Relaxed);
                        batch.map(|batch| check(&batch))
                    })
                },
            )?;
        }
        Ok::<_, pinflow::Error>(())
    };
    thread::scope(|scope| {
        let feeds = [Route::Staged, Route::Registered].map(|r| scope.spawn(move || run_feeds(r)));
        // Each capture stays open until a feed has delivered a batch.
        let one_batch = || {
            let before = batches.load(Relaxed);
            while batches.load(Relaxed) == before && !feeds.iter().any(|feed| feed.is_finished()) {
                thread::yield_now();
            }
        };
        let invalidated = (0..1000).filter(|_| !capture(&one_batch)).count();
        done.store(true, Relaxed);
        feeds.into_iter().for_each(|feed| feed.join().unwrap().unwrap());
        assert_eq!(invalidated, 0);
    });
}
