//! Well-known formats that are not read, and how to bring their data in.
//!
//! Advice is the rest of a sentence about the file.

use std::path::Path;

use crate::message::file_name;

pub(crate) const ZIP: &str = "is a zip archive, but no .npz file: unzip it, or read a PyTorch \
    checkpoint in Python, or save it as safetensors";

/// The start of the note that stands in for a series' first file while the series is replaced.
pub(crate) const UNFINISHED_SERIES: &str = "pinflow was stopped while it wrote this series";

const NIFTI: &str = "is a NIfTI image, a format that is not read: convert it to .mha with \
    SimpleITK or 3D Slicer, or pass the array that nibabel gives to pinflow.upload";
const NRRD: &str = "is an NRRD image, a format that is not read: convert it to .mha with \
    SimpleITK or 3D Slicer, or pass the array that pynrrd gives to pinflow.upload";
const DICOM: &str = "is a DICOM file, a format that is not read: convert the series to .mha with \
    SimpleITK's ImageSeriesReader or 3D Slicer, or pass pydicom's pixel_array to pinflow.upload";
const GGUF: &str = "is a GGUF model, a format that is not read: use the model's safetensors \
    files, or pass the arrays that the gguf package gives to pinflow.upload";

/// Advice for a file whose name says what it is, even where it is packed or has no signature.
pub(crate) fn by_name(path: &Path) -> Option<&'static str> {
    let name = file_name(path).to_ascii_lowercase();
    Some(match name.trim_end_matches(".gz").rsplit_once('.')?.1 {
        "nii" => NIFTI,
        "nrrd" | "nhdr" => NRRD,
        "dcm" | "dicom" | "ima" => DICOM,
        "gguf" => GGUF,
        _ => return None,
    })
}

/// Advice for a file that begins with `head`.
pub(crate) fn by_content(head: &[u8]) -> Option<&'static str> {
    let has = |offset: usize, word: &[u8]| head.get(offset..offset + word.len()) == Some(word);
    let is_zarr = || head.windows(13).any(|word| word == b"\"zarr_format\"");
    let is_nifti = |header_len: u32, offset, words: [&[u8]; 2]| {
        (has(0, &header_len.to_le_bytes()) || has(0, &header_len.to_be_bytes()))
            && words.iter().any(|word| has(offset, word))
    };
    Some(match head {
        [b'C', b'D', b'F', 1 | 2 | 5, ..] => {
            "is a netCDF-3 file, a format that is not read: convert it with nccopy -k nc4"
        }
        _ if has(0, b"MATLAB 5.0 MAT-file") => {
            "is a MATLAB file of a version that is not read: save it with -v7.3"
        }
        [0x0e, 0x03, 0x13, 0x01, ..] => {
            "is an HDF4 file, a format that is not read: convert it with h4toh5"
        }
        _ if is_nifti(348, 344, [b"n+1\0", b"ni1\0"]) || is_nifti(540, 4, [b"n+2\0", b"ni2\0"]) => {
            NIFTI
        }
        _ if has(0, b"NRRD000") => NRRD,
        _ if has(128, b"DICM") => DICOM,
        _ if has(0, b"GGUF") => GGUF,
        [0x1f, 0x8b, 8, ..] => "is compressed with gzip: unpack it first, with gunzip -k",
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => {
            "is compressed with bzip2: unpack it first, with bunzip2 -k"
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            "is compressed with xz: unpack it first, with unxz -k"
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "is compressed with zstd: unpack it first, with unzstd",
        [b'P', b'K', 3, 4, ..] => ZIP,
        [0x89, b'P', b'N', b'G', ..] => "is a PNG image: save it as TIFF",
        [0xff, 0xd8, 0xff, ..] => "is a JPEG image: save it as TIFF",
        _ if has(0, UNFINISHED_SERIES.as_bytes()) => {
            "is a note from a job that was killed while it wrote this series: run that job again"
        }
        _ if has(0, b"version https://git-lfs") => {
            "is a Git LFS pointer, not the data: fetch that with git lfs pull"
        }
        [b'{', ..] if is_zarr() => "is the metadata of a Zarr store: name its folder",
        _ => return None,
    })
}
