//! From paths to a [`Dataset`], or to [`Tensors`].

use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::{Layout, Result};

use crate::dataset::Dataset;
use crate::file::Input;
use crate::folder::{self, Listing, Member};
use crate::format::{Format, RAW_ADVICE};
use crate::join::{join, mend};
use crate::platform::{self, FileId};
use crate::pool::{CancelCheck, Pool};
use crate::raw::{self, Raw};
use crate::safetensors::{Selection, Tensors};
use crate::{metaimage, mrc, npy, tiff};

/// Opens a file, or the files of a folder as one data set. [`OpenOptions`] has more ways.
pub fn open(path: impl AsRef<Path>) -> Result<Dataset> {
    OpenOptions::new().open(path)
}

/// The format that [`open`] finds for a file or a folder, without reading any header in full.
pub fn detect(path: impl AsRef<Path>) -> Result<Format> {
    format_at(path.as_ref(), &Pool::new(None))
}

fn format_at(path: &Path, pool: &Arc<Pool>) -> Result<Format> {
    match path.is_dir() {
        true => Format::of(&Input::open(&Listing::of(path, false, pool)?.files[0], pool)?),
        false => Format::of(&Input::open(path, pool)?),
    }
}

/// What [`OpenOptions::open_contents`] finds.
#[derive(Clone, Debug)]
pub enum Contents {
    /// One array, perhaps joined from several files.
    Array(Dataset),
    /// The named tensors of a model.
    Tensors(Tensors),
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
#[derive(Clone, Default)]
#[must_use]
pub struct OpenOptions {
    raw: Option<Raw>,
    tensor: Option<String>,
    cancel_check: Option<CancelCheck>,
}

impl OpenOptions {
    /// Options that find everything in the files' headers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads each file as little-endian elements of `layout`, from byte `offset` on.
    pub fn raw(self, layout: Layout, offset: usize) -> Self {
        Self { raw: Some(Raw::Array(layout, offset)), ..self }
    }

    /// Reads each file as little-endian records of the layout `record`, as many as it holds.
    pub fn raw_records(self, record: Layout) -> Self {
        Self { raw: Some(Raw::Records(record)), ..self }
    }

    /// Picks a tensor of a safetensors file or set. One that holds a single tensor needs no name.
    pub fn tensor(self, name: impl Into<String>) -> Self {
        Self { tensor: Some(name.into()), ..self }
    }

    /// Calls `check` on the opening thread for each file, page and tensor. An error ends the open.
    pub fn cancel_check(self, check: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        Self { cancel_check: Some(Arc::new(check)), ..self }
    }

    /// Opens a file, or the files of a folder in the order of the numbers in their names.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Dataset> {
        self.open_all([path])
    }

    /// Opens files and folders, in the order given, as one data set.
    ///
    /// Single 2-D images are stacked; arrays and stacks are joined along their first axis.
    pub fn open_all(&self, paths: impl IntoIterator<Item: AsRef<Path>>) -> Result<Dataset> {
        self.with_opener(paths, |opener, paths| opener.array(paths))
    }

    /// Opens safetensors files, indexes and folders as one model.
    pub fn open_tensors(&self, paths: impl IntoIterator<Item: AsRef<Path>>) -> Result<Tensors> {
        self.with_opener(paths, |opener, paths| {
            Tensors::read(&Selection::of(paths, &opener.pool)?, &opener.pool)
        })
    }

    /// [`OpenOptions::open_tensors`] for the files of a model, and otherwise
    /// [`OpenOptions::open_all`].
    pub fn open_contents(&self, paths: impl IntoIterator<Item: AsRef<Path>>) -> Result<Contents> {
        self.with_opener(paths, |opener, paths| {
            let is_model = self.tensor.is_none() && opener.are_safetensors(paths)?;
            match if is_model { opener.model(paths)? } else { None } {
                Some((model, _)) => Ok(Contents::Tensors(model)),
                None => opener.array(paths).map(Contents::Array),
            }
        })
    }

    fn with_opener<T>(
        &self,
        paths: impl IntoIterator<Item: AsRef<Path>>,
        open: impl FnOnce(Opener, &[&Path]) -> Result<T>,
    ) -> Result<T> {
        let paths: Vec<_> = paths.into_iter().collect();
        let pool = Pool::new(self.cancel_check.clone());
        let opener = Opener { options: self, pool, in_sets: HashSet::new(), notices: Vec::new() };
        open(opener, &paths.iter().map(AsRef::as_ref).collect::<Vec<_>>())
    }
}

impl fmt::Debug for OpenOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut options = f.debug_struct("OpenOptions");
        options.field("raw", &self.raw).field("tensor", &self.tensor).finish_non_exhaustive()
    }
}

/// The state of one call that opens something.
struct Opener<'a> {
    options: &'a OpenOptions,
    pool: Arc<Pool>,
    /// Files that were read as part of another's OME set, and have not come up themselves yet.
    in_sets: HashSet<FileId>,
    notices: Vec<String>,
}

