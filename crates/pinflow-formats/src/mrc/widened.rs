//! The MRC modes that no element type matches, each read as the narrowest type that holds it.

use pinflow::{ByteOrder, Result};

use crate::file::Input;
use crate::payload::{Payload, split};

/// The bytes of output that are made from one read.
const PIECE: usize = 256 << 10;

#[derive(Clone, Copy)]
pub(super) enum Packing {
    /// Two values a byte, the first in the low half. Each row begins on a byte. They become `u8`.
    Nibbles,
    /// Pairs of `i16`, which become pairs of `f32`.
    ComplexIntegers(ByteOrder),
}

impl Packing {
    pub fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::Nibbles => columns.div_ceil(2),
            Self::ComplexIntegers(_) => columns * 4,
        }
    }
}

/// Gives little-endian elements.
pub(super) struct Widened {
    pub input: Input,
    pub offset: usize,
    pub columns: usize,
    pub packing: Packing,
}

impl Payload for Widened {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        split(PIECE, offset, out).try_for_each(|(piece, within, out)| match self.packing {
            Packing::Nibbles => self.read_nibbles(piece * PIECE + within, out),
            Packing::ComplexIntegers(order) => {
                self.read_complex(piece * PIECE + within, out, order)
            }
        })
    }
}

impl Widened {
    fn read_nibbles(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let row_bytes = self.packing.row_bytes(self.columns);
        let byte = |element| element / self.columns * row_bytes + element % self.columns / 2;
        let start = byte(first);
        let len = byte(first + out.len() - 1) + 1 - start;
        let stored = self.input.read(self.offset + start, len, "its data")?;
        for (row, column, out) in split(self.columns, first, out) {
            let stored = &stored[row * row_bytes + column / 2 - start..];
            for (nibble, value) in (column % 2..).zip(out) {
                *value = stored[nibble / 2] >> (nibble % 2 * 4) & 15;
            }
        }
        Ok(())
    }

    fn read_complex(&self, offset: usize, out: &mut [u8], order: ByteOrder) -> Result<()> {
        let stored = self.input.read(self.offset + offset / 2, out.len() / 2, "its data")?;
        for (&part, out) in stored.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
            let part = match order {
                ByteOrder::Little => i16::from_le_bytes(part),
                ByteOrder::Big => i16::from_be_bytes(part),
            };
            *out = f32::from(part).to_le_bytes();
        }
        Ok(())
    }
}
