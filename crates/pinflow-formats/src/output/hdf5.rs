//! One data set of an HDF5 file, whose other contents are kept.
//!
//! The elements go to a staged file, after room for the old one. The commit copies the old file as
//! it is then, adds the data set, and replaces the old file unless that has changed meanwhile.

use std::fs::{File, TryLockError};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use pinflow::{ByteOrder, Drain, Encoding, Error, Hints, Layout, Result, Sink};

use super::sink::{Body, Output};
use super::staged::{Staged, folder_of, follow_links};
use super::{Request, refusal};
use crate::chunked::{Grid, Target, Writer};
use crate::compression::Compression;
use crate::file::Input;
use crate::format::{Format, find_hdf5_signature};
use crate::hdf5::write::{Destination, Elements, NewSet, chain};
use crate::message::io_error;
use crate::platform;
use crate::pool::Pool;

/// The elements start on a page.
const ALIGNMENT: usize = 4096;
/// A chunk's offset and size, in the table that precedes the chunks.
type Entry = [usize; 2];

pub(super) fn create(request: &Request) -> Result<Output> {
    let Request { path, file, layout, sync, .. } = *request;
    let absolute = std::path::absolute(file).map_err(|e| io_error(e, "cannot write", file))?;
    let name = request.name.unwrap_or("data");
    let target = DataSetPath { file: absolute, name: name.into(), sync };
    let chain = chain(request.compression.unwrap_or(Compression::None), layout.dtype());
    let is_plain = chain.is_plain(0);
    // HDF5 has no chunks for a scalar, and an empty array needs none.
    let may_be_chunked = !layout.shape().is_empty() && !layout.is_empty();
    let is_chunked = may_be_chunked && (request.chunks.is_some() || !is_plain);
    let grid = is_chunked.then(|| request.grid()).transpose()?;
    let spacing = request.geometry.in_micrometres();
    let set = NewSet::new(layout, grid.as_ref().zip(Some(&chain)), spacing);
    let set = set.map_err(|why| refusal(path, why))?;

    let old = target.inspect()?;
    // A name asks to add to the file, which may be one whose start is damaged.
    if let Some(input) = old.input.as_ref().filter(|old| request.name.is_some() && old.len() > 0)
        && find_hdf5_signature(input)?.is_none()
    {
        return Err(refusal(path, "that file exists, and is not an HDF5 file"));
    }
    if old.destination.replaces && old.input.is_some_and(|i| request.inputs.contains(i.file_id())) {
        let why = "that data set exists, and its file is an input. Choose another name";
        return Err(refusal(path, why));
    }
    let start = old.destination.free_from().next_multiple_of(ALIGNMENT);
    let region = |reserved: usize, used: usize| {
        let file = Staged::growing(file, start.saturating_add(reserved), sync)?;
        Result::<_>::Ok(Region { file, start, len: AtomicUsize::new(used) })
    };
    let elements = match grid {
        None => Store::Contiguous(layout.clone(), region(layout.bytes(), layout.bytes())?.into()),
        Some(grid) => {
            let table = grid.count().saturating_mul(size_of::<Entry>()).min(1 << 62);
            let table = table.next_multiple_of(ALIGNMENT);
            let region = region(table + if is_plain { layout.bytes() } else { 0 }, table)?;
            let writer = Writer::new(grid.clone(), chain, Chunks { grid, region });
            Store::Chunked(Box::new(writer.map_err(|error| target.failed(error))?))
        }
    };
    Ok(Output::new(Format::Hdf5, vec![file.into()], Hdf5 { target, set, elements })
        .of_data_set(name))
}

struct Hdf5 {
    target: DataSetPath,
    set: NewSet,
    elements: Store,
}

enum Store {
    Contiguous(Layout, Box<Region>),
    Chunked(Box<Writer<Chunks>>),
}

/// The part of a staged file that the elements take.
struct Region {
    file: Staged,
    start: usize,
    len: AtomicUsize,
}

/// A table of entries, and then the chunks in the order in which they are completed.
struct Chunks {
    grid: Grid,
    region: Region,
}

impl Target for Chunks {
    fn put(&self, cell: &[usize], stored: &[u8]) -> Result<()> {
        let Region { file, start, len } = &self.region;
        let entry: Entry = [len.fetch_add(stored.len(), Ordering::Relaxed), stored.len()];
        file.write(start + entry[0], stored)?;
        file.write(start + self.grid.number(cell) * size_of::<Entry>(), bytemuck::bytes_of(&entry))
    }
}

