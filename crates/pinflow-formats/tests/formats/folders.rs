//! Folders, and several inputs as one.

use pinflow_formats::{OpenOptions, open};

use crate::support::*;

#[test]
fn a_folder_is_stacked_in_natural_order_without_its_clutter() {
    let folder = Folder::new();
    for (name, first) in [("img10.TIF", 12), ("img2.tiff", 6), ("IMG1.tif", 0)] {
        folder.ramp(name, &[2, 3], first);
    }
    std::fs::copy(folder.path("img2.tiff"), folder.path("img2.tiff~")).unwrap();
    for name in ["._img2.tif", ".DS_Store", "Thumbs.db", "notes.txt", "README", "img2.tiff.gz"] {
        folder.put(name, "not an image");
    }
    std::fs::create_dir(folder.path("old.tif")).unwrap();
    let stack = open(folder.root()).unwrap();
    assert_holds(&stack, &[3, 2, 3], &ramp(0, 18));
    assert_eq!(stack.files().len(), 3);
}

#[test]
fn a_folder_of_one_image_is_still_a_stack() {
    let folder = Folder::new();
    folder.ramp("a.mhd", &[2, 3], 0);
    assert_holds(&open(folder.root()).unwrap(), &[1, 2, 3], &ramp(0, 6));
}

#[test]
fn a_headerless_file_that_no_header_names_earns_a_notice() {
    let folder = Folder::new();
    folder.ramp("1.mhd", &[2, 3], 0);
    assert_eq!(open(folder.root()).unwrap().notices(), [""; 0]);
    folder.ramp("2.raw", &[2, 3], 0);
    assert!(
        open(folder.root()).unwrap().notices()[0].ends_with("2.raw has no header, and is not read")
    );
}

#[test]
fn parts_that_lie_differently_in_space_earn_a_notice() {
    let folder = Folder::new();
    for (name, spacing, notices) in [("1.mha", 1.0, 0), ("2.mha", 1.0, 0), ("3.mha", 2.0, 1)] {
        let options = pinflow_formats::CreateOptions::new().spacing(&[spacing, 1.0]);
        let image =
            options.create(folder.path(name), &layout(pinflow::DType::U16, &[2, 3])).unwrap();
        pinflow::write_from(&image, 0, &ramp(0, 6)).and_then(|()| image.commit()).unwrap();
        assert_eq!(open(folder.root()).unwrap().notices().len(), notices);
    }
}

#[test]
fn no_plane_of_a_folder_is_left_out_silently() {
    for (name, content, cause) in [
        ("b.tif", &b""[..], "empty"),
        ("b.tif.gz", b"\x1f\x8b\x08\0", "gzip"),
        ("b.npy", b"", "mixes"),
    ] {
        let folder = Folder::new();
        folder.ramp("a.tif", &[2, 3], 0);
        folder.put(name, content);
        assert_fails(open(folder.root()), &[name, cause]);
    }
    assert_fails(open(Folder::new().root()), &["holds no"]);
}

#[test]
fn stacks_and_images_join_in_the_order_given() {
    let folder = Folder::new();
    let inputs = [
        folder.ramp("z.npy", &[2, 2, 3], 0),
        folder.ramp("y.tif", &[2, 3], 12),
        folder.ramp("x.npy", &[0, 2, 3], 0),
        folder.ramp("w.mha", &[3, 2, 3], 18),
    ];
    assert_holds(&OpenOptions::new().open_all(inputs).unwrap(), &[6, 2, 3], &ramp(0, 36));
}

#[test]
fn two_axis_arrays_are_images_unless_their_rows_differ() {
    let folder = Folder::new();
    let [a, b] =
        [("a.npy", 0), ("b.npy", 6)].map(|(name, first)| folder.ramp(name, &[2, 3], first));
    let images = OpenOptions::new().open_all([&a, &b]).unwrap();
    assert_holds(&images, &[2, 2, 3], &ramp(0, 12));
    assert!(images.notices()[0].contains("stacked as 2 x 2 x 3"));
    let table = OpenOptions::new().open_all([a, b, folder.ramp("c.npy", &[1, 3], 12)]).unwrap();
    assert_holds(&table, &[5, 3], &ramp(0, 15));
    assert_eq!(table.notices().len(), 1);
}

#[test]
fn inputs_that_disagree_are_both_named() {
    let folder = Folder::new();
    folder.ramp("a.tif", &[2, 3], 0);
    folder.ramp("b.tif", &[4, 3], 0);
    assert_fails(open(folder.root()), &["a.tif is 2 x 3", "b.tif is 4 x 3"]);
}

#[test]
#[cfg(target_os = "linux")]
fn descriptors_do_not_grow_with_the_number_of_files() {
    let folder = Folder::new();
    for i in 0..300 {
        folder.ramp(&format!("{i}.npy"), &[1, 2], 2 * i);
    }
    let stack = open(folder.root()).unwrap();
    assert_holds(&stack, &[300, 1, 2], &ramp(0, 600));
    let links = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = links.filter_map(|link| std::fs::read_link(link.path()).ok());
    let held = targets.filter(|target| target.starts_with(folder.root())).count();
    assert!((1..=32).contains(&held), "{held}");
}

#[test]
fn a_file_that_was_replaced_while_closed_is_an_error() {
    let folder = Folder::new();
    for i in 0..40 {
        folder.ramp(&format!("{i}.npy"), &[1, 2], 0);
    }
    let stack = open(folder.root()).unwrap();
    for i in 0..40 {
        folder.ramp(&format!("{i}.npy"), &[2, 2], 0);
    }
    assert_fails(try_bytes(&stack), &[".npy", "has changed"]);
}
