//! Moving the files of a series into a folder that exists, so that no failure leaves a mixture of
//! earlier and new files.
//!
//! A folder that holds nothing but an earlier series is exchanged for the new one in one step.
//! Otherwise the earlier files all leave before the new ones arrive. Meanwhile the series' first
//! file is a note in plain text, so that no program reads what a killed job leaves as a series.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::staged::folder_of;
use crate::foreign::UNFINISHED_SERIES;
use crate::platform::{self, identify};

pub(super) struct Merge<'a> {
    /// It lies in `folder`, and holds `new`.
    pub hidden: &'a mut TempDir,
    /// The folder that holds the new files.
    pub new: &'a Path,
    pub folder: &'a Path,
    /// At least one.
    pub names: &'a [String],
    pub sync: bool,
}

impl Merge<'_> {
    pub fn run(self) -> io::Result<()> {
        let mut replaced = 0;
        for name in self.names {
            if let Ok(earlier) = self.folder.join(name).metadata() {
                platform::copy_access(&File::open(self.new.join(name))?, &earlier);
                replaced += 1;
            }
        }
        if replaced > 0 && self.exchange_folders()? {
            return Ok(());
        }
        fs::create_dir(self.aside())?;
        let note = format!(
            "{UNFINISHED_SERIES}. Run the job again. Any earlier files that are missing here are \
             in {}\n",
            self.aside().display()
        );
        fs::write(self.note(), note)?;
        let mut arrived = 0;
        let Err(error) = self.move_files(&mut arrived) else { return self.sync(self.folder) };
        if self.restore(arrived).is_ok() {
            return Err(error);
        }
        self.hidden.disable_cleanup(true);
        let message = format!("{error}. The earlier files are in {}", self.aside().display());
        Err(io::Error::new(error.kind(), message))
    }

    /// Whether the whole folder could be exchanged. If not, nothing has changed.
    fn exchange_folders(&self) -> io::Result<bool> {
        let is_working_folder = identify(self.folder) == identify(Path::new("."));
        if is_working_folder || !self.other_files(self.folder).is_ok_and(|all| all.is_empty()) {
            return Ok(false);
        }
        let folder = &self.folder.canonicalize()?;
        let parent = folder_of(folder);
        let Ok(mut outside) = platform::private_folder(parent) else { return Ok(false) };
        let swapped = outside.path().join("series");
        // This fails if the folder is a mount point.
        if fs::rename(self.new, &swapped).is_err() {
            return Ok(false);
        }
        if let Ok(new) = File::open(&swapped) {
            platform::copy_access(&new, &folder.metadata()?);
        }
        if platform::exchange(&swapped, folder).is_err() {
            return fs::rename(&swapped, self.new).map(|()| false);
        }
        // Another program may have added a file since the folder was listed.
        outside.disable_cleanup(true);
        for other in self.other_files(&swapped)? {
            fs::rename(swapped.join(&other), folder.join(&other))?;
        }
        self.sync(parent)?;
        outside.disable_cleanup(false);
        Ok(true)
    }

    /// The names in `folder` that are neither the series' nor the hidden folder's.
    fn other_files(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let names = self.names.iter().map(OsStr::new);
        let own: HashSet<_> = names.chain(self.hidden.path().file_name()).collect();
        let mut others = Vec::new();
        for entry in folder.read_dir()? {
            let name = entry?.file_name();
            if !own.contains(&*name) {
                others.push(name.into());
            }
        }
        Ok(others)
    }

    /// `arrived` counts the new files that are in place, from the second on.
    fn move_files(&self, arrived: &mut usize) -> io::Result<()> {
        let (first, rest) = self.names.split_first().expect("a series has a file");
        let aside = self.aside();
        let target = self.folder.join(first);
        // With a second name, the earlier file stays until the note takes its place.
        fs::hard_link(&target, aside.join(first))
            .or_else(|_| move_if_present(&target, &aside.join(first)))?;
        fs::rename(self.note(), &target)?;
        self.sync(self.folder)?;
        for name in rest {
            move_if_present(&self.folder.join(name), &aside.join(name))?;
        }
        for name in rest {
            fs::rename(self.new.join(name), self.folder.join(name))?;
            *arrived += 1;
        }
        self.sync(self.folder)?;
        fs::rename(self.new.join(first), &target)
    }

    /// Undoes [`Merge::move_files`]. The first file is restored last.
    fn restore(&self, arrived: usize) -> io::Result<()> {
        let (first, rest) = self.names.split_first().expect("a series has a file");
        let aside = self.aside();
        rest[..arrived].iter().try_for_each(|name| fs::remove_file(self.folder.join(name)))?;
        for name in rest {
            move_if_present(&aside.join(name), &self.folder.join(name))?;
        }
        let is_note_in_place = !self.note().try_exists()?;
        match aside.join(first).symlink_metadata() {
            Ok(_) => fs::rename(aside.join(first), self.folder.join(first)),
            Err(_) if is_note_in_place => fs::remove_file(self.folder.join(first)),
            Err(_) => Ok(()),
        }
    }

    /// Where the earlier files wait until the new ones are all in place.
    fn aside(&self) -> PathBuf {
        self.hidden.path().join("old")
    }

    /// Where the note is until it takes the place of the first file.
    fn note(&self) -> PathBuf {
        self.hidden.path().join("note")
    }

    fn sync(&self, folder: &Path) -> io::Result<()> {
        if self.sync { platform::sync_folder(folder) } else { Ok(()) }
    }
}

fn move_if_present(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        moved => moved,
    }
}
