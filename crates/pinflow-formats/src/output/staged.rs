//! A file that takes its name only once it is complete.
//!
//! Until then it has no name at all where the system allows (Linux's `O_TMPFILE`), so that even a
//! killed process leaves nothing behind. Elsewhere it is a hidden file, removed when dropped.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use pinflow::{Bytes, Error, ErrorKind, Result};
use tempfile::TempPath;

#[cfg(target_os = "linux")]
use super::mapped::{BEST_WRITE, Mapped};
use super::writeback::{self, Writeback};
use crate::message::io_error;
use crate::platform;

pub(super) struct Staged {
    file: File,
    len: usize,
    /// As the user gave it, for messages.
    path: PathBuf,
    /// Absolute, with symbolic links followed.
    target: PathBuf,
    place: Place,
    sync: bool,
    writeback: Option<Writeback>,
    /// Only where the job does not wait for the disk, which is slower than `pwrite`.
    #[cfg(target_os = "linux")]
    mapped: Option<Mapped>,
}

enum Place {
    Nameless,
    Hidden(TempPath),
    /// A device such as /dev/null is written to, and never replaced.
    Device,
}

impl Staged {
    /// A file of `len` bytes, with its space reserved where the system can.
    pub fn create(path: &Path, len: usize, sync: bool) -> Result<Self> {
        let failed = |error| io_error(error, "cannot write", path);
        let refuse = |why: &str| {
            Err(Error::new(ErrorKind::Io, format!("cannot write {}: {why}", path.display())))
        };
        let earlier = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            other => Some(other.map_err(failed)?),
        };
        if earlier.as_ref().is_some_and(fs::Metadata::is_dir) || names_a_folder(path) {
            return refuse("it is a folder; name a file inside it");
        }
        if earlier.as_ref().is_some_and(platform::is_stream) {
            return refuse("it is a pipe or a socket, and the output is not written in order");
        }
        if let Some(earlier) = &earlier {
            // A rename would replace even a file that its owner has protected.
            let file = File::options().write(true).open(path).map_err(failed)?;
            if !earlier.is_file() {
                return Ok(Self::new(file, len, path, path.into(), Place::Device, sync));
            }
        }
        let target = follow_links(path).map_err(failed)?;
        let folder = folder_of(&target);
        check_folder(folder, path)?;
        let (file, place) = match platform::create_nameless(folder) {
            Some(file) => (file, Place::Nameless),
            None => {
                let (file, name) = hidden(folder, |name| File::create_new(name)).map_err(failed)?;
                (file, Place::Hidden(name))
            }
        };
        if let Some(earlier) = earlier {
            platform::copy_access(&file, &earlier);
        }
        let mut staged = Self::new(file, len, path, target, place, sync);
        platform::reserve(&staged.file, len).map_err(|error| staged.failed(error))?;
        if sync && len > writeback::STEP {
            staged.writeback = Writeback::start(&staged.file);
        }
        #[cfg(target_os = "linux")]
        if !sync && matches!(staged.place, Place::Nameless) {
            staged.mapped = Mapped::new(&staged.file, len);
        }
        Ok(staged)
    }

    fn new(file: File, len: usize, path: &Path, target: PathBuf, place: Place, sync: bool) -> Self {
        Self {
            file,
            len,
            path: path.into(),
            target,
            place,
            sync,
            writeback: None,
            #[cfg(target_os = "linux")]
            mapped: None,
        }
    }

    /// A file of at least `len` bytes, which grows as it is written.
    pub fn growing(path: &Path, len: usize, sync: bool) -> Result<Self> {
        let mut staged = Self::create(path, len, sync)?;
        if sync && staged.writeback.is_none() {
            staged.writeback = Writeback::start(&staged.file);
        }
        Ok(staged)
    }

    /// A complete file that holds `bytes`.
    pub fn holding(path: &Path, bytes: &[u8], sync: bool) -> Result<Finished> {
        let file = Self::create(path, bytes.len(), sync)?;
        file.write(0, bytes).and_then(|()| file.finish())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The best size for one thread's writes, or zero if the size does not matter.
    pub fn granule(&self) -> usize {
        #[cfg(target_os = "linux")]
        if self.mapped.is_some() {
            return BEST_WRITE;
        }
        0
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let end = offset + bytes.len();
        if end > self.len {
            platform::check_size_limit(end).map_err(|error| self.failed_at(end, error))?;
        }
        #[cfg(target_os = "linux")]
        let bytes = self.mapped.as_ref().map_or(bytes, |map| map.write(&self.file, offset, bytes));
        let offset = end - bytes.len();
        let write = |(index, piece)| {
            platform::write_all_at(&self.file, offset + index * writeback::STEP, piece)?;
            self.writeback.as_ref().map_or(Ok(()), |writeback| writeback.add(piece.len()))
        };
        let written: io::Result<()> = bytes.chunks(writeback::STEP).enumerate().try_for_each(write);
        written.map_err(|error| self.failed_at(end, error))
    }

    /// Copies `bytes` of another file to `offset`. Some file systems share the blocks instead.
    pub fn copy(&self, mut from: &File, bytes: Range<usize>, offset: usize) -> Result<()> {
        let mut copy = || {
            from.seek(SeekFrom::Start(bytes.start as u64))?;
            (&self.file).seek(SeekFrom::Start(offset as u64))?;
            io::copy(&mut from.take(bytes.len() as u64), &mut &self.file).map(drop)
        };
        copy().map_err(|error| self.failed(error))
    }

    /// The file again, to read what has been written, also once this is gone.
    pub fn reader(&self) -> Result<File> {
        self.file.try_clone().map_err(|error| self.failed(error))
    }

    /// Does all that can fail for lack of room. What is left is one rename.
    pub fn finish(mut self) -> Result<Finished> {
        let writeback = self.writeback.take();
        let failed = |error| self.failed(error);
        // Linux's network file systems have no nameless files. They report a failed write only
        // now, and closing would wait for the server anyway.
        let may_be_remote = cfg!(target_os = "linux") && matches!(self.place, Place::Hidden(_));
        if self.sync || may_be_remote {
            platform::sync(&self.file).map_err(failed)?;
        }
        writeback.map_or(Ok(()), Writeback::finish).map_err(failed)?;
        let name = match self.place {
            Place::Nameless => {
                let link = |name: &Path| platform::link(&self.file, name);
                Some(hidden(folder_of(&self.target), link).map_err(failed)?.1)
            }
            Place::Hidden(name) => Some(name),
            Place::Device => None,
        };
        Ok(Finished { name, target: self.target, sync: self.sync })
    }

    fn failed(&self, error: io::Error) -> Error {
        self.failed_at(self.len, error)
    }

    /// The error of a write that reaches byte `end`.
    fn failed_at(&self, end: usize, error: io::Error) -> Error {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        let needs = match error.kind() {
            StorageFull | QuotaExceeded => "the disk is full: no room for",
            FileTooLarge => "the file system or `ulimit -f` does not allow",
            _ => return io_error(error, "cannot write", &self.path),
        };
        io_error(error, &format!("{needs} the {} of", Bytes(self.len.max(end))), &self.path)
    }
}

