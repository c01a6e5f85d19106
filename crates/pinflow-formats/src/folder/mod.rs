//! The data files of a folder, and the order that their names give them.
//!
//! A file is passed over only when it is hidden or is no array at all. Files of two formats, or one
//! that cannot be read, are an error: leaving one out could drop a plane. A headerless file among
//! others may well be no plane, and gives a notice.

mod dates;
mod gaps;
mod name;
mod order;
mod split;

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::{Error, ErrorKind, Result};

pub(crate) use self::order::{Member, arrange};
pub(crate) use self::split::continuation;
use crate::file::Input;
use crate::foreign;
use crate::format::{Format, HEAD_LEN, extension};
use crate::message::{file_name, io_error};
use crate::pool::Pool;

/// The files of a folder that are of one format: never none.
pub(crate) struct Listing {
    pub format: Format,
    /// In natural order (`img2` before `img10`). [`arrange`] decides the final order.
    pub files: Vec<PathBuf>,
    /// The folder's headerless files, unless those are the files to read.
    headerless: Vec<PathBuf>,
}

impl Listing {
    /// With `raw`, the files to read are the headerless ones.
    pub fn of(folder: &Path, raw: bool, pool: &Arc<Pool>) -> Result<Self> {
        let name = folder.display();
        let mut found = Vec::new();
        let mut headerless = Vec::new();
        let mut others = Vec::new();
        for path in visible_files(folder, pool)? {
            pool.check_cancelled()?;
            match format_in_folder(&path, raw, pool)? {
                Some(format) if (format == Format::Raw) == raw => found.push((format, path)),
                Some(Format::Raw) => headerless.push(path),
                _ => others.push(path),
            }
        }
        // A model's folder may also hold sample images, statistics and the like.
        if found.iter().any(|(_, path)| file_name(path).starts_with("model.safetensors")) {
            found.retain(|&(format, _)| format == Format::Safetensors);
        }
        // Beside other data, an HDF5 or .npz file holds its angles, its settings or the like.
        for sidecar in [Format::Hdf5, Format::Npz] {
            if found.iter().any(|&(format, _)| format != sidecar) {
                found.retain(|&(format, _)| format != sidecar);
            }
        }
        let Some(&(format, ref first)) = found.first() else {
            return Err(nothing_to_read(folder, raw, &others, pool));
        };
        if let Some((other_format, other)) = found.iter().find(|(other, _)| *other != format) {
            return Err(Error::invalid(format!(
                "{name} mixes {format} files ({}) with {other_format} files ({}): name the ones \
                 to read, as in {}",
                first.display(),
                other.display(),
                folder.join("*").with_extension(first.extension().unwrap_or_default()).display(),
            )));
        }
        Ok(Self { format, files: found.into_iter().map(|(_, path)| path).collect(), headerless })
    }

    /// Names the headerless files that are not among those `read`: each could be a plane.
    pub fn passed_over<'a>(&self, read: impl Iterator<Item = &'a PathBuf>) -> Option<String> {
        self.headerless.first()?;
        let read: HashSet<_> = read.collect();
        let mut left = self.headerless.iter().filter(|path| !read.contains(path));
        let first = left.next()?.display();
        Some(match left.count() {
            0 => format!("{first} has no header, and is not read"),
            more => format!("{first} has no header, and is not read, nor are {more} more"),
        })
    }
}

/// The error for a folder that holds only `others`. It names their format, if that is a known one.
fn nothing_to_read(folder: &Path, raw: bool, others: &[PathBuf], pool: &Arc<Pool>) -> Error {
    /// The number of files whose contents are examined.
    const SAMPLES: usize = 16;
    let name = folder.display();
    if raw {
        return Error::invalid(format!("{name} holds no .raw, .bin or .dat file"));
    }
    let lack =
        format!("{name} holds no .npy, .npz, safetensors, HDF5, TIFF, MRC or MetaImage file");
    let content = |path| foreign::by_content(&Input::open(path, pool).ok()?.head(HEAD_LEN).ok()?);
    let named = others.iter().find_map(|path| Some((path, foreign::by_name(path)?)));
    match named
        .or_else(|| others.iter().take(SAMPLES).find_map(|path| Some((path, content(path)?))))
    {
        Some((path, advice)) => {
            Error::new(ErrorKind::Unsupported, format!("{lack}. {} {advice}", path.display()))
        }
        None => Error::invalid(lack),
    }
}

fn visible_files(folder: &Path, pool: &Pool) -> Result<Vec<PathBuf>> {
    let failed = |error| io_error(error, "cannot list", folder);
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).map_err(failed)? {
        pool.check_cancelled()?;
        let entry = entry.map_err(failed)?;
        let name = entry.file_name();
        let is_file = entry.file_type().is_ok_and(|kind| kind.is_file()) || !entry.path().is_dir();
        if is_file && !name.as_encoded_bytes().starts_with(b".") {
            files.push((name::natural_key(name.as_encoded_bytes()), name));
        }
    }
    files.sort_unstable();
    Ok(files.into_iter().map(|(_, name)| folder.join(name)).collect())
}

/// Goes by the name where it has a meaning, so that a backup such as `img1.tif~` is not read too.
fn format_in_folder(path: &Path, raw: bool, pool: &Arc<Pool>) -> Result<Option<Format>> {
    Ok(match &*extension(path) {
        // A packed copy counts, and is refused, only if its unpacked twin is missing.
        "gz" | "bz2" | "xz" | "zst" => {
            let twin = path.with_extension("");
            Format::from_path(&twin).filter(|_| !raw && !twin.exists())
        }
        "dat" if raw => Some(Format::Raw),
        number if !raw && number.bytes().all(|c| c.is_ascii_digit()) && path.is_file() => {
            Format::from_content(&Input::open(path, pool)?.head(HEAD_LEN)?)
        }
        _ => Format::from_path(path),
    })
}
