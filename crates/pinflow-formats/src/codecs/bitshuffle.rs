//! The bitshuffle filter: blocks of elements as bit planes, each compressed on its own.
//!
//! A compressed chunk starts with its decoded size and that of a block, and each block with its
//! stored size. The last block is cut to a multiple of eight elements, and the rest follow plain.

use pinflow::Result;

use super::{damaged, exactly, lz4, room, shuffle, take, take_big, zstd};
use crate::buffers;

const DEFAULT_BLOCK: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Options {
    /// The bytes of an element, at least one.
    pub size: usize,
    /// The elements of a block, or zero for the default. A compressed chunk says so itself.
    pub block: usize,
    pub compressor: Option<Compressor>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Compressor {
    Lz4,
    Zstd,
}

impl Options {
    /// Whether pinflow's kernel decodes such chunks.
    pub fn suits_the_kernel(self) -> bool {
        self.compressor == Some(Compressor::Lz4)
            && matches!(self.size, 1 | 2 | 4)
            && block_bytes(self.block, self.size) <= DEFAULT_BLOCK
    }
}

/// The bytes of a block of `elements`, or by default of about 8 KiB.
fn block_bytes(elements: usize, size: usize) -> usize {
    size * if elements == 0 { (DEFAULT_BLOCK / size / 8 * 8).max(128) } else { elements }
}

pub(super) fn decode(options: Options, mut stored: &[u8], out: &mut [u8]) -> Result<usize> {
    let size = options.size;
    let (len, block) = match options.compressor {
        Some(_) => (take_big(&mut stored, 8)?, take_big(&mut stored, 4)? / size),
        None => (stored.len(), options.block),
    };
    if !block.is_multiple_of(8) {
        return Err(damaged());
    }
    let block = block_bytes(block, size);
    let (blocks, rest) = room(out, len)?.split_at_mut(len - len % (8 * size));
    buffers::with(block.min(len), |planes| {
        blocks.chunks_mut(block).try_for_each(|out| {
            let Some(compressor) = options.compressor else {
                return take(&mut stored, out.len()).map(|p| shuffle::join_bits(p, size, out));
            };
            let planes = &mut planes[..out.len()];
            let coded = take_big(&mut stored, 4).and_then(|len| take(&mut stored, len))?;
            match compressor {
                Compressor::Lz4 => lz4::decode_block(coded, planes)?,
                Compressor::Zstd => exactly(out.len(), zstd::decode_frames(coded, planes))?,
            }
            shuffle::join_bits(planes, size, out);
            Ok(())
        })
    })?;
    rest.copy_from_slice(take(&mut stored, rest.len())?);
    Ok(len)
}

/// With LZ4, in blocks of the default size.
pub(super) fn encode(size: usize, plain: &[u8], out: &mut [u8]) -> Result<usize> {
    let block = block_bytes(0, size);
    out[..8].copy_from_slice(&(plain.len() as u64).to_be_bytes());
    out[8..12].copy_from_slice(&(block as u32).to_be_bytes());
    let mut at = 12;
    let (blocks, rest) = plain.split_at(plain.len() - plain.len() % (8 * size));
    buffers::with(block, |planes| {
        blocks.chunks(block).try_for_each(|elements| {
            let planes = &mut planes[..elements.len()];
            shuffle::split_bits(elements, size, planes);
            let len = lz4::encode_block(planes, &mut out[at + 4..])?;
            out[at..at + 4].copy_from_slice(&(len as u32).to_be_bytes());
            at += 4 + len;
            Ok(())
        })
    })?;
    out[at..][..rest.len()].copy_from_slice(rest);
    Ok(at + rest.len())
}
