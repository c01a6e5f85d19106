//! The codecs that a store applies to each chunk, one after another.

use std::fmt;

use pinflow::{ByteOrder, Error, ErrorKind, Result};

use super::bitshuffle::Compressor;
use super::lzf::{self, Dialect};
use super::{
    bitshuffle, blosc, checksum, deflate, delta, lz4, lzma, room, scale_offset, shuffle, transpose,
    zstd,
};
use crate::buffers;
use crate::message::Grouped;

/// A `size` is that of an element, and at least one. A `level` matters only for encoding.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Codec {
    /// `numpy.transpose(chunk, order)`, for a chunk of `shape`. `order` is a permutation.
    Transpose {
        shape: Vec<usize>,
        order: Vec<usize>,
        size: usize,
    },
    Shuffle {
        size: usize,
    },
    /// Differences between neighbouring integers.
    Delta {
        size: usize,
        order: ByteOrder,
    },
    Zlib {
        level: u32,
    },
    Gzip {
        level: u32,
    },
    Zstd {
        level: i32,
    },
    Blosc(blosc::Options),
    Bitshuffle(bitshuffle::Options),
    /// LZ4 in the framing of numcodecs.
    Lz4Sized,
    /// LZ4 in the framing of HDF5's filter.
    Lz4Blocks,
    Lzf,
    /// In an xz container.
    Lzma,
    ScaleOffset(scale_offset::Options),
    Fletcher32,
    Crc32c,
}

impl Codec {
    /// Decodes into the start of `out`, and gives the length.
    fn decode(&self, stored: &[u8], out: &mut [u8]) -> Result<usize> {
        match self {
            Self::Transpose { shape, order, size } => {
                transpose::decode(stored, shape, order, *size, out)
            }
            Self::Shuffle { size } => {
                shuffle::join_bytes(stored, *size, room(out, stored.len())?);
                Ok(stored.len())
            }
            Self::Delta { size, order } => delta::decode(stored, *size, *order, out),
            Self::Zlib { .. } => deflate::decode_zlib(stored, out),
            Self::Gzip { .. } => deflate::decode_gzip(stored, out),
            Self::Zstd { .. } => zstd::decode_frames(stored, out),
            Self::Blosc(_) => blosc::decode(stored, out),
            Self::Bitshuffle(options) => bitshuffle::decode(*options, stored, out),
            Self::Lz4Sized => lz4::decode_sized(stored, out),
            Self::Lz4Blocks => lz4::decode_blocks(stored, out),
            Self::Lzf => lzf::decode(Dialect::Lzf, stored, out),
            Self::Lzma => lzma::decode_stream(stored, out),
            Self::ScaleOffset(options) => scale_offset::decode(*options, stored, out),
            Self::Fletcher32 | Self::Crc32c => unreachable!("a checksum is stripped in place"),
        }
    }

    /// Encodes into the start of `out`, and gives the length.
    fn encode(&self, plain: &[u8], out: &mut [u8]) -> Result<usize> {
        match *self {
            Self::Shuffle { size } => {
                shuffle::split_bytes(plain, size, &mut out[..plain.len()]);
                Ok(plain.len())
            }
            Self::Zlib { level } => deflate::encode_zlib(plain, level, out),
            Self::Gzip { level } => deflate::encode_gzip(plain, level, out),
            Self::Zstd { level } => zstd::encode(plain, level, out),
            Self::Blosc(options) => blosc::encode(options, plain, out),
            Self::Bitshuffle(bitshuffle::Options {
                size,
                block: 0,
                compressor: Some(Compressor::Lz4),
            }) => bitshuffle::encode(size, plain, out),
            _ => Err(Error::new(ErrorKind::Unsupported, format!("{self} is not written"))),
        }
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Transpose { .. } => "transpose",
            Self::Shuffle { .. } => "shuffle",
            Self::Delta { .. } => "delta",
            Self::Zlib { .. } | Self::Gzip { .. } => "gzip",
            Self::Zstd { .. } => "zstd",
            Self::Blosc(_) => "blosc",
            Self::Bitshuffle(options) => match options.compressor {
                None => "bitshuffle",
                Some(Compressor::Lz4) => "bitshuffle-lz4",
                Some(Compressor::Zstd) => "bitshuffle-zstd",
            },
            Self::Lz4Sized | Self::Lz4Blocks => "lz4",
            Self::Lzf => "lzf",
            Self::Lzma => "lzma",
            Self::ScaleOffset(_) => "scaleoffset",
            Self::Fletcher32 => "fletcher32",
            Self::Crc32c => "crc32c",
        })
    }
}

