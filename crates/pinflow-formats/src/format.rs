//! Which format a file has: by its signature where there is one, else by its extension.

use std::fmt;
use std::path::Path;

use pinflow::Result;

use crate::file::Input;
use crate::foreign;
use crate::message::file_name;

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
    /// NumPy's `.npz`: named arrays in a zip archive.
    Npz,
    /// HDF5, and what is built on it: NeXus, netCDF-4 and MATLAB 7.3.
    Hdf5,
    /// Zarr 2 and 3, and OME-Zarr: a folder.
    Zarr,
}

impl Format {
    /// The format's usual name.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Npy => "npy",
            Self::Npz => "npz",
            Self::Safetensors => "safetensors",
            Self::Tiff => "TIFF",
            Self::Mrc => "MRC",
            Self::MetaImage => "MetaImage",
            Self::Hdf5 => "HDF5",
            Self::Zarr => "Zarr",
        }
    }

    /// The format that `path`'s name promises.
    pub fn from_path(path: impl AsRef<Path>) -> Option<Self> {
        let path = path.as_ref();
        Some(match &*extension(path) {
            "raw" | "bin" => Self::Raw,
            "npy" => Self::Npy,
            "npz" => Self::Npz,
            "safetensors" => Self::Safetensors,
            "json" if is_shard_index(path) => Self::Safetensors,
            "tif" | "tiff" | "btf" | "tf8" | "stk" => Self::Tiff,
            "mrc" | "mrcs" | "map" | "ccp4" | "rec" | "st" | "ali" => Self::Mrc,
            "mha" | "mhd" => Self::MetaImage,
            "h5" | "hdf5" | "hdf" | "he5" | "nxs" | "nx" | "nx5" | "cxi" => Self::Hdf5,
            "zarr" => Self::Zarr,
            _ => return None,
        })
    }

    /// Whether its files hold named tensors, which [`Tensors`](crate::Tensors) lists.
    pub const fn has_tensors(self) -> bool {
        matches!(self, Self::Npz | Self::Safetensors)
    }

    /// The format whose signature the file has.
    pub(crate) fn from_content(head: &[u8]) -> Option<Self> {
        let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start();
        Some(match head {
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Self::Npy,
            _ if head.starts_with(HDF5_SIGNATURE) => Self::Hdf5,
            [b'P', b'K', 3, 4, ..] if first_member(head)?.ends_with(b".npy") => Self::Npz,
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
        if find_hdf5_signature(input)?.is_some() {
            return Ok(Self::Hdf5);
        }
        let named = Self::from_path(input.path());
        // An old MRC file has no signature, and its width may look like another's.
        let may_be_anything = named == Some(Self::Mrc) && head.get(2..4) == Some(&[0, 0]);
        if named == Some(Self::Npz) && head.starts_with(b"PK") {
            return Ok(Self::Npz);
        }
        let advice = foreign::by_name(input.path()).or_else(|| foreign::by_content(&head));
        if let Some(advice) = advice.filter(|_| !may_be_anything) {
            return Err(input.unsupported(advice));
        }
        match named {
            Some(Self::Zarr) => Err(input.invalid("is a file, and a Zarr store is a folder")),
            Some(format) => Ok(format),
            None if extension(input.path()) == "json" => Ok(Self::Safetensors),
            None => Err(input.unsupported(format_args!(
                "is not a .npy, .npz, safetensors, HDF5, TIFF, MRC or MetaImage file. If it has no \
                 header, {RAW_ADVICE}"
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

pub(crate) const HDF5_SIGNATURE: &[u8] = b"\x89HDF\r\n\x1a\n";

/// The offset of HDF5's signature: the start of the file, or the end of a user block.
pub(crate) fn find_hdf5_signature(input: &Input) -> Result<Option<usize>> {
    let len = HDF5_SIGNATURE.len();
    let offsets = std::iter::successors(Some(0), |&offset: &usize| Some(512.max(2 * offset)));
    for offset in offsets.take_while(|offset| offset + len <= input.len()) {
        if input.read(offset, len, "its start")? == HDF5_SIGNATURE {
            return Ok(Some(offset));
        }
    }
    Ok(None)
}

/// The name of the first member of the zip archive that begins with `head`.
fn first_member(head: &[u8]) -> Option<&[u8]> {
    let len = u16::from_le_bytes(*head.get(26..)?.first_chunk()?);
    head.get(30..30 + usize::from(len))
}

/// The extension in lower case, or nothing.
pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

/// Whether the name is like `model.safetensors.index.json` or `model.safetensors.index.fp16.json`.
pub(crate) fn is_shard_index(path: &Path) -> bool {
    let name = file_name(path).to_ascii_lowercase();
    name.ends_with(".json") && name.contains(".safetensors.index.")
}
