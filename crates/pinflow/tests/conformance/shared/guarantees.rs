//! What a caller can require of a shared array, and adopting existing memory.

use pinflow::{Api, ErrorKind, Grid, KernelSource, Placement};

use super::{automatic, each_placement, moved, placements};
use crate::support::{assert_same, bench, gpu, pattern};

const PAGE: usize = 4096;

#[test]
fn a_lasting_address_lasts_and_caps_growth() {
    let (gpu, queue, _) = bench();
    let mut x = automatic(&gpu).lasting_address().capacity(5000).zeros::<u32>(0).unwrap();
    let address = x.address().unwrap().as_ptr().cast_const();
    for value in 0..5 {
        x.extend([value; 1000]).unwrap();
        queue.submit(x.write(), |_, _| Ok(())).unwrap();
        assert_eq!(x.host().unwrap().as_ptr(), address);
    }
    assert!(x.push(5).unwrap_err().to_string().contains("capacity of 5000"));
    x.truncate(10);
    assert!(x.extend((0..9000).filter(|_| true)).is_err());
    assert_eq!(x.host().unwrap(), [0; 10]);
}

#[test]
fn a_guarantee_is_given_or_named_as_missing() {
    let gpu = gpu();
    for plain in each_placement(&gpu, 1) {
        let builder = gpu.shared_builder().placement(plain.placement());
        let lasting = plain.address().is_some();
        for (builder, given, name) in [
            (builder.clone().zero_copy(), plain.is_zero_copy(), "zero copy"),
            (builder.clone().lasting_address(), lasting, "lasting address"),
            (builder.coherent(), plain.is_coherent(), if lasting { "coherent" } else { "lasting" }),
        ] {
            let refusal = builder.zeros::<u32>(1).err();
            assert_eq!(refusal.is_none(), given, "{name}: {refusal:?}");
            assert!(refusal.is_none_or(|error| error.to_string().contains(name)));
        }
    }
    let absent =
        if gpu.info().api == Api::OpenCl { Placement::HostMemory } else { Placement::FineSvm };
    let error = gpu.shared_builder().placement(absent).zeros::<u8>(1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains(&absent.to_string()), "{error}");
}

#[test]
fn coherent_memory_needs_only_a_wait() {
    let (gpu, queue, kernels) = bench();
    let (values, mut seen) = (pattern(3000, 1), gpu.buffer::<u32>(3000).unwrap());
    for mut x in each_placement(&gpu, 3000).filter(|x| x.is_coherent()) {
        let first = x.address().unwrap().as_ptr();
        // SAFETY: the array is coherent, and no kernel has been given it.
        unsafe { first.copy_from(values.as_ptr(), 3000) };
        x.copy_to(&queue, &mut seen).unwrap();
        assert_same(&seen.to_vec().unwrap(), &values);

        kernels.delay(&queue);
        queue.submit(x.overwrite(), |stream, x| stream.zero(x)).unwrap();
        x.wait().unwrap();
        // SAFETY: its kernels are done.
        assert_same(unsafe { std::slice::from_raw_parts(first, 3000) }, &[0; 3000]);
    }
}

#[test]
fn under_svm_the_host_and_the_kernel_see_one_address() {
    let (gpu, queue, _) = bench();
    let svm = [Placement::FineSvm, Placement::CoarseSvm];
    let offered: Vec<_> = placements(&gpu).into_iter().filter(|p| svm.contains(p)).collect();
    if offered.is_empty() {
        assert!(!gpu.info().driver.contains("Portable Computing Language"), "PoCL has SVM");
        return eprintln!("skipped: {} has no SVM", gpu.info());
    }
    let source = "kernel void whereabouts(global ulong *x) { x[0] = (ulong)x; }";
    let whereabouts = gpu.kernel(&KernelSource::new("whereabouts").opencl(source)).unwrap();
    for placement in offered {
        let mut x = gpu.shared_builder().placement(placement).zeros::<u64>(1).unwrap();
        // SAFETY: the argument matches, and the kernel writes one element.
        let launched = queue.submit(x.overwrite(), |stream, x| unsafe {
            stream.launch(&whereabouts, Grid::blocks([1; 3], [1; 3]), &[x.into()])
        });
        launched.unwrap();
        let slice = x.host().unwrap();
        assert_eq!(slice[0], slice.as_ptr() as u64, "{placement}");
    }
}

