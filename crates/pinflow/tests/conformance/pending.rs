//! Transfers that own their host buffer.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use pinflow::ErrorKind;

use crate::support::*;

/// Polls only when woken, so a lost wake-up fails the test.
fn block_on<F: Future>(future: F) -> F::Output {
    struct Bell(mpsc::Sender<()>);
    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            self.0.send(()).ok();
        }
    }
    let (bell, rung) = mpsc::channel();
    let (waker, mut future) = (Arc::new(Bell(bell)).into(), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => rung.recv_timeout(Duration::from_secs(120)).expect("never woken"),
        }
    }
}

#[test]
fn every_kind_of_buffer_comes_back() {
    let gpu = gpu();
    let values = pattern(large(), 1);
    let mut buffer = gpu.buffer::<u32>(large()).unwrap();
    let shared: Arc<[u32]> = values.clone().into();
    assert!(Arc::ptr_eq(&buffer.start_upload(shared.clone()).wait().unwrap(), &shared));
    let boxed = buffer.start_download(vec![0u32; large()].into_boxed_slice()).wait().unwrap();
    assert_same(&buffer.start_upload(boxed).wait().unwrap(), &values);
    let pinned = buffer.start_download(gpu.pinned::<u32>(large()).unwrap()).wait().unwrap();
    assert_same(&buffer.start_upload(pinned).wait().unwrap(), &values);
    assert_same(&buffer.start_download(vec![0u32; large()]).wait().unwrap(), &values);
}

#[test]
fn an_awaited_download_behind_a_slow_kernel_has_its_result() {
    let (gpu, queue, kernels) = bench();
    let values = pattern(large(), 1);
    let (mut x, mut y) = (gpu.buffer::<u32>(large()).unwrap(), gpu.zeros::<u32>(large()).unwrap());
    block_on(x.start_upload(values.clone())).unwrap();
    kernels.delay(&queue);
    kernels.add(&queue, &x, &mut y).unwrap();
    assert_same(&block_on(y.start_download(vec![0u32; large()])).unwrap(), &values);
}

#[test]
fn a_leaked_upload_still_delivers_the_old_values() {
    let gpu = gpu();
    for len in [10, 10_000, large()] {
        let mut values: Arc<[u32]> = pattern(len, 1).into();
        let mut buffer = gpu.buffer::<u32>(len).unwrap();
        let _leaked = Box::leak(Box::new(buffer.start_upload(values.clone())));
        Arc::make_mut(&mut values)[len - 1] = 0;
        assert_same(&buffer.to_vec().unwrap(), &pattern(len, 1));
        // Only so that leak checkers stay quiet.
        // SAFETY: this is the box that was leaked above, and its only other use.
        drop(unsafe { Box::from_raw(_leaked) });
    }
}

#[test]
fn temporaries_uploaded_behind_a_busy_queue_each_arrive() {
    let (gpu, queue, kernels) = bench();
    let new_block = |_| gpu.buffer::<u32>(2000).unwrap();
    let mut blocks: Vec<_> = (0..scaled(1000, 1000, 20)).map(new_block).collect();
    kernels.delay(&queue);
    queue
        .submit(blocks.iter().map(|block| block.read()).collect::<Vec<_>>(), |_, _| Ok(()))
        .unwrap();
    for (i, block) in blocks.iter_mut().enumerate() {
        drop(block.start_upload(vec![i as u32; 2000]));
    }
    for (i, block) in blocks.iter().enumerate() {
        assert_same(&block.to_vec().unwrap(), &[i as u32; 2000]);
    }
}

#[test]
fn a_write_waits_for_a_download_that_has_not_started() {
    let (gpu, queue, kernels) = bench();
    let values = pattern(large(), 1);
    let (x, mut y) = (gpu.upload(&values).unwrap(), gpu.zeros::<u32>(large()).unwrap());
    kernels.delay(&queue);
    kernels.add(&queue, &x, &mut y).unwrap();
    let download = y.start_download(vec![0u32; large()]);
    gpu.queue().unwrap().submit(y.overwrite(), |stream, y| stream.zero(y)).unwrap();
    assert_same(&download.wait().unwrap(), &values);
}

#[test]
fn a_refused_transfer_gives_its_buffer_back() {
    let mut buffer = gpu().buffer::<u32>(3).unwrap();
    let failure = buffer.start_upload(vec![1u32, 2]).wait().unwrap_err();
    assert_eq!((failure.error.kind(), failure.buffer), (ErrorKind::InvalidInput, Some(vec![1, 2])));
}

#[test]
fn closing_the_device_ends_abandoned_transfers_and_frees_their_buffers() {
    let values: Arc<[u32]> = pattern(large(), 1).into();
    drop(gpu().buffer::<u32>(large()).unwrap().start_upload(values.clone()));
    // A worker may still be letting go of it.
    let start = std::time::Instant::now();
    while Arc::strong_count(&values) > 1 {
        assert!(start.elapsed() < Duration::from_secs(120), "the buffer was never freed");
        std::thread::yield_now();
    }
}
