//! Life inside a program that has its own context, queues and memory.

use std::ptr::null_mut;

use pinflow::{Array, Device, ErrorKind, Layout, Queue, Route};

use crate::application::{GLOBAL_CAPTURE, Handle, application, cuda};
use crate::support::*;

fn native(queue: &Queue, array: &mut Array) -> (Handle, Handle) {
    queue.submit(array.write(), |stream, array| Ok((stream.native(), array.native()))).unwrap()
}

#[test]
fn a_borrowed_queue_and_array_are_ordered_and_outlive_the_borrow() {
    let (gpu, queue, kernels) = bench();
    let (x, y) = (pattern(large(), 1), pattern(large(), 2));
    let (on_x, mut owner) = (gpu.upload(&x).unwrap(), gpu.zeros::<u32>(large()).unwrap());
    let (stream, memory) = native(&queue, &mut owner);
    queue.wait().unwrap();
    for hand_over in [false, true] {
        // SAFETY: `queue` and `owner` outlive both, and are idle.
        let (lent_queue, mut lent) = unsafe {
            (gpu.borrow_queue(stream).unwrap(), gpu.borrow_array(memory, Layout::of(&y)).unwrap())
        };
        lent.upload(&y).unwrap();
        kernels.delay(&lent_queue);
        kernels.add(&lent_queue, &on_x, &mut lent).unwrap();
        if hand_over {
            lent.hand_over(&lent_queue).unwrap();
            native(&queue, &mut owner);
        } else {
            drop(lent);
        }
        assert_same(&owner.to_vec().unwrap(), &sum(&x, &y));
    }
}

#[test]
fn null_memory_is_refused() {
    // SAFETY: a null handle is refused before any use.
    let refused = unsafe { gpu().borrow_array(null_mut(), Layout::of(&[0u8])) };
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_context_of_the_caller_is_used_and_left_as_it_was() {
    let primary = gpu();
    let (driver, _) = application(&primary);
    let current = || {
        let mut context = null_mut();
        assert_eq!(cuda!(driver, cuCtxGetCurrent(&mut context => *mut Handle)), 0);
        context
    };
    let (mut own, mut memory, values) = (null_mut(), 0u64, pattern(large(), 1));
    assert_eq!(cuda!(driver, cuCtxCreate_v2(&mut own => *mut Handle, 0 => u32, 0 => i32)), 0);
    assert_eq!(cuda!(driver, cuMemAlloc_v2(&mut memory => *mut u64, 4 * large() => usize)), 0);

    assert_same(&primary.upload(&values).unwrap().to_vec().unwrap(), &values);
    assert_eq!(current(), own);
    // SAFETY: the context and the memory outlive the device and the array.
    unsafe {
        let guest = Device::builder().borrow_cuda(own).unwrap();
        assert!(
            guest.borrow_array(memory as Handle, Layout::of(&values).stacked(2).unwrap()).is_err()
        );
        guest.borrow_array(memory as Handle, Layout::of(&values)).unwrap().upload(&values).unwrap();
    }

    let mut back = vec![0u32; large()];
    let to = back.as_mut_ptr();
    assert_eq!(
        cuda!(driver, cuMemcpyDtoH_v2(to => *mut u32, memory => u64, 4 * large() => usize)),
        0
    );
    assert_same(&back, &values);
    assert_eq!(current(), own);
    assert_eq!(cuda!(driver, cuCtxDestroy_v2(own => Handle)), 0);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_memory_that_another_library_pinned_moves_exactly_and_stays_pinned() {
    const MIB: usize = 1 << 20;
    let gpu = gpu();
    let (driver, _) = application(&gpu);
    let expected = pattern(4 * MIB, 1);
    // In elements: the middle, an unaligned start, all of it, and the edges of a small array.
    let cases = [(MIB..3 * MIB, 4 * MIB), (0..MIB + 3, 4 * MIB), (0..4 * MIB, 4 * MIB)];
    for (pinned, len) in cases.into_iter().chain([(0..1001, 3000), (2000..3000, 3000)]) {
        let mut values = expected[..len].to_vec();
        let (start, bytes) = (values[pinned.clone()].as_mut_ptr(), 4 * pinned.len());
        assert_eq!(
            cuda!(driver, cuMemHostRegister_v2(start => *mut u32, bytes => usize, 0 => u32)),
            0
        );
        let mut buffer = gpu.buffer::<u32>(len).unwrap();
        let report = buffer.upload(&values).unwrap();
        if pinned.len() == len {
            assert_eq!((report.route, report.bytes_staged), (Route::Direct, 0));
        }
        values.fill(0);
        buffer.download(&mut values).unwrap();
        assert_same(&values, &expected[..len]);
        assert_eq!(cuda!(driver, cuMemHostUnregister(start => *mut u32)), 0);
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_stream_that_is_capturing_is_refused_and_its_capture_survives() {
    let gpu = gpu();
    let ((driver, stream), mut graph) = (application(&gpu), null_mut());
    // SAFETY: the stream is never destroyed.
    let (queue, x) = (unsafe { gpu.borrow_queue(stream) }.unwrap(), gpu.upload(&[1u8]).unwrap());
    assert_eq!(cuda!(driver, cuStreamBeginCapture_v2(stream => Handle, GLOBAL_CAPTURE => u32)), 0);
    let refusal = queue.submit(x.read(), |_, _| Ok(())).unwrap_err();
    assert_eq!(cuda!(driver, cuStreamEndCapture(stream => Handle, &mut graph => *mut Handle)), 0);
    assert!(refusal.to_string().contains("captur"), "{refusal}");
    queue.submit(x.read(), |_, _| Ok(())).unwrap();
}
