//! What the files of one data set share, so that no cost grows with their number or size.

use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use pinflow::Result;

use crate::cache::Cache;
use crate::metaimage::zlib::Cursor;

const DESCRIPTORS: usize = 32;
const DECODED_BYTES: usize = 256 << 20;
const CURSOR_BYTES: usize = 128 << 20;
const SCRATCH_FILES: usize = 16;

pub(crate) struct Pool {
    /// Open inputs, by their id.
    pub descriptors: Cache<usize, File>,
    /// Large Fortran-order arrays, rewritten in C order, by their input's id.
    pub scratch: Cache<usize, File>,
    /// Positions in large zlib streams, by their input's id.
    pub cursors: Cache<usize, Mutex<Cursor>>,
    blocks: Cache<BlockId, Block>,
}

/// An input's id, a page of it, and a separately decoded block of that page.
pub(crate) type BlockId = (usize, usize, usize);

struct Block {
    bytes: Vec<u8>,
    served: AtomicUsize,
}

impl Pool {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            descriptors: Cache::new(DESCRIPTORS),
            scratch: Cache::new(SCRATCH_FILES),
            cursors: Cache::new(CURSOR_BYTES),
            blocks: Cache::new(DECODED_BYTES),
        })
    }

    /// Copies a part of a block of `len` bytes to `out`, from byte `offset` on.
    ///
    /// The block is decoded once and kept until `len` bytes of it have been served, so a pass over
    /// a file holds only the blocks that are being read.
    pub fn read_block(
        &self,
        (id, len): (BlockId, usize),
        offset: usize,
        out: &mut [u8],
        decode: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        if out.len() == len {
            return decode(out);
        }
        let block = self.blocks.get(id, len, || {
            let mut bytes = vec![0; len];
            decode(&mut bytes)?;
            Ok(Block { bytes, served: AtomicUsize::new(0) })
        })?;
        out.copy_from_slice(&block.bytes[offset..][..out.len()]);
        if block.served.fetch_add(out.len(), Ordering::Relaxed) + out.len() >= len {
            self.blocks.remove(&id);
        }
        Ok(())
    }
}
