//! The header of one safetensors file, and the index of a sharded set. Both are JSON.
//!
//! As the format demands, the tensors must tile the file exactly. So none overlaps another, and no
//! byte goes unread.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use pinflow::{DType, Layout, Result};
use serde_json::{Map, Value};

use crate::file::{Grouped, Input, excerpt};

const MAX_JSON_LEN: usize = 100_000_000;

pub(super) struct Entry {
    pub name: String,
    pub layout: Layout,
    /// In the file.
    pub offset: usize,
    /// The file's name for a type that has no [`DType`], and so is given as bytes.
    pub opaque_type: Option<String>,
}

/// The file's tensors, in the order in which they lie.
pub(super) fn entries(input: &Input) -> Result<Vec<Entry>> {
    let mut len = [0; 8];
    input.check_holds(0, len.len(), "its header")?;
    input.read_into(0, &mut len)?;
    let len = usize::from_le_bytes(len);
    let mut json = object(input, 8, len, "safetensors header")?;
    json.remove("__metadata__");
    let entries = json.into_iter().map(|(name, value)| entry(input, name, &value, 8 + len));
    let mut entries = entries.collect::<Result<Vec<_>>>()?;
    entries.sort_by_key(|entry| (entry.offset, entry.layout.bytes()));
    let mut end = 8 + len;
    for Entry { name, layout, offset, .. } in &entries {
        let name = excerpt(name);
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

fn entry(input: &Input, name: String, value: &Value, data_start: usize) -> Result<Entry> {
    let wrong = |why: &str| input.invalid(format_args!("has a tensor {} {why}", excerpt(&name)));
    let numbers = |key: &str| -> Option<Vec<usize>> {
        value.get(key)?.as_array()?.iter().map(|number| Some(number.as_u64()? as usize)).collect()
    };
    let mut shape = numbers("shape").ok_or_else(|| wrong("with no valid shape"))?;
    let (start, end) = match numbers("data_offsets").as_deref() {
        Some(&[start, end]) if start <= end => (start, end),
        _ => return Err(wrong("with no valid data_offsets")),
    };
    let type_name = value.get("dtype").and_then(Value::as_str).unwrap_or_default();
    let dtype = dtype(type_name);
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

fn dtype(name: &str) -> Option<DType> {
    Some(match name {
        "BOOL" => DType::Bool,
        "U8" => DType::U8,
        "I8" => DType::I8,
        "U16" => DType::U16,
        "I16" => DType::I16,
        "U32" => DType::U32,
        "I32" => DType::I32,
        "U64" => DType::U64,
        "I64" => DType::I64,
        "F16" => DType::F16,
        "BF16" => DType::BF16,
        "F32" => DType::F32,
        "F64" => DType::F64,
        "C64" => DType::C64,
        "F8_E4M3" => DType::F8E4M3,
        "F8_E5M2" => DType::F8E5M2,
        "F8_E8M0" => DType::F8E8M0,
        _ => return None,
    })
}

fn opaque_bits(name: &str) -> Option<usize> {
    match name {
        "F4" => Some(4),
        "F6_E2M3" | "F6_E3M2" => Some(6),
        "F8_E4M3FNUZ" | "F8_E5M2FNUZ" => Some(8),
        _ => None,
    }
}

/// Whether the file is JSON from its first byte. A shard begins with a length, which has zeros.
pub(super) fn is_index(input: &Input) -> Result<bool> {
    let is_json = crate::format::extension(input.path()) == "json";
    Ok(is_json && input.head(8)?.get(4..) != Some(&[0; 4]))
}

/// Each shard that an index names, with the tensors that it should hold.
pub(super) fn shards(input: &Input) -> Result<BTreeMap<String, Vec<String>>> {
    let Some(Value::Object(map)) = object(input, 0, input.len(), "index")?.remove("weight_map")
    else {
        return Err(input.invalid("is JSON, but not a safetensors index: it has no weight_map"));
    };
    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for (tensor, shard) in map {
        // An index comes with a download, and has no business elsewhere on the disk.
        let is_local = |name: &&str| {
            Path::new(name)
                .components()
                .all(|c| matches!(c, Component::Normal(_) | Component::CurDir))
        };
        let Some(shard) = shard.as_str().filter(is_local) else {
            return Err(input.invalid(format_args!(
                "puts the tensor {} in {}, which is not a file within its folder",
                excerpt(&tensor),
                excerpt(&shard.as_str().map_or_else(|| shard.to_string(), Into::into))
            )));
        };
        shards.entry(shard.trim_start_matches("./").to_owned()).or_default().push(tensor);
    }
    Ok(shards)
}

fn object(input: &Input, offset: usize, len: usize, what: &str) -> Result<Map<String, Value>> {
    if len > MAX_JSON_LEN {
        return Err(input.invalid(format_args!(
            "has no valid {what}: it would take {} bytes, and the limit is 100 MB",
            Grouped(len)
        )));
    }
    let bytes = input.read(offset, len, format_args!("its {what}"))?;
    serde_json::from_slice(&crate::text::to_utf8(&bytes))
        .map_err(|error| input.invalid(format_args!("has no valid {what}: {error}")))
}
