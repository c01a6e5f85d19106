//! One call that opens paths: which reader each file goes to, and which files belong together.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::Result;

use crate::dataset::{self, Dataset};
use crate::file::Input;
use crate::folder::{self, Listing, Member};
use crate::format::{Format, RAW_ADVICE};
use crate::join::{join, join_split_stacks};
use crate::platform::{self, FileId};
use crate::pool::Pool;
use crate::raw::{self, Raw};
use crate::tensors::{Selection, Tensors};
use crate::{hdf5, metaimage, mrc, npy, tiff, zarr};

/// What [`OpenOptions::open_contents`](crate::OpenOptions::open_contents) finds.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "one is made for each call, and taken apart at once")]
pub enum Contents {
    /// One array, perhaps joined from several files.
    Array(Dataset),
    /// The named tensors of a model or an .npz file, or the several arrays of an HDF5 or Zarr group.
    Tensors(Tensors),
}

pub(super) fn format_at(path: &Path, pool: &Arc<Pool>) -> Result<Format> {
    match path.is_dir() {
        true if zarr::is_store(path) => Ok(Format::Zarr),
        true => Format::of(&Input::open(&Listing::of(path, false, pool)?.files[0], pool)?),
        false => Format::of(&Input::open(path, pool)?),
    }
}

/// A file or a folder, and the array to take from it.
#[derive(Clone, Copy)]
pub(super) struct Named<'a> {
    pub path: &'a Path,
    pub name: Option<&'a str>,
}

pub(super) struct Opener<'a> {
    raw: Option<&'a Raw>,
    pool: Arc<Pool>,
    /// Files that were read as part of another's OME set, and have not come up themselves yet.
    in_sets: HashSet<FileId>,
    notices: Vec<String>,
}

impl<'a> Opener<'a> {
    pub fn new(raw: Option<&'a Raw>, pool: Arc<Pool>) -> Self {
        Self { raw, pool, in_sets: HashSet::new(), notices: Vec::new() }
    }

    pub fn contents(self, inputs: &[Named]) -> Result<Contents> {
        let paths = &paths_of(inputs);
        if inputs.iter().all(|input| input.name.is_none())
            && self.have_tensors(paths)?
            && let Some((model, _)) = self.model(paths, None)?
        {
            return Ok(Contents::Tensors(model));
        }
        if let &[input] = inputs
            && let Some(members) = self.members(input)?.filter(|all| all.len() > 1)
        {
            return Tensors::of_members(input.path, members).map(Contents::Tensors);
        }
        self.array(inputs).map(Contents::Array)
    }

    pub fn tensors(&self, inputs: &[Named]) -> Result<Tensors> {
        if let &[input] = inputs
            && let Some(members) = self.members(input)?
        {
            return Tensors::of_members(input.path, members);
        }
        Tensors::read(&Selection::of(&paths_of(inputs), &self.pool)?, &self.pool)
    }

    pub fn array(mut self, inputs: &[Named]) -> Result<Dataset> {
        let paths = &paths_of(inputs);
        let is_list = paths.len() > 1;
        let may_be_shards = is_list
            && inputs.iter().all(|input| input.name == inputs[0].name)
            && !paths[0].is_dir()
            && self.have_tensors(paths)?;
        if may_be_shards && let Some(tensor) = self.tensor_of_model(paths, inputs[0].name)? {
            return Ok(tensor);
        }
        let mut parts = Vec::new();
        // A folder of one image is a stack too, so that its axes do not depend on its size.
        let mut is_stack = is_list;
        for &input @ Named { path, name } in inputs {
            if self.raw.is_none() && zarr::is_store(path) {
                parts.push(zarr::open(path, name, &self.pool)?);
                continue;
            } else if !path.is_dir() {
                parts.extend(self.file(input, is_list)?);
                continue;
            }
            let listing = Listing::of(path, self.raw.is_some(), &self.pool)?;
            if listing.format.has_tensors()
                && let Some(tensor) = self.tensor_of_model(&[path], name)?
            {
                parts.push(tensor);
            } else {
                is_stack = true;
                // Hundreds of thousands of parts are not copied if they are the only ones.
                match self.folder(input, &listing)? {
                    found if parts.is_empty() => parts = found,
                    found => parts.extend(found),
                }
            }
        }
        parts.retain(|part| !self.is_in_a_set(part));
        self.note_continuations(paths, &parts)?;
        let mut parts = join_split_stacks(parts)?;
        let mut dataset = if is_stack || parts.is_empty() { join(parts)? } else { parts.remove(0) };
        dataset.notices.append(&mut self.notices);
        Ok(dataset)
    }

    /// The arrays of a group, if `input` is one of an HDF5 file or a Zarr store.
    fn members(
        &self,
        Named { path, name }: Named,
    ) -> Result<Option<Vec<(String, dataset::Member)>>> {
        if self.raw.is_some() {
            return Ok(None);
        } else if path.is_dir() {
            return if zarr::is_store(path) {
                zarr::members(path, name, &self.pool)
            } else {
                Ok(None)
            };
        }
        let input = Input::open(path, &self.pool)?;
        if Format::of(&input)? == Format::Hdf5 { hdf5::members(&input, name) } else { Ok(None) }
    }

