//! MetaImage.

use miniz_oxide::deflate::compress_to_vec_zlib;
use pinflow::DType;
use pinflow_formats::{CreateOptions, open};

use crate::support::*;

const START: &str = "NDims = 3\nDimSize = 3 1 2\nElementType = MET_USHORT\n";

#[test]
fn headers_are_read_as_people_type_them() {
    let folder = Folder::new();
    folder.put("my data.raw", big(&ramp(0, 6)));
    let clean = format!(
        "{START}ElementSpacing = 0.5 1 2\nElementByteOrderMSB = True\nElementDataFile = my data.raw\n"
    );
    let utf16: Vec<_> = format!("\u{feff}{clean}").encode_utf16().collect();
    let texts = [
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace(" = ", "="),
        clean.replace(" = ", "\t:  ").replace('\n', " \n\n  "),
        clean.to_lowercase(),
        clean.lines().rev().collect::<Vec<_>>().join("\n"),
        format!("\u{feff}{clean}"),
        format!("# DimSize = 9 9 9\nA title\n{}", clean.replace("3 1 2", "3, 1, 2  # voxels")),
        clean.replace("0.5", "0,5").replace("my data.raw", "\".\\my data.raw\""),
    ];
    for text in texts.map(String::into_bytes).into_iter().chain([little(&utf16)]) {
        let image = open(folder.put("a.MHD", text)).unwrap();
        assert_holds(&image, &[2, 1, 3], &ramp(0, 6));
        assert_eq!(image.spacing(), Some(&[0.5, 1.0, 2.0][..]));
        assert_eq!(image.files().len(), 2);
    }
}

#[test]
fn fields_of_the_users_are_passed_over_whatever_their_names() {
    let folder = Folder::new();
    let own =
        "orientation = axial\nPosition = HFS\noffset = 7\ndimsize = large\n0008|0030 = 12:30\n";
    let text = format!("{own}{START}Offset = 1 2 3\n{own}ElementDataFile = LOCAL\n");
    let file = [b"Operator = M\xfcller\n", text.as_bytes(), &little(&ramp(0, 6))].concat();
    let image = open(folder.put("a.mha", file)).unwrap();
    assert_holds(&image, &[2, 1, 3], &ramp(0, 6));
    assert_eq!(image.origin(), Some(&[1.0, 2.0, 3.0][..]));
}

#[test]
fn local_data_that_begins_like_a_line_break_is_kept() {
    let (folder, values) = (Folder::new(), [0x0a0a, 0x0d0a, 2, 3, 4, 0x0a00]);
    for line_break in ["\n", "\r\n", "\r"] {
        let text = format!("\u{feff}{START}ElementDataFile = Local\n").replace('\n', line_break);
        let file = [text.as_bytes(), &little(&values)].concat();
        assert_holds(&open(folder.put("a.mha", &file)).unwrap(), &[2, 1, 3], &values);
    }
}

#[test]
fn a_blank_line_before_local_data_does_not_shift_it() {
    let folder = Folder::new();
    let file = [format!("{START}ElementDataFile = LOCAL\n\n").as_bytes(), &[1; 12]].concat();
    assert_fails(open(folder.put("a.mha", file)), &["a.mha", "text editor"]);
}

#[test]
fn lists_series_and_header_sizes_find_their_data() {
    let folder = Folder::new();
    folder.put("s01.raw", [vec![7; 5], little(&ramp(0, 3))].concat());
    folder.put("s03.raw", [vec![7; 5], little(&ramp(3, 3))].concat());
    for skip in ["5", "-1"] {
        for files in
            ["LIST\ns01.raw\ns03.raw", "list 2D\r\ns01.raw\r\n\r\ns03.raw\r\n", "s%02d.raw 1 3 2"]
        {
            let text = format!("{START}HeaderSize = {skip}\nElementDataFile = {files}");
            assert_holds(&open(folder.put("a.mhd", text)).unwrap(), &[2, 1, 3], &ramp(0, 6));
        }
    }
}

#[test]
fn a_wrong_header_is_refused_with_its_cause() {
    let folder = Folder::new();
    folder.put("a.raw", [0; 12]);
    let clean = format!("{START}ElementDataFile = a.raw\n");
    for (from, to, cause) in [
        ("3 1 2", "3 2", "NDims"),
        ("3 1 2", "3 1 -2", "DimSize"),
        ("3 1 2", "3 1 1", "more than"),
        ("3 1 2", "99999 99999 99999", "cut short"),
        ("MET_USHORT", "uint16", "MET_USHORT"),
        ("a.raw", "b.raw", "b.raw"),
        ("a.raw", "LIST\na.raw", "needs 2"),
        ("NDims = 3", "DimSize = 6", "twice"),
        ("NDims = 3", "BinaryDataByteOrderMSB = maybe", "True or False"),
        ("NDims = 3", "CompressedData = True", "zlib"),
        ("NDims = 3", "BinaryDataByteOrderMSB True", "`Key = value`: \"BinaryData"),
        ("NDims = 3", "CompressedData True # see: notes", "`Key = value`"),
        ("3 1 2", "3 1 2\nbig endian", "`Key = value`: \"big endian"),
        ("a.raw", "a.raw\nHeaderSize 4", "`Key = value`"),
    ] {
        assert_fails(open(folder.put("a.mhd", clean.replace(from, to))), &["a.", cause]);
    }
}

