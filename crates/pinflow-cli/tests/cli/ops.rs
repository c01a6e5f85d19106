//! The built-in operations, beside plain scalar arithmetic.

use pinflow::{DType, bf16, f16};

use crate::support::Folder;

fn dtypes() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.is_arithmetic())
}

fn convert(x: f64, dtype: DType) -> f64 {
    match dtype {
        DType::U8 => (x as u8).into(),
        DType::I8 => (x as i8).into(),
        DType::U16 => (x as u16).into(),
        DType::I16 => (x as i16).into(),
        DType::U32 => (x as u32).into(),
        DType::I32 => (x as i32).into(),
        DType::U64 => x as u64 as f64,
        DType::I64 => x as i64 as f64,
        DType::F16 => f16::from_f32(x as f32).into(),
        DType::BF16 => bf16::from_f32(x as f32).into(),
        DType::F32 => (x as f32).into(),
        _ => x,
    }
}

#[track_caller]
fn assert_same(got: &[f64], expected: impl IntoIterator<Item = f64>, dtype: DType) {
    let expected: Vec<_> = expected.into_iter().map(|x| convert(x, dtype)).collect();
    let same = |(a, b): (&f64, &f64)| a == b || a.is_nan() && b.is_nan();
    let all = got.len() == expected.len() && got.iter().zip(&expected).all(same);
    assert!(all, "{dtype}: {got:?} should be {expected:?}");
}

#[test]
fn scale_converts_computes_and_saturates_in_every_type() {
    let values =
        [0.0, 1.0, -3.75, 100.5, -120.0, 3e-6, 4e4, -4e4, 3e9, -2e19, f32::INFINITY, f32::NAN];
    let folder = Folder::new();
    folder.save("in.npy", &[3, 4], &values);
    for dtype in dtypes() {
        let narrow = dtype.size() <= 2 || dtype == DType::F32;
        for (mul, add) in [(-1.7, 0.0), (2.3, -0.6)] {
            let options = format!("in.npy --op scale --mul {mul} --add {add}");
            let Some(got) = folder.run_as(&options, dtype) else { continue };
            let scale = |x: f64| match narrow {
                true => (x as f32 * mul as f32 + add as f32).into(),
                false => x * mul + add,
            };
            assert_same(&got, values.map(|x| scale(convert(x.into(), dtype))), dtype);
        }
    }
}

#[test]
fn mean_max_and_flatfield_work_in_every_type() {
    let values: Vec<f32> = (0..35).map(|i| (i * 37 % 61 - 30 - i % 5 * 9) as f32 * 1.5).collect();
    let folder = Folder::new();
    folder.save("in.npy", &[7, 5], &values);
    folder.save("dark.npy", &[2, 5], &[[1u8; 5], [2; 5]].concat());
    folder.save("flat.npy", &[5], &[5.5f32; 5]);
    for dtype in dtypes() {
        let x: Vec<_> = values.iter().map(|&x| convert(x.into(), dtype)).collect();
        let columns = || (0..5).map(|column| x[column..].iter().step_by(5).copied());
        let max = folder.run_as("in.npy --op max", dtype).unwrap();
        assert_same(&max, columns().map(|column| column.fold(f64::MIN, f64::max)), dtype);
        if let Some(mean) = folder.run_as("in.npy --op mean", dtype) {
            assert_same(&mean, columns().map(|column| column.sum::<f64>() / 7.0), dtype);
        }
        if let Some(got) =
            folder.run_as("in.npy --op flatfield --dark dark.npy --flat flat.npy", dtype)
        {
            assert_same(&got, x.iter().map(|x| (x - 1.5) / 4.0), dtype);
        }
    }
}

#[test]
fn the_mean_of_integers_is_exact_beyond_64_bits() {
    let folder = Folder::new();
    let rows = [[i64::MAX, i64::MIN, -3], [i64::MAX - 2, i64::MIN, -4]].repeat(3);
    folder.save("in.npy", &[6, 3], rows.as_flattened());
    assert_eq!(folder.run::<i64>("in.npy --op mean --dtype i64").1, [i64::MAX - 1, i64::MIN, -3]);
}

#[test]
fn the_mean_of_many_records_does_not_drift_even_in_few_lanes() {
    let folder = Folder::new();
    let values: Vec<f32> = (0..100_001).map(|i| 1000.1 + (i % 7) as f32).collect();
    folder.save("in.npy", &[values.len()], &values);
    let mean = (values.iter().map(|&x| f64::from(x)).sum::<f64>() / values.len() as f64) as f32;
    assert_eq!(folder.run::<f32>("in.npy --op mean --device-memory 16K"), (vec![], vec![mean]));
}

#[test]
fn nan_and_infinity_reach_the_result_and_finite_values_never_overflow() {
    let (inf, folder) = (f32::INFINITY, Folder::new());
    let rows = [[-f32::NAN, inf, inf, -inf, 3e38], [1.0, 1.0, -inf, -inf, 3e38]];
    folder.save("in.npy", &[2, 5], rows.as_flattened());
    let shown = |op| format!("{:?}", folder.run::<f32>(&format!("in.npy --op {op}")).1);
    assert_eq!(shown("max"), "[NaN, inf, inf, -inf, 3e38]");
    assert_eq!(shown("mean"), "[NaN, inf, NaN, -inf, 3e38]");
}

