//! Shared arrays, in every placement that the device has. Managed memory is left to `sim`.

mod guarantees;
mod model;

use std::panic::{AssertUnwindSafe, catch_unwind};

use pinflow::{Api, Device, ErrorKind, Grid, Placement, Region, Shared, SharedBuilder};

use crate::support::{assert_same, bench, gpu, is_slow, large, pattern, portable, sum};

/// A builder that chooses for itself.
fn automatic(gpu: &Device) -> SharedBuilder {
    match gpu.info().api {
        Api::Cuda => gpu.shared_builder().avoid(Placement::Managed),
        _ => gpu.shared_builder(),
    }
}

/// The placements in which the host may read.
fn placements(gpu: &Device) -> Vec<Placement> {
    let mut placements = model::placements(gpu);
    placements.retain(|&placement| {
        match gpu.shared_builder().placement(placement).zeros::<u8>(1) {
            Ok(_) => true,
            Err(error) if error.to_string().contains("uncached") => false,
            Err(error) => panic!("{error}"),
        }
    });
    placements
}

/// `len` zeros in each of those.
fn each_placement(gpu: &Device, len: usize) -> impl Iterator<Item = Shared<u32>> {
    placements(gpu).into_iter().map(move |placement| {
        println!("in {placement}");
        gpu.shared_builder().placement(placement).zeros(len).unwrap()
    })
}

/// The bytes that `work` uploads and downloads.
fn moved(gpu: &Device, work: impl FnOnce()) -> (usize, usize) {
    let before = gpu.traffic();
    work();
    (
        gpu.traffic().bytes_uploaded - before.bytes_uploaded,
        gpu.traffic().bytes_downloaded - before.bytes_downloaded,
    )
}

#[test]
fn random_uses_match_a_vector_and_move_no_needless_byte() {
    let gpu = gpu();
    for placement in placements(&gpu) {
        model::check(&gpu, placement, if is_slow() { 12 } else { 32 });
    }
}

#[test]
fn overwriting_on_the_device_and_reading_on_the_host_never_uploads() {
    let ((gpu, queue, kernels), len) = (bench(), large());
    let step = gpu.upload(&pattern(len, 1)).unwrap();
    let chosen = automatic(&gpu).zeros::<u32>(len).unwrap();
    assert_eq!(chosen.is_zero_copy(), gpu.info().shares_memory, "{}", chosen.reason());
    for mut b in each_placement(&gpu, len).chain([chosen]) {
        let (mut a, mut expected) = (gpu.zeros::<u32>(len).unwrap(), vec![0; len]);
        let copies = usize::from(b.placement() == Placement::Mirrored);
        for _ in 0..2 {
            expected = sum(&expected, &pattern(len, 1));
            let traffic = moved(&gpu, || {
                kernels.add(&queue, &step, &mut a).unwrap();
                b.copy_from(&queue, &a).unwrap();
                b.prefetch_to_host(..).unwrap();
                kernels.add(&queue, &step, &mut gpu.zeros::<u32>(1000).unwrap()).unwrap();
                assert_same(b.host().unwrap(), &expected);
                assert_same(b.host().unwrap(), &expected);
            });
            assert_eq!(traffic, (0, copies * 4 * len));
        }
    }
}

#[test]
fn overwriting_half_keeps_the_other_half() {
    let ((gpu, queue, _), len) = (bench(), large());
    for mut x in each_placement(&gpu, len) {
        let mut expected = pattern(len, 2);
        x.host_overwrite().unwrap().copy_from_slice(&expected);
        expected[..len / 2].fill(0);
        let traffic = moved(&gpu, || {
            queue.submit(x.overwrite_range(..len / 2), |stream, half| stream.zero(half)).unwrap();
            assert_same(x.host().unwrap(), &expected);
        });
        assert_eq!(traffic, (0, usize::from(x.placement() == Placement::Mirrored) * (len / 2) * 4));
    }
}

#[test]
fn the_host_waits_for_kernels_that_write_and_before_it_writes_for_those_that_read() {
    let ((gpu, queue, kernels), len) = (bench(), large());
    let first = gpu.upload(&pattern(len, 3)).unwrap();
    for mut x in each_placement(&gpu, len) {
        kernels.delay(&queue);
        x.copy_from(&queue, &first).unwrap();
        assert_same(x.host().unwrap(), &pattern(len, 3));

        let (mut seen, next) = (gpu.buffer::<u32>(len).unwrap(), pattern(len, 4));
        x.host_overwrite().unwrap().copy_from_slice(&next);
        kernels.delay(&queue);
        x.copy_to(&queue, &mut seen).unwrap();
        x.host_mut().unwrap().fill(0);
        assert_same(&seen.to_vec().unwrap(), &next);
    }
}

