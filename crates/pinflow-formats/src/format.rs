//! Which format a file has: by its signature where there is one, else by its extension.

use std::fmt;
use std::path::Path;

use pinflow::Result;

use crate::file::Input;

/// A file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// Little-endian elements in C order, with no header.
    Raw,
    /// NumPy's `.npy`.
    Npy,
    /// A safetensors file, or the index of a sharded set.
    Safetensors,
    /// TIFF and BigTIFF.
    Tiff,
    /// MRC, MRCS and CCP4.
    Mrc,
    /// MetaImage: `.mha` and `.mhd`.
    MetaImage,
}

impl Format {
    /// The format's usual name.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Npy => "npy",
            Self::Safetensors => "safetensors",
            Self::Tiff => "TIFF",
            Self::Mrc => "MRC",
            Self::MetaImage => "MetaImage",
        }
    }

    /// The format that `path`'s name promises.
    pub fn from_path(path: impl AsRef<Path>) -> Option<Self> {
        let path = path.as_ref();
        Some(match &*extension(path) {
            "raw" | "bin" => Self::Raw,
            "npy" => Self::Npy,
            "safetensors" => Self::Safetensors,
            "json" if is_shard_index(path) => Self::Safetensors,
            "tif" | "tiff" | "btf" | "tf8" | "stk" => Self::Tiff,
            "mrc" | "mrcs" | "map" | "ccp4" | "rec" | "st" | "ali" => Self::Mrc,
            "mha" | "mhd" => Self::MetaImage,
            _ => return None,
        })
    }

    /// The format whose signature the file has.
    pub(crate) fn from_content(head: &[u8]) -> Option<Self> {
        let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start();
        Some(match head {
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Self::Npy,
            _ if head.get(208..212) == Some(b"MAP ") && head[..16].contains(&0) => Self::Mrc,
            [_, _, _, _, 0, 0, 0, 0, b'{', b'"' | b'}' | b' ' | b'\n', ..] => Self::Safetensors,
            [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..] => Self::Tiff,
            _ if text.starts_with(b"ObjectType") || text.starts_with(b"NDims") => Self::MetaImage,
            _ => return None,
        })
    }

    /// The format of `input`, or an error that says what it is instead.
    pub(crate) fn of(input: &Input) -> Result<Self> {
        if input.len() == 0 {
            return Err(input.invalid("is empty"));
        }
        let head = input.head(HEAD_LEN)?;
        if let Some(format) = Self::from_content(&head) {
            return Ok(format);
        }
        let named = Self::from_path(input.path());
        // An old MRC file has no signature, and its width may look like another's.
        let may_be_anything = named == Some(Self::Mrc) && head.get(2..4) == Some(&[0, 0]);
        if let Some(advice) = foreign(&head).filter(|_| !may_be_anything) {
            return Err(input.unsupported(advice));
        }
        match named {
            Some(format) => Ok(format),
            None if extension(input.path()) == "json" => Ok(Self::Safetensors),
            None => Err(input.unsupported(format_args!(
                "is not a .npy, safetensors, TIFF, MRC or MetaImage file. If it has no header, \
                 {RAW_ADVICE}"
            ))),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How much of a file's start tells its format.
pub(crate) const HEAD_LEN: usize = 1024;

pub(crate) const RAW_ADVICE: &str =
    "give its shape and element type (--raw-shape and --raw-dtype; in Python, use numpy.memmap)";

pub(crate) const ZARR_ADVICE: &str = "is a Zarr store, which is read through Python: pass \
    zarr.open(path) to pinflow.Feed, or save the array with numpy.save";

/// The extension in lower case, or nothing.
pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

pub(crate) fn is_shard_index(path: &Path) -> bool {
    path.to_string_lossy().to_ascii_lowercase().ends_with(".safetensors.index.json")
}

/// What a file of a well-known other kind is, and how to bring it in.
fn foreign(head: &[u8]) -> Option<&'static str> {
    const HDF5: &[u8] = b"\x89HDF\r\n\x1a\n";
    let is_zarr = || head.windows(13).any(|word| word == b"\"zarr_format\"");
    Some(match head {
        _ if head.starts_with(HDF5) || head.get(512..520) == Some(HDF5) => {
            "is an HDF5 file, which is read through Python: pass h5py.File(path)[name] to \
             pinflow.Feed, or save the data set with numpy.save"
        }
        [0x1f, 0x8b, 8, ..] => "is compressed with gzip: unpack it first, with gunzip -k",
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => {
            "is compressed with bzip2: unpack it first, with bunzip2 -k"
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            "is compressed with xz: unpack it first, with unxz -k"
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "is compressed with zstd: unpack it first, with unzstd",
        [b'P', b'K', 3, 4, ..] => {
            "is a zip archive: unzip an .npz file to get its .npy files, or save a PyTorch \
             checkpoint as safetensors"
        }
        [0x89, b'P', b'N', b'G', ..] => "is a PNG image: save it as TIFF",
        [0xff, 0xd8, 0xff, ..] => "is a JPEG image: save it as TIFF",
        _ if head.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer, not the data: fetch that with git lfs pull"
        }
        [b'{', ..] if is_zarr() => ZARR_ADVICE,
        _ => return None,
    })
}
