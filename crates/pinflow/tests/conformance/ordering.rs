//! Uses of one array follow each other, on whichever queues they are.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pinflow::{Error, ErrorKind, Layout, Result, Serial};

use crate::support::*;

#[test]
fn a_download_waits_for_a_slow_kernel() {
    let (gpu, queue, kernels) = bench();
    for len in [100, large()] {
        let (x, y) = (pattern(len, 1), pattern(len, 2));
        let (on_x, mut on_y) = (gpu.upload(&x).unwrap(), gpu.upload(&y).unwrap());
        kernels.delay(&queue);
        kernels.add(&queue, &on_x, &mut on_y).unwrap();
        assert_same(&on_y.to_vec().unwrap(), &sum(&x, &y));
    }
}

#[test]
fn an_upload_waits_for_the_kernel_that_still_reads_the_array() {
    let (gpu, queue, kernels) = bench();
    for len in [100, large()] {
        let first = pattern(len, 1);
        let (mut x, mut y) = (gpu.upload(&first).unwrap(), gpu.zeros::<u32>(len).unwrap());
        kernels.delay(&queue);
        kernels.add(&queue, &x, &mut y).unwrap();
        x.upload(pattern(len, 2)).unwrap();
        assert_same(&y.to_vec().unwrap(), &first);
    }
}

#[test]
fn kernels_on_different_queues_follow_each_other() {
    let (gpu, slow, kernels) = bench();
    let (quick, values) = (gpu.queue().unwrap(), pattern(5000, 1));
    let mut x = gpu.upload(&values).unwrap();
    let [mut y, mut z] = [(); 2].map(|()| gpu.zeros::<u32>(5000).unwrap());
    kernels.delay(&slow);
    kernels.add(&slow, &x, &mut y).unwrap();
    // A write after a read, and then a read after a write.
    quick.submit(x.overwrite(), |stream, x| stream.zero(x)).unwrap();
    kernels.add(&quick, &y, &mut z).unwrap();
    assert_same(&z.to_vec().unwrap(), &values);
}

#[test]
fn a_small_upload_is_never_read_stale_on_another_queue() {
    let (gpu, queue, kernels) = bench();
    let rounds = scaled(100_000, 1000, 10) as u32;
    let (mut x, mut total) = (gpu.buffer::<u32>(1024).unwrap(), gpu.zeros::<u32>(1024).unwrap());
    for round in 0..rounds {
        x.upload([round.wrapping_mul(round); 1024]).unwrap();
        kernels.add(&queue, &x, &mut total).unwrap();
    }
    let expected = (0..rounds).fold(0u32, |sum, round| sum.wrapping_add(round.wrapping_mul(round)));
    assert_same(&total.to_vec().unwrap(), &[expected; 1024]);
}

#[test]
fn a_kernel_sees_all_of_an_upload_that_was_still_being_staged() {
    let (gpu, queue, kernels) = bench();
    let values = pattern(large(), 1);
    let (mut x, mut y) = (gpu.zeros::<u32>(large()).unwrap(), gpu.zeros::<u32>(large()).unwrap());
    let _upload = x.start_upload(values.clone());
    kernels.add(&queue, &x, &mut y).unwrap();
    assert_same(&y.to_vec().unwrap(), &values);
}

#[test]
fn dropped_arrays_are_not_reused_under_a_kernel() {
    let (gpu, queue, kernels) = bench();
    let mut total = gpu.zeros::<u32>(10_000).unwrap();
    let mut expected = vec![0; 10_000];
    kernels.delay(&queue);
    for round in 0..scaled(200, 50, 4) as u32 {
        let values = pattern(10_000, round);
        kernels.add(&queue, &gpu.upload(&values).unwrap(), &mut total).unwrap();
        expected = sum(&expected, &values);
    }
    assert_same(&total.to_vec().unwrap(), &expected);
}

#[test]
fn a_failed_upload_poisons_the_array_until_it_is_overwritten() {
    let (gpu, queue, kernels) = bench();
    for len in [100, large()] {
        let values = pattern(len, 1);
        let (mut x, mut y) = (gpu.upload(&values).unwrap(), gpu.zeros::<u32>(len).unwrap());
        let failing = Serial::new(Layout::of(&values), |range, out| match range.end < len {
            true => out.put(&values[range]),
            false => Err(Error::callback("the disk caught fire")),
        });
        assert_eq!(x.upload(failing).unwrap_err().kind(), ErrorKind::Callback);

        let launch = kernels.add(&queue, &x, &mut y).unwrap_err();
        assert!(launch.kind() == ErrorKind::Poisoned && launch.to_string().contains("caught fire"));
        assert_eq!(x.to_vec().unwrap_err().kind(), ErrorKind::Poisoned);
        assert_eq!(x.upload_at(0, &values[1..]).unwrap_err().kind(), ErrorKind::Poisoned);
        x.upload(&values).unwrap();
        kernels.add(&queue, &x, &mut y).unwrap();
        assert_same(&y.to_vec().unwrap(), &values);
    }
}

#[test]
fn work_that_a_panicking_submission_enqueued_is_still_waited_for() {
    let (gpu, queue, kernels) = bench();
    let values = pattern(large(), 1);
    let mut x = gpu.buffer::<u32>(large()).unwrap();
    kernels.delay(&queue);
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        queue.submit(x.overwrite(), |stream, x| -> Result<()> {
            stream.zero(x)?;
            std::panic::resume_unwind(Box::new("after enqueueing"))
        })
    }));
    assert!(panicked.is_err());
    assert_eq!(x.wait_timeout(std::time::Duration::MAX).unwrap_err().kind(), ErrorKind::Poisoned);
    x.upload(&values).unwrap();
    queue.wait().unwrap();
    assert_same(&x.to_vec().unwrap(), &values);
}

#[test]
fn a_pointer_serves_only_its_own_submission_and_access() {
    let (gpu, queue, _) = bench();
    let (other, mut x) = (gpu.queue().unwrap(), gpu.zeros::<u32>(4).unwrap());
    assert!(queue.submit(x.read(), |stream, x| stream.zero(x)).is_err());
    assert!(queue.submit(x.write(), |_, x| other.submit((), |stream, ()| stream.zero(x))).is_err());
}
