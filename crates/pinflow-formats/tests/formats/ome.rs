//! OME-TIFF.

use std::path::PathBuf;

use pinflow_formats::{OpenOptions, open};

use crate::support::*;
use crate::tiff::{Page, page, tiff};

/// Pages of one pixel each.
fn write(folder: &Folder, name: &str, description: &str, pixels: &[u16]) -> PathBuf {
    let pixel = |value: &u16| page(&[(256, 1), (257, 1)], big(&[*value]));
    let mut pages: Vec<_> = pixels.iter().map(pixel).collect();
    pages[0] = Page { description, ..pages[0].clone() };
    folder.put(name, tiff(&pages))
}

fn image(order: &str, [z, c, t]: [usize; 3], runs: &str) -> String {
    let sizes = format!(r#"SizeX="1" SizeY="1" SizeZ="{z}" SizeC="{c}" SizeT="{t}""#);
    format!(r#"<Image><Pixels DimensionOrder="XY{order}" {sizes}>{runs}</Pixels></Image>"#)
}

fn document(uuid: &str, content: &str) -> String {
    format!(r#"<?xml version="1.0"?><OME xmlns="urn:ome" UUID="{uuid}">{content}</OME>"#)
}

/// Two slices at each of three times, in a file a time.
fn set_of_three(names: [&str; 3]) -> String {
    let run = |(t, name)| {
        format!(r#"<TiffData FirstT="{t}"><UUID FileName="{name}">id{t}</UUID></TiffData>"#)
    };
    image("ZCT", [2, 1, 3], &names.into_iter().enumerate().map(run).collect::<String>())
}

#[test]
fn planes_come_where_the_xml_puts_them() {
    let folder = Folder::new();
    let run =
        |page| format!(r#"<TiffData IFD="{page}" FirstT="{}" FirstZ="{}"/>"#, page % 2, page / 2);
    let xml = document("a", &image("ZCT", [3, 1, 2], &(0..6).map(run).collect::<String>()));
    let stack = open(write(&folder, "a.ome.tif", &xml, &[0, 3, 1, 4, 2, 5])).unwrap();
    assert_holds(&stack, &[2, 3, 1, 1], &ramp(0, 6));
    assert_eq!(stack.notices(), [""; 0]);

    let xml = document("a", &image("TCZ", [3, 1, 2], "<TiffData/>"));
    let stack = open(write(&folder, "a.ome.tif", &xml, &ramp(0, 7))).unwrap();
    assert_holds(&stack, &[3, 2, 1, 1], &ramp(0, 6));
    assert!(stack.notices()[0].contains("1 page(s) that its OME-XML gives no place"));
}

#[test]
fn a_set_is_read_once_from_any_of_its_files_or_all() {
    let folder = Folder::new();
    let names = ["late.ome.tif", "early 2.ome.tif", "early 1.ome.tif"];
    let paths = [0, 1, 2].map(|t| {
        let xml = document(&format!("id{t}"), &set_of_three(names));
        write(&folder, names[t], &xml, &ramp(2 * t as u16, 2))
    });
    for inputs in [&paths[..], &paths[1..2], &[folder.root().into()]] {
        let set = OpenOptions::new().open_all(inputs).unwrap();
        assert_holds(&set, &[3, 2, 1, 1], &ramp(0, 6));
        assert_eq!((set.files().len(), set.notices().len()), (3, 0));
    }
    write(&folder, names[1], &document("another", &set_of_three(names)), &[9, 9]);
    assert_fails(open(&paths[0]), &[names[1], "UUID"]);
    std::fs::remove_file(&paths[1]).unwrap();
    assert_fails(open(folder.root()), &[names[1], "cannot open"]);
}

#[test]
fn the_xml_may_be_in_one_file_of_the_set_or_in_a_companion() {
    let names = ["c.tif", "a.tif", "b.tif"];
    for (holder, points) in [("b.tif", true), ("b.tif", false), ("set.companion.ome", true)] {
        let folder = Folder::new();
        let pointer = format!(r#"<BinaryOnly MetadataFile="{holder}"/>"#);
        folder.put("set.companion.ome", document("set", &set_of_three(names)));
        for (t, name) in (0..).zip(names) {
            let xml = match name == holder {
                true => document(&format!("id{t}"), &set_of_three(names)),
                false if points => document(&format!("id{t}"), &pointer),
                false => String::new(),
            };
            write(&folder, name, &xml, &ramp(2 * t, 2));
        }
        assert_holds(&open(folder.root()).unwrap(), &[3, 2, 1, 1], &ramp(0, 6));
        let alone = open(folder.path("a.tif")).unwrap();
        assert_holds(&alone, &[2, 1, 1], &[2, 3]);
        assert_eq!(alone.notices().iter().any(|notice| notice.contains(holder)), points);
    }
}

#[test]
fn a_renamed_file_still_finds_its_own_planes() {
    let folder = Folder::new();
    let run = r#"<TiffData><UUID FileName="old.tif">x</UUID></TiffData>"#;
    write(&folder, "old.tif", "", &[9, 9]);
    let xml = document("", &image("ZCT", [2, 1, 1], run));
    assert_holds(&open(write(&folder, "new.tif", &xml, &[0, 1])).unwrap(), &[2, 1, 1], &[0, 1]);
}

#[test]
fn a_recording_that_stopped_early_gives_what_it_has_and_says_so() {
    let folder = Folder::new();
    let xml = document("a", &image("ZCT", [2, 1, 500], r#"<TiffData PlaneCount="1000"/>"#));
    for (held, shape) in [(6, &[3, 2, 1, 1][..]), (5, &[5, 1, 1])] {
        let stack = open(write(&folder, "a.tif", &xml, &ramp(0, held))).unwrap();
        assert_holds(&stack, shape, &ramp(0, held));
        assert!(stack.notices()[0].contains(&format!("first {held} of the 1000 planes")));
    }
    let runs = r#"<TiffData IFD="0"/><TiffData IFD="1" FirstT="1"/>"#;
    let holed = document("a", &image("ZCT", [2, 1, 2], runs));
    assert_fails(open(write(&folder, "a.tif", &holed, &[0, 1])), &["a.tif", "T=0, C=0, Z=1"]);
}

#[test]
fn a_page_that_stands_in_for_a_lacking_plane_is_read_once() {
    let folder = Folder::new();
    let run = |(plane, page): (usize, &usize)| {
        format!(r#"<TiffData IFD="{page}" FirstT="{}" FirstZ="{}"/>"#, plane / 2, plane % 2)
    };
    for (pages, held, shape, notice) in [
        ([0, 1, 2, 3, 4, 4], 5, &[5, 1, 1][..], "stop early"),
        ([0, 1, 2, 3, 2, 3], 4, &[2, 2, 1, 1], "stop early"),
        ([0, 1, 2, 1, 3, 4], 5, &[5, 1, 1], "stand in for 1 of the 6"),
    ] {
        let runs: String = pages.iter().enumerate().map(run).collect();
        let xml = document("a", &image("ZCT", [2, 1, 3], &runs));
        let stack = open(write(&folder, "a.tif", &xml, &ramp(0, held))).unwrap();
        assert_holds(&stack, shape, &ramp(0, held));
        assert!(stack.notices()[0].contains(notice), "{:?}", stack.notices());
    }
}

#[test]
fn a_recording_may_stop_before_its_last_images() {
    let folder = Folder::new();
    let at =
        |first| image("ZCT", [2, 1, 1], &format!(r#"<TiffData IFD="{first}" PlaneCount="2"/>"#));
    let xml = document("a", &[0, 2, 4].map(at).concat());
    for (held, shape) in [(2, &[2, 1, 1][..]), (3, &[3, 1, 1]), (4, &[2, 2, 1, 1])] {
        let stack = open(write(&folder, "a.tif", &xml, &ramp(0, held))).unwrap();
        assert_holds(&stack, shape, &ramp(0, held));
        assert!(stack.notices().iter().any(|notice| notice.contains("of the 3 images")));
    }
    let holed = document("a", &[0, 4, 2].map(at).concat());
    assert_fails(open(write(&folder, "a.tif", &holed, &ramp(0, 4))), &["a.tif", "image 2"]);
}

#[test]
fn images_that_differ_in_spacing_say_so() {
    let folder = Folder::new();
    let at = |page: usize| {
        let image = image("ZCT", [1, 1, 1], &format!(r#"<TiffData IFD="{page}"/>"#));
        image.replace("SizeX", &format!(r#"PhysicalSizeX="{}" SizeX"#, page + 1))
    };
    let stack = open(write(&folder, "a.tif", &document("a", &(at(0) + &at(1))), &[0, 1])).unwrap();
    assert!(stack.notices()[0].contains("differ in spacing"));
}

#[test]
fn no_image_of_a_file_is_left_out() {
    let folder = Folder::new();
    let at = |first, z| {
        image("ZCT", [z, 1, 1], &format!(r#"<TiffData IFD="{first}" PlaneCount="{z}"/>"#))
    };
    for (split, shape) in [(2, &[2, 2, 1, 1][..]), (1, &[4, 1, 1])] {
        let xml = document("a", &(at(0, split) + &at(split, 4 - split)));
        let stack = open(write(&folder, "a.tif", &xml, &ramp(0, 4))).unwrap();
        assert_holds(&stack, shape, &ramp(0, 4));
        assert!(stack.notices()[0].contains("OME images"));
    }
}

#[test]
fn xml_that_does_not_describe_the_pages_is_set_aside_with_a_notice() {
    let folder = Folder::new();
    let xml = document("a", &image("ZCT", [2, 1, 2], "<TiffData/>"));
    for (from, to) in [("</OME>", ""), (r#"SizeX="1""#, r#"SizeX="7""#), ("XYZCT", "XYZZT")] {
        let stack = open(write(&folder, "a.tif", &xml.replace(from, to), &ramp(0, 4))).unwrap();
        assert_holds(&stack, &[4, 1, 1], &ramp(0, 4));
        assert!(stack.notices()[0].contains("not by its OME-XML"));
    }
}
