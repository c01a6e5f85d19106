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
