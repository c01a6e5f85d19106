//! Views and conversions through the engine, against plain loops.

use pinflow::{ByteOrder, DType, Gather, Layout, View, ViewMut};
use proptest::prelude::*;

use crate::support::*;

#[test]
fn a_column_slice_a_transpose_a_flip_and_a_broadcast_equal_their_copies() {
    let gpu = gpu();
    let (rows, columns) = (large() / 700, 700);
    let values = pattern(rows * columns, 1);
    let row = 4 * columns as isize;
    let views = [
        ([rows, 300], 4 * 50, [row, 4]),
        ([columns, rows], 0, [4, row]),
        ([rows, columns], 4 * (values.len() - 1), [-row, -4]),
        ([rows, columns], 0, [0, 4]),
    ];
    for (shape, offset, strides) in views {
        let layout = Layout::new(DType::U32, &shape).unwrap();
        let view = View::strided(bytemuck::cast_slice(&values), layout, offset, &strides).unwrap();
        let at = |i: usize| {
            let (r, c) = ((i / shape[1]) as isize, (i % shape[1]) as isize);
            values[(offset as isize + r * strides[0] + c * strides[1]) as usize / 4]
        };
        let expected: Vec<u32> = (0..shape[0] * shape[1]).map(at).collect();
        assert_same(&gpu.load(view).unwrap().typed::<u32>().unwrap().to_vec().unwrap(), &expected);
    }
}

#[test]
fn gathered_records_arrive_in_their_order() {
    let gpu = gpu();
    let (rows, len) = (large() / 1024, 1024);
    let values = pattern(rows * len, 1);
    let order: Vec<usize> = (0..rows).map(|i| i * i % rows).collect();
    let expected: Vec<u32> =
        order.iter().flat_map(|i| &values[i * len..][..len]).copied().collect();
    let source = Gather::new(View::new(&values).shaped(&[rows, len]).unwrap(), order).unwrap();
    assert_same(&gpu.load(source).unwrap().typed::<u32>().unwrap().to_vec().unwrap(), &expected);
}

/// Only with many threads are pieces interleaved, and short transfers left to their caller to send.
#[test]
fn many_workers_move_short_and_long_views_exactly_and_leave_the_gaps_alone() {
    let gpu = builder().threads(16).best().unwrap();
    let (columns, pitch) = (3001, 3005);
    for rows in [300, 301, 302, 1500] {
        let values = pattern(rows * pitch, rows as u32);
        let (layout, strides) =
            (Layout::new(DType::U32, &[rows, columns]).unwrap(), [4 * pitch as isize, 4]);
        let view =
            View::strided(bytemuck::cast_slice(&values), layout.clone(), 4, &strides).unwrap();
        let (array, mut result) = (gpu.load(view).unwrap(), vec![7; values.len()]);
        let room = bytemuck::cast_slice_mut(&mut result);
        array.download(ViewMut::strided(room, layout, 4, &strides).unwrap()).unwrap();
        let expected = |i: usize| if (1..=columns).contains(&(i % pitch)) { values[i] } else { 7 };
        assert_same(&result, &(0..values.len()).map(expected).collect::<Vec<_>>());
    }
}

/// What a small whole number becomes on its way through `dtype`.
fn through(value: i16, dtype: DType) -> f64 {
    let x = f64::from(value);
    match dtype {
        DType::U8 => x.clamp(0.0, 255.0),
        DType::I8 => x.clamp(-128.0, 127.0),
        DType::U16 | DType::U32 | DType::U64 => x.max(0.0),
        DType::F16 => pinflow::f16::from_f32(value.into()).into(),
        DType::BF16 => pinflow::bf16::from_f32(value.into()).into(),
        _ => x,
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(scaled(48, 48, 4) as u32))]

    #[test]
    fn any_layout_conversion_length_and_chunk_equals_a_scalar_loop(
        (rows, columns) in (0..scaled(400, 400, 100), 1..300usize),
        (step, gap, flip) in (1..3usize, 0..9usize, any::<bool>()),
        big_endian: bool,
        dtype in prop::sample::select(DType::ALL).prop_filter("not a number of 16 bits", |t| t.is_arithmetic()),
        (staging, threads) in (prop_oneof![0..1usize << 16, 0..1usize << 20], 1..5usize),
    ) {
        let gpu = builder().staging(staging).threads(threads).best().unwrap();
        let pitch = columns * step + gap;
        let stored: Vec<i16> = pattern(rows * pitch, 1).iter().map(|v| (v >> 9) as i16 / 8).collect();
        let place = |i: usize| {
            let row = if flip { rows - 1 - i / columns } else { i / columns };
            row * pitch + i % columns * step
        };
        let first = if rows > 0 { place(0) } else { 0 };
        let strides = [if flip { -(pitch as isize) } else { pitch as isize }, step as isize];
        let layout = Layout::new(DType::I16, &[rows, columns]).unwrap();
        let order = if big_endian { ByteOrder::Big } else { ByteOrder::Little };
        let encode = if big_endian { i16::to_be_bytes } else { i16::to_le_bytes };
        let bytes: Vec<u8> = stored.iter().copied().flat_map(encode).collect();

        let view = View::strided(&bytes, layout.clone(), 2 * first, &strides.map(|s| 2 * s)).unwrap();
        let array = gpu.load_as(view.byte_order(order), dtype).unwrap();
        let mut result = vec![-0.5f64; stored.len()];
        let (wide, room) = (layout.with_dtype(DType::F64).unwrap(), bytemuck::cast_slice_mut(&mut result));
        array.download(ViewMut::strided(room, wide, 8 * first, &strides.map(|s| 8 * s)).unwrap()).unwrap();

        let mut expected = vec![-0.5f64; stored.len()];
        (0..rows * columns).map(place).for_each(|at| expected[at] = through(stored[at], dtype));
        assert_same(&result, &expected);
    }
}
