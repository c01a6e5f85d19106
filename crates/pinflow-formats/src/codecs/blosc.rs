//! Blosc 1 frames: a header, the offset of each block, and the blocks.
//!
//! A block is shuffled, and may then be split into a stream for each byte of an element. Each stream
//! follows its stored size, and is plain if that is its whole size.

use pinflow::{Error, ErrorKind, Result};

use super::lzf::{self, Dialect};
use super::{damaged, deflate, exactly, lz4, room, shuffle, take, take_little, zstd};
use crate::buffers;

const HEADER: usize = 16;
const VERSION: u8 = 2;
/// The header's flags. The top three bits name the compressor.
const BYTE_SHUFFLE: u8 = 1;
const PLAIN: u8 = 2;
const BIT_SHUFFLE: u8 = 4;
const RESERVED: u8 = 8;
const NOT_SPLIT: u8 = 16;
const LZ4: u8 = 1;
/// The size of the blocks that are written. One block and its shuffled copy fit a core's cache.
const BLOCK: usize = 128 << 10;

/// How to encode. A frame says for itself how it is decoded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Options {
    /// The bytes of an element.
    pub size: usize,
    pub shuffle: Shuffle,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shuffle {
    None,
    Bytes,
    Bits,
}

impl Shuffle {
    /// Blosc leaves a block alone unless it can shuffle the bits of all its elements.
    fn of_block(self, len: usize, size: usize) -> Self {
        match self {
            Self::Bits if !(len / size).is_multiple_of(8) => Self::None,
            Self::Bytes if size == 1 => Self::None,
            _ => self,
        }
    }
}

pub(super) fn decode(frame: &[u8], out: &mut [u8]) -> Result<usize> {
    let (&[version, _, flags, size], mut rest) = frame.split_first_chunk().ok_or_else(damaged)?;
    let size = usize::from(size);
    let len = take_little(&mut rest)?;
    let block = take_little(&mut rest)?;
    let frame = frame.get(..take_little(&mut rest)?).ok_or_else(damaged)?;
    if (3..=5).contains(&version) {
        return Err(Error::new(ErrorKind::Unsupported, "it is a Blosc2 frame, which is not read"));
    }
    if version > VERSION || flags & RESERVED != 0 || size == 0 || block == 0 {
        return Err(damaged());
    }
    let out = room(out, len)?;
    if flags & PLAIN != 0 {
        out.copy_from_slice(frame.get(HEADER..).filter(|b| b.len() == len).ok_or_else(damaged)?);
        return Ok(len);
    }
    let shuffle = match flags {
        _ if flags & BYTE_SHUFFLE != 0 => Shuffle::Bytes,
        _ if flags & BIT_SHUFFLE != 0 => Shuffle::Bits,
        _ => Shuffle::None,
    };
    let may_split = flags & NOT_SPLIT == 0 && size <= 16 && block / size >= 128;
    for out in out.chunks_mut(block) {
        let stored = frame.get(take_little(&mut rest)?..).ok_or_else(damaged)?;
        let streams = if may_split && out.len() == block { size } else { 1 };
        let decode = |out: &mut [u8]| decode_streams(flags >> 5, stored, streams, out);
        let join = match shuffle.of_block(out.len(), size) {
            Shuffle::Bytes => shuffle::join_bytes,
            Shuffle::Bits => shuffle::join_bits,
            Shuffle::None => {
                decode(out)?;
                continue;
            }
        };
        buffers::with(out.len(), |planes| decode(planes).map(|()| join(planes, size, out)))?;
    }
    Ok(len)
}

fn decode_streams(compressor: u8, mut stored: &[u8], streams: usize, out: &mut [u8]) -> Result<()> {
    if !out.len().is_multiple_of(streams) {
        return Err(damaged());
    }
    let len = out.len() / streams;
    for out in out.chunks_mut(len) {
        let stream = take_little(&mut stored).and_then(|len| take(&mut stored, len))?;
        let snappy = |out| snap::raw::Decoder::new().decompress(stream, out);
        match compressor {
            _ if stream.len() == len => out.copy_from_slice(stream),
            0 => exactly(len, lzf::decode(Dialect::BloscLz, stream, out))?,
            LZ4 => lz4::decode_block(stream, out)?,
            2 => exactly(len, snappy(out).map_err(|_| damaged()))?,
            3 => exactly(len, deflate::decode_zlib(stream, out))?,
            4 => exactly(len, zstd::decode_frames(stream, out))?,
            _ => return Err(damaged()),
        }
    }
    Ok(())
}

/// With LZ4, and no block split.
pub(super) fn encode(options: Options, plain: &[u8], out: &mut [u8]) -> Result<usize> {
    let Options { size, shuffle } = options;
    let put = |out: &mut [u8], at: usize, number: usize| {
        out[at..at + 4].copy_from_slice(&(number as u32).to_le_bytes());
    };
    let block = BLOCK.min(plain.len()).max(1);
    let mut at = HEADER + 4 * plain.len().div_ceil(block);
    for (number, elements) in plain.chunks(block).enumerate() {
        put(out, HEADER + 4 * number, at);
        let len = buffers::with(elements.len(), |planes| {
            match shuffle.of_block(elements.len(), size) {
                Shuffle::Bytes => shuffle::split_bytes(elements, size, planes),
                Shuffle::Bits => shuffle::split_bits(elements, size, planes),
                Shuffle::None => planes.copy_from_slice(elements),
            }
            let len = lz4::encode_block(planes, &mut out[at + 4..])?.min(planes.len());
            if len == planes.len() {
                out[at + 4..][..len].copy_from_slice(planes);
            }
            Ok(len)
        })?;
        put(out, at, len);
        at += 4 + len;
    }
    let mut flags = LZ4 << 5 | NOT_SPLIT;
    match shuffle {
        // Readers refuse a frame that is longer than the plain one would be.
        _ if at > HEADER + plain.len() => {
            flags |= PLAIN;
            at = HEADER + plain.len();
            out[HEADER..at].copy_from_slice(plain);
        }
        Shuffle::Bytes => flags |= BYTE_SHUFFLE,
        Shuffle::Bits => flags |= BIT_SHUFFLE,
        Shuffle::None => {}
    }
    out[..4].copy_from_slice(&[VERSION, 1, flags, size as u8]);
    put(out, 4, plain.len());
    put(out, 8, block);
    put(out, 12, at);
    Ok(at)
}
