//! `phantom` and `backproject`.

use pinflow_ct::Phantom;

use crate::support::Folder;

const SHAPE: [usize; 3] = [30, 24, 32];

/// A folder with one synthetic scan, as `scan.rctd` and as `views.npy` with `matrices.txt`.
fn with_scan() -> Folder {
    let (folder, phantom) = (Folder::new(), Phantom::new(SHAPE).unwrap());
    folder.json("phantom -o scan.rctd --views 30 --height 24 --width 32");
    let mut views = vec![0_f64; SHAPE.iter().product()];
    pinflow::read_into(&phantom, 0, &mut views).unwrap();
    folder.save("views.npy", &SHAPE, &views);
    let rows = phantom.matrices().iter().flat_map(|matrix| matrix.rows());
    folder.write("matrices.txt", String::from_iter(rows.map(|row| format!("{row:?}\n"))));
    folder
}

fn voxels(folder: &Folder, name: &str) -> Vec<f32> {
    let volume = pinflow_formats::open(folder.path(name)).unwrap();
    let mut voxels = vec![0.0; volume.layout().len()];
    pinflow::read_into(&volume, 0, &mut voxels).unwrap();
    voxels
}

#[test]
fn a_scan_gives_the_same_volume_from_either_input_in_any_format_and_budget() {
    let folder = with_scan();
    let report = folder.json("backproject scan.rctd --size 21 -o a.npy");
    assert_eq!((&report["records"], &report["passes"]), (&30.into(), &1.into()));
    assert_eq!(report["bytes_downloaded"], 4 * 21 * 21 * 21);
    assert!(report["updates_per_second"].as_f64().unwrap() > 0.0 && report["errors"].is_null());
    let wanted = voxels(&folder, "a.npy");
    assert!((wanted[wanted.len() / 2] - 1.02).abs() < 0.03, "{}", wanted[wanted.len() / 2]);

    folder.json("backproject views.npy --matrices matrices.txt --size 21 -o b.tif");
    let report = folder.json("backproject scan.rctd --size 21 -o c.mha --device-memory 50KiB");
    assert!(
        report["passes"].as_u64() > Some(1)
            && report["peak_device_bytes"].as_u64() <= Some(50 << 10)
    );
    assert!(voxels(&folder, "b.tif") == wanted && voxels(&folder, "c.mha") == wanted);

    folder.json("backproject scan.rctd --size 5 --voxel-size 2 -o d.mhd");
    let placed = pinflow_formats::open(folder.path("d.mhd")).unwrap();
    assert_eq!(
        (placed.spacing().unwrap(), placed.origin().unwrap()),
        (&[2.0; 3][..], &[-4.0; 3][..])
    );
}

#[test]
fn the_preview_is_the_three_central_slices() {
    let folder = with_scan();
    folder.json("backproject scan.rctd --size 19 -o a.npy --preview a.png --window -1 3");
    let file = std::io::Cursor::new(std::fs::read(folder.path("a.png")).unwrap());
    let (voxels, mut greys) = (voxels(&folder, "a.npy"), [0; 3 * 19 * 19]);
    let frame = png::Decoder::new(file).read_info().unwrap().next_frame(&mut greys).unwrap();
    assert_eq!((frame.width, frame.height), (57, 19));
    for (at, &grey) in greys.iter().enumerate() {
        let (up, right) = (18 - at / 57, at % 19);
        let [x, y, z] = [[right, up, 9], [right, 9, up], [9, right, up]][at % 57 / 19];
        assert_eq!(grey, ((voxels[(z * 19 + y) * 19 + x] + 1.0) / 4.0 * 255.0).round() as u8);
    }
}

#[test]
fn a_reference_volume_gives_rabbitcts_error_figures() {
    let folder = with_scan();
    folder.json("backproject scan.rctd --size 10 -o a.npy");
    let units = |voxel: f32| (1000.0 * voxel + 0.5) as u16 + 3;
    let shifted = voxels(&folder, "a.npy").into_iter().flat_map(|voxel| units(voxel).to_le_bytes());
    folder.write("a.vol", Vec::from_iter(shifted));
    let errors =
        &folder.json("backproject scan.rctd --size 10 -o a.npy --reference a.vol")["errors"];
    assert_eq!((&errors["rmse"], &errors["histogram"][3]), (&3.0.into(), &1000.into()));

    folder.json("phantom -o inside.rctd --views 2 --height 8 --width 8 --references 128");
    let errors = &folder.json("backproject inside.rctd --size 128 -o a.npy")["errors"];
    let counts = errors["histogram"].as_array().unwrap().iter().filter_map(|count| count.as_u64());
    assert_eq!(counts.sum::<u64>(), 128 * 128 * 128);
}

