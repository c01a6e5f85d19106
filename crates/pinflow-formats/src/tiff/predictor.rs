//! The steps from a decompressed strip or tile to samples, which stay in the file's byte order.

use pinflow::{ByteOrder, DType};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Predictor {
    None,
    /// Each sample is stored as its difference from the one a pixel to the left.
    Horizontal,
    /// A row's bytes are grouped by significance, then stored as differences.
    FloatingPoint,
}

impl Predictor {
    pub fn from_tag(number: usize, dtype: DType, bits: usize) -> Result<Self, String> {
        let whole = dtype.is_arithmetic() && bits == dtype.size() * 8;
        match number {
            0 | 1 => Ok(Self::None),
            2 if whole => Ok(Self::Horizontal),
            3 if whole => Ok(Self::FloatingPoint),
            _ => Err(format!("uses predictor {number} on {bits}-bit {dtype}, which is not read")),
        }
    }

    /// Restores rows of `row_bytes`, whose pixels are `samples` elements of `size` bytes.
    pub fn undo(
        self,
        rows: &mut [u8],
        row_bytes: usize,
        samples: usize,
        size: usize,
        order: ByteOrder,
    ) {
        let mut grouped = Vec::new();
        for row in rows.chunks_mut(row_bytes) {
            match (self, size) {
                (Self::None, _) => return,
                (Self::Horizontal, 1) => accumulate::<1>(row, samples, order),
                (Self::Horizontal, 2) => accumulate::<2>(row, samples, order),
                (Self::Horizontal, 4) => accumulate::<4>(row, samples, order),
                (Self::Horizontal, _) => accumulate::<8>(row, samples, order),
                (Self::FloatingPoint, _) => {
                    accumulate::<1>(row, samples, order);
                    (*row).clone_into(&mut grouped);
                    for (rank, group) in grouped.chunks(row_bytes / size).enumerate() {
                        let byte = if order == ByteOrder::Big { rank } else { size - 1 - rank };
                        row.chunks_exact_mut(size)
                            .zip(group)
                            .for_each(|(to, from)| to[byte] = *from);
                    }
                }
            }
        }
    }
}

/// Replaces `N`-byte integers by their running sums, one sum for each of the `samples`.
fn accumulate<const N: usize>(row: &mut [u8], samples: usize, order: ByteOrder) {
    let to_little = |mut bytes: [u8; N]| {
        if order == ByteOrder::Big {
            bytes.reverse();
        }
        bytes
    };
    let values = row.as_chunks_mut::<N>().0;
    for sample in 0..samples {
        let mut sum = 0u64;
        for value in values[sample..].iter_mut().step_by(samples) {
            let mut wide = [0; 8];
            wide[..N].copy_from_slice(&to_little(*value));
            sum = sum.wrapping_add(u64::from_le_bytes(wide));
            *value = to_little(std::array::from_fn(|byte| (sum >> (8 * byte)) as u8));
        }
    }
}

/// Widens a row of samples of under 16 `bits`, packed from the high bit, to one or two bytes each.
pub(super) fn unpack(packed: &[u8], bits: usize, out: &mut [u8], order: ByteOrder) {
    for (index, sample) in out.chunks_mut(bits.div_ceil(8)).enumerate() {
        let byte = index * bits / 8;
        let skipped = index * bits % 8;
        let window =
            u32::from_be_bytes(std::array::from_fn(|i| *packed.get(byte + i).unwrap_or(&0)));
        let value = (window << skipped >> (32 - bits)) as u16;
        match (sample, order) {
            ([only], _) => *only = value as u8,
            (pair, ByteOrder::Little) => pair.copy_from_slice(&value.to_le_bytes()),
            (pair, ByteOrder::Big) => pair.copy_from_slice(&value.to_be_bytes()),
        }
    }
}
