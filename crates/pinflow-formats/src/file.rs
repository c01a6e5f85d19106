//! Input files, read by position from any thread.
//!
//! An [`Input`] holds no descriptor of its own. It borrows one from a small pool and reopens the
//! file when that was closed, if it is still the same file. Every read checks that nothing has been
//! written to it since its header was read.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use pinflow::{Error, ErrorKind, Layout, Result};

use crate::message::{Grouped, io_error};
use crate::platform::{FileId, file_id, read_exact_at};
use crate::pool::Pool;
use crate::version::Version;
use crate::{memory, writers};

#[derive(Clone)]
pub(crate) struct Input(Arc<Details>);

struct Details {
    id: usize,
    /// As the user gave it, for messages.
    path: PathBuf,
    /// For reopening after the working directory has changed.
    absolute: PathBuf,
    version: Version,
    pool: Arc<Pool>,
}

/// A key for the pool's caches that nothing else has.
pub(crate) fn unique_id() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Input {
    pub fn open(path: &Path, pool: &Arc<Pool>) -> Result<Self> {
        pool.check_cancelled().and_then(|()| Self::open_during_read(path, pool))
    }

    /// Like [`Input::open`], for a file that is opened during a read. It never calls the cancel
    /// check, which belongs to the opening thread.
    pub fn open_during_read(path: &Path, pool: &Arc<Pool>) -> Result<Self> {
        let failed = |error| io_error(error, "cannot open", path);
        let metadata = fs::metadata(path).map_err(failed)?;
        if !metadata.is_file() {
            let what = if metadata.is_dir() { "a folder" } else { "a pipe or a device" };
            let path = path.display();
            return Err(Error::invalid(format!("{path} is {what}, where a file is needed")));
        }
        // The version is that of the open file, since another program may have just replaced it.
        let file = File::open(path).map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        let input = Self(Arc::new(Details {
            id: unique_id(),
            path: path.to_owned(),
            absolute: std::path::absolute(path).map_err(failed)?,
            version: Version::new(path, &metadata),
            pool: pool.clone(),
        }));
        pool.descriptors.insert(input.id(), Arc::new(file));
        pool.direct.count(input.file_id(), input.len());
        Ok(input)
    }

    /// Tells this file from every other in the pool's caches.
    pub fn id(&self) -> usize {
        self.0.id
    }

    /// Tells this file from every other on the machine, under whatever name it was opened.
    pub fn file_id(&self) -> &FileId {
        &self.0.version.id
    }

    /// The [`Version::fingerprint`] that the file had when it was opened.
    pub fn fingerprint(&self) -> u64 {
        self.0.version.fingerprint()
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    pub fn len(&self) -> usize {
        self.0.version.len
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.0.pool
    }

    /// Opens `name`, which a header gives relative to this file's folder.
    pub fn sibling(&self, name: impl AsRef<Path>) -> Result<Self> {
        let path = self.path().parent().unwrap_or(Path::new("")).join(name);
        Self::open(&path, self.pool())
            .map_err(|error| error.context(format_args!("the data of {}", self.path().display())))
    }

    /// Fills `buffer` from byte `offset` on, with the bytes that the file had when it was opened.
    pub fn read_into(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let file = self.descriptor()?;
        self.read_from(&file, offset, buffer).and_then(|()| self.check_version(&file))
    }

    /// Like [`Input::read_into`], but the bytes are valid only if [`Input::check_unchanged`] passes
    /// afterwards.
    pub fn read_unchecked(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.read_from(&*self.descriptor()?, offset, buffer)
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.check_version(&*self.descriptor()?)
    }

    /// Whether a program is known to be writing the file through HDF5, with or without a lock.
    pub fn has_hdf5_writer(&self) -> bool {
        File::open(&self.0.absolute).is_ok_and(|file| writers::exist(&file))
    }

    /// Whether a program holds an exclusive lock on the file.
    pub fn is_locked(&self) -> bool {
        let file = File::open(&self.0.absolute);
        file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Reads `what`, which takes `len` bytes at `offset`. Never allocates more than the file holds.
    pub fn read(&self, offset: usize, len: usize, what: impl Display) -> Result<Vec<u8>> {
        self.check_holds(offset, len, &what)?;
        let mut bytes = self.allocate(len, what)?;
        self.read_into(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// `len` zeros, to hold `what`.
    pub fn allocate(&self, len: usize, what: impl Display) -> Result<Vec<u8>> {
        memory::zeroed(len).map_err(|error| self.cannot_read(what, error))
    }

    /// Fails unless the `len` bytes that it takes to parse `what` can be allocated.
    pub fn check_room(&self, len: usize, what: impl Display) -> Result<()> {
        memory::check_room(len).map_err(|error| self.cannot_read(what, error))
    }

    /// `bytes`, which hold `what`, as text. It leaves room for one copy of that.
    pub fn decode<'a>(&self, bytes: &'a [u8], what: impl Display) -> Result<Cow<'a, str>> {
        // A byte that is not UTF-8 takes three as text.
        self.check_room(bytes.len() * if str::from_utf8(bytes).is_ok() { 1 } else { 6 }, what)?;
        Ok(encoding_rs::UTF_8.decode(bytes).0)
    }

    /// Adds the file's name and `what` was being read to `error`.
    pub fn cannot_read(&self, what: impl Display, error: Error) -> Error {
        error.context(format_args!("{}: cannot read {what}", self.path().display()))
    }

    /// The first `len` bytes, or the whole of a shorter file.
    pub fn head(&self, len: usize) -> Result<Vec<u8>> {
        self.read(0, len.min(self.len()), "its start")
    }

    /// Fails unless `what`, which takes `len` bytes at `offset`, lies inside the file.
    pub fn check_holds(&self, offset: usize, len: usize, what: impl Display) -> Result<()> {
        let end = offset.saturating_add(len);
        if end <= self.len() {
            return Ok(());
        }
        Err(self.invalid(format_args!(
            "ends at byte {}, but {what} reaches byte {}. Was the copy cut short?",
            Grouped(self.len()),
            Grouped(end)
        )))
    }

    /// Fails unless the elements of `layout` fit after `offset`. Gives the bytes left over.
    pub fn check_payload(&self, offset: usize, layout: &Layout) -> Result<usize> {
        let end = offset.saturating_add(layout.bytes());
        self.len().checked_sub(end).ok_or_else(|| {
            self.invalid(format_args!(
                "ends at byte {}, but its header promises {layout} ({} bytes). Was the copy cut \
                 short?",
                Grouped(self.len()),
                Grouped(end)
            ))
        })
    }

    /// [`Layout::new`], with an error that names the file.
    pub fn layout(&self, dtype: pinflow::DType, shape: &[usize]) -> Result<Layout> {
        const MAX_AXES: usize = 64;
        if shape.len() > MAX_AXES {
            return Err(self.invalid(format_args!("has more than {MAX_AXES} axes")));
        }
        Layout::new(dtype, shape).map_err(|error| error.context(self.path().display()))
    }

    /// A sentence whose subject is this file.
    pub fn says(&self, predicate: impl Display) -> String {
        format!("{} {predicate}", self.path().display())
    }

    pub fn invalid(&self, predicate: impl Display) -> Error {
        Error::invalid(self.says(predicate))
    }

    pub fn unsupported(&self, predicate: impl Display) -> Error {
        Error::new(ErrorKind::Unsupported, self.says(predicate))
    }

    fn read_from(&self, file: &File, offset: usize, buffer: &mut [u8]) -> Result<()> {
        if self.pool().direct.read(self.id(), file, offset, buffer) {
            return Ok(());
        }
        read_exact_at(file, offset, buffer).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.invalid("became shorter while it was being read"),
            _ => io_error(error, "cannot read", self.path()),
        })
    }

    fn check_version(&self, file: &File) -> Result<()> {
        let now = file.metadata().map_err(|error| io_error(error, "cannot read", self.path()))?;
        if self.0.version.matches(&self.0.absolute, &now) { Ok(()) } else { Err(self.changed()) }
    }

    pub fn changed(&self) -> Error {
        self.invalid("has changed since it was opened. Open it again")
    }

    fn descriptor(&self) -> Result<Arc<File>> {
        let Details { id, path, absolute, version, pool } = &*self.0;
        pool.descriptors.get_or_insert_with(id, || {
            let failed = |error| io_error(error, "cannot open", path);
            let file = File::open(absolute).map_err(failed)?;
            let found = file_id(absolute, &file.metadata().map_err(failed)?);
            if found == version.id { Ok(Arc::new(file)) } else { Err(self.changed()) }
        })
    }
}

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path().fmt(f)
    }
}