#[test]
fn views_that_are_not_finite_earn_a_notice() {
    let folder = Folder::new();
    folder.save("view.npy", &[2, 2], &[f32::NAN; 4]);
    folder.write("matrix.txt", "0 0 0 0.5  0 0 0 0.5  0 0 0 1");
    let report = folder.json("backproject view.npy --matrices matrix.txt --size 2 -o a.npy");
    assert!(report["notices"][0].as_str().unwrap().starts_with("8 voxels came out NaN"));
}

#[test]
fn bad_scans_and_options_are_refused_and_change_no_file() {
    let folder = with_scan();
    let text = std::fs::read_to_string(folder.path("matrices.txt")).unwrap();
    folder.write("cut.rctd", &std::fs::read(folder.path("scan.rctd")).unwrap()[..50_000]);
    folder.write("few.txt", Vec::from_iter(text.lines().skip(3)).join("\n"));
    folder.write("nan.txt", text.replacen("1.0]", "nan]", 1));
    for (options, status, words) in [
        ("cut.rctd --size 8", 1, "cut.rctd: it is truncated"),
        ("absent.rctd --size 8", 1, "cannot read absent.rctd"),
        ("views.npy --size 8 --matrices few.txt", 1, "30 views of 32 x 24, but 29 matrices"),
        ("views.npy --size 8 --matrices nan.txt", 1, "nan.txt: the matrix of view 0 is not finite"),
        ("views.npy --size 8 --matrices scan.rctd", 1, "neither a text file"),
        ("views.npy --size 8", 2, "Give --matrices"),
        ("scan.rctd --size 0", 2, "1 to 32768 voxels"),
        ("scan.rctd --size 8 --voxel-size 500", 1, "reaches the source"),
        ("scan.rctd --size 8 --reference few.txt", 1, "a reference volume of 8 x 8 x 8"),
        ("scan.rctd --size 8 --preview out.npy", 2, "end out.npy in .png"),
        ("scan.rctd --size 8 --preview no/a.png", 1, "does not exist"),
        ("scan.rctd --size 8 --preview a.png --window 1 1", 2, "two different"),
        ("scan.rctd --size 8 --device-memory 1KiB", 1, "Raise the budget"),
    ] {
        folder.refuses(&format!("backproject {options} -o out.npy"), status, words);
    }
    folder.refuses(
        "backproject views.npy --matrices few.txt --size 8 -o views.npy",
        1,
        "also an input",
    );
    folder.refuses("phantom -o out.npy", 2, "End it in .rctd");
    folder.refuses("phantom -o a.rctd --views 0", 2, "not 0 views");
    folder.refuses("phantom -o a.rctd --references 100", 2, "not 100");
}

#[test]
fn matrices_that_miss_the_detector_are_refused_whatever_the_scan_is_called() {
    let folder = with_scan();
    std::fs::rename(folder.path("scan.rctd"), folder.path("scan.bin")).unwrap();
    let line = |matrices| format!("backproject scan.bin --matrices {matrices} --size 8 -o out.npy");
    folder.write("beside.txt", "0 0 0 1000 0 0 0 1000 0 0 0 1\n".repeat(SHAPE[0]));
    folder.refuses(&line("beside.txt"), 1, "beside.txt: the volume misses the detector");
    assert!(!folder.json(&line("matrices.txt"))["notices"].to_string().contains("zero"));
}

#[test]
#[cfg(unix)]
fn no_file_of_a_job_replaces_another() {
    let folder = with_scan();
    folder.save("matrices.mhd", &[30, 12], &[[0.0, 0.0, 0.0, 1.0]; 90].concat());
    std::os::unix::fs::symlink("new.npy", folder.path("link.png")).unwrap();
    for (options, status, words) in [
        ("--matrices matrices.mhd -o matrices.raw", 1, "is also an input"),
        ("-o new.npy --trace scan.rctd", 1, "is also an input"),
        ("-o new.npy --preview link.png", 2, "the preview link.png is also an output"),
        ("-o new.npy --trace link.png", 2, "the trace link.png is also an output"),
        ("-o new.npy --preview a.png --trace ./a.png", 2, "is also an output"),
    ] {
        folder.refuses(&format!("backproject scan.rctd --size 8 {options}"), status, words);
    }
}

#[test]
fn other_commands_say_what_a_scan_is() {
    with_scan().refuses("info scan.rctd", 1, "RabbitCT scan of 30 views of 32 x 24");
}