#[test]
fn an_adopted_vector_keeps_its_address_and_can_grow() {
    let (gpu, queue, _) = bench();
    let (values, mut seen) = (pattern(70_001, 2), gpu.buffer::<u32>(70_001).unwrap());
    let (address, mut expected) = (values.as_ptr(), values.clone());
    let mut x = automatic(&gpu).adopt(values).unwrap();
    x.copy_to(&queue, &mut seen).unwrap();
    assert_same(&seen.to_vec().unwrap(), &expected);
    queue.submit(x.overwrite_range(..9), |stream, x| stream.zero(x)).unwrap();
    expected[..9].fill(0);
    assert_eq!(x.host_range(..1).unwrap().as_ptr(), address);
    x.push(1).unwrap();
    expected.push(1);
    assert_same(x.host().unwrap(), &expected);
    assert!(automatic(&gpu).adopt(Vec::<u32>::new()).unwrap().is_empty());
}

#[test]
fn adopted_memory_is_used_in_place_or_copied_with_a_reason_but_never_if_that_is_forbidden() {
    let (gpu, queue, _) = bench();
    for (offset, len) in [(0, 64 * PAGE), (16, 1_000_003)] {
        let mut memory: Vec<u8> = bytemuck::cast_slice(&pattern(len / 4 + PAGE, 3)).to_vec();
        let start = memory.as_ptr().align_offset(PAGE) + offset;
        let (mut expected, first) = (memory.clone(), memory[start..].as_mut_ptr());
        // SAFETY: `memory` outlives each array, and is not touched meanwhile.
        let strict = unsafe { automatic(&gpu).zero_copy().adopt_raw(first, len) };
        let refusal = strict.map(|x| assert!(x.is_zero_copy())).err().map(|e| e.to_string());
        // SAFETY: as above.
        let mut x = unsafe { automatic(&gpu).adopt_raw(first, len) }.unwrap();
        assert_eq!(x.is_zero_copy(), refusal.is_none() && gpu.info().shares_memory);
        if gpu.info().api == Api::OpenCl && offset > 0 {
            let rule = "starts 16 bytes past one and is 1000003 long";
            assert!(refusal.as_ref().is_some_and(|text| text.contains(rule)), "{refusal:?}");
            assert!(x.reason().contains("copied") || !gpu.info().shares_memory, "{}", x.reason());
        }

        let mut seen = gpu.buffer::<u8>(len).unwrap();
        let (uploaded, _) = moved(&gpu, || x.copy_to(&queue, &mut seen).unwrap());
        assert_eq!(uploaded, if x.is_zero_copy() { 0 } else { len });
        assert_same(&seen.to_vec().unwrap(), &expected[start..][..len]);
        queue.submit(x.overwrite(), |stream, x| stream.zero(x)).unwrap();
        assert_eq!(x.host().unwrap().as_ptr(), first);
        drop(x);
        expected[start..][..len].fill(0);
        assert_same(&memory, &expected);
    }
}

#[test]
fn a_refused_vector_comes_back() {
    let builder = gpu().shared_builder().placement(Placement::Mirrored).zero_copy();
    assert_eq!(builder.adopt(vec![1u8, 2, 3]).unwrap_err().buffer, Some(vec![1, 2, 3]));
}

#[test]
fn an_array_that_the_host_only_writes_refuses_to_be_read_there() {
    let (gpu, queue, _) = bench();
    let mut x = automatic(&gpu).host_writes_only().zeros::<u32>(0).unwrap();
    let mut seen = gpu.buffer::<u32>(3000).unwrap();
    pattern(3000, 4).into_iter().for_each(|value| x.push(value).unwrap());
    assert_eq!(x.host().unwrap_err().kind(), ErrorKind::InvalidInput);
    x.copy_to(&queue, &mut seen).unwrap();
    assert_same(&seen.to_vec().unwrap(), &pattern(3000, 4));
}