#[test]
fn a_kernel_takes_it_like_any_array() {
    let (gpu, queue, _) = bench();
    let triple = portable("triple", "G uint *x, uint n", "if (i < n) x[i] *= 3;").host(|args| {
        args.output::<u32>(0)?.iter_mut().for_each(|x| *x *= 3);
        Ok(())
    });
    let triple = gpu.kernel(&triple).unwrap();
    for mut x in each_placement(&gpu, 0) {
        let mut expected = Vec::new();
        for round in [0, 1, 700, 1500] {
            x.extend(0..round).unwrap();
            expected = expected.into_iter().chain(0..round).map(|value| value * 3).collect();
            // SAFETY: the arguments match, and the kernel stays below the length.
            let launched = queue.submit(x.write(), |stream, x| unsafe {
                stream.launch(&triple, Grid::linear(x.len()), &[x.into(), (x.len() as u32).into()])
            });
            launched.unwrap();
            assert_same(x.host().unwrap(), &expected);
        }
    }
}

#[test]
fn it_may_be_dropped_while_kernels_and_moves_use_it() {
    let ((gpu, queue, kernels), len) = (bench(), large());
    for mut x in each_placement(&gpu, len) {
        let mut seen = gpu.buffer::<u32>(len).unwrap();
        x.host_overwrite().unwrap().copy_from_slice(&pattern(len, 5));
        kernels.delay(&queue);
        x.copy_to(&queue, &mut seen).unwrap();
        queue.submit(x.overwrite(), |stream, x| stream.zero(x)).unwrap();
        x.prefetch_to_host(..).unwrap();
        let placement = x.placement();
        drop(x);
        let mut next = gpu.shared_builder().placement(placement).zeros::<u32>(len).unwrap();
        next.host_overwrite().unwrap().fill(7);
        assert_same(&seen.to_vec().unwrap(), &pattern(len, 5));
        assert!(next.host().unwrap().iter().all(|&value| value == 7));
    }
}

#[test]
fn discarded_elements_cannot_be_read_until_they_are_overwritten() {
    let (gpu, queue, _) = bench();
    for mut x in each_placement(&gpu, 100) {
        x.host_mut().unwrap().fill(5);
        x.discard(10..20).unwrap();
        let error = x.host().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Poisoned);
        assert!(error.to_string().contains("elements 10..20"), "{error}");
        assert_eq!(queue.submit(x.read(), |_, _| Ok(())).unwrap_err().kind(), ErrorKind::Poisoned);
        assert_eq!(x.host_range(20..).unwrap(), [5; 80]);

        // Whatever an overwrite leaves alone was once written, and is never fresh memory.
        x.host_overwrite_range(10..15).unwrap();
        queue.submit(x.overwrite_range(15..20), |_, _| Ok(())).unwrap();
        assert!(x.host().unwrap().iter().all(|value| [0, 5].contains(value)));
        x.host_overwrite().unwrap();
        queue.submit(x.overwrite(), |_, _| Ok(())).unwrap();
        assert!(x.host().unwrap().iter().all(|value| [0, 5].contains(value)));
    }
}

#[test]
fn a_submission_that_is_refused_loses_nothing_and_one_that_panics_only_its_range() {
    let (gpu, queue, _) = bench();
    for mut x in each_placement(&gpu, 100) {
        x.host_mut().unwrap().fill(5);
        let other = automatic(&gpu).zeros::<u32>(3).unwrap();
        let refused = queue.submit((x.overwrite(), other.read_range(..4)), |_, _| Ok(()));
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::OutOfRange);
        assert_eq!(x.host().unwrap(), [5; 100]);

        let panicking = || queue.submit::<_, ()>(x.write_range(..10), |_, _| panic!("on purpose"));
        assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
        assert!(x.host().unwrap_err().to_string().contains("panicked"));
        assert_eq!(x.host_range(10..).unwrap(), [5; 90]);
    }
}

#[test]
fn wrong_ranges_shapes_and_devices_are_errors() {
    let (gpu, queue, _) = bench();
    let mut x = automatic(&gpu).zeros::<u32>(10).unwrap();
    for (start, end) in [(0, 11), (7, 3), (usize::MAX, usize::MAX)] {
        assert_eq!(x.host_range(start..end).unwrap_err().kind(), ErrorKind::OutOfRange);
        assert_eq!(x.discard(start..end).unwrap_err().kind(), ErrorKind::OutOfRange);
    }
    assert_eq!(x.prefetch_to_host(..=usize::MAX).unwrap_err().kind(), ErrorKind::OutOfRange);
    let mut y = gpu.zeros::<u32>(10).unwrap();
    let outside = queue.submit((x.read_range(2..5), y.write()), |stream, (x, y)| {
        stream.copy(x, y, Region::new(3).from(3))
    });
    assert_eq!(outside.unwrap_err().kind(), ErrorKind::OutOfRange);
    assert!(x.copy_from(&queue, &gpu.zeros::<f32>(10).unwrap()).is_err());
    assert!(
        Device::open("host").unwrap().queue().unwrap().submit(x.read(), |_, _| Ok(())).is_err()
    );
    assert!(x.reserve(usize::MAX).is_err() && x.resize(1 << 58, 0).is_err());
    assert!(automatic(&gpu).zeros::<u32>(usize::MAX).is_err());
    assert_eq!(x.host().unwrap(), [0; 10]);
}
