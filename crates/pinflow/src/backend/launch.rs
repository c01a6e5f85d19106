//! The checks that a GPU driver's launch needs first, because a mistake there is not always an
//! error.

use std::ffi::CString;

use super::{Grid, RawArg};
use crate::{Error, ErrorKind, Result};

/// Threads in a block of a linear grid, unless the kernel allows fewer.
const LINEAR_BLOCK: usize = 256;

/// A grid as whole blocks.
pub(super) struct Shape {
    pub blocks: [usize; 3],
    pub block: [usize; 3],
}

impl Shape {
    /// Divides `grid` for the kernel `name`, whose blocks hold at most `max_block` threads.
    pub fn of(grid: Grid, name: &str, max_block: usize) -> Result<Self> {
        let block = grid.block.unwrap_or([LINEAR_BLOCK.min(max_block), 1, 1]);
        let threads = block.iter().fold(1_usize, |product, &side| product.saturating_mul(side));
        if !(1..=max_block).contains(&threads) {
            return Err(Error::invalid(format!(
                "kernel `{name}` takes blocks of 1 to {max_block} threads on this device, not {block:?}"
            )));
        }
        Ok(Self { blocks: [0, 1, 2].map(|axis| grid.threads[axis].div_ceil(block[axis])), block })
    }
}

pub(super) fn check_count(name: &str, parameters: usize, args: &[RawArg]) -> Result<()> {
    if args.len() == parameters {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "kernel `{name}` takes {parameters} arguments, but was given {}",
        args.len()
    )))
}

/// `text` for a compiler, which would stop at a zero byte and trip over an editor's byte-order
/// mark.
pub(super) fn c_text(what: &str, text: &str) -> Result<CString> {
    CString::new(text.trim_start_matches('\u{feff}').trim_end_matches('\0')).map_err(|error| {
        let at = error.nul_position();
        let message = format!("{what} has a zero byte at offset {at}. Is it UTF-8 text?");
        Error::new(ErrorKind::Compile, message)
    })
}