fn compressed(len: usize, data: &[u8]) -> Vec<u8> {
    compressed_at(1, len, data)
}

fn compressed_at(level: u8, len: usize, data: &[u8]) -> Vec<u8> {
    let text = format!("DimSize = {len}\nElementType = MET_USHORT\nCompressedData = True\n");
    [text.as_bytes(), b"ElementDataFile = LOCAL\n", &compress_to_vec_zlib(data, level)].concat()
}

#[test]
fn a_stream_longer_than_its_cache_is_read_in_any_order_and_twice() {
    let values: Vec<_> = (0..40_000_000u32).map(|i| (i / 311) as u16).collect();
    let folder = Folder::new();
    let image = open(folder.put("a.mha", compressed(values.len(), &little(&values)))).unwrap();
    assert_holds(&image, &[values.len()], &values);
    assert_holds(&image, &[values.len()], &values);
}

/// The bytes that this thread has read from any file.
#[cfg(target_os = "linux")]
fn bytes_read() -> Option<usize> {
    let counts = std::fs::read_to_string("/proc/thread-self/io").ok()?;
    counts.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok())
}

#[test]
#[cfg(target_os = "linux")]
fn a_stream_is_decoded_once_in_any_order() {
    const RECORD: usize = 1 << 18;
    const RECORDS: usize = 200;
    let values = ramp(0, RECORDS * RECORD);
    let file = compressed_at(0, values.len(), &little(&values));
    let folder = Folder::new();
    for (stride, reads_of_its_size) in [(1, 1), (171, 2)] {
        let image = open(folder.put("a.mha", &file)).unwrap();
        let Some(before) = bytes_read() else {
            return eprintln!("skipped: this kernel does not count reads");
        };
        let mut record = vec![0u16; RECORD];
        for first in (0..RECORDS).map(|step| step * stride % RECORDS * RECORD) {
            pinflow::read_into(&image, first, &mut record).unwrap();
            assert!(record == values[first..][..RECORD]);
        }
        // Out of order, the stream is read once, and so is its decoded copy.
        let read = bytes_read().unwrap() - before;
        assert!(read < reads_of_its_size * file.len() + file.len() / 4, "{read} of {}", file.len());
    }
}

#[test]
fn a_stream_that_is_damaged_or_of_the_wrong_length_is_an_error() {
    let (folder, data) = (Folder::new(), little(&ramp(0, 50)));
    let read = |file: &[u8]| open(folder.put("a.mha", file)).and_then(|image| try_bytes(&image));
    assert_fails(read(&compressed(49, &data)), &["a.mha", "more than"]);
    assert_fails(read(&compressed(51, &data)), &["a.mha", "unpacks to 100"]);
    assert_fails(read(&compressed(1 << 40, &data)), &["a.mha", "too few"]);
    let mut file = compressed(50, &data);
    assert_no_cut_is_silent(&folder, "cut.mha", &file);
    *file.last_mut().unwrap() ^= 1;
    assert_fails(read(&file), &["a.mha", "damaged"]);
}

#[test]
fn spacing_and_origin_follow_the_axes_that_are_kept() {
    let folder = Folder::new();
    let write = |options: CreateOptions, name, shape: &[usize]| {
        let output = options.create(folder.path(name), &layout(DType::U16, shape)).unwrap();
        pinflow::write_from(&output, 0, &ramp(0, shape.iter().product())).unwrap();
        output.commit().unwrap();
        open(folder.path(name)).unwrap()
    };
    let placed = CreateOptions::new().spacing(&[0.1, 0.2, 3.0]).origin(&[-1.0, 1e-9, 7.5]);
    let scan = write(placed, "LIST scan.mhd", &[2, 3, 4]);
    let copy = write(CreateOptions::new().like(&scan), "copy.mha", &[5, 3, 4]);
    assert_eq!(copy.spacing(), Some(&[0.1, 0.2, 3.0][..]));
    assert_eq!(copy.origin(), Some(&[-1.0, 1e-9, 7.5][..]));
    let mean = write(CreateOptions::new().like(&scan), "mean.mha", &[3, 4]);
    assert_eq!(mean.spacing(), Some(&[0.1, 0.2][..]));
    assert_eq!(write(CreateOptions::new().like(&scan), "other.mha", &[2, 9, 9]).spacing(), None);
}
