//! Input files, read by position from any thread.
//!
//! An [`Input`] holds no descriptor of its own. It borrows one from a small pool and reopens the
//! file when that was closed, after checking that it is still the file whose header was read.

use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use pinflow::{Error, ErrorKind, Layout, Result};

use crate::platform::read_exact_at;
use crate::pool::Pool;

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

#[derive(PartialEq)]
struct Version {
    len: usize,
    modified: Option<SystemTime>,
}

impl From<Metadata> for Version {
    fn from(metadata: Metadata) -> Self {
        Self { len: metadata.len() as usize, modified: metadata.modified().ok() }
    }
}

impl Input {
    pub fn open(path: &Path, pool: &Arc<Pool>) -> Result<Self> {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
        let failed = |error| io_error(error, "cannot open", path);
        let metadata = fs::metadata(path).map_err(failed)?;
        if !metadata.is_file() {
            let what = if metadata.is_dir() { "a folder" } else { "a pipe or a device" };
            let path = path.display();
            return Err(Error::invalid(format!("{path} is {what}, where a file is needed")));
        }
        let input = Self(Arc::new(Details {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            path: path.to_owned(),
            absolute: std::path::absolute(path).map_err(failed)?,
            version: metadata.into(),
            pool: pool.clone(),
        }));
        input.descriptor()?;
        Ok(input)
    }

    /// Tells this file from every other in the pool's caches.
    pub fn id(&self) -> usize {
        self.0.id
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

    /// Fills `buffer` from byte `offset` on.
    pub fn read_into(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        read_exact_at(&*self.descriptor()?, offset, buffer).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.invalid("became shorter while it was being read"),
            _ => io_error(error, "cannot read", self.path()),
        })
    }

    /// Reads `what`, which takes `len` bytes at `offset`. Never allocates more than the file holds.
    pub fn read(&self, offset: usize, len: usize, what: impl Display) -> Result<Vec<u8>> {
        self.check_holds(offset, len, what)?;
        let mut bytes = vec![0; len];
        self.read_into(offset, &mut bytes)?;
        Ok(bytes)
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

    fn descriptor(&self) -> Result<Arc<File>> {
        self.pool().descriptors.get(self.id(), 1, || {
            let failed = |error| io_error(error, "cannot open", self.path());
            let file = File::open(&self.0.absolute).map_err(failed)?;
            if Version::from(file.metadata().map_err(failed)?) != self.0.version {
                return Err(self.invalid("has changed since it was opened"));
            }
            Ok(file)
        })
    }
}

pub(crate) fn io_error(error: io::Error, action: &str, path: &Path) -> Error {
    Error::from(error).context(format_args!("{action} {}", path.display()))
}

/// Prints a number as `1,048,576`.
pub(crate) struct Grouped(pub usize);

impl Display for Grouped {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            ..1000 => write!(f, "{}", self.0),
            number => write!(f, "{},{:03}", Self(number / 1000), number % 1000),
        }
    }
}

/// Text from a file, quoted and cut to a length that suits a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
