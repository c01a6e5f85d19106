//! .npz archives.

use std::io::{Cursor, Write};

use pinflow::{DType, Device, Source};
use pinflow_formats::{Contents, Format, OpenOptions, Tensors, open};
use zip::CompressionMethod::{self, Deflated, Stored};
use zip::write::SimpleFileOptions;

use crate::npy::{dict, npy};
use crate::support::*;

/// With zip64's sizes, as NumPy writes them.
fn archive(method: CompressionMethod, members: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let options = SimpleFileOptions::default().compression_method(method).large_file(true);
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, contents) in members {
        writer.start_file(*name, options).unwrap();
        writer.write_all(contents).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn counting(first: u16, len: usize) -> Vec<u8> {
    npy(1, &dict("<u2", "False", &format!("({len},)")), &little(&ramp(first, len)))
}

#[test]
fn members_keep_their_own_values_however_they_are_stored_and_read() {
    const LONG: usize = 1_500_000;
    let folder = Folder::new();
    let fortran = |values: &[u16]| npy(2, &dict(">u2", "True", "(2, 3)"), &big(values));
    let members = [
        ("long.npy", counting(0, LONG)),
        ("other long.npy", counting(7, LONG)),
        ("f/1.npy", fortran(&[0, 3, 1, 4, 2, 5])),
        ("f/2", fortran(&[6, 9, 7, 10, 8, 11])),
        ("empty.npy", counting(0, 0)),
    ];
    for method in [Stored, Deflated] {
        let arrays = Tensors::open(folder.put("a.npz", archive(method, &members))).unwrap();
        let array = |name| arrays.get(name).unwrap();
        // Reads that stop part of the way leave state behind, which no other member may find.
        for (name, second) in [("long", 1), ("other long", 8), ("f/1", 1), ("f/2", 7)] {
            let mut found = [0u16];
            pinflow::read_into(array(name), 1, &mut found).unwrap();
            assert_eq!(found, [second], "{name}");
        }
        assert_holds(array("long"), &[LONG], &ramp(0, LONG));
        assert_holds(array("other long"), &[LONG], &ramp(7, LONG));
        assert_holds(array("f/1"), &[2, 3], &ramp(0, 6));
        assert_holds(array("f/2"), &[2, 3], &ramp(6, 6));
        assert_holds(array("empty"), &[0], &[]);
    }
}

#[test]
fn an_archive_is_named_tensors_and_one_array_needs_no_name() {
    let folder = Folder::new();
    let one = folder.put("one.data", archive(Stored, &[("x.npy", counting(0, 3))]));
    assert_eq!(open(&one).unwrap().format(), Format::Npz);
    assert!(matches!(OpenOptions::new().open_contents([one]), Ok(Contents::Tensors(_))));
    let two = archive(Stored, &[("x.npy", counting(0, 3)), ("y.npy", counting(0, 3))]);
    assert_fails(open(folder.put("two.npz", two)), &["--tensor", "\"x\", \"y\""]);
    assert!(Tensors::open(folder.put("none.npz", archive(Stored, &[]))).unwrap().is_empty());
}

#[test]
fn what_holds_no_numbers_is_named_and_never_unpickled() {
    let folder = Folder::new();
    let pickle = npy(1, &dict("|O", "False", "()"), b"\x80\x04N.");
    let members = [("meta.npy", pickle), ("x.npy", counting(0, 3)), ("notes.txt", b"hi".into())];
    let path = folder.put("a.npz", archive(Deflated, &members));
    let arrays = Tensors::open(&path).unwrap();
    let [notice] = arrays.notices() else { panic!("{:?}", arrays.notices()) };
    assert!(arrays.len() == 1 && notice.contains("\"meta\"") && notice.contains("notes.txt"));
    assert_fails(arrays.get("meta"), &["a.npz", "pickled"]);
    assert_eq!(OpenOptions::new().tensor("x").open(&path).unwrap().notices(), [""; 0]);
    assert_fails(Tensors::open(folder.put("b.npz", archive(Stored, &members[..1]))), &["pickled"]);
    let checkpoint = archive(Stored, &[("m/data.pkl", b"\x80\x02".into())]);
    assert_fails(Tensors::open(folder.put("c.npz", checkpoint)), &["PyTorch"]);
}

#[test]
fn a_changed_bit_fails_the_checksum_in_any_order_of_reading() {
    const LEN: usize = 5000;
    let folder = Folder::new();
    let whole = archive(Stored, &[("x.npy", counting(0, LEN))]);
    let mut damaged = whole.clone();
    damaged[LEN] ^= 1;
    let singles = |step: usize| Vec::from_iter((0..LEN).map(|i| (i * step % LEN, 1)));
    let overlapping = vec![(0, 10), (2, 3), (5, LEN - 5)];
    for reads in [vec![(0, LEN)], singles(1), singles(LEN - 1), singles(3), overlapping] {
        let read = |source: &dyn Source| {
            let part = |&(first, len)| pinflow::read_into(source, first, &mut vec![0u16; len]);
            reads.iter().try_for_each(part)
        };
        read(&open(folder.put("a.npz", &whole)).unwrap()).unwrap();
        let array = open(folder.put("b.npz", &damaged)).unwrap();
        assert_fails(read(&array), &["b.npz", "checksum"]);
        assert_fails(pinflow::read_into(&array, 0, &mut [0u16]), &["checksum"]);
    }
}

#[test]
fn no_cut_and_no_changed_byte_gives_other_values() {
    let folder = Folder::new();
    for method in [Stored, Deflated] {
        let whole = archive(method, &[("x.npy", counting(0, 20))]);
        assert_no_cut_is_silent(&folder, "a.npz", &whole);
        for at in 0..whole.len() {
            let mut damaged = whole.clone();
            damaged[at] ^= 0x11;
            if let Ok(found) = open(folder.put("a.npz", damaged)).and_then(|x| try_bytes(&x)) {
                assert_eq!(found, little(&ramp(0, 20)), "byte {at}");
            }
        }
    }
}

#[test]
fn a_folder_of_archives_is_a_series_and_one_beside_other_data_is_passed_over() {
    let folder = Folder::new();
    for (name, first) in [("s10.npz", 2), ("s9.npz", 0)] {
        let members = [("x.npy", counting(first, 2)), ("y.npy", counting(9, 1))];
        folder.put(name, archive(Deflated, &members));
    }
    let series = OpenOptions::new().tensor("x").open(folder.root()).unwrap();
    assert_holds(&series, &[4], &ramp(0, 4));
    assert_fails(open(folder.root()), &["s9.npz", "--tensor"]);
    folder.ramp("scan.tif", &[2, 1, 1], 5);
    assert_holds(&open(folder.root()).unwrap(), &[2, 1, 1], &[5, 6]);
}

#[test]
fn a_type_converts_only_the_floats() {
    let folder = Folder::new();
    let scalar = |descr, bytes: &[u8]| npy(1, &dict(descr, "False", "(1,)"), bytes);
    let members = [
        ("image.npy", scalar("|u1", &[3])),
        ("image_mean.npy", scalar("<f8", &1.5f64.to_le_bytes())),
    ];
    let arrays = Tensors::open(folder.put("a.npz", archive(Deflated, &members))).unwrap();
    let loaded = arrays.load_as(&Device::best().unwrap(), DType::F32).unwrap();
    let dtypes = Vec::from_iter(loaded.iter().map(|(_, array)| array.layout().dtype()));
    assert_eq!(dtypes, [DType::U8, DType::F32]);
    assert_eq!(loaded[1].1.to_vec::<f32>().unwrap(), [1.5]);
}
