//! Deflate in a zlib wrapper.

use flate2::{Decompress, FlushDecompress, Status};
use pinflow::Result;

use super::damaged;

/// No stream decodes to more than so many times its size.
pub(crate) const MAX_RATIO: usize = 1032;

pub(crate) fn decode(stored: &[u8], out: &mut [u8], padding: usize) -> Result<()> {
    let mut decoder = Decompress::new(true);
    let len = out.len() as u64;
    let mut status = decoder.decompress(stored, out, FlushDecompress::None).ok();
    while status == Some(Status::Ok) && (len..=len + padding as u64).contains(&decoder.total_out())
    {
        let rest = &stored[decoder.total_in() as usize..];
        status = decoder.decompress(rest, &mut [0; 4096], FlushDecompress::None).ok();
    }
    (status == Some(Status::StreamEnd) && decoder.total_out() >= len)
        .then_some(())
        .ok_or_else(damaged)
}
