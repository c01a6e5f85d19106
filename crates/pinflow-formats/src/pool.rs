//! The descriptors, caches and scratch files that all files of one data set share. Their cost does
//! not grow with the number or size of the files.

use std::fs::File;
use std::sync::{Arc, Mutex};

use pinflow::Result;

use crate::blocks::Blocks;
use crate::cache::{self, Cache, lock};
use crate::cursor::{self, Cursor};
use crate::direct::DirectReads;
use crate::scratch::Scratch;

const DESCRIPTORS: usize = 32;
const INDEX_BYTES: usize = 8 << 20;
const INDEX_NODES: usize = 8192;
const CURSOR_BYTES: usize = 256 << 20;
const CURSORS: usize = 1024;
const SCRATCH_FILES: usize = 16;

/// See [`crate::OpenOptions::cancel_check`].
pub(crate) type CancelCheck = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// An input's id, and an offset in it.
type Place = (usize, usize);

pub(crate) struct Pool {
    /// Open inputs, by their id.
    pub descriptors: Cache<usize, File>,
    pub direct: DirectReads,
    pub blocks: Blocks,
    /// Nodes of HDF5's indexes, by an input's id, an offset in it, and their kind.
    pub indexes: Cache<[usize; 3], Vec<u8>>,
    /// Large Fortran-order arrays, rewritten in C order.
    pub reordered: Cache<Place, Scratch>,
    /// Deflate streams that are being read in order: the length and the position.
    pub cursors: Cache<Place, (usize, Mutex<Cursor>)>,
    /// Deflate streams that are read out of order, decoded one after another.
    unpacked: Mutex<Option<Arc<Scratch>>>,
    cancel_check: Option<CancelCheck>,
}

impl Pool {
    pub fn new(cancel_check: Option<CancelCheck>) -> Arc<Self> {
        Arc::new(Self {
            descriptors: cache::new(DESCRIPTORS, DESCRIPTORS, |_| 1),
            direct: DirectReads::new(),
            blocks: Blocks::new(),
            indexes: cache::new(INDEX_BYTES, INDEX_NODES, Vec::len),
            reordered: cache::new(SCRATCH_FILES, SCRATCH_FILES, |_| 1),
            cursors: cache::new(CURSOR_BYTES, CURSORS, |&(len, _)| {
                len.min(cursor::REACH * cursor::BLOCK)
            }),
            unpacked: Mutex::new(None),
            cancel_check,
        })
    }

    /// Fails if the user has cancelled the open. Every loop over files or pages calls it.
    pub fn check_cancelled(&self) -> Result<()> {
        self.cancel_check.as_ref().map_or(Ok(()), |check| check())
    }

    /// Whether any stream has been read out of order.
    pub fn has_unpacked(&self) -> bool {
        lock(&self.unpacked).is_some()
    }

    /// The file for such streams, which the first call makes.
    pub fn unpacked(&self) -> Result<Arc<Scratch>> {
        let mut unpacked = lock(&self.unpacked);
        match &*unpacked {
            Some(scratch) => Ok(scratch.clone()),
            None => Ok(unpacked.insert(Arc::new(Scratch::new()?)).clone()),
        }
    }
}
