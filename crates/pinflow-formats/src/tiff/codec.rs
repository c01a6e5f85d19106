//! The steps that turn a stored strip or tile into samples, which stay in the file's byte order.
//!
//! Decoders may have more than the output holds, since writers pad the last strip. Those with a
//! checksum go on to it. The others stop, since writers also omit LZW's end code.

use std::io::{self, Read};

use flate2::{Decompress, FlushDecompress, Status};
use pinflow::{ByteOrder, DType};
use weezl::BitOrder;
use weezl::decode::Configuration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Compression {
    None,
    Lzw,
    Deflate,
    PackBits,
    Zstd,
}

impl Compression {
    pub fn from_tag(number: usize) -> Result<Self, String> {
        let name = match number {
            1 => return Ok(Self::None),
            5 => return Ok(Self::Lzw),
            8 | 32946 => return Ok(Self::Deflate),
            32773 => return Ok(Self::PackBits),
            50000 | 34926 => return Ok(Self::Zstd),
            2..=4 => "CCITT fax",
            6 | 7 => "JPEG",
            33003..=33005 | 34712 => "JPEG 2000",
            34887 => "LERC",
            34925 => "LZMA",
            50001 => "WebP",
            50002 | 52546 => "JPEG XL",
            65000..=65002 => "EER",
            _ => &format!("method {number}"),
        };
        Err(format!(
            "is compressed with {name}: save it plain, or with LZW, deflate, PackBits or zstd"
        ))
    }

    /// No data of this kind decodes to more than so many times its size.
    pub fn max_ratio(self) -> usize {
        match self {
            Self::None => 1,
            Self::PackBits => 64,
            Self::Deflate => 1032,
            Self::Lzw => 4096,
            Self::Zstd => 32768,
        }
    }

    /// Fills `out`, unless `stored` is damaged or too short. Up to `padding` bytes may follow.
    pub fn decode(self, stored: &[u8], out: &mut [u8], padding: usize) -> Option<()> {
        match self {
            Self::None => stored.get(..out.len()).map(|stored| out.copy_from_slice(stored)),
            Self::Lzw => lzw(stored, out),
            Self::PackBits => pack_bits(stored, out),
            Self::Deflate => deflate(stored, out, padding),
            Self::Zstd => zstd(stored, out, padding),
        }
    }
}

fn deflate(stored: &[u8], out: &mut [u8], padding: usize) -> Option<()> {
    let (mut decoder, len) = (Decompress::new(true), out.len() as u64);
    let mut status = decoder.decompress(stored, out, FlushDecompress::None).ok()?;
    while status == Status::Ok && (len..=len + padding as u64).contains(&decoder.total_out()) {
        let rest = &stored[decoder.total_in() as usize..];
        status = decoder.decompress(rest, &mut [0; 4096], FlushDecompress::None).ok()?;
    }
    (status == Status::StreamEnd && decoder.total_out() >= len).then_some(())
}

fn zstd(stored: &[u8], out: &mut [u8], padding: usize) -> Option<()> {
    let mut stream = ruzstd::decoding::StreamingDecoder::new(stored).ok()?;
    stream.read_exact(out).ok()?;
    let more = io::copy(&mut stream.by_ref().take(padding as u64 + 1), &mut io::sink()).ok()?;
    let frame = stream.into_frame_decoder();
    let agrees = |stored| frame.get_calculated_checksum() == Some(stored);
    (more <= padding as u64 && frame.get_checksum_from_data().is_none_or(agrees)).then_some(())
}

fn lzw(mut stored: &[u8], mut out: &mut [u8]) -> Option<()> {
    let configuration = match stored {
        // Before TIFF 6, codes were packed from the low bit. The first is always "clear".
        [0, second, ..] if second & 1 == 1 => Configuration::new(BitOrder::Lsb, 8),
        _ => Configuration::with_tiff_size_switch(BitOrder::Msb, 8),
    };
    let mut decoder = configuration.with_yield_on_full_buffer(true).build();
    while !out.is_empty() {
        let step = decoder.decode_bytes(stored, out);
        (stored, out) = (&stored[step.consumed_in..], &mut out[step.consumed_out..]);
        if !out.is_empty() && !matches!(step.status, Ok(weezl::LzwStatus::Ok)) {
            return None;
        }
    }
    Some(())
}

fn pack_bits(mut stored: &[u8], mut out: &mut [u8]) -> Option<()> {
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
        let whole = dtype.is_convertible() && bits == dtype.size() * 8;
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
        let (byte, skipped) = (index * bits / 8, index * bits % 8);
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
