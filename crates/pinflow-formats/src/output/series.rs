//! A TIFF file for each record, with names like `s_%04d.tif`.

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use pinflow::{ByteOrder, Drain, Encoding, Layout, Result, Sink};

use super::folder::StagedFolder;
use super::sink::{Body, Output};
use super::staged::{folder_of, follow_links};
use super::{Request, refusal};
use crate::format::Format;
use crate::message::io_error;
use crate::platform::identify;
use crate::tiff::write::Frame;

/// A file's name around `%d` or `%0Nd`.
pub(super) struct Pattern {
    before: String,
    digits: usize,
    after: String,
}

impl Pattern {
    /// `None` for a plain name, such as `50%dose.tif`.
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        name.match_indices('%').find_map(|(at, _)| {
            let (width, after) = name[at + 1..].split_once('d')?;
            let digits = match width {
                "" if !after.starts_with(char::is_alphabetic) => 0,
                _ => width.strip_prefix('0')?.parse::<u8>().ok()?.into(),
            };
            Some(Self { before: name[..at].into(), digits, after: after.into() })
        })
    }

    fn name(&self, number: usize) -> String {
        let Self { before, digits, after } = self;
        format!("{before}{number:0digits$}{after}")
    }

    /// The number that gives `name`, with any number of digits.
    fn number(&self, name: &str) -> Option<usize> {
        name.strip_prefix(&self.before)?.strip_suffix(&self.after)?.parse().ok()
    }
}

struct Series {
    layout: Layout,
    pattern: Pattern,
    /// As the user gave it.
    path: PathBuf,
    /// The absolute path of the series' folder.
    folder: PathBuf,
    staged: StagedFolder,
    /// The offset of the samples in each file.
    offset: usize,
}

/// The folder is made if it is not there.
pub(super) fn create(request: &Request, pattern: Pattern) -> Result<Output> {
    let Request { path, layout, .. } = *request;
    let record = layout.record();
    let geometry = request.geometry.fitted(record.shape().len());
    let frame = Frame::new(&record, &geometry).map_err(|why| refusal(path, why))?;
    if layout.is_empty() {
        return Err(refusal(path, format_args!("{layout} has no records")));
    }
    let failed = |error| io_error(error, "cannot write", path);
    let folder =
        follow_links(folder_of(&std::path::absolute(path).map_err(failed)?)).map_err(failed)?;
    let parent = if folder.exists() { &folder } else { folder_of(&folder) };
    let staged = StagedFolder::create(parent, path, layout.records(), request.sync)?;
    let hidden = staged.hidden();
    let series = Series {
        layout: layout.clone(),
        pattern,
        path: path.into(),
        folder,
        staged,
        offset: frame.offset,
    };
    series.check_earlier()?;

    let inputs: HashSet<_> = request.inputs.iter().collect();
    let mut files = Vec::new();
    for name in series.names() {
        let target = path.with_file_name(&name);
        if identify(&target).is_some_and(|earlier| inputs.contains(&earlier)) {
            return Err(refusal(
                path,
                format_args!("{} is also an input. Choose another name", target.display()),
            ));
        }
        let file = series.staged.add(&name, frame.len())?;
        frame.write(|offset, bytes| series.staged.write(&file, offset, bytes))?;
        files.push(target);
    }
    Ok(Output::new(Format::Tiff, files, series).staged_in(hidden))
}

impl Series {
    fn names(&self) -> impl Iterator<Item = String> {
        (0..self.layout.records()).map(|number| self.pattern.name(number))
    }

    /// Fails if an earlier file would stay and seem to belong to the series, or may not be replaced.
    fn check_earlier(&self) -> Result<()> {
        for entry in self.folder.read_dir().into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let Some(number) = self.pattern.number(&name) else { continue };
            if number >= self.layout.records() || name != self.pattern.name(number) {
                let why = format_args!(
                    "{name} is left from another series, and would seem to be part of this one. \
                     Remove that series, or choose another name"
                );
                return Err(refusal(&self.path, why));
            } else if !entry.path().is_file() {
                return Err(refusal(&self.path, format_args!("{name} is not a plain file")));
            }
            // A rename would replace even a file that its owner has protected.
            let opened = std::fs::File::options().write(true).open(entry.path());
            opened.map_err(|error| {
                io_error(error, "cannot write", &self.path.with_file_name(name))
            })?;
        }
        Ok(())
    }
}

impl Sink for Series {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn drain_range(&self, mut range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        let record = self.layout.record().len();
        let dtype = self.layout.dtype();
        while !range.is_empty() {
            let within = range.start % record;
            let count = range.len().min(record - within);
            let file = self.staged.open(&self.pattern.name(range.start / record))?;
            let start = self.offset + within * dtype.size();
            from.write(Encoding::new(dtype, ByteOrder::Little), count, |offset, bytes| {
                self.staged.write(&file, start + offset, bytes)
            })?;
            range.start += count;
        }
        Ok(())
    }
}

impl Body for Series {
    fn commit(mut self: Box<Self>) -> Result<()> {
        self.staged.finish()?;
        if !self.folder.exists() {
            return self.staged.publish(&self.folder);
        }
        self.check_earlier()?;
        let names = Vec::from_iter(self.names());
        self.staged.publish_into(&self.folder, &names)
    }
}