/// A complete file under a hidden name.
pub(super) struct Finished {
    name: Option<TempPath>,
    target: PathBuf,
    sync: bool,
}

impl Finished {
    /// A second hidden name for the file, in `folder`, if the file system allows one.
    pub fn link_in(&self, folder: &Path) -> Option<TempPath> {
        let name = self.name.as_ref()?;
        let ((), link) = hidden(folder, |link| fs::hard_link(name, link)).ok()?;
        (!self.sync || platform::sync_folder(folder).is_ok()).then_some(link)
    }

    /// Removes the earlier file of its name.
    pub fn remove_earlier(&self) -> Result<()> {
        let failed = |error| io_error(error, "cannot replace", &self.target);
        fs::remove_file(&self.target).map_err(failed)?;
        if self.sync {
            platform::sync_folder(folder_of(&self.target)).map_err(failed)?;
        }
        Ok(())
    }

    /// Gives the file its name, in the place of any other.
    pub fn publish(self) -> Result<()> {
        let Some(name) = self.name else { return Ok(()) };
        let failed = |error| io_error(error, "cannot write", &self.target);
        name.persist(&self.target).map_err(|failure| failed(failure.error))?;
        if self.sync {
            platform::sync_folder(folder_of(&self.target)).map_err(failed)?;
        }
        Ok(())
    }
}

fn hidden<T>(folder: &Path, make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(T, TempPath)> {
    Ok(tempfile::Builder::new().prefix(".pinflow-").make_in(folder, make)?.into_parts())
}

/// Fails unless `folder`, which is to hold the output `path`, exists.
pub(super) fn check_folder(folder: &Path, path: &Path) -> Result<()> {
    fs::metadata(folder).map(drop).map_err(|error| {
        let [path, folder] = [path, folder].map(Path::display);
        Error::from(error)
            .context(format_args!("cannot write {path}: the folder {folder} does not exist"))
    })
}

pub(super) fn folder_of(target: &Path) -> &Path {
    target.parent().unwrap_or(target)
}

fn names_a_folder(path: &Path) -> bool {
    path.to_string_lossy().ends_with(std::path::is_separator)
}

/// One spelling for all paths that lead to the same place, which need not exist yet.
pub(super) fn destination(path: &Path) -> PathBuf {
    let path = follow_links(path).unwrap_or_else(|_| path.into());
    let resolved = |existing: &Path| {
        Some(existing.canonicalize().ok()?.join(path.strip_prefix(existing).ok()?))
    };
    path.ancestors().find_map(resolved).map_or(path.clone(), |path| path.components().collect())
}

/// Unlike `canonicalize`, this also follows a link to a file that does not exist yet.
pub(super) fn follow_links(path: &Path) -> io::Result<PathBuf> {
    const MAX_LINKS: usize = 40;
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let Ok(link) = fs::read_link(&path) else { return Ok(path) };
        path = folder_of(&path).join(link);
    }
    Err(io::Error::other("too many levels of symbolic links"))
}
