//! Blocking transfers, their routes and their refusals.

use pinflow::{
    Api, DType, Error, ErrorKind, KernelSource, Layout, Region, Route, Serial, SerialSink,
};

use crate::support::*;

#[test]
fn every_size_makes_the_round_trip() {
    let gpu = gpu();
    for len in [0, 1, 10, 4096, 4097, 10_000, 33_000, 65_537, large()] {
        let values = pattern(len, 1);
        assert_same(&gpu.upload(&values).unwrap().to_vec().unwrap(), &values);
    }
}

#[test]
fn source_may_change_as_soon_as_upload_returns() {
    let (gpu, queue, kernels) = bench();
    for len in [10, 10_000, large()] {
        let expected = pattern(len, 2);
        let (mut pageable, mut pinned) = (expected.clone(), gpu.pinned::<u32>(len).unwrap());
        pinned.copy_from_slice(&expected);
        kernels.delay(&queue);
        for source in [&mut pageable[..], &mut pinned[..]] {
            let buffer = gpu.upload(source).unwrap();
            source[len - 1] = 0;
            assert_same(&buffer.to_vec().unwrap(), &expected);
        }
    }
}

#[test]
fn pinned_memory_is_not_staged() {
    let gpu = gpu();
    let values = pattern(large(), 3);
    let mut buffer = gpu.buffer::<u32>(large()).unwrap();
    let staged = buffer.upload(&values).unwrap();
    assert_eq!((staged.route, staged.bytes_staged), (if_pinning(Route::Staged), 4 * large()));

    let mut pinned = gpu.pinned::<u32>(large()).unwrap();
    assert!(pinned.is_pinned() == pins() && pinned.iter().all(|&value| value == 0));
    let down = buffer.download(&mut pinned).unwrap();
    let up = buffer.upload_at(0, &pinned[1..]).unwrap();
    assert_eq!((down.route, down.bytes_downloaded), (if_pinning(Route::Direct), 4 * large()));
    assert_eq!((up.route, up.bytes_staged == 0), (if_pinning(Route::Direct), pins()));
    assert_same(&buffer.to_pinned().unwrap()[..large() - 1], &values[1..]);
}

#[test]
fn a_registered_vector_keeps_its_address_and_comes_back() {
    let gpu = gpu();
    let values = pattern(large(), 4);
    let address = values.as_ptr();
    let registered = gpu.register(values);
    assert_eq!((registered.as_ptr(), registered.is_pinned()), (address, gpu.info().can_register));
    let mut buffer = gpu.buffer::<u32>(large()).unwrap();
    let route = buffer.upload(&registered).unwrap().route;
    assert_eq!(
        route,
        if_pinning(if gpu.info().can_register { Route::Direct } else { Route::Staged })
    );
    let values = registered.into_vec();
    assert_eq!(values.as_ptr(), address);
    assert_eq!(buffer.upload(&values).unwrap().route, if_pinning(Route::Staged));
    assert_same(&buffer.to_vec().unwrap(), &values);
}

#[test]
fn a_reused_pinned_block_is_zero_again() {
    let gpu = gpu();
    gpu.pinned::<u32>(large()).unwrap().fill(7);
    assert!(gpu.pinned::<u32>(large()).unwrap().iter().all(|&value| value == 0));
}

#[test]
fn a_partial_transfer_leaves_the_rest_alone() {
    let gpu = gpu();
    let (mut expected, patch) = (pattern(large(), 5), pattern(large() / 3, 6));
    let mut buffer = gpu.upload(&expected).unwrap();
    for (first, len) in [(1, patch.len()), (large() - patch.len(), patch.len()), (77, 5)] {
        buffer.upload_at(first, &patch[..len]).unwrap();
        expected[first..first + len].copy_from_slice(&patch[..len]);
    }
    let mut part = vec![0u32; large() - 10];
    buffer.download_at(7, &mut part).unwrap();
    assert_same(&part, &expected[7..large() - 3]);
}

