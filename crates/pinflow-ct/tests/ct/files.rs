//! RabbitCT files, built here byte by byte, and matrices in arrays.

use pinflow::{DType, Layout, Result, Source};
use pinflow_ct::rabbitct::{Scan, Writer};
use pinflow_ct::{Phantom, read_matrices};

use crate::support::assert_fails;

/// Three views of two rows. Matrix `n` counts up from `100 n`, and the pixels count up throughout.
fn file(version: u32, width: u32) -> Vec<u8> {
    let words = [2, width, 2, 3, 10f32.to_bits(), 5f32.to_bits()];
    let mut bytes: Vec<u8> = words.map(u32::to_le_bytes)[2 - version as usize..].concat();
    for view in 0..3 {
        bytes.extend((0..12).flat_map(|i| f64::from(100 * view + i).to_le_bytes()));
        bytes.extend((0..2 * width).flat_map(|i| ((2 * width * view + i) as f32).to_le_bytes()));
    }
    bytes
}

fn open(bytes: &[u8]) -> Result<(Scan, tempfile::NamedTempFile)> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, bytes)?;
    Ok((Scan::open(&file)?, file))
}

#[test]
fn both_versions_are_read_even_where_the_width_looks_like_the_version() {
    for (version, width) in [(1, 5), (2, 5), (1, 2), (2, 2)] {
        let (scan, _file) = open(&file(version, width)).unwrap();
        assert_eq!((scan.version(), scan.layout().shape()), (version, &[3, 2, width as usize][..]));
        assert_eq!(scan.matrices()[2].rows()[1], [201.0, 204.0, 207.0, 210.0]);
        let mut pixels = [0f64; 10];
        pinflow::read_into(&scan, 1, &mut pixels).unwrap();
        assert_eq!(pixels, std::array::from_fn(|i| i as f64 + 1.0));
        assert!(scan.reference(128).is_none() && scan.notices().is_empty());
    }
}

#[test]
fn a_file_that_is_cut_anywhere_or_holds_something_else_is_refused() {
    for whole in [file(1, 5), file(2, 5)] {
        assert!((0..whole.len()).all(|len| open(&whole[..len]).is_err()));
        assert_fails(
            open(&whole[..200]),
            "truncated: it ends at byte 200, but its header promises 3",
        );
        assert_fails(open(&whole[..whole.len() - 120]), "only the matrices");
        assert_fails(open(&[&whole[..], &[0; 136]].concat()), "but it holds 4");
    }
    let mut broken = file(2, 5);
    broken[24 + 136..][..8].copy_from_slice(&f64::NAN.to_le_bytes());
    assert_fails(open(&broken), "view 1 is not finite");
    assert_fails(open(&[0xff; 500]), "does not begin like a RabbitCT file");
}

#[test]
fn errors_are_in_rabbitcts_units() {
    let mut bytes = file(2, 5);
    bytes.extend([15_u16, 0, 4095, 20, 100].map(u16::to_le_bytes).concat());
    assert!(open(&bytes).unwrap().0.notices()[0].contains("last 10 bytes"));
    bytes.resize(bytes.len() - 10 + 2 * 128_usize.pow(3), 0);
    let (scan, _file) = open(&bytes).unwrap();
    let reference = scan.reference(128).unwrap();
    reference.compare(0, &[1.04, -0.1, 1e9]).unwrap();
    assert_eq!(reference.score().psnr(), f64::INFINITY);
    reference.compare(3, &[1.76, 8.3]).unwrap();
    let errors = reference.score();
    assert_eq!((errors.max(), errors.histogram()), (12, [3, 0, 0, 1, 0, 0, 0, 0, 0, 0, 1]));
    assert_eq!(errors.mse(), (9.0 + 144.0) / 5.0);
    assert!((errors.psnr() - 57.388).abs() < 1e-3 && scan.reference(256).is_none());
}

#[test]
fn a_written_phantom_reads_back_with_its_reference() {
    let (folder, phantom) = (tempfile::tempdir().unwrap(), Phantom::new([5, 9, 11]).unwrap());
    let (path, writer) =
        (folder.path().join("a.raw"), Writer::new(&phantom).references(128).unwrap());
    let file = pinflow_formats::create(&path, &writer.layout()).unwrap();
    writer.write(&file).unwrap();
    file.commit().unwrap();
    let (scan, mut read, mut made) = (Scan::open(&path).unwrap(), [0f32; 495], [0f32; 495]);
    pinflow::read_into(&scan, 0, &mut read).unwrap();
    pinflow::read_into(&phantom, 0, &mut made).unwrap();
    assert_eq!((read, scan.matrices()), (made, phantom.matrices()));
    let reference = scan.reference(128).unwrap();
    reference.compare((64 * 128 + 64) * 128 + 64, &[1.0]).unwrap();
    assert_eq!(reference.score().max(), 20);
}

#[test]
fn matrices_in_an_array_are_read_row_by_row_and_a_transposed_one_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let read = |shape: &[usize]| {
        let path = folder.path().join("matrices.npy");
        let file = pinflow_formats::create(&path, &Layout::new(DType::F32, shape)?)?;
        pinflow::write_from(&file, 0, &Vec::from_iter(0..24_u8))?;
        file.commit().and_then(|()| read_matrices(&path))
    };
    for shape in [&[2, 3, 4][..], &[2, 12], &[6, 4]] {
        assert_eq!(read(shape).unwrap()[1].rows()[2], [20.0, 21.0, 22.0, 23.0]);
    }
    assert_fails(read(&[2, 4, 3]), "views x 3 x 4");
}
