//! Nameless files for data that can be read by position only once it has been rewritten.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use pinflow::{Error, Result};

use crate::message::io_error;
use crate::platform::{read_exact_at, write_all_at};

pub(crate) struct Scratch {
    file: File,
    folder: PathBuf,
    len: AtomicUsize,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        // /tmp is often memory, and /var/tmp is not.
        let on_disk = std::env::var_os("TMPDIR").is_none().then(|| PathBuf::from("/var/tmp"));
        let made = |folder: PathBuf| (tempfile::tempfile_in(&folder), folder);
        let on_disk = on_disk.map(made).filter(|(file, _)| file.is_ok());
        let (file, folder) = on_disk.unwrap_or_else(|| made(std::env::temp_dir()));
        let file = file.map_err(|error| no_room(error, &folder))?;
        Ok(Self { file, folder, len: AtomicUsize::new(0) })
    }

    /// Sets `len` bytes aside, and gives their offset.
    pub fn allocate(&self, len: usize) -> usize {
        self.len.fetch_add(len, Ordering::Relaxed)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        write_all_at(&self.file, offset, bytes).map_err(|error| no_room(error, &self.folder))
    }

    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        read_exact_at(&self.file, offset, out)
            .map_err(|error| io_error(error, "cannot read a scratch file in", &self.folder))
    }
}

fn no_room(error: io::Error, folder: &std::path::Path) -> Error {
    io_error(error, "it needs room for a copy (TMPDIR says where) in", folder)
}
