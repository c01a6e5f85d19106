//! From paths to a [`Dataset`].

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::{Layout, Result};

use crate::file::Input;
use crate::format::RAW_ADVICE;
use crate::join::join;
use crate::pool::Pool;
use crate::{Dataset, Format, Tensors, folder, metaimage, mrc, npy, raw, tiff};

/// Opens a file, or the files of a folder as one data set. [`OpenOptions`] has more ways.
pub fn open(path: impl AsRef<Path>) -> Result<Dataset> {
    OpenOptions::new().open(path)
}

/// The format that [`open`] finds for a file or a folder, without reading any header in full.
pub fn detect(path: impl AsRef<Path>) -> Result<Format> {
    let pool = Pool::new();
    Format::of(&Input::open(&files_at(path.as_ref(), false, &pool)?[0], &pool)?)
}

/// The file itself, or the files of a folder: never none.
pub(crate) fn files_at(path: &Path, raw: bool, pool: &Arc<Pool>) -> Result<Vec<PathBuf>> {
    if path.is_dir() { folder::list(path, raw, pool) } else { Ok(vec![path.to_owned()]) }
}

/// Opens headerless files, single tensors, and several inputs as one.
///
/// ```
/// use pinflow::{DType, Layout};
/// use pinflow_formats::OpenOptions;
///
/// # let folder = tempfile::tempdir()?;
/// # std::env::set_current_dir(&folder)?;
/// # ["first.raw", "second.raw"].iter().try_for_each(|name| std::fs::write(name, [0; 9600]))?;
/// let frames = Layout::new(DType::U16, &[100, 6, 8])?;
/// let scan = OpenOptions::new().raw(frames, 0).open_all(["first.raw", "second.raw"])?;
/// assert_eq!(scan.layout().shape(), [200, 6, 8]);
/// # Ok::<(), pinflow::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    raw: Option<(Layout, usize)>,
    tensor: Option<String>,
}

impl OpenOptions {
    /// Options that find everything in the files' headers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads each file as little-endian elements of `layout`, from byte `offset` on.
    pub fn raw(self, layout: Layout, offset: usize) -> Self {
        Self { raw: Some((layout, offset)), ..self }
    }

    /// Picks a tensor of a safetensors file or set. One that holds a single tensor needs no name.
    pub fn tensor(self, name: impl Into<String>) -> Self {
        Self { tensor: Some(name.into()), ..self }
    }

    /// Opens a file, or the files of a folder in natural order (`img2` before `img10`).
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Dataset> {
        self.open_all([path])
    }

    /// Opens files and folders, in the order given, as one data set.
    ///
    /// Single 2-D images are stacked; arrays and stacks are joined along their first axis.
    pub fn open_all(&self, paths: impl IntoIterator<Item: AsRef<Path>>) -> Result<Dataset> {
        let pool = Pool::new();
        let (mut parts, mut folders) = (Vec::new(), Vec::new());
        for path in paths {
            let path = path.as_ref();
            let files = files_at(path, self.raw.is_some(), &pool)?;
            if let Some(tensor) = self.tensor_of_shards(path, &files, &pool)? {
                parts.push(tensor);
                continue;
            }
            folders.extend(path.is_dir().then(|| path.to_owned()));
            for file in files {
                parts.push(self.open_file(&Input::open(&file, &pool)?)?);
            }
        }
        // A folder of one image is a stack too, so that its axes do not depend on its size.
        let single = parts.len() == 1 && folders.is_empty();
        let mut dataset = if single { parts.remove(0) } else { join(parts)? };
        for folder in folders {
            dataset.notices.extend(folder::passed_over(&folder, &dataset.files)?);
        }
        Ok(dataset)
    }

    /// The tensor, if `files` are the shards of one model in a folder, and not a series to join.
    fn tensor_of_shards(
        &self,
        path: &Path,
        files: &[PathBuf],
        pool: &Arc<Pool>,
    ) -> Result<Option<Dataset>> {
        if !path.is_dir() || Format::from_path(&files[0]) != Some(Format::Safetensors) {
            return Ok(None);
        }
        match (Tensors::from_files(path, files, pool), self.tensor.as_deref()) {
            (Ok(set), Some(name)) => set.pick(Some(name)).map(Some),
            (Ok(set), None) => Ok(set.pick(None).ok()),
            // Files that are each sound, and no set, share a name.
            (Err(_), _) => {
                let check =
                    |file: &PathBuf| Tensors::from_input(&Input::open(file, pool)?).map(drop);
                files.iter().try_for_each(check).map(|()| None)
            }
        }
    }

    fn open_file(&self, input: &Input) -> Result<Dataset> {
        let format = if self.raw.is_some() { Format::Raw } else { Format::of(input)? };
        if self.tensor.is_some() && format != Format::Safetensors {
            return Err(
                input.invalid(format_args!("is a {format} file, which has no named tensors"))
            );
        }
        match (format, &self.raw) {
            (_, Some((layout, offset))) => raw::open(input, layout, *offset),
            (Format::Raw, None) => Err(input.invalid(format_args!("has no header: {RAW_ADVICE}"))),
            (Format::Npy, _) => npy::open(input),
            (Format::Tiff, _) => tiff::open(input),
            (Format::Mrc, _) => mrc::open(input),
            (Format::MetaImage, _) => metaimage::open(input),
            (Format::Safetensors, _) => Tensors::from_input(input)?.pick(self.tensor.as_deref()),
        }
    }
}
