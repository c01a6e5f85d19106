//! One Zstandard frame.

use pinflow::Result;
use ruzstd::decoding::StreamingDecoder;

use super::{damaged, read_to_end};
use crate::memory::check_room;

/// No frame decodes to more than so many times its size.
pub(crate) const MAX_RATIO: usize = 32768;
/// The decoder refuses frames with a larger window.
const MAX_WINDOW: usize = 128 << 20;
/// The decoder's buffers for a smaller chunk are too small to matter.
const LARGE: usize = 8 << 20;

pub(crate) fn decode(stored: &[u8], out: &mut [u8], padding: usize) -> Result<()> {
    if out.len() > LARGE {
        check_room(2 * out.len().min(MAX_WINDOW))?;
    }
    let mut stream = StreamingDecoder::new(stored).map_err(|_| damaged())?;
    // The decoder holds all that one call asks for.
    let (most, last) = out.split_at_mut(out.len() - out.len() % LARGE);
    for piece in most.chunks_mut(LARGE) {
        std::io::Read::read_exact(&mut stream, piece).map_err(|_| damaged())?;
    }
    read_to_end(&mut stream, last, padding)?;
    let frame = stream.into_frame_decoder();
    let agrees = |stored| frame.get_calculated_checksum() == Some(stored);
    frame.get_checksum_from_data().is_none_or(agrees).then_some(()).ok_or_else(damaged)
}