    fn folder(&mut self, folder: Named, listing: &Listing) -> Result<Vec<Dataset>> {
        let mut found = Vec::new();
        for path in &listing.files {
            found.extend(self.file(Named { path, ..folder }, true)?);
        }
        found.retain(|part| !self.is_in_a_set(part));
        let members: Vec<_> = found.iter().map(Member::of).collect();
        let order = folder::arrange(folder.path, &members, &self.pool, &mut self.notices)?;
        if !order.is_sorted() {
            let mut unsorted: Vec<_> = found.into_iter().map(Some).collect();
            found = order.into_iter().filter_map(|at| unsorted[at].take()).collect();
        }
        self.notices.extend(listing.passed_over(found.iter().flat_map(Dataset::files)));
        Ok(found)
    }

    /// `None` if the file has already been read as part of a set.
    fn file(&mut self, file: Named, among_others: bool) -> Result<Option<Dataset>> {
        let input = &Input::open(file.path, &self.pool)?;
        if self.in_sets.remove(input.file_id()) {
            return Ok(None);
        }
        let raw = self.raw;
        let format = if raw.is_some() { Format::Raw } else { Format::of(input)? };
        if file.name.is_some() && !format.has_tensors() && format != Format::Hdf5 {
            let why = format_args!("is a {format} file, which has no named tensors");
            return Err(input.invalid(why));
        }
        let dataset = match (format, raw) {
            (_, Some(contents)) => raw::open(input, contents),
            (Format::Raw, None) => Err(input.invalid(format_args!("has no header: {RAW_ADVICE}"))),
            (Format::Npy, _) => npy::open(input),
            (Format::Tiff, _) => tiff::open(input, among_others),
            (Format::Hdf5, _) => hdf5::open(input, file.name),
            (Format::Zarr, _) => unreachable!("no file has that format"),
            (Format::Mrc, _) => mrc::open(input),
            (Format::MetaImage, _) => metaimage::open(input),
            (Format::Safetensors | Format::Npz, _) => self.tensors(&[file])?.pick(file.name),
        }?;
        if format == Format::Tiff {
            self.in_sets.extend(dataset.files.ids().skip(1));
        }
        Ok(Some(dataset))
    }

    /// Whether a file that was read alone has since turned out to be part of a set.
    fn is_in_a_set(&self, part: &Dataset) -> bool {
        matches!(&part.files.inputs[..], [only] if self.in_sets.contains(only.file_id()))
    }

    /// Says where a camera went on in a file that is not read, or not next.
    fn note_continuations(&mut self, named: &[&Path], parts: &[Dataset]) -> Result<()> {
        if named.iter().all(|path| path.is_dir()) {
            return Ok(());
        }
        for (at, part) in parts.iter().enumerate() {
            self.pool.check_cancelled()?;
            let is_next = |continuation: &PathBuf| {
                parts.get(at + 1).map(|next| next.files.inputs[0].file_id())
                    == platform::identify(continuation).as_ref()
            };
            if Member::of(part).is_recording
                && let Some(continuation) =
                    folder::continuation(&part.files()[0]).filter(|s| !is_next(s))
            {
                self.notices.push(format!(
                    "{} goes on in {}, which is not read after it: name their folder, or list them",
                    part.files()[0].display(),
                    continuation.display()
                ));
            }
        }
        Ok(())
    }

    fn have_tensors(&self, paths: &[&Path]) -> Result<bool> {
        for path in paths {
            let is_named_so = || Format::from_path(path).is_some_and(Format::has_tensors);
            if self.raw.is_some() || !(is_named_so() || format_at(path, &self.pool)?.has_tensors())
            {
                return Ok(false);
            }
        }
        Ok(!paths.is_empty())
    }

    /// The model in the files at `paths`, and whether their names say that they are one.
    ///
    /// `None` if they are a series to join: each holds the tensor to read, under the same name.
    fn model(&self, paths: &[&Path], name: Option<&str>) -> Result<Option<(Tensors, bool)>> {
        let selection = Selection::of(paths, &self.pool)?;
        let is_one_model = selection.is_one_model();
        let model = Tensors::read_unless_series(&selection, &self.pool, |files, tensors| {
            !is_one_model && (name.is_some() || files == tensors)
        })?;
        Ok(model.map(|model| (model, is_one_model)))
    }

    fn tensor_of_model(&self, paths: &[&Path], name: Option<&str>) -> Result<Option<Dataset>> {
        match self.model(paths, name)? {
            // Files of one tensor each are a series too, whatever they call it.
            Some((model, false)) if name.is_none() && model.len() > 1 => Ok(None),
            model => model.map(|(model, _)| model.pick(name)).transpose(),
        }
    }
}

fn paths_of<'a>(inputs: &[Named<'a>]) -> Vec<&'a Path> {
    inputs.iter().map(|input| input.path).collect()
}
