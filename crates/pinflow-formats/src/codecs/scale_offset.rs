//! HDF5's scale-offset filter: each element's distance from the chunk's least, in as few bits as do.
//!
//! Floats are first rounded to so many decimal places. A distance of all ones may be the fill value.

use pinflow::{ByteOrder, DType, Encoding, Result};

use super::{damaged, room, take, take_little};

const HEADER: usize = 21;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Options {
    encoding: Encoding,
    /// The elements of a chunk.
    len: usize,
    /// For floats, the decimal places. For integers, the bits, or zero for as many as are needed.
    factor: i32,
    fill: Option<u64>,
}

impl Options {
    /// From the filter's parameters, unless those ask for what is not read.
    pub fn new(values: &[usize], encoding: Encoding, len: usize) -> Option<Self> {
        const DECIMAL: usize = 0;
        const INTEGER: usize = 2;
        let &[method, factor, _, _, size, _, _, has_fill, low, high] = values.first_chunk()?;
        let is_known = match encoding.dtype() {
            DType::F32 | DType::F64 => method == DECIMAL,
            other => method == INTEGER && !other.is_float() && other.is_arithmetic(),
        };
        let fill = (has_fill == 1).then_some((high << 32 | low) as u64);
        let options = Self { encoding, len, factor: factor as i32, fill };
        (is_known && size == encoding.dtype().size()).then_some(options)
    }
}

pub(super) fn decode(options: Options, mut stored: &[u8], out: &mut [u8]) -> Result<usize> {
    let Options { encoding, len, factor, fill } = options;
    let dtype = encoding.dtype();
    let size = dtype.size();
    let out = room(out, len * size)?;
    if !dtype.is_float() && factor as usize == 8 * size {
        out.copy_from_slice(take(&mut stored, out.len())?);
        return Ok(out.len());
    }
    let mut header = take(&mut stored, HEADER)?;
    let bits = take_little(&mut header)?;
    let least = u64::from_le_bytes(*header[1..].first_chunk().ok_or_else(damaged)?);
    if bits > 8 * size || stored.len() < (bits * len).div_ceil(8) {
        return Err(damaged());
    }
    let scales = (10f32.powf(factor as f32), 10f64.powf(factor.into()));
    let value = |distance: u64| match (fill, dtype) {
        (Some(fill), _) if distance + 1 == 1 << bits => fill,
        (_, DType::F32) => {
            (distance as f32 / scales.0 + f32::from_bits(least as u32)).to_bits().into()
        }
        (_, DType::F64) => (distance as f64 / scales.1 + f64::from_bits(least)).to_bits(),
        _ => distance.wrapping_add(least),
    };
    for (at, element) in out.chunks_exact_mut(size).enumerate() {
        if bits == 8 * size {
            element.copy_from_slice(&stored[at * size..][..size]);
        } else {
            let end = (at + 1) * bits;
            let bytes = &stored[at * bits / 8..end.div_ceil(8)];
            let window = bytes.iter().fold(0, |window, &byte| window << 8 | u128::from(byte));
            let distance = (window >> (end.wrapping_neg() % 8)) as u64 & ((1 << bits) - 1);
            element.copy_from_slice(&value(distance).to_le_bytes()[..size]);
        }
        if encoding.byte_order() == ByteOrder::Big {
            element.reverse();
        }
    }
    Ok(out.len())
}