impl Sink for Hdf5 {
    fn layout(&self) -> Layout {
        match &self.elements {
            Store::Contiguous(layout, _) => layout.clone(),
            Store::Chunked(writer) => writer.layout(),
        }
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        match &self.elements {
            Store::Contiguous(layout, region) => {
                let Region { file, start, .. } = &**region;
                let start = start + range.start * layout.dtype().size();
                let encoding = Encoding::new(layout.dtype(), ByteOrder::Little);
                from.write(encoding, range.len(), |at, bytes| file.write(start + at, bytes))
            }
            Store::Chunked(writer) => writer.drain_range(range, from),
        }
    }

    fn hints(&self) -> Hints {
        match &self.elements {
            Store::Contiguous(..) => Hints::new(),
            Store::Chunked(writer) => writer.hints(),
        }
    }
}

impl Body for Hdf5 {
    fn commit(self: Box<Self>) -> Result<()> {
        let Self { target, set, elements } = *self;
        target.commit(
            &set,
            match elements {
                Store::Contiguous(_, region) => *region,
                Store::Chunked(writer) => writer.finish().map_err(|e| target.failed(e))?.region,
            },
        )
    }
}

/// A data set's file and its name there.
struct DataSetPath {
    /// Absolute, since the working directory may change before the commit.
    file: PathBuf,
    name: String,
    sync: bool,
}

/// The file as it is now.
struct ExistingFile {
    input: Option<Input>,
    /// While it is open, HDF5 lets no program open the file for writing.
    locked: Option<File>,
    destination: Destination,
}

impl DataSetPath {
    fn inspect(&self) -> Result<ExistingFile> {
        let open = || Input::open(&self.file, &Pool::new(None));
        let input = self.file.is_file().then(open).transpose()?;
        let locked = input.as_ref().map(|_| File::open(&self.file)).transpose();
        let locked = locked.map_err(|error| io_error(error, "cannot write", &self.file))?;
        if let Some(Err(TryLockError::WouldBlock)) = locked.as_ref().map(File::try_lock_shared) {
            return Err(refusal(&self.file, "a program has it open for writing. Close it there"));
        }
        let destination = Destination::find(input.as_ref(), &self.name);
        Ok(ExistingFile {
            destination: destination.map_err(|error| self.failed(error))?,
            input,
            locked,
        })
    }

    fn commit(&self, set: &NewSet, region: Region) -> Result<()> {
        let len = region.len.into_inner();
        let written = region.file.reader()?;
        let chunks = |numbers: Range<usize>| {
            let mut entries = vec![Entry::default(); numbers.len()];
            let at = region.start + numbers.start * size_of::<Entry>();
            platform::read_exact_at(&written, at, bytemuck::cast_slice_mut(&mut entries))
                .map_err(|error| io_error(error, "cannot write", &self.file))?;
            Ok(entries)
        };
        let mut first = Some(region.file);
        // A further round follows only where another writer has committed.
        loop {
            let old = self.inspect()?;
            let start = old.destination.free_from().next_multiple_of(ALIGNMENT);
            let (file, start) = match first.take().filter(|_| start <= region.start) {
                Some(file) => (file, region.start),
                None => {
                    let file = Staged::growing(&self.file, start + len, self.sync)?;
                    file.copy(&written, region.start..region.start + len, start)?;
                    (file, start)
                }
            };
            if let Some(locked) = &old.locked {
                file.copy(locked, 0..old.destination.kept_len(), 0)?;
            }
            let elements = Elements { bytes: start..start + len, chunks: &chunks };
            old.destination.complete(set, &elements, &|at, bytes| file.write(at, bytes))?;
            let finished = file.finish()?;
            let _lock = lock_folder(&self.file);
            let is_current = match &old.input {
                Some(input) => {
                    platform::identify(&self.file).as_ref() == Some(input.file_id())
                        && input.check_unchanged().is_ok()
                }
                None => !self.file.is_file(),
            };
            if is_current {
                // A reader in another container would take this descriptor for a writer's.
                drop(written);
                return finished.publish();
            }
        }
    }

    fn failed(&self, error: Error) -> Error {
        error.context(format_args!("cannot write {}::{}", self.file.display(), self.name))
    }
}

/// Locks the folder of `file`, so that two writers cannot both find the file unchanged and replace
/// it. Another writer holds the lock for a moment, so one that is held for long is not theirs.
fn lock_folder(file: &Path) -> Option<File> {
    const TRIES: usize = 1000;
    let folder = File::open(folder_of(&follow_links(file).ok()?)).ok()?;
    for _ in 0..TRIES {
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
            _ => break,
        }
    }
    Some(folder)
}
