//! From the objects of a file to data sets.

use std::collections::{HashMap, HashSet};

use pinflow::{Error, Result};

use super::file::File;
use super::paths::{Object, ObjectId, Paths, components, locate};
use super::storage::{Array, Storage, holds_numbers};
use super::virtual_set::{self, SAME_FILE, Sources};
use super::{attribute, nexus};
use crate::dataset::Dataset;
use crate::file::Input;
use crate::format::Format;
use crate::message::excerpt;

/// The deepest nesting of virtual sets within virtual sets.
const MAX_NESTING: usize = 16;

/// What has been found out while one file is opened.
pub(super) struct Reader {
    pub file: File,
    pub paths: Paths,
    /// Each data set that has been opened, and the other files that it reads.
    opened: HashMap<ObjectId, (Array, Vec<Input>)>,
    /// The virtual sets whose sources are being opened.
    nesting: Vec<ObjectId>,
}

impl Reader {
    pub fn new(file: &File) -> Self {
        let paths = Paths::new(file);
        Self { file: file.clone(), paths, opened: HashMap::new(), nesting: Vec::new() }
    }

    /// What messages call the object at `path`.
    pub fn name_of(&self, path: &str) -> String {
        name_in(&self.file, path)
    }

    /// The data sets of numbers below `group`, which is at `path`, and the links that are broken.
    pub fn arrays(&mut self, group: &Object, path: &str) -> Result<Vec<(String, Result<Object>)>> {
        let is_array = |object: &Object| holds_numbers(&object.file, &object.header()?);
        let mut leaves = self.paths.leaves(group)?;
        leaves.retain(|(_, found)| found.as_ref().map_or(true, |o| is_array(o).unwrap_or(true)));
        if !path.is_empty() {
            leaves.iter_mut().for_each(|(inner, _)| *inner = format!("{path}/{inner}"));
        }
        Ok(leaves)
    }

    /// The data set `object`, which is at `path`.
    pub fn dataset(&mut self, object: &Object, path: &str) -> Result<Dataset> {
        // The path is walked again, for the files that it leads through.
        self.paths.reached.clear();
        self.paths.find(&Object::root(&self.file), path)?;
        let mut array = self.array(object, path)?;
        let names = ["scale_factor", "add_offset", attribute::SPACING];
        let [scale, offset, spacing] = attribute::numbers(&object.file, &object.header()?, names)?;
        let scaling = names.into_iter().zip([scale, offset]);
        array
            .details
            .extend(scaling.filter_map(|(name, values)| Some((name, values?[0].to_string()))));
        let image_key = nexus::image_key(self, object, &array.layout, path);
        let mut dataset = self.finish(array);
        let axes = dataset.layout.shape().len();
        let spacing =
            spacing.filter(|steps| steps.iter().all(|step| step.is_normal() && *step > 0.0));
        dataset.geometry.spacing =
            spacing.map(|steps| steps.iter().rev().take(axes).map(|step| step / 1e3).collect());
        match image_key {
            Ok(key) => dataset.image_key = key,
            Err(error) => dataset.notices.push(format!("{error}. That image_key is not used")),
        }
        Ok(dataset)
    }

    /// `array` with the files that have been reached.
    pub fn finish(&mut self, Array { layout, order, payload, details }: Array) -> Dataset {
        let input = &self.file.input;
        let mut dataset = Dataset::new(Format::Hdf5, input, layout, order, payload);
        dataset.details = details;
        let mut seen = HashSet::from([input.id()]);
        let others = self.paths.reached.iter().filter(|other| seen.insert(other.id()));
        let others = Vec::from_iter(others);
        others.iter().for_each(|other| dataset.add_file(other));
        if let Some(open) = [input].into_iter().chain(others).find(|f| self.paths.is_unclosed(f)) {
            dataset.notices.push(open.says("has not been closed by the program that writes it"));
        }
        dataset
    }

    /// The data set `object`, which `path` leads to. Its sources are added to the files reached.
    pub fn array(&mut self, object: &Object, path: &str) -> Result<Array> {
        if let Some((array, files)) = self.opened.get(&object.id()) {
            self.paths.reached.extend_from_slice(files);
            return Ok(array.clone());
        }
        let name = match object.file.input.id() == self.file.input.id() || !self.nesting.is_empty()
        {
            true => name_in(&object.file, path),
            false => format!("{} (in {})", self.name_of(path), object.file.input.path().display()),
        };
        let earlier = self.paths.reached.len();
        let array = match Storage::parse(&object.file, &object.header()?, name)? {
            Storage::Own(array) => array,
            Storage::Virtual(set, _)
                if self.nesting.contains(&object.id()) || self.nesting.len() == MAX_NESTING =>
            {
                return Err(Error::invalid(format!("{} is a source of itself", set.name)));
            }
            Storage::Virtual(set, list) => {
                self.nesting.push(object.id());
                let array = virtual_set::open(&object.file, &set, list, self);
                self.nesting.pop();
                array?
            }
        };
        let mut files = self.paths.reached[earlier..].to_vec();
        files.sort_by_key(Input::id);
        files.dedup_by_key(|input| input.id());
        self.opened.insert(object.id(), (array.clone(), files));
        Ok(array)
    }

    fn source_file(&mut self, holder: &File, name: &str) -> Result<File> {
        if name == SAME_FILE { Ok(holder.clone()) } else { self.paths.open(holder, name) }
    }
}

impl Sources for Reader {
    fn open(&mut self, holder: &File, file: &str, path: &str) -> Result<(Array, String)> {
        let file = self.source_file(holder, file)?;
        let object = self.paths.find(&Object::root(&file), path)?;
        let object =
            object.ok_or_else(|| file.input.invalid(format_args!("has no {}", excerpt(path))))?;
        Ok((self.array(&object, path)?, name_in(&object.file, path)))
    }

    fn exists(&mut self, holder: &File, file: &str, path: &str) -> Result<bool> {
        if file != SAME_FILE && !locate(holder, file).exists() {
            return Ok(false);
        }
        let file = self.source_file(holder, file)?;
        Ok(self.paths.find(&Object::root(&file), path)?.is_some())
    }
}

/// The object's name for messages, such as "scan.h5::entry/data".
fn name_in(file: &File, path: &str) -> String {
    let file = file.input.path().display();
    match components(path).collect::<Vec<_>>().join("/") {
        root if root.is_empty() => file.to_string(),
        path => format!("{file}::{path}"),
    }
}
