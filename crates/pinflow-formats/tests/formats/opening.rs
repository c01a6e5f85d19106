//! What holds for opening any format: refusals, cancelling, and text.

use std::io::{ErrorKind::InvalidData, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pinflow::{DType, Error, ErrorKind};
use pinflow_formats::{OpenOptions, open, open_text};

use crate::support::*;

#[test]
fn formats_that_are_not_read_are_named_alone_and_in_a_folder() {
    let with = |start: &[u8], offset: usize, word: &[u8]| {
        [start, &vec![0; offset - start.len()], word].concat()
    };
    for (name, content, format) in [
        ("a.hdr", with(&348u32.to_be_bytes(), 344, b"ni1\0"), "NIfTI"),
        ("a", with(&540u32.to_le_bytes(), 4, b"n+2\0"), "NIfTI"),
        ("a.nii.gz", b"\x1f\x8b\x08\0".into(), "NIfTI"),
        ("a.x", b"NRRD0004\n".into(), "NRRD"),
        ("IM0001", with(b"", 128, b"DICM"), "DICOM"),
        ("a.DCM", vec![8, 0, 5, 0], "DICOM"),
        ("a.x", b"GGUF\x03\0\0\0".into(), "GGUF"),
    ] {
        let folder = Folder::new();
        assert_fails(open(folder.put(name, content)), &[name, format, "not read: "]);
        assert_fails(open(folder.root()), &[name, format]);
    }
}

#[test]
fn two_byte_voids_are_refused_with_a_way_to_read_them_as_bfloat16() {
    let folder = Folder::new();
    let mut file = std::fs::read(folder.ramp("a.npy", &[2, 3], 0)).unwrap();
    let code = file.windows(3).position(|word| word == b"<u2").unwrap();
    file[code + 1] = b'V';
    let flags = "--raw-shape 2x3 --raw-dtype bfloat16 --raw-offset 128";
    assert_fails(open(folder.put("a.npy", file)), &["a.npy", "may be bfloat16", flags]);
    let as_advised = OpenOptions::new().raw(layout(DType::BF16, &[2, 3]), 128);
    assert_eq!(bytes(&as_advised.open(folder.path("a.npy")).unwrap()), little(&ramp(0, 6)));
}

#[test]
fn an_open_ends_at_whichever_file_or_page_it_is_cancelled() {
    let folder = Folder::new();
    (0..20).for_each(|number| _ = folder.ramp(&format!("{number}.tif"), &[5, 1, 1], 0));
    let open_until = |limit: usize| {
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = calls.clone();
        let check = move || match counted.fetch_add(1, Relaxed) < limit {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Cancelled, "stop")),
        };
        let opened = OpenOptions::new().cancel_check(check).open(folder.root());
        (opened.err().map(|error| error.kind()), calls.load(Relaxed))
    };
    let (error, calls) = open_until(usize::MAX);
    assert!(error.is_none() && calls > 20 * 5);
    for limit in 0..calls {
        assert_eq!(open_until(limit), (Some(ErrorKind::Cancelled), limit + 1));
    }
}

#[test]
fn headerless_files_may_hold_any_number_of_records() {
    let folder = Folder::new();
    let options = OpenOptions::new().raw_records(layout(DType::U16, &[3]));
    folder.ramp("1.raw", &[6], 0);
    folder.ramp("2.raw", &[6], 6);
    assert_holds(&options.open(folder.root()).unwrap(), &[4, 3], &ramp(0, 12));
    assert_fails(options.open(folder.ramp("3.raw", &[4], 0)), &["3.raw", "8 bytes"]);
}

#[test]
fn text_is_read_as_its_byte_order_mark_says() {
    let folder = Folder::new();
    let read = |bytes: &[u8]| {
        let mut text = String::new();
        open_text(folder.put("a.txt", bytes))?.read_to_string(&mut text).map(|_| text)
    };
    let text = "é\r\n".repeat(5000);
    let marked = format!("\u{feff}{text}");
    let units: Vec<_> = marked.encode_utf16().collect();
    for bytes in [text.as_bytes(), marked.as_bytes(), &little(&units), &big(&units)] {
        assert!(read(bytes).unwrap() == text);
    }
    assert_eq!(read(b"12345\0").unwrap_err().kind(), InvalidData);
}
