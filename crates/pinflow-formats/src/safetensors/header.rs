//! The header of a safetensors file, which is JSON.
//!
//! As the format demands, the tensors must tile the file exactly. So none overlaps another, and no
//! byte goes unread.

use pinflow::{DType, Layout, Result};
use serde_json::{Value, json};

use super::json;
use crate::file::Input;
use crate::message::{Grouped, cannot_hold, excerpt};

/// The length limit for a tensor's name, and for the JSON that describes it.
const MAX_ENTRY_LEN: usize = 64 << 10;
/// An upper bound on the memory that it takes to open a tensor and list it, besides its name.
const BYTES_PER_TENSOR: usize = 3072;
const METADATA: &str = "__metadata__";
const TYPES: [(&str, DType); 17] = [
    ("BOOL", DType::Bool),
    ("U8", DType::U8),
    ("I8", DType::I8),
    ("U16", DType::U16),
    ("I16", DType::I16),
    ("U32", DType::U32),
    ("I32", DType::I32),
    ("U64", DType::U64),
    ("I64", DType::I64),
    ("F16", DType::F16),
    ("BF16", DType::BF16),
    ("F32", DType::F32),
    ("F64", DType::F64),
    ("C64", DType::C64),
    ("F8_E4M3", DType::F8E4M3),
    ("F8_E5M2", DType::F8E5M2),
    ("F8_E8M0", DType::F8E8M0),
];

pub(crate) struct Entry {
    pub name: String,
    pub layout: Layout,
    /// In the file.
    pub offset: usize,
    /// The file's name for a type that has no [`DType`], and so is given as bytes.
    pub opaque_type: Option<String>,
}

/// The file's tensors, in the order in which they lie.
pub(crate) fn entries(input: &Input) -> Result<Vec<Entry>> {
    let mut len = [0; 8];
    input.check_holds(0, len.len(), "its header")?;
    input.read_into(0, &mut len)?;
    let len = usize::from_le_bytes(len);
    let mut entries = Vec::new();
    json::read(input, 8, len, "safetensors header", |header| {
        header.check_room(BYTES_PER_TENSOR)?;
        header.for_each(|name, text| {
            if name != METADATA {
                entries.push(entry(input, name, text, 8 + len)?);
            }
            Ok(())
        })
    })?;
    entries.sort_by_key(|entry| (entry.offset, entry.layout.bytes()));
    let mut end = 8 + len;
    for Entry { name, layout, offset, .. } in &entries {
        let name = std::fmt::from_fn(|f| f.write_str(&excerpt(name)));
        input.check_holds(*offset, layout.bytes(), format_args!("its tensor {name} ({layout})"))?;
        if *offset != end {
            let why = "overlaps the one before, or leaves a gap";
            return Err(input.invalid(format_args!("is damaged: its tensor {name} {why}")));
        }
        end += layout.bytes();
    }
    match input.len() - end {
        0 => Ok(entries),
        surplus => Err(input.invalid(format_args!(
            "is damaged: its last {} bytes belong to no tensor",
            Grouped(surplus)
        ))),
    }
}

fn entry(input: &Input, name: String, text: &str, data_start: usize) -> Result<Entry> {
    let wrong = |why: &str| input.invalid(format_args!("has a tensor {} {why}", excerpt(&name)));
    let value = (name.len().max(text.len()) <= MAX_ENTRY_LEN)
        .then(|| serde_json::from_str::<Value>(text).ok());
    let value = value
        .flatten()
        .ok_or_else(|| wrong("whose name or description is over 64 KiB, or too deep"))?;
    let numbers = |key: &str| -> Option<Vec<usize>> {
        value.get(key)?.as_array()?.iter().map(|number| Some(number.as_u64()? as usize)).collect()
    };
    let mut shape = numbers("shape").ok_or_else(|| wrong("with no valid shape"))?;
    let (start, end) = match numbers("data_offsets").as_deref() {
        Some(&[start, end]) if start <= end => (start, end),
        _ => return Err(wrong("with no valid data_offsets")),
    };
    let type_name = value.get("dtype").and_then(Value::as_str).unwrap_or_default();
    let dtype = TYPES.iter().find(|(name, _)| *name == type_name).map(|&(_, dtype)| dtype);
    if dtype.is_none() {
        let bits = opaque_bits(type_name)
            .ok_or_else(|| wrong(&format!("of the unknown type {}", excerpt(type_name))))?;
        let count = input.layout(DType::U64, &shape)?.len();
        match shape.last_mut() {
            Some(last) if *last * bits % 8 == 0 => *last = *last * bits / 8,
            _ => shape = vec![(count * bits).div_ceil(8)],
        }
    }
    let layout = input.layout(dtype.unwrap_or(DType::U8), &shape)?;
    if layout.bytes() != end - start {
        return Err(wrong(&format!("of {layout}, but gives it {} bytes", Grouped(end - start))));
    }
    let opaque_type = dtype.is_none().then(|| type_name.into());
    Ok(Entry { name, layout, offset: data_start.saturating_add(start), opaque_type })
}

/// The header of a file with one tensor. An error says why safetensors will not do.
pub(crate) fn write(name: &str, layout: &Layout) -> Result<Vec<u8>, String> {
    let found = TYPES.iter().find(|(_, dtype)| *dtype == layout.dtype());
    let (dtype, _) = found.ok_or_else(|| cannot_hold("safetensors", layout.dtype()))?;
    if name == METADATA {
        return Err(format!("{METADATA} cannot be a tensor's name"));
    }
    let tensor =
        json!({ "dtype": dtype, "shape": layout.shape(), "data_offsets": [0, layout.bytes()] });
    let mut text = json!({ name: tensor }).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok([&text.len().to_le_bytes()[..], &text].concat())
}

fn opaque_bits(name: &str) -> Option<usize> {
    match name {
        "F4" => Some(4),
        "F6_E2M3" | "F6_E3M2" => Some(6),
        "F8_E4M3FNUZ" | "F8_E5M2FNUZ" => Some(8),
        _ => None,
    }
}