/// The most that `len` bytes take at any step. Blocks of a few bytes can make them grow this much.
pub(crate) fn max_stored(len: usize) -> usize {
    3 * len + 4096
}

/// Codecs in the order of encoding.
///
/// Where a method takes `skipped`, its bit `n` says that the chunk did not go through codec `n`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Chain(Vec<Codec>);

impl Chain {
    pub fn new(codecs: Vec<Codec>) -> Self {
        Self(codecs)
    }

    pub fn codecs(&self) -> &[Codec] {
        &self.0
    }

    /// Whether a chunk is stored just as it is wanted.
    pub fn is_plain(&self, skipped: u32) -> bool {
        last_applied(&self.0, skipped).is_none()
    }

    /// Fills all of `out`, or fails.
    pub fn decode(&self, stored: &[u8], skipped: u32, out: &mut [u8]) -> Result<()> {
        match decode(&self.0, skipped, stored, out)? {
            len if len == out.len() => Ok(()),
            len => Err(wrong_size(len, out.len())),
        }
    }

    /// Hands `put` the stored form of `plain`.
    pub fn encode(&self, plain: &[u8], put: &dyn Fn(&[u8]) -> Result<()>) -> Result<()> {
        encode(&self.0, plain, put)
    }
}

/// The last of `codecs` that is not skipped, and those before it.
fn last_applied(codecs: &[Codec], skipped: u32) -> Option<(&Codec, &[Codec])> {
    let is_applied = |&at: &usize| skipped.unbounded_shr(at as u32) & 1 == 0;
    (0..codecs.len()).rfind(is_applied).map(|at| (&codecs[at], &codecs[..at]))
}

fn decode(codecs: &[Codec], skipped: u32, stored: &[u8], out: &mut [u8]) -> Result<usize> {
    match last_applied(codecs, skipped) {
        None if stored.len() != out.len() => Err(wrong_size(stored.len(), out.len())),
        None => {
            out.copy_from_slice(stored);
            Ok(stored.len())
        }
        Some((Codec::Fletcher32, rest)) => {
            decode(rest, skipped, checksum::strip_fletcher32(stored)?, out)
        }
        Some((Codec::Crc32c, rest)) => decode(rest, skipped, checksum::strip_crc32c(stored)?, out),
        Some((codec, rest)) if last_applied(rest, skipped).is_none() => codec.decode(stored, out),
        Some((codec, rest)) => {
            let keeps_size =
                |codec| matches!(codec, &Codec::Shuffle { .. } | Codec::Transpose { .. });
            let most = if rest.iter().all(keeps_size) { out.len() } else { max_stored(out.len()) };
            buffers::with(most, |between| {
                let len = codec.decode(stored, between)?;
                decode(rest, skipped, &between[..len], out)
            })
        }
    }
}

fn encode(codecs: &[Codec], plain: &[u8], put: &dyn Fn(&[u8]) -> Result<()>) -> Result<()> {
    let Some((codec, rest)) = codecs.split_first() else { return put(plain) };
    // Each encoder here adds less than an eighth.
    buffers::with(plain.len() + plain.len() / 8 + 4096, |out| {
        let len = codec.encode(plain, out)?;
        encode(rest, &out[..len], put)
    })
}

fn wrong_size(found: usize, expected: usize) -> Error {
    let [found, expected] = [found, expected].map(Grouped);
    Error::invalid(format!("it is damaged: it holds {found} bytes, where {expected} are needed"))
}