#[test]
fn a_budget_of_one_record_gives_the_same_results_as_any_other() {
    let folder = Folder::new();
    let ramp =
        |len: usize, base: f32| (0..len).map(|i| base + (i % 251) as f32).collect::<Vec<_>>();
    folder.save("in.npy", &[3, 4099], &ramp(3 * 4099, 300.0));
    folder.save("dark.npy", &[2, 4099], &ramp(2 * 4099, 0.0));
    folder.save("flat.npy", &[4099], &ramp(4099, 900.0));
    folder.write("order.txt", "2 0 2 1");
    let flatfield = "flatfield --dark dark.npy --flat flat.npy --log";
    for op in ["copy", "scale --mul 3", "mean", "max", flatfield] {
        for order in ["", "--order order.txt --cache 1M"] {
            let options = format!("in.npy --op {op} {order}");
            let tight =
                folder.run::<f32>(&format!("{options} --device-memory 16396 --pinned 32KiB"));
            assert!(tight == folder.run(&options), "{options}");
        }
    }
}

#[test]
fn scalars_and_empty_arrays_pass_through() {
    let folder = Folder::new();
    for shape in [&[][..], &[0], &[0, 3], &[1 << 40, 0]] {
        let values = vec![7f32; shape.iter().product()];
        folder.save("in.npy", shape, &values);
        for op in ["copy", "scale"] {
            assert_eq!(folder.run(&format!("in.npy --op {op}")), (shape.to_vec(), values.clone()));
        }
    }
    assert_eq!(folder.run::<f32>("in.npy --op mean"), (vec![0], vec![]));
}

#[test]
fn a_single_image_is_corrected_pixel_by_pixel() {
    let folder = Folder::new();
    folder.save("in.tif", &[2, 2], &[3u16, 4, 5, 6]);
    folder.save("dark.tif", &[2, 2], &[1u16, 2, 3, 4]);
    folder.save("flat.tif", &[2, 2], &[5u16, 6, 11, 12]);
    let (_, got) = folder.run::<f32>("in.tif --op flatfield --dark dark.tif --flat flat.tif");
    assert_eq!(got, [0.5, 0.5, 0.25, 0.25]);
}

#[test]
fn the_log_is_the_negative_natural_one() {
    let folder = Folder::with_input();
    folder.save("dark.npy", &[3], &[-1f32; 3]);
    folder.save("flat.npy", &[3], &[19f32; 3]);
    let (_, got) = folder.run::<f32>("in.npy --op flatfield --dark dark.npy --flat flat.npy --log");
    let error = |x: usize| (f64::from(got[x]) + ((x as f64 + 1.0) / 20.0).ln()).abs();
    assert!((0..12).all(|x| error(x) < 2e-6), "{got:?}");
}

#[test]
fn a_single_colour_image_is_one_frame_and_an_array_that_could_be_one_is_refused() {
    let folder = Folder::new();
    let header = "NDims = 2\nDimSize = 2 2\nElementNumberOfChannels = 3\nElementType = MET_UCHAR\n\
                  ElementDataFile = LOCAL\n";
    for (name, gain) in [("dark.mha", 1), ("in.mha", 2), ("flat.mha", 5)] {
        folder.write(name, header.bytes().chain((1..=12).map(|x| x * gain)).collect::<Vec<_>>());
    }
    let options = "in.mha --op flatfield --dark dark.mha --flat flat.mha";
    assert_eq!(folder.run::<f32>(options), (vec![2, 2, 3], vec![0.25; 12]));
    folder.refuses(&format!("run {options} --shuffle 1 -o out.npy"), 1, "could be one image");

    for (name, gain) in [("dark.npy", 1u8), ("in.npy", 2), ("flat.npy", 5)] {
        folder.save(name, &[2, 2], &[1, 2, 3, 4].map(|x| x * gain));
    }
    let options = "--op flatfield --dark dark.npy --flat flat.npy";
    folder.refuses(&format!("run in.npy {options} -o out.npy"), 1, "could be one image");
    folder.json("run in.npy --select None -o frame.npy");
    assert_eq!(folder.run::<f32>(&format!("frame.npy {options}")), (vec![1, 2, 2], vec![0.25; 4]));
}

#[test]
fn clipping_rounding_and_the_mean_of_a_single_image_earn_a_notice() {
    let folder = Folder::with_input();
    folder.save("image.tif", &[2, 2], &[1u8; 4]);
    let notices =
        |options| folder.json(&format!("run {options} -o out.npy"))["notices"].to_string();
    assert!(notices("in.npy --dtype i16").contains("outside -32768 to 32767"));
    assert_eq!(notices("in.npy --dtype i32"), "[]");
    folder.save("counts.npy", &[1], &[(1u32 << 24) + 1]);
    assert!(notices("counts.npy --op max").contains("float32 rounds uint32"));
    assert!(notices("image.tif --op mean").contains("its records are its rows"));
}
