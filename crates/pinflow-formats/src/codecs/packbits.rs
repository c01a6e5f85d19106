//! PackBits: runs of equal bytes, and runs of literal ones.

use pinflow::Result;

use super::damaged;

/// No stream decodes to more than so many times its size.
pub(crate) const MAX_RATIO: usize = 64;

pub(crate) fn decode(stored: &[u8], out: &mut [u8]) -> Result<()> {
    unpack(stored, out).ok_or_else(damaged)
}

fn unpack(mut stored: &[u8], mut out: &mut [u8]) -> Option<()> {
    while !out.is_empty() {
        let code = *stored.split_off_first()? as i8;
        if code == i8::MIN {
            continue;
        }
        let run = out.split_off_mut(..out.len().min(usize::from(code.unsigned_abs()) + 1))?;
        match code {
            0.. => run.copy_from_slice(stored.split_off(..run.len())?),
            _ => run.fill(*stored.split_off_first()?),
        }
    }
    Some(())
}
