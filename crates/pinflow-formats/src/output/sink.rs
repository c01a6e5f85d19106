//! The elements of an output, from the first write to the commit.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Mutex;

use pinflow::{Coverage, Drain, Error, Hints, Layout, Result, Sink};

use super::staged::destination;
use crate::cache::lock;
use crate::format::Format;
use crate::payload::byte_offset;

/// A file that is being written. It is a [`Sink`]: any range can be written, from many threads.
/// HDF5 and Zarr take each element only once.
///
/// [`Output::commit`] gives the file its name. If it is dropped instead, nothing is left behind.
#[must_use = "the file appears only when `commit` is called"]
pub struct Output {
    format: Format,
    layout: Layout,
    files: Vec<PathBuf>,
    /// The data set's path within an HDF5 file, which other outputs may share.
    data_set: Option<String>,
    body: Box<dyn Body>,
    written: Mutex<Coverage>,
    /// The folder that holds its files until the commit, if it has several.
    hidden: Option<PathBuf>,
}

/// One way to store an output. Its ranges lie within its layout.
pub(super) trait Body: Sink {
    /// Puts it in place. Every element has been written.
    fn commit(self: Box<Self>) -> Result<()>;
}

impl Output {
    /// There is at least one of `files`.
    pub(super) fn new(format: Format, files: Vec<PathBuf>, body: impl Body + 'static) -> Self {
        let layout = body.layout();
        Self {
            format,
            layout,
            files,
            data_set: None,
            body: Box::new(body),
            written: Mutex::default(),
            hidden: None,
        }
    }

    pub(super) fn staged_in(self, hidden: PathBuf) -> Self {
        Self { hidden: Some(hidden), ..self }
    }

    pub(super) fn of_data_set(self, name: &str) -> Self {
        Self { data_set: Some(name.trim_start_matches('/').into()), ..self }
    }

    /// Fails if any of `outputs` would replace another, or a part of it. Call it before a job that
    /// has several, since their paths do not always tell: `a.mhd` also writes `a.raw`.
    pub fn check_distinct<'a>(outputs: impl IntoIterator<Item = &'a Self>) -> Result<()> {
        let outputs = Vec::from_iter(outputs);
        if outputs.len() < 2 {
            return Ok(());
        }
        let mut places = Vec::new();
        for (number, output) in outputs.iter().enumerate() {
            // A device such as /dev/null takes any number of outputs.
            let is_replaced = |file: &&PathBuf| !file.exists() || file.is_file() || file.is_dir();
            for file in output.files.iter().filter(is_replaced) {
                let mut place = destination(file);
                place.extend(&output.data_set);
                places.push((place, number, file));
            }
        }
        // A place sorts just before those that lie inside it.
        places.sort();
        let overlap = |pair: &&[(PathBuf, usize, _)]| {
            pair[0].1 != pair[1].1 && pair[1].0.starts_with(&pair[0].0)
        };
        places.windows(2).find(overlap).map_or(Ok(()), |pair| {
            let [first, second] = [pair[0].1, pair[1].1].map(|number| outputs[number].name());
            let file = pair[1].2.display();
            Err(Error::invalid(format!(
                "the outputs {first} and {second} both write {file}. Choose another name for one"
            )))
        })
    }

    fn name(&self) -> String {
        let file = self.files[0].display();
        self.data_set.as_ref().map_or(file.to_string(), |name| format!("{file}::{name}"))
    }

    /// A function that removes what has been written, for a process that has to end while other
    /// threads still hold this output. Their writes may then fail.
    ///
    /// It must not run during [`Output::commit`], and does nothing after that.
    pub fn discarder(&self) -> impl FnOnce() + Send + use<> {
        let hidden = self.hidden.clone();
        move || hidden.iter().for_each(|hidden| super::folder::discard(hidden))
    }

    /// The format that is written.
    pub fn format(&self) -> Format {
        self.format
    }

    /// What `commit` makes or replaces: one file, a `.mhd` header and its `.raw` data, the files of
    /// a series, or a Zarr array's folder.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Puts the file in place, in one step. Fails unless every element has been written.
    ///
    /// The contents reach the disk before the file takes its name, and the name before this
    /// returns, unless [`CreateOptions::sync`](crate::CreateOptions::sync) says otherwise.
    pub fn commit(self) -> Result<()> {
        let written = lock(&self.written).count();
        let path = self.name();
        if written < self.layout.len() {
            return Err(Error::invalid(format!(
                "{path} is not complete: {written} of its {} elements were written",
                self.layout.len()
            )));
        }
        self.body.commit()
    }
}

impl Sink for Output {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        byte_offset(&self.layout, &range)?;
        self.body.drain_range(range.clone(), from)?;
        lock(&self.written).add(range);
        Ok(())
    }

    fn hints(&self) -> Hints {
        self.body.hints()
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Output({} as {} in {})", self.layout, self.format, self.files[0].display())
    }
}
