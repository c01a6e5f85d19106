//! Finding a chunk: a file of its own, or a range of a shard. Files are opened as they are read.
//!
//! Other programs rewrite chunks while the metadata stays as it is. So each read checks that the
//! chunk's file is still the one that was opened, and opens it again if it is not.

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::{ByteOrder, Error, Result};

use super::keys::Keys;
use super::metadata::Sharding;
use super::node::Node;
use crate::cache::{self, Cache};
use crate::chunked::grid::{Dims, ravel};
use crate::chunked::{Extent, Index};
use crate::file::Input;
use crate::message::{file_name, io_error};
use crate::platform::identify;
use crate::version::fingerprint_at;

const INDEX_BYTES: usize = 64 << 20;
const FILES: usize = 1024;
/// A shard's offset and size of a chunk.
const ENTRY: usize = 16;

pub(super) struct ChunkFiles {
    /// Absolute, since the working directory may change.
    folder: PathBuf,
    document: Input,
    keys: Keys,
    sharding: Option<Sharding>,
    /// The files that have been opened, by their cells.
    known: Cache<Dims, ChunkFile>,
}

struct ChunkFile {
    input: Input,
    /// A shard's decoded index. It is empty for a file with one chunk.
    index: Vec<u8>,
}

impl ChunkFiles {
    pub fn new(node: &Node, folder: PathBuf, keys: Keys, sharding: Option<Sharding>) -> Self {
        let known = cache::new(INDEX_BYTES, FILES, |file: &ChunkFile| file.index.len());
        Self { folder, document: node.input.clone(), keys, sharding, known }
    }

    /// The file at `cell` of the grid of files, if there is one.
    fn file(&self, cell: &Dims) -> Result<Option<Arc<ChunkFile>>> {
        let path = self.folder.join(self.keys.of(cell));
        let fingerprint = fingerprint_at(&path);
        if let Some(file) = self.known.get(cell) {
            if fingerprint == Some(file.input.fingerprint()) {
                return Ok(Some(file));
            }
            self.known.remove_if(cell, |known| Arc::ptr_eq(known, &file));
        }
        if fingerprint.is_none() && !self.exists(&path)? {
            return self.check_metadata().map(|()| None);
        }
        let open = || {
            let opened = self.open(&path);
            self.check_metadata().and(opened).map(Arc::new)
        };
        self.known.get_or_insert_with(cell, open).map(Some)
    }

    /// The cell of the file that holds the chunk at `cell`.
    fn file_cell(&self, cell: &[usize]) -> Dims {
        match &self.sharding {
            Some(Sharding { cells, .. }) => cell.iter().zip(cells).map(|(at, n)| at / n).collect(),
            None => cell.into(),
        }
    }

    fn open(&self, path: &Path) -> Result<ChunkFile> {
        let input = Input::open_during_read(path, self.document.pool())?;
        let Some(sharding) = &self.sharding else {
            return Ok(ChunkFile { input, index: Vec::new() });
        };
        let len = sharding.index_len;
        let start = if sharding.index_is_first { 0 } else { input.len().saturating_sub(len) };
        let stored = input.read(start, len, "its index")?;
        let count: usize = sharding.cells.iter().product();
        let mut index = input.allocate(count * ENTRY, "its index")?;
        let decoded = sharding.index.chain.decode(&stored, 0, &mut index);
        decoded.map_err(|error| input.cannot_read("its index", error))?;
        Ok(ChunkFile { input, index })
    }

    /// A link that leads nowhere stands for data that should be there, as in an annexed store.
    fn exists(&self, path: &Path) -> Result<bool> {
        for nearest in path.ancestors() {
            match nearest.symlink_metadata() {
                Err(error) if error.kind() == NotFound => {}
                Err(error) => return Err(io_error(error, "cannot open", path)),
                Ok(found) if found.is_symlink() && !nearest.exists() => {
                    let link = nearest.display();
                    return Err(Error::invalid(format!("{link} is a link to nothing")));
                }
                Ok(_) => return Ok(nearest == path),
            }
        }
        Ok(false)
    }

    /// Fails if the folder no longer holds the array that was opened.
    fn check_metadata(&self) -> Result<()> {
        let document = &self.document;
        let path = self.folder.join(&*file_name(document.path()));
        match identify(&path).as_ref() == Some(document.file_id()) {
            true => document.check_unchanged(),
            false => Err(document.changed()),
        }
    }
}

impl Index for ChunkFiles {
    fn revision(&self, cell: &[usize]) -> Result<u64> {
        Ok(fingerprint_at(&self.folder.join(self.keys.of(&self.file_cell(cell)))).unwrap_or(0))
    }

    fn find(&self, cell: &[usize]) -> Result<Option<Extent>> {
        let Some(file) = self.file(&self.file_cell(cell))? else { return Ok(None) };
        let Some(Sharding { cells, index, .. }) = &self.sharding else {
            let input = file.input.clone();
            return Ok(Some(Extent { bytes: 0..input.len(), input, skipped: 0 }));
        };
        let within: Dims = cell.iter().zip(cells).map(|(at, count)| at % count).collect();
        let entry = file.index[ravel(&within, cells) * ENTRY..].as_chunks().0;
        let [start, len] = [entry[0], entry[1]].map(match index.order {
            ByteOrder::Little => usize::from_le_bytes,
            ByteOrder::Big => usize::from_be_bytes,
        });
        let bytes = start..start.saturating_add(len);
        if [start, len] == [usize::MAX; 2] {
            return Ok(None);
        }
        file.input.check_holds(start, len, "the chunk")?;
        Ok(Some(Extent { input: file.input.clone(), bytes, skipped: 0 }))
    }
}
