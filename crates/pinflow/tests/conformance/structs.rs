//! Arrays of the program's own plain types.

use pinflow::{ErrorKind, Region, View, ViewMut};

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

#[test]
fn positions_in_a_buffer_of_structs_count_structs() {
    let mut expected = particles(10, 1);
    let mut buffer = gpu().upload(&expected).unwrap();
    let pair = particles(2, 2);
    buffer.upload_at(3, View::of_pod(&pair).unwrap()).unwrap();
    expected[3..5].copy_from_slice(&pair);
    let mut part = particles(4, 3);
    buffer.download_at(2, ViewMut::of_pod(&mut part).unwrap()).unwrap();
    assert_eq!(part, expected[2..6]);

    let past_the_end = buffer.upload_at(9, View::of_pod(&pair).unwrap());
    assert_eq!(past_the_end.unwrap_err().kind(), ErrorKind::OutOfRange);
    assert_eq!(buffer.upload_at(0, [1u32; 12]).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(buffer.upload_at(0, [1u8; 5]).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(buffer.to_vec().unwrap(), expected);
}

#[test]
fn pointers_to_structs_count_structs_in_lengths_ranges_and_copies() {
    let (gpu, queue, _) = bench();
    let values = particles(10, 1);
    let buffer = gpu.upload(&values).unwrap();
    let bytes = gpu.load(View::of_pod(&values).unwrap()).unwrap();
    let mut expected = particles(10, 2);
    let mut shared = gpu.shared_builder().adopt(expected.clone()).unwrap();
    let uses = (buffer.read(), bytes.read(), shared.write_range(2..8));
    let copied = queue.submit(uses, |stream, (buffer, bytes, shared)| {
        assert_eq!((buffer.len(), bytes.len(), shared.len(), shared.range()), (10, 120, 10, 2..8));
        stream.zero(shared)?;
        stream.copy(buffer, shared, Region::new(1).from(1).to(2).rows(2, 3, 2))?;
        stream.copy(bytes, shared, Region::new(2).from(8).to(6))
    });
    copied.unwrap();
    let zero = bytemuck::Zeroable::zeroed();
    expected[2..8].copy_from_slice(&[values[1], zero, values[4], zero, values[8], values[9]]);
    assert_eq!(shared.host().unwrap(), expected);

    let mut others = gpu.zeros::<[u32; 5]>(6).unwrap();
    let uses = (buffer.read(), others.write());
    let mixed = queue.submit(uses, |stream, (from, to)| stream.copy(from, to, Region::new(1)));
    assert_eq!(mixed.unwrap_err().kind(), ErrorKind::InvalidInput);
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
