//! An input that changes while it is open gives its old contents or an error. Zarr gives its new ones.

use std::fs;

use pinflow::DType;
use pinflow_formats::{Compression, CreateOptions, Dataset, Index, OpenOptions, open};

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

/// Writes a 4 x 2 x 3 ramp in chunks of two records.
fn write_chunked(folder: &Folder, name: &str, first: u16, compression: Compression) {
    let options = CreateOptions::new().chunks(&[2, 2, 3]).compression(compression).sync(false);
    let output = options.create(folder.path(name), &layout(DType::U16, &[4, 2, 3])).unwrap();
    pinflow::write_from(&output, 0, &ramp(first, 24)).and_then(|()| output.commit()).unwrap();
}

fn first_element(dataset: &Dataset) -> pinflow::Result<u16> {
    let mut element = [0];
    pinflow::read_into(dataset, 0, &mut element).map(|()| element[0])
}

#[test]
fn a_zarr_chunk_that_is_rewritten_replaced_removed_or_added_gives_its_new_values() {
    for compression in [Compression::None, Compression::Zstd] {
        let folder = Folder::new();
        write_chunked(&folder, "x.zarr", 1, compression);
        let path = folder.path("x.zarr");
        let whole = open(&path).unwrap();
        let reversed = whole.select(&Index::parse_list("::-1").unwrap()).unwrap();
        let sources = [
            whole.clone(),
            reversed.take(&[3, 0, 2]).unwrap(),
            OpenOptions::new().open_all([&path, &path]).unwrap(),
        ];
        let transposed = sources.each_ref().map(|source| source.transpose(&[]).unwrap());
        let assert_all_start_with = |expected: u16| {
            for dataset in sources.iter().chain(&transposed) {
                assert_eq!(first_element(dataset).unwrap(), expected, "{dataset:?}");
            }
            next_tick(&folder);
        };
        let chunk_from = |first| {
            write_chunked(&folder, "other.zarr", first, compression);
            folder.path("other.zarr/c/0/0/0")
        };
        let chunk = path.join("c/0/0/0");

        assert_all_start_with(1);
        fs::write(&chunk, fs::read(chunk_from(50)).unwrap()).unwrap();
        assert_all_start_with(50);
        fs::rename(chunk_from(70), &chunk).unwrap();
        assert_all_start_with(70);
        fs::remove_file(&chunk).unwrap();
        assert_all_start_with(0);
        fs::rename(chunk_from(90), &chunk).unwrap();
        assert_all_start_with(90);

        write_chunked(&folder, "x.zarr", 9, compression);
        for dataset in sources.iter().chain(&transposed).chain(&sources) {
            assert_fails(first_element(dataset), &["zarr.json", "has changed"]);
        }
    }
}

#[test]
fn decoded_chunks_and_tiles_are_not_served_once_their_file_is_rewritten() {
    let folder = Folder::new();
    write_chunked(&folder, "x.h5", 1, Compression::Gzip);
    write_chunked(&folder, "other.h5", 50, Compression::Gzip);
    let whole = open(folder.path("x.h5")).unwrap();
    let datasets = [whole.transpose(&[]).unwrap(), whole];
    datasets.iter().for_each(|dataset| assert_eq!(first_element(dataset).unwrap(), 1));
    next_tick(&folder);
    folder.put("x.h5", fs::read(folder.path("other.h5")).unwrap());
    datasets.iter().for_each(|dataset| assert_fails(first_element(dataset), &["has changed"]));
}

#[test]
fn taken_records_that_were_read_ahead_are_not_served_in_the_next_pass() {
    let folder = Folder::new();
    write_chunked(&folder, "x.zarr", 1, Compression::Zstd);
    write_chunked(&folder, "other.zarr", 50, Compression::Zstd);
    let taken = open(folder.path("x.zarr")).unwrap().take(&[0, 3, 1]).unwrap();
    assert_eq!(first_element(&taken).unwrap(), 1);
    next_tick(&folder);
    fs::rename(folder.path("other.zarr/c/0/0/0"), folder.path("x.zarr/c/0/0/0")).unwrap();
    let mut values = [0u16; 18];
    pinflow::read_into(&taken, 0, &mut values).unwrap();
    assert_eq!([values[0], values[6], values[12]], [50, 19, 56]);
}
