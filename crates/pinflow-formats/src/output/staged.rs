//! A file that takes its name only once it is complete.
//!
//! Until then it has no name at all where the system allows (Linux's `O_TMPFILE`), so that even a
//! killed process leaves nothing behind. Elsewhere it is a hidden file, removed when dropped.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use pinflow::{Bytes, Error, ErrorKind, Result};
use tempfile::TempPath;

use crate::file::io_error;
use crate::platform;

pub(super) struct Staged {
    file: File,
    len: usize,
    /// As the user gave it, for messages.
    path: PathBuf,
    /// Absolute, with symbolic links followed.
    target: PathBuf,
    place: Place,
}

enum Place {
    Nameless,
    Hidden(TempPath),
    /// A device such as /dev/null is written to, and never replaced.
    Device,
}

impl Staged {
    /// A file of `len` bytes, with its space reserved where the system can.
    pub fn create(path: &Path, len: usize) -> Result<Self> {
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
                let (path, target) = (path.to_owned(), path.to_owned());
                return Ok(Self { file, len, path, target, place: Place::Device });
            }
        }
        let target = follow_links(path).map_err(failed)?;
        let folder = folder_of(&target);
        if !folder.is_dir() {
            return refuse(&format!("the folder {} does not exist", folder.display()));
        }
        let (file, place) = match platform::create_nameless(folder) {
            Some(file) => (file, Place::Nameless),
            None => {
                let (file, name) = hidden(folder, |name| File::create_new(name)).map_err(failed)?;
                (file, Place::Hidden(name))
            }
        };
        if let Some(earlier) = earlier {
            // File systems without permissions refuse this, and lose nothing by it.
            let _ = file.set_permissions(earlier.permissions());
        }
        let staged = Self { file, len, path: path.to_owned(), target, place };
        platform::reserve(&staged.file, len).map_err(|error| staged.failed(error))?;
        Ok(staged)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        platform::write_all_at(&self.file, offset, bytes).map_err(|error| self.failed(error))
    }

    /// Does all that can fail for lack of room. What is left is one rename.
    pub fn finish(self) -> Result<Finished> {
        let failed = |error| self.failed(error);
        match self.place {
            Place::Nameless => {
                let link = |name: &Path| platform::link(&self.file, name);
                let ((), name) = hidden(folder_of(&self.target), link).map_err(failed)?;
                Ok(Finished { name: Some(name), target: self.target })
            }
            Place::Hidden(_) => {
                // Network file systems report a failed write only now.
                self.file.sync_data().map_err(failed)?;
                Ok(self.into_finished())
            }
            Place::Device => Ok(self.into_finished()),
        }
    }

    fn into_finished(self) -> Finished {
        let name = if let Place::Hidden(name) = self.place { Some(name) } else { None };
        Finished { name, target: self.target }
    }

    fn failed(&self, error: io::Error) -> Error {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        let needs = match error.kind() {
            StorageFull | QuotaExceeded => "the disk is full: no room for",
            FileTooLarge => "the file system or `ulimit -f` does not allow",
            _ => return io_error(error, "cannot write", &self.path),
        };
        io_error(error, &format!("{needs} the {} of", Bytes(self.len)), &self.path)
    }
}

/// A complete file under a hidden name.
pub(super) struct Finished {
    name: Option<TempPath>,
    target: PathBuf,
}

impl Finished {
    pub fn publish(self) -> Result<()> {
        let renamed = self.name.map_or(Ok(()), |name| name.persist(&self.target));
        renamed.map_err(|failure| io_error(failure.error, "cannot write", &self.target))
    }
}

fn hidden<T>(folder: &Path, make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(T, TempPath)> {
    Ok(tempfile::Builder::new().prefix(".pinflow-").make_in(folder, make)?.into_parts())
}

fn folder_of(target: &Path) -> &Path {
    target.parent().unwrap_or(target)
}

fn names_a_folder(path: &Path) -> bool {
    path.to_string_lossy().ends_with(std::path::is_separator)
}

/// Unlike `canonicalize`, this also follows a link to a file that does not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    const MAX_LINKS: usize = 40;
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let Ok(link) = fs::read_link(&path) else { return Ok(path) };
        path = folder_of(&path).join(link);
    }
    Err(io::Error::other("too many levels of symbolic links"))
}
