//! LZW as TIFF has it. Writers may omit the end code.

use pinflow::Result;
use weezl::BitOrder;
use weezl::decode::Configuration;

use super::damaged;

/// No stream decodes to more than so many times its size.
pub(crate) const MAX_RATIO: usize = 4096;

pub(crate) fn decode(mut stored: &[u8], mut out: &mut [u8]) -> Result<()> {
    let configuration = match stored {
        // Before TIFF 6, codes were packed from the low bit. The first is always "clear".
        [0, second, ..] if second & 1 == 1 => Configuration::new(BitOrder::Lsb, 8),
        _ => Configuration::with_tiff_size_switch(BitOrder::Msb, 8),
    };
    let mut decoder = configuration.with_yield_on_full_buffer(true).build();
    while !out.is_empty() {
        let step = decoder.decode_bytes(stored, out);
        stored = &stored[step.consumed_in..];
        out = &mut out[step.consumed_out..];
        if !out.is_empty() && !matches!(step.status, Ok(weezl::LzwStatus::Ok)) {
            return Err(damaged());
        }
    }
    Ok(())
}
