//! The element that missing chunks are made of.

use pinflow::{ByteOrder, DType};
use serde_json::Value;

/// The bytes of `value` as an element of `dtype`, if it is one. No value means zero.
pub(super) fn element(value: &Value, dtype: DType, order: ByteOrder) -> Option<Vec<u8>> {
    let half = match dtype {
        DType::C64 => DType::F32,
        DType::C128 => DType::F64,
        _ => {
            let mut bytes = little_endian(value, dtype)?;
            if order == ByteOrder::Big {
                bytes.reverse();
            }
            return Some(bytes);
        }
    };
    let parts = match value.as_array().map(Vec::as_slice) {
        Some([real, imaginary]) => [real, imaginary],
        _ => [value, &Value::Null],
    };
    Some([element(parts[0], half, order)?, element(parts[1], half, order)?].concat())
}

fn little_endian(value: &Value, dtype: DType) -> Option<Vec<u8>> {
    let text = match value {
        Value::Null => return Some(vec![0; dtype.size()]),
        Value::Bool(flag) => u8::from(*flag).to_string(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => text.trim_start_matches('\0').to_owned(),
        _ => return None,
    };
    let bits = 8 * dtype.size() as u32;
    let within = |number: i128, least: i128| {
        let fits = (least..least + (1 << bits)).contains(&number);
        fits.then(|| number.to_le_bytes()[..dtype.size()].to_vec())
    };
    if let Some(digits) = text.strip_prefix("0x") {
        return within(i128::from_str_radix(digits, 16).ok()?, 0);
    }
    let real: f64 = text.parse().ok()?;
    let whole = || text.parse().ok().or((real.fract() == 0.0).then_some(real as i128));
    match dtype {
        DType::Bool => Some(vec![u8::from(real != 0.0)]),
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => within(whole()?, 0),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => within(whole()?, -1 << (bits - 1)),
        _ if !dtype.is_arithmetic() => within(whole().filter(|&number| number == 0)?, 0),
        _ => {
            let mut bytes = vec![0; dtype.size()];
            pinflow::read_bytes_into(&[real], 0, &mut bytes, dtype).ok()?;
            if ByteOrder::NATIVE == ByteOrder::Big {
                bytes.reverse();
            }
            Some(bytes)
        }
    }
}
