//! What the files of one data set share, so that no cost grows with their number or size.

use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use pinflow::Result;

use crate::cache::Cache;
use crate::metaimage::zlib::Cursor;

const DESCRIPTORS: usize = 32;
const DECODED_BYTES: usize = 256 << 20;
const BLOCKS_AHEAD: usize = 16;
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

impl Block {
    fn new(len: usize, decode: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let mut bytes = vec![0; len];
        decode(&mut bytes)?;
        Ok(Self { bytes, served: AtomicUsize::new(0) })
    }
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

    /// Instead of waiting for another thread to decode `wanted`, decodes one of the blocks `ahead`.
    ///
    /// Blocks larger than a piece of work would otherwise be decoded one at a time, with every
    /// worker waiting for the same one.
    pub fn work_ahead<D: FnOnce(&mut [u8]) -> Result<()>>(
        &self,
        wanted: BlockId,
        ahead: impl Iterator<Item = ((BlockId, usize), D)>,
    ) {
        let mut room = DECODED_BYTES / 2;
        for ((id, len), decode) in ahead.take(BLOCKS_AHEAD) {
            if len > room
                || !self.blocks.is_being_made(&wanted)
                || self.blocks.prepare(id, len, || Block::new(len, decode))
            {
                return;
            }
            room -= len;
        }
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
        let block = self.blocks.get(id, len, || Block::new(len, decode))?;
        out.copy_from_slice(&block.bytes[offset..][..out.len()]);
        if block.served.fetch_add(out.len(), Ordering::Relaxed) + out.len() >= len {
            self.blocks.remove(&id);
        }
        Ok(())
    }
}
