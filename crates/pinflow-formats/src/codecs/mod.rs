//! Decoders for one compressed chunk whose decoded size is known. They know nothing of any format.
//!
//! Each fills its output or fails. A chunk may hold up to `padding` bytes more, since writers pad
//! the last one. Decoders with a checksum go on to it, and the others stop.

pub(crate) mod deflate;
pub(crate) mod jpeg;
pub(crate) mod lzma;
pub(crate) mod lzw;
pub(crate) mod packbits;
pub(crate) mod zstd;

use std::io::{self, Read};

use pinflow::{Error, Result};

fn damaged() -> Error {
    Error::invalid("it has damaged compressed data")
}

/// Fills `out` from a decoder, which must then end within `padding` bytes.
fn read_to_end(mut decoder: impl Read, out: &mut [u8], padding: usize) -> Result<()> {
    let rest = decoder
        .read_exact(out)
        .and_then(|()| io::copy(&mut decoder.take(padding as u64 + 1), &mut io::sink()));
    match rest {
        Ok(rest) if rest <= padding as u64 => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::OutOfMemory => Err(error.into()),
        _ => Err(damaged()),
    }
}
