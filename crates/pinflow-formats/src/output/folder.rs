//! Files that are written in a hidden folder, and take their places only once all are complete.
//!
//! The folder is removed when dropped. A killed process leaves it behind.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use pinflow::{Error, Result};
use tempfile::TempDir;

use super::merge::Merge;
use super::staged::{check_folder, folder_of};
use super::writeback::Writeback;
use crate::message::io_error;
use crate::platform;

/// More files than this are synced with their whole file system, where that can be done.
const SYNCED_ONE_BY_ONE: usize = 1024;
/// The name of the new folder in the hidden one.
const NEW: &str = "new";

pub(super) struct StagedFolder {
    /// It holds the new folder, and for a moment the one that this replaces.
    hidden: TempDir,
    root: PathBuf,
    /// What the user called the output, for messages.
    name: PathBuf,
    sync: bool,
    /// Opened before the first write, so that syncing it reports every failed one.
    file_system: Option<File>,
    writeback: Option<Writeback>,
}

impl StagedFolder {
    /// A folder in `parent` for about `files` files.
    pub fn create(parent: &Path, name: &Path, files: usize, sync: bool) -> Result<Self> {
        let failed = |error| io_error(error, "cannot write", name);
        check_folder(parent, name)?;
        let hidden = platform::private_folder(parent).map_err(failed)?;
        let root = hidden.path().join(NEW);
        fs::create_dir(&root).map_err(failed)?;
        let at_once = sync && files > SYNCED_ONE_BY_ONE && cfg!(target_os = "linux");
        let file_system = at_once.then(|| File::open(&root)).transpose().map_err(failed)?;
        let own = file_system.as_ref().and_then(|folder| folder.try_clone().ok());
        let writeback =
            own.and_then(|own| Writeback::with(move || platform::sync_file_system(&own)));
        Ok(Self { hidden, root, name: name.to_owned(), sync, file_system, writeback })
    }

    /// The hidden folder, for [`discard`].
    pub fn hidden(&self) -> PathBuf {
        self.hidden.path().into()
    }

    /// Makes the file `name`, of `len` bytes, and the folders that it lies in.
    pub fn add(&self, name: &str, len: usize) -> Result<File> {
        let path = self.root.join(name);
        let file = File::create_new(&path).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                self.add_folders(name).and_then(|()| File::create_new(&path))
            }
            _ => Err(error),
        });
        file.and_then(|file| platform::reserve(&file, len).map(|()| file))
            .map_err(|e| self.failed(e))
    }

    /// Makes the folders of the file `name`, but never the root, which may have been discarded.
    fn add_folders(&self, name: &str) -> io::Result<()> {
        name.match_indices('/').try_for_each(|(end, _)| {
            match fs::create_dir(self.root.join(&name[..end])) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                made => made,
            }
        })
    }

    /// Opens a file that has been added.
    pub fn open(&self, name: &str) -> Result<File> {
        File::options().write(true).open(self.root.join(name)).map_err(|error| self.failed(error))
    }

    pub fn write(&self, file: &File, offset: usize, bytes: &[u8]) -> Result<()> {
        platform::write_all_at(file, offset, bytes)
            .and_then(|()| {
                self.writeback.as_ref().map_or(Ok(()), |writeback| writeback.add(bytes.len()))
            })
            .map_err(|error| self.failed(error))
    }

    /// Adds a file that holds `bytes`.
    pub fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.write(&self.add(name, bytes.len())?, 0, bytes)
    }

    /// Does all that can fail for lack of room. What is left is renaming.
    pub fn finish(&mut self) -> Result<()> {
        let writeback = self.writeback.take();
        let failed = |error| self.failed(error);
        writeback.map_or(Ok(()), Writeback::finish).map_err(failed)?;
        if let Some(folder) = &self.file_system {
            return platform::sync_file_system(folder).map_err(failed);
        }
        let mut paths = Vec::new();
        if self.sync {
            platform::walk(&self.root, &mut |entry| paths.push(entry.path())).map_err(failed)?;
            paths.push(self.root.clone());
        }
        pinflow::parallel_for(paths.iter(), |path| {
            let synced = match path.is_dir() {
                true => platform::sync_folder(path),
                false => {
                    File::options().write(true).open(path).and_then(|file| platform::sync(&file))
                }
            };
            synced.map_err(failed)
        })
    }

    /// Gives the folder the name `target`, and removes any earlier folder of that name.
    pub fn publish(mut self, target: &Path) -> Result<()> {
        let renamed = match target.metadata() {
            Ok(earlier) => self.replace(target, &earlier),
            Err(_) => fs::rename(&self.root, target),
        };
        renamed.map_err(|error| self.failed(error))?;
        self.sync_names(folder_of(target))
    }

    fn replace(&mut self, target: &Path, earlier: &fs::Metadata) -> io::Result<()> {
        if let Ok(folder) = File::open(&self.root) {
            platform::copy_access(&folder, earlier);
        }
        platform::exchange(&self.root, target).or_else(|_| {
            let aside = self.hidden.path().join("old");
            fs::rename(target, &aside)?;
            fs::rename(&self.root, target).inspect_err(|_| {
                // If the earlier folder cannot go back, the hidden one holds its only copy.
                self.hidden.disable_cleanup(fs::rename(&aside, target).is_err());
            })
        })
    }

    /// Moves the files `names` into the existing `folder`, in the place of any others of those names.
    pub fn publish_into(mut self, folder: &Path, names: &[String]) -> Result<()> {
        let Self { hidden, root, sync, .. } = &mut self;
        let merged = Merge { hidden, new: root, folder, names, sync: *sync }.run();
        merged.map_err(|error| self.failed(error))
    }

    fn sync_names(&self, folder: &Path) -> Result<()> {
        if self.sync { platform::sync_folder(folder).map_err(|e| self.failed(e)) } else { Ok(()) }
    }

    fn failed(&self, error: io::Error) -> Error {
        io_error(error, "cannot write", &self.name)
    }
}

/// Removes the `hidden` folder of a [`StagedFolder`] that threads may still be writing to.
pub(super) fn discard(hidden: &Path) {
    // Under another name it gains no more files, but for those that are being made just now.
    let _ = fs::rename(hidden.join(NEW), hidden.join("discarded"));
    let _ = fs::remove_dir_all(hidden).or_else(|_| fs::remove_dir_all(hidden));
}
