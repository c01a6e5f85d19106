//! Arrays of the program's own plain types.

use pinflow::{ErrorKind, View, ViewMut};

use crate::support::*;

/// Its size is no power of two.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
struct Particle {
    id: u32,
    position: [u32; 2],
}

// SAFETY: it is integers alone, with no padding.
unsafe impl bytemuck::Zeroable for Particle {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Particle {}

fn particles(len: usize, seed: u32) -> Vec<Particle> {
    bytemuck::cast_slice(&pattern(3 * len, seed)).to_vec()
}

#[test]
fn structs_go_through_buffers_and_are_the_records_of_a_pipeline() {
    let gpu = gpu();
    let values = particles(1001, 1);
    let buffer = gpu.upload(&values).unwrap();
    assert_eq!((buffer.len(), buffer.to_vec().unwrap()), (1001, values.clone()));
    assert!(pinflow::Array::from(buffer).typed::<[u32; 5]>().is_err());

    let mut output = particles(1001, 2);
    let pipeline = gpu.pipeline().input(View::of_pod(&values).unwrap()).chunk(100);
    let report = pipeline
        .output(ViewMut::of_pod(&mut output).unwrap())
        .run(|step| step.queue.copy(&step.inputs[0], &mut step.outputs[0]));
    assert_eq!((report.unwrap().records, output), (1001, values));
}

#[test]
fn a_shared_vector_of_structs_counts_structs_as_it_grows_and_in_ranges() {
    let (gpu, queue, _) = bench();
    let mut expected = particles(1000, 1);
    let mut shared = gpu.shared::<Particle>(0).unwrap();
    for part in expected.chunks(70) {
        shared.extend_from_slice(part).unwrap();
        queue.submit(shared.write(), |_, _| Ok(())).unwrap();
    }
    shared.truncate(900);
    expected.truncate(900);
    shared.host_mut_range(10..12).unwrap()[1].id = 7;
    expected[11].id = 7;
    assert!(shared.len() == 900 && shared.capacity() >= 1000);
    assert_eq!(shared.host_range(899..901).unwrap_err().kind(), ErrorKind::OutOfRange);

    let mut copy = gpu.buffer::<Particle>(900).unwrap();
    shared.copy_to(&queue, &mut copy).unwrap();
    assert_same(&copy.to_vec().unwrap(), &expected);
    shared.copy_from(&queue, &gpu.upload(&particles(900, 2)).unwrap()).unwrap();
    assert_same(shared.host_range(450..).unwrap(), &particles(900, 2)[450..]);
    let mut adopted = gpu.shared_builder().adopt(expected.clone()).unwrap();
    assert_same(adopted.host().unwrap(), &expected);
}

#[cfg(feature = "ndarray")]
#[test]
fn ndarray_views_keep_their_shape_and_strides_both_ways() {
    use ndarray::{Array3, s};

    let stack = Array3::from_shape_vec([4, 5, 6], pattern(120, 1)).unwrap();
    for part in [stack.slice(s![..;-1, 1..4, ..;2]), stack.slice(s![1..2, .., 0..0])] {
        let part = part.reversed_axes();
        let array = gpu().load(View::try_from(part).unwrap()).unwrap();
        assert_eq!(array.layout().shape(), part.shape());
        assert_eq!(array.to_vec::<u32>().unwrap(), Vec::from_iter(part.iter().copied()));

        let (a, b, c) = part.dim();
        let mut wide = Array3::<f64>::zeros([a, b, 2 * c]);
        array.download(ViewMut::try_from(wide.slice_mut(s![.., ..;-1, ..;2])).unwrap()).unwrap();
        assert_eq!(wide.slice(s![.., ..;-1, ..;2]), part.mapv(f64::from));
        assert!(wide.slice(s![.., .., 1..;2]).iter().all(|&gap| gap == 0.0));
    }
}