#[test]
fn serial_sources_and_sinks_get_their_ranges_in_order() {
    let gpu = gpu();
    let (values, mut next, mut received) = (pattern(large(), 7), 0, Vec::new());
    let source = Serial::new(Layout::of(&values), |range, out| {
        assert_eq!(std::mem::replace(&mut next, range.end), range.start);
        out.put(&values[range])
    });
    let sink = SerialSink::new(Layout::of(&values), |range, from| {
        assert_eq!(received.len(), range.start);
        received.resize(range.end, 0u32);
        from.take(&mut received[range])
    });
    gpu.load(source).unwrap().download(sink).unwrap();
    assert_same(&received, &values);
}

#[test]
fn copies_on_the_device_move_exactly_their_region() {
    let (gpu, queue, _) = bench();
    let values = pattern(1000, 8);
    let (from, mut to) = (gpu.upload(&values).unwrap(), gpu.zeros::<u32>(500).unwrap());
    let copy = |to: &mut pinflow::Array, region| {
        queue.submit((from.read(), to.write()), |stream, (from, to)| stream.copy(from, to, region))
    };
    copy(&mut to, Region::new(7).from(3).to(11).rows(9, 100, 50)).unwrap();
    copy(&mut to, Region::new(2).from(998).to(498)).unwrap();
    let mut expected = vec![0; 500];
    for row in 0..9 {
        expected[11 + 50 * row..][..7].copy_from_slice(&values[3 + 100 * row..][..7]);
    }
    expected[498..].copy_from_slice(&values[998..]);
    assert_same(&to.to_vec().unwrap(), &expected);
    assert_eq!(copy(&mut to, Region::new(2).to(499)).unwrap_err().kind(), ErrorKind::OutOfRange);
}

#[test]
fn misuse_is_refused_and_changes_nothing() {
    let (gpu, queue, _) = bench();
    let mut buffer = gpu.upload(&[1u32, 2, 3]).unwrap();
    let kind = |error: Error| error.kind();
    assert_eq!(kind(buffer.upload([1u32, 2]).unwrap_err()), ErrorKind::InvalidInput);
    assert_eq!(kind(buffer.upload_at(2, [1u32, 2]).unwrap_err()), ErrorKind::OutOfRange);
    assert_eq!(kind(buffer.upload_at(usize::MAX, [1u32]).unwrap_err()), ErrorKind::OutOfRange);
    assert_eq!(kind(buffer.upload([[0f32; 2]; 3]).unwrap_err()), ErrorKind::InvalidInput);
    assert_eq!(kind(buffer.download(&mut [0u32; 4]).unwrap_err()), ErrorKind::InvalidInput);
    assert_eq!(kind(gpu.buffer::<u64>(usize::MAX / 4).unwrap_err()), ErrorKind::InvalidInput);
    assert_eq!(kind(gpu.buffer::<u8>(1 << 60).unwrap_err()), ErrorKind::OutOfMemory);
    assert_eq!(kind(gpu.pinned::<u8>(1 << 60).unwrap_err()), ErrorKind::OutOfMemory);
    assert!(gpu.array(Layout::new(DType::F32, &[3]).unwrap()).unwrap().typed::<u32>().is_err());

    let foreign = pinflow::Device::open("host").unwrap().upload(&[7u32; 3]).unwrap();
    assert!(queue.copy(&foreign, &mut buffer).unwrap_err().to_string().contains("another Device"));
    assert_eq!(buffer.to_vec().unwrap(), [1, 2, 3]);
}

#[test]
fn the_device_budget_is_hard_and_idle_memory_does_not_count_against_it() {
    let gpu = builder().memory(1 << 20).best().unwrap();
    let held = gpu.buffer::<u8>(600 << 10).unwrap();
    let error = gpu.buffer::<u8>(500 << 10).unwrap_err();
    assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("1 MiB"));
    drop(held);
    gpu.buffer::<u8>(1 << 20).unwrap();
    assert_eq!(gpu.usage().peak, 1 << 20);
    gpu.trim();
    assert_eq!(gpu.usage().used, 0);
}

#[test]
fn a_kernel_that_does_not_compile_shows_the_log() {
    let gpu = gpu();
    let error = gpu.kernel(&portable("broken", "uint n", "no_such_name = n;")).unwrap_err();
    if matches!(gpu.info().api, Api::Cuda | Api::OpenCl) {
        assert_eq!(error.kind(), ErrorKind::Compile);
        assert!(error.to_string().contains("no_such_name"), "{error}");
    } else {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
    }
    assert!(gpu.kernel(&KernelSource::new("formless")).is_err());
}
