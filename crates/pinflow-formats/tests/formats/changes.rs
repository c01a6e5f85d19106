//! An input that changes while it is open gives its old contents or an error.

use std::fs;

use pinflow_formats::open;

use crate::support::*;

/// Waits until the file system's clock has moved on. On some it ticks only every few milliseconds.
fn next_tick(folder: &Folder) {
    let now = || fs::metadata(folder.put(".clock", "x")).unwrap().modified().unwrap();
    let before = now();
    while now() == before {}
}

#[test]
fn a_file_that_is_rewritten_in_place_is_an_error_even_with_its_old_size_and_time() {
    for name in ["a.npy", "a.tif", "a.mha"] {
        let folder = Folder::new();
        let other = fs::read(folder.ramp(name, &[3, 2], 9)).unwrap();
        let image = open(folder.ramp(name, &[2, 3], 0)).unwrap();
        let modified = fs::metadata(folder.path(name)).unwrap().modified().unwrap();
        next_tick(&folder);
        let file = fs::File::options().write(true).open(folder.put(name, other)).unwrap();
        assert_fails(try_bytes(&image), &[name, "has changed"]);
        file.set_modified(modified).unwrap();
        assert_fails(try_bytes(&image), &[name, "has changed"]);
    }
}

#[test]
fn an_open_file_that_is_linked_renamed_or_replaced_keeps_its_contents() {
    let folder = Folder::new();
    let image = open(folder.ramp("a.npy", &[2, 3], 0)).unwrap();
    next_tick(&folder);
    fs::hard_link(folder.path("a.npy"), folder.path("link.npy")).unwrap();
    assert_holds(&image, &[2, 3], &ramp(0, 6));
    assert!(image.reads(folder.path("link.npy")));
    fs::remove_file(folder.path("link.npy")).unwrap();
    fs::rename(folder.path("a.npy"), folder.path("b.npy")).unwrap();
    assert_holds(&image, &[2, 3], &ramp(0, 6));
    assert!(!image.reads(folder.ramp("b.npy", &[7], 50)));
    assert_holds(&image, &[2, 3], &ramp(0, 6));
}

#[test]
fn closed_files_that_trade_names_are_an_error() {
    let folder = Folder::new();
    let name = |number: u16| folder.path(&format!("{number}.npy"));
    for number in 0..80 {
        folder.ramp(&format!("{number}.npy"), &[1, 2], number);
        let file = fs::File::options().write(true).open(name(number)).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    let stack = open(folder.root()).unwrap();
    (0..80).rev().for_each(|number| fs::rename(name(number), name(number + 1)).unwrap());
    fs::rename(name(80), name(0)).unwrap();
    assert_fails(try_bytes(&stack), &[".npy", "has changed"]);
}

#[test]
fn one_read_across_several_files_notices_a_change_in_any() {
    for changed in ["1.npy", "2.npy", "3.npy"] {
        let folder = Folder::new();
        for name in ["1.npy", "2.npy", "3.npy"] {
            folder.ramp(name, &[1, 2], 0);
        }
        let stack = open(folder.root()).unwrap();
        folder.put(changed, [0; 200]);
        assert_fails(pinflow::read_into(&stack, 0, &mut [0u16; 6]), &[changed, "has changed"]);
    }
}
