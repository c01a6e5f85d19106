//! An output appears whole or not at all.

use std::fs;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};

use pinflow::{DType, Layout};
use pinflow_formats::{CreateOptions, create, open};

use crate::support::*;

const NAMES: [&str; 5] = ["a.npy", "a.TIF", "a.mha", "a.mhd", "a.bin"];

fn six() -> Layout {
    layout(DType::U16, &[2, 3])
}

#[test]
fn ranges_may_be_written_in_any_order_and_are_converted() {
    let folder = Folder::new();
    for name in &NAMES[..4] {
        let output = create(folder.path(name), &six()).unwrap();
        pinflow::write_from(&output, 4, &[4f32, 5.0]).unwrap();
        pinflow::write_from(&output, 0, &ramp(0, 4)).unwrap();
        output.commit().unwrap();
        assert_holds(&open(folder.path(name)).unwrap(), &[2, 3], &ramp(0, 6));
    }
}

#[test]
fn an_output_that_is_dropped_or_incomplete_leaves_the_earlier_file_alone() {
    for name in NAMES {
        let folder = Folder::new();
        let path = folder.put(name, "earlier");
        let started = || {
            let output = create(&path, &six()).unwrap();
            for (first, len) in [(4, 2), (0, 1), (2, 1), (0, 3), (1, 1)] {
                pinflow::write_from(&output, first, &ramp(0, len)).unwrap();
            }
            output
        };
        drop(started());
        assert_fails(started().commit(), &[name, "5 of its 6"]);
        assert_eq!(folder.names(), [name]);
        assert_eq!(fs::read(path).unwrap(), b"earlier");
    }
}

#[test]
fn permissions_are_those_of_any_new_file_or_of_the_one_replaced() {
    let folder = Folder::new();
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(folder.ramp("a.npy", &[1], 0)), mode(folder.put("plain", "")));
    fs::set_permissions(folder.path("a.npy"), fs::Permissions::from_mode(0o604)).unwrap();
    assert_eq!(mode(folder.ramp("a.npy", &[1], 0)), 0o604);
}

#[test]
fn a_link_is_written_through_even_before_its_target_exists() {
    let folder = Folder::new();
    symlink("real.npy", folder.path("link.npy")).unwrap();
    for first in [0, 9] {
        assert!(folder.ramp("link.npy", &[2], first).is_symlink());
        assert_holds(&open(folder.path("real.npy")).unwrap(), &[2], &ramp(first, 2));
    }
}