impl Opener<'_> {
    fn array(mut self, paths: &[&Path]) -> Result<Dataset> {
        let is_list = paths.len() > 1;
        let may_be_shards = is_list && !paths[0].is_dir() && self.are_safetensors(paths)?;
        if may_be_shards && let Some(tensor) = self.tensor_of_model(paths)? {
            return Ok(tensor);
        }
        let mut parts = Vec::new();
        // A folder of one image is a stack too, so that its axes do not depend on its size.
        let mut is_stack = is_list;
        for &path in paths {
            if !path.is_dir() {
                parts.extend(self.file(path, is_list)?);
                continue;
            }
            let listing = Listing::of(path, self.options.raw.is_some(), &self.pool)?;
            let may_be_model = listing.format == Format::Safetensors;
            if may_be_model && let Some(tensor) = self.tensor_of_model(&[path])? {
                parts.push(tensor);
            } else {
                is_stack = true;
                // Hundreds of thousands of parts are not copied if they are the only ones.
                match self.folder(path, &listing)? {
                    found if parts.is_empty() => parts = found,
                    found => parts.extend(found),
                }
            }
        }
        parts.retain(|part| !self.is_in_a_set(part));
        self.note_sequels(paths, &parts)?;
        let mut parts = mend(parts)?;
        let mut dataset = if is_stack || parts.is_empty() { join(parts)? } else { parts.remove(0) };
        dataset.notices.append(&mut self.notices);
        Ok(dataset)
    }

    fn folder(&mut self, folder: &Path, listing: &Listing) -> Result<Vec<Dataset>> {
        let mut found = Vec::new();
        for path in &listing.files {
            found.extend(self.file(path, true)?);
        }
        found.retain(|part| !self.is_in_a_set(part));
        let members: Vec<_> = found.iter().map(Member::of).collect();
        let order = folder::arrange(folder, &members, &self.pool, &mut self.notices)?;
        if !order.is_sorted() {
            let mut unsorted: Vec<_> = found.into_iter().map(Some).collect();
            found = order.into_iter().filter_map(|at| unsorted[at].take()).collect();
        }
        self.notices.extend(listing.passed_over(found.iter().flat_map(Dataset::files)));
        Ok(found)
    }

    /// `None` if the file has already been read as part of a set.
    fn file(&mut self, path: &Path, among_others: bool) -> Result<Option<Dataset>> {
        let input = &Input::open(path, &self.pool)?;
        if self.in_sets.remove(input.file_id()) {
            return Ok(None);
        }
        let OpenOptions { raw, tensor, .. } = self.options;
        let format = if raw.is_some() { Format::Raw } else { Format::of(input)? };
        if tensor.is_some() && format != Format::Safetensors {
            let why = format_args!("is a {format} file, which has no named tensors");
            return Err(input.invalid(why));
        }
        let dataset = match (format, raw) {
            (_, Some(contents)) => raw::open(input, contents),
            (Format::Raw, None) => Err(input.invalid(format_args!("has no header: {RAW_ADVICE}"))),
            (Format::Npy, _) => npy::open(input),
            (Format::Tiff, _) => tiff::open(input, among_others),
            (Format::Mrc, _) => mrc::open(input),
            (Format::MetaImage, _) => metaimage::open(input),
            (Format::Safetensors, _) => self.tensors_of(path)?.pick(tensor.as_deref()),
        }?;
        if format == Format::Tiff {
            self.in_sets.extend(dataset.files.ids[1..].iter().cloned());
        }
        Ok(Some(dataset))
    }

    /// Whether a file that was read alone has since turned out to be part of a set.
    fn is_in_a_set(&self, part: &Dataset) -> bool {
        matches!(&part.files.ids[..], [only] if self.in_sets.contains(only))
    }

    /// Says where a camera went on in a file that is not read, or not next.
    fn note_sequels(&mut self, named: &[&Path], parts: &[Dataset]) -> Result<()> {
        if named.iter().all(|path| path.is_dir()) {
            return Ok(());
        }
        for (at, part) in parts.iter().enumerate() {
            self.pool.check_cancelled()?;
            let is_next = |sequel: &PathBuf| {
                parts.get(at + 1).map(|next| &next.files.ids[0])
                    == platform::identify(sequel).as_ref()
            };
            if Member::of(part).is_recording
                && let Some(sequel) = folder::sequel(&part.files()[0]).filter(|s| !is_next(s))
            {
                self.notices.push(format!(
                    "{} goes on in {}, which is not read after it: name their folder, or list them",
                    part.files()[0].display(),
                    sequel.display()
                ));
            }
        }
        Ok(())
    }

    fn are_safetensors(&self, paths: &[&Path]) -> Result<bool> {
        for path in paths {
            let is_named_so = || Format::from_path(path) == Some(Format::Safetensors);
            if self.options.raw.is_some()
                || !(is_named_so() || format_at(path, &self.pool)? == Format::Safetensors)
            {
                return Ok(false);
            }
        }
        Ok(!paths.is_empty())
    }

    fn tensors_of(&self, path: &Path) -> Result<Tensors> {
        Tensors::read(&Selection::of(&[path], &self.pool)?, &self.pool)
    }

    /// The model in the safetensors at `paths`, and whether their names say that they are one.
    ///
    /// `None` if they are a series to join: each holds the tensor to read, under the same name.
    fn model(&self, paths: &[&Path]) -> Result<Option<(Tensors, bool)>> {
        let selection = Selection::of(paths, &self.pool)?;
        let is_one_model = selection.is_one_model();
        let model = Tensors::read_unless_series(&selection, &self.pool, |files, tensors| {
            !is_one_model && (self.options.tensor.is_some() || files == tensors)
        })?;
        Ok(model.map(|model| (model, is_one_model)))
    }

    fn tensor_of_model(&self, paths: &[&Path]) -> Result<Option<Dataset>> {
        let name = self.options.tensor.as_deref();
        match self.model(paths)? {
            // Files of one tensor each are a series too, whatever they call it.
            Some((model, false)) if name.is_none() && model.len() > 1 => Ok(None),
            model => model.map(|(model, _)| model.pick(name)).transpose(),
        }
    }
}
