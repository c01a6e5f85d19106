//! Events and registrations: the links to code that has queues and memory of its own.

use pinflow::{Array, Buffer, Device, ErrorKind, Event, Route};

use crate::support::*;

/// The same memory as an array that knows nothing of the first one's uses.
fn alias(array: &mut Array) -> Buffer<u32> {
    let (gpu, layout) = (array.device().clone(), array.layout().clone());
    array.wait().unwrap();
    let native = gpu.queue().unwrap().submit(array.write(), |_, x| Ok(x.native())).unwrap();
    // SAFETY: each test drops the alias first, and orders the two arrays' uses by an event.
    unsafe { gpu.borrow_array(native, layout) }.unwrap().typed().unwrap()
}

/// Checks that only `event`, as `pass` hands it on, orders a reader after a slow writer.
fn check_ordering(pass: impl Fn(&Device, &Event) -> Event) {
    let (gpu, slow, kernels) = bench();
    let (quick, values) = (gpu.queue().unwrap(), pattern(5000, 1));
    let x = gpu.upload(&values).unwrap();
    let [mut y, mut z] = [(); 2].map(|()| gpu.zeros::<u32>(5000).unwrap());
    let unordered = alias(&mut y);
    kernels.delay(&slow);
    kernels.add(&slow, &x, &mut y).unwrap();
    let event = slow.record().unwrap();
    quick.wait_for(&pass(&gpu, &event)).unwrap();
    kernels.add(&quick, &unordered, &mut z).unwrap();
    assert_same(&z.to_vec().unwrap(), &values);
    assert!(event.is_done().unwrap());
}

#[test]
fn a_queue_that_waits_for_an_event_sees_the_work_before_it() {
    check_ordering(|_, event| event.clone());
}

#[test]
fn a_borrowed_event_orders_a_queue_and_outlives_its_wrapper() {
    // SAFETY: the event outlives the wrapper.
    check_ordering(|gpu, event| unsafe { gpu.borrow_event(event.native()) }.unwrap());
}

#[test]
fn the_host_sees_the_work_before_an_event_that_it_has_waited_for() {
    let (gpu, queue, kernels) = bench();
    let values = pattern(5000, 1);
    let (x, mut y) = (gpu.upload(&values).unwrap(), gpu.zeros::<u32>(5000).unwrap());
    let unordered = alias(&mut y);
    kernels.delay(&queue);
    kernels.add(&queue, &x, &mut y).unwrap();
    queue.record().unwrap().wait().unwrap();
    assert_same(&unordered.to_vec().unwrap(), &values);
}

#[test]
fn a_null_event_and_one_of_another_device_are_refused() {
    let (ours, theirs) = (gpu(), Device::open("host").unwrap());
    let event = theirs.queue().unwrap().record().unwrap();
    let error = ours.queue().unwrap().wait_for(&event).unwrap_err();
    assert!(error.to_string().contains("the event belongs to another Device"), "{error}");
    // SAFETY: null is refused.
    let error = unsafe { ours.borrow_event(std::ptr::null_mut()) }.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn raw_memory_moves_directly_only_while_it_is_registered() {
    let gpu = gpu();
    let mut values = pattern(large(), 1);
    let mut array = gpu.buffer::<u32>(values.len()).unwrap();
    let (first, bytes) = (values.as_mut_ptr().cast(), size_of_val(&values[..]));
    // SAFETY: the vector outlives both registrations, and every transfer blocks.
    let [outer, inner] = [(); 2].map(|()| unsafe { gpu.register_raw(first, bytes) }.unwrap());
    assert_eq!([outer.is_pinned(), inner.is_pinned()], [gpu.info().can_register; 2]);
    drop(inner);
    assert_eq!(array.upload(&values).unwrap().route == Route::Direct, outer.is_pinned());
    assert_eq!(outer.is_pinned(), gpu.info().can_register);
    assert_same(&array.to_vec().unwrap(), &values);
    drop(outer);
    assert_ne!(array.upload(&values).unwrap().route, Route::Direct);
    // SAFETY: null is refused.
    assert!(unsafe { gpu.register_raw(std::ptr::null_mut(), 1) }.is_err());
}
