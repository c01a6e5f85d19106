//! MRC and its relatives.

use pinflow::DType;
use pinflow_formats::open;

use crate::support::*;

/// A header with these words set, and zeros elsewhere.
fn header(words: &[(usize, i32)], encode: fn(i32) -> [u8; 4]) -> Vec<u8> {
    let mut header = [[0; 4]; 256];
    words.iter().for_each(|&(word, value)| header[word] = encode(value));
    header.concat()
}

#[test]
fn both_byte_orders_are_read_past_an_extended_header_with_no_stamp() {
    let (folder, values) = (Folder::new(), ramp(250, 12));
    let words = [(0, 3), (1, 2), (2, 2), (3, 6), (23, 80)];
    for (head, data) in [
        (header(&words, i32::to_le_bytes), little(&values)),
        (header(&words, i32::to_be_bytes), big(&values)),
    ] {
        let file = [head, vec![9; 80], data].concat();
        assert_holds(&open(folder.put("a.MRCS", &file)).unwrap(), &[2, 2, 3], &values);
        assert_no_cut_is_silent(&folder, "cut.mrc", &file);
    }
}

#[test]
fn bytes_are_signed_unless_imod_says_otherwise() {
    let (folder, imod) = (Folder::new(), i32::from_le_bytes(*b"IMOD"));
    for (stamp, flags, dtype) in [(0, 0, DType::I8), (imod, 1, DType::I8), (imod, 0, DType::U8)] {
        let head = header(&[(0, 2), (1, 1), (2, 1), (38, stamp), (39, flags)], i32::to_le_bytes);
        let image = open(folder.put("a.mrc", [head, vec![0; 2]].concat())).unwrap();
        assert_eq!(image.layout(), layout(dtype, &[1, 2]));
    }
}

#[test]
fn a_header_that_makes_no_sense_is_refused_by_name() {
    let folder = Folder::new();
    for (word, value, cause) in [(3, 5, "mode 5"), (0, -1, "no valid"), (2, 1 << 30, "cut short")] {
        let head = header(&[(0, 1), (1, 1), (2, 1), (3, 2), (word, value)], i32::to_le_bytes);
        assert_fails(open(folder.put("a.map", [head, vec![0; 4]].concat())), &["a.map", cause]);
    }
}

fn bits(value: f32) -> i32 {
    value.to_bits() as i32
}

#[test]
fn bytes_are_unsigned_where_their_range_cannot_be_signed() {
    let folder = Folder::new();
    for (min, max, dtype) in
        [(0.0, 128.0, DType::U8), (0.0, 127.0, DType::I8), (-1.0, 200.0, DType::I8)]
    {
        let head =
            header(&[(0, 1), (1, 1), (2, 1), (19, bits(min)), (20, bits(max))], i32::to_le_bytes);
        let image = open(folder.put("a.mrc", [head, vec![0]].concat())).unwrap();
        assert_eq!(image.layout().dtype(), dtype);
    }
}

#[test]
fn nibbles_complex_integers_and_colours_are_read() {
    let folder = Folder::new();
    let complex = [1f32, -2.0, 3.0, 4.0, 5.0, -32768.0].map(f32::to_le_bytes).concat();
    let parts = big(&[1, 0xfffe, 3, 4, 5, 0x8000]);
    for (mode, sections, stored, expected, elements) in [
        (
            101,
            2,
            vec![0x21, 0xa3, 0x54, 0x0f],
            layout(DType::U8, &[2, 1, 3]),
            vec![1, 2, 3, 4, 5, 15],
        ),
        (3, 1, parts, layout(DType::C64, &[1, 3]), complex),
        (16, 1, (0..9).collect(), layout(DType::U8, &[1, 3, 3]), (0..9).collect()),
    ] {
        let head = header(&[(0, 3), (1, 1), (2, sections), (3, mode)], i32::to_be_bytes);
        let file = [head, stored].concat();
        let image = open(folder.put("a.mrc", &file)).unwrap();
        assert_eq!((image.layout(), bytes(&image)), (expected, elements));
        assert_no_cut_is_silent(&folder, "cut.mrc", &file);
    }
}

#[test]
fn the_axis_mapping_permutes_only_spacing_and_origin() {
    let folder = Folder::new();
    let sizes = [(0, 3), (1, 2), (2, 2), (3, 6), (7, 2), (8, 2), (9, 3), (16, 3), (17, 1), (18, 2)];
    // The cell has no length along y.
    let lengths = [(10, 1.0), (12, 6.0), (49, 10.0), (50, 20.0), (51, 30.0)];
    let words = [&sizes[..], &lengths.map(|(word, length)| (word, bits(length)))].concat();
    let file = [header(&words, i32::to_le_bytes), little(&ramp(0, 12))].concat();
    let map = open(folder.put("a.map", file)).unwrap();
    assert_holds(&map, &[2, 2, 3], &ramp(0, 12));
    assert_eq!(map.spacing(), Some(&[2.0, 0.5, 1.0][..]));
    assert_eq!(map.origin(), Some(&[30.0, 10.0, 20.0][..]));
}