#[test]
fn a_special_file_is_never_replaced() {
    let folder = Folder::new();
    let _listener = std::os::unix::net::UnixListener::bind(folder.path("a.npy")).unwrap();
    assert_fails(create(folder.path("a.npy"), &six()), &["a.npy", "socket"]);
    assert!(fs::metadata(folder.path("a.npy")).unwrap().file_type().is_socket());
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_reported_when_the_output_is_created() {
    let folder = Folder::new();
    symlink("/dev/full", folder.path("full.npy")).unwrap();
    assert_fails(create(folder.path("full.npy"), &six()), &["full.npy", "disk is full"]);
    let vast = layout(DType::U8, &[1 << 60]);
    assert_fails(create(folder.path("a.npy"), &vast), &["a.npy", "1 EiB"]);
    assert_eq!(folder.names(), ["full.npy"]);
}

#[test]
fn a_target_that_cannot_work_is_refused_with_its_cause() {
    let folder = Folder::new();
    fs::create_dir(folder.path("dir.npy")).unwrap();
    for (name, cause) in [
        ("dir.npy", "is a folder"),
        ("new.npy/", "is a folder"),
        ("missing/a.npy", "does not exist"),
        ("a.png", ".mhd"),
        ("a", ".mhd"),
        ("a\nb.mhd", "line break"),
    ] {
        assert_fails(create(folder.path(name), &six()), &[name, cause]);
    }
    assert_fails(
        create(folder.path("a.npy"), &layout(DType::BF16, &[1])),
        &["bfloat16", "--dtype"],
    );
    assert_eq!(folder.names(), ["dir.npy"]);
}

#[test]
fn a_header_replaces_only_its_own_earlier_data_and_never_an_input() {
    let folder = Folder::new();
    let header = folder.path("a.mhd");
    let output = create(&header, &six()).unwrap();
    pinflow::write_from(&output, 0, &ramp(0, 6)).unwrap();
    let stranger = folder.put("a.raw", "precious");
    assert_fails(output.commit(), &["a.mhd", "would replace", "a.raw"]);
    assert_fails(create(&header, &six()), &["a.mhd", "would replace", "a.raw"]);
    fs::rename(folder.ramp("b.mhd", &[4], 0), &header).unwrap();
    assert_fails(create(&header, &six()), &["a.mhd", "would replace", "a.raw"]);
    assert_eq!(fs::read(&stranger).unwrap(), b"precious");

    fs::remove_file(&stranger).unwrap();
    folder.ramp("a.mhd", &[4], 0);
    let earlier = open(folder.ramp("a.mhd", &[2, 3], 7)).unwrap();
    assert_holds(&earlier, &[2, 3], &ramp(7, 6));
    assert_eq!(folder.names(), ["a.mhd", "a.raw", "b.raw"]);
    assert!(fs::read_to_string(&header).unwrap().ends_with("= a.raw\n"));
    for options in [CreateOptions::new().like(&earlier), CreateOptions::new().inputs([&stranger])] {
        assert_fails(options.create(&header, &six()), &["a.raw", "is also an input"]);
    }
}

#[test]
fn an_output_that_is_written_back_on_the_way_is_the_same_as_one_that_is_not() {
    let folder = Folder::new();
    let values = ramp(0, 20_000_003);
    let large = layout(DType::U16, &[values.len()]);
    for sync in [true, false] {
        let output = CreateOptions::new().sync(sync).create(folder.path("a.npy"), &large).unwrap();
        pinflow::write_from(&output, 0, &values).and_then(|()| output.commit()).unwrap();
        assert_holds(&open(folder.path("a.npy")).unwrap(), large.shape(), &values);
    }
}

#[test]
fn a_large_output_that_is_not_synced_takes_ranges_of_any_size_and_the_same_one_twice() {
    // It reaches into a second window of the mapping that Linux writes through.
    const LEN: usize = 135_000_001;
    const PIECE: usize = 3_000_017;
    let folder = Folder::new();
    let options = pinflow_formats::CreateOptions::new().sync(false);
    let output = options.create(folder.path("x.npy"), &layout(DType::U16, &[LEN])).unwrap();
    let values = ramp(0, PIECE + 65_536);
    let piece = |first: usize| &values[first % 65_536..][..PIECE.min(LEN - first)];
    pinflow::write_from(&output, 5 * PIECE + 7, &vec![1u16; PIECE]).unwrap();
    pinflow::parallel_for((0..LEN).step_by(PIECE).rev(), |first| {
        let (short, long) = piece(first).split_at(piece(first).len().min(9));
        pinflow::write_from(&output, first + short.len(), long)?;
        pinflow::write_from(&output, first, short)
    })
    .unwrap();
    output.commit().unwrap();

    let written = pinflow_formats::open(folder.path("x.npy")).unwrap();
    for first in (0..LEN).step_by(PIECE) {
        let mut found = vec![0u16; piece(first).len()];
        pinflow::read_into(&written, first, &mut found).unwrap();
        assert!(found == piece(first), "from element {first}");
    }
}

#[test]
fn outputs_that_would_replace_each_other_are_found_under_any_spelling() {
    let folder = Folder::new();
    symlink(".", folder.path("here")).unwrap();
    let check = |names: [&str; 2]| {
        let outputs = names.map(|name| create(folder.path(name), &six()).unwrap());
        pinflow_formats::Output::check_distinct(&outputs)
    };
    for names in [
        ["m.mhd", "m.raw"],
        ["m.mhd", "here/m.MHD"],
        ["x.h5", "x.h5::/data"],
        ["x.h5::a", "x.h5::a/b"],
        ["x.safetensors::a", "x.safetensors::b"],
        ["x.zarr", "x.zarr::a"],
        ["s_%d.tif", "s_1.tif"],
    ] {
        assert_fails(check(names), &["both write"]);
    }
    for names in [["m.mhd", "m.bin"], ["x.h5::a", "x.h5::ab"], ["x.zarr::a", "x.zarr::b"]] {
        check(names).unwrap();
    }
}

#[test]
fn a_series_keeps_the_permissions_of_the_files_and_the_folder_that_it_replaces() {
    let folder = Folder::new();
    let modes = [("rows", 0o710), ("rows/0.tif", 0o600), ("rows/1.tif", 0o640)];
    folder.ramp("rows/%d.tif", &[2, 1, 3], 0);
    for (name, mode) in modes {
        fs::set_permissions(folder.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    for first in [10, 20] {
        folder.ramp("rows/%d.tif", &[2, 1, 3], first);
        assert_holds(&open(folder.path("rows")).unwrap(), &[2, 1, 3], &ramp(first, 6));
        for (name, mode) in modes {
            assert_eq!(folder.path(name).metadata().unwrap().permissions().mode() & 0o777, mode);
        }
        assert_eq!(folder.names(), ["rows"]);
        // With another file there, the folder cannot be exchanged as a whole.
        folder.put("rows/notes.txt", "");
    }
}
