//! The data files of a folder, in the order that people count them.
//!
//! A file is passed over only when it is hidden or is no array at all. Files of two formats, or one
//! that cannot be read, are an error: leaving one out could drop a plane. A headerless file among
//! others may well be no plane, and earns a notice.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::{Error, ErrorKind, Result};

use crate::file::{Input, io_error};
use crate::format::{Format, HEAD_LEN, ZARR_ADVICE, extension, is_shard_index};
use crate::pool::Pool;

/// The files to read from `folder`. With `raw`, those are the headerless ones.
pub(crate) fn list(folder: &Path, raw: bool, pool: &Arc<Pool>) -> Result<Vec<PathBuf>> {
    let name = folder.display();
    if [".zarray", ".zgroup", "zarr.json"].iter().any(|marker| folder.join(marker).exists()) {
        return Err(Error::new(ErrorKind::Unsupported, format!("{name} {ZARR_ADVICE}")));
    }
    let visible = visible_files(folder)?;
    let mut found = Vec::new();
    for path in &visible {
        let format = format_in_folder(path, raw, pool)?;
        found.extend(format.filter(|&f| (f == Format::Raw) == raw).map(|f| (f, path.clone())));
    }
    let Some((format, first)) = found.first() else {
        return match visible.iter().find(|path| matches!(&*extension(path), "h5" | "hdf5")) {
            // Opening it gives the advice.
            Some(path) if !raw => Ok(vec![path.clone()]),
            _ if raw => Err(Error::invalid(format!("{name} holds no .raw, .bin or .dat file"))),
            _ => Err(Error::invalid(format!(
                "{name} holds no .npy, safetensors, TIFF, MRC or MetaImage file"
            ))),
        };
    };
    if let Some((other_format, other)) = found.iter().find(|(other, _)| other != format) {
        return Err(Error::invalid(format!(
            "{name} mixes {format} files ({}) with {other_format} files ({}): name the ones to \
             read, as in {}",
            first.display(),
            other.display(),
            folder.join("*").with_extension(first.extension().unwrap_or_default()).display(),
        )));
    }
    let mut paths: Vec<_> = found.into_iter().map(|(_, path)| path).collect();
    if paths.iter().any(|path| is_shard_index(path)) {
        paths.retain(|path| is_shard_index(path));
    }
    Ok(paths)
}

/// Names the headerless files of `folder` that are not among those `read`: each could be a plane.
pub(crate) fn passed_over(folder: &Path, read: &[PathBuf]) -> Result<Option<String>> {
    let read: HashSet<_> = read.iter().collect();
    let mut left = visible_files(folder)?;
    left.retain(|path| Format::from_path(path) == Some(Format::Raw) && !read.contains(path));
    let others =
        if left.len() > 1 { format!(", nor are {} more", left.len() - 1) } else { "".into() };
    Ok(left
        .first()
        .map(|path| format!("{} has no header, and is not read{others}", path.display())))
}

fn visible_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let failed = |error| io_error(error, "cannot list", folder);
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).map_err(failed)? {
        let entry = entry.map_err(failed)?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") && !entry.path().is_dir() {
            paths.push(entry.path());
        }
    }
    paths.sort_by(|a, b| {
        natural(a.as_os_str().as_encoded_bytes(), b.as_os_str().as_encoded_bytes()).then(a.cmp(b))
    });
    Ok(paths)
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

/// Compares runs of digits by value, and letters without regard to case.
fn natural(a: &[u8], b: &[u8]) -> Ordering {
    fn keys(name: &[u8]) -> impl Iterator<Item = (u8, usize, &[u8])> {
        name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(|run| {
            if !run[0].is_ascii_digit() {
                return (run[0].to_ascii_lowercase(), 0, &run[..0]);
            }
            let digits = &run[run.iter().take_while(|&&digit| digit == b'0').count()..];
            (b'0', digits.len(), digits)
        })
    }
    keys(a).cmp(keys(b))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_sort_by_value_however_long_or_padded() {
        let sorted =
            ["a0", "a2", "A03", "a10", "a10b1", "a10b12", "a99999999999999999999999", "b1"];
        let mut names = sorted;
        names.reverse();
        names.sort_by(|a, b| natural(a.as_bytes(), b.as_bytes()));
        assert_eq!(names, sorted);
    }
}
