//! From the codecs that an array's metadata lists to a chain that decodes its chunks.

use pinflow::{ByteOrder, DType, Layout, Result};
use serde_json::Value;

use super::node::{name_of, sizes};
use crate::codecs::{Chain, Codec, blosc};
use crate::file::Input;
use crate::message::excerpt;
use crate::npy;

/// More than any writer applies. Each takes a buffer while a chunk is decoded.
const MAX_CODECS: usize = 8;

pub(super) struct Coding {
    pub chain: Chain,
    pub order: ByteOrder,
}

/// The coding of version 2, whose metadata is `document`, for chunks of the layout `chunk`.
pub(super) fn of_v2(
    input: &Input,
    document: &Value,
    chunk: &Layout,
    order: ByteOrder,
) -> Result<Coding> {
    let mut list = List::new(input, chunk, order);
    match document["order"].as_str() {
        Some(order @ ("C" | "F")) => list.transpose(&order.into())?,
        _ => return Err(input.invalid("has no valid order")),
    }
    let filters = match &document["filters"] {
        Value::Null => &[][..],
        filters => filters.as_array().ok_or_else(|| input.invalid("has no valid filters"))?,
    };
    for codec in
        filters.iter().chain(Some(&document["compressor"]).filter(|codec| !codec.is_null()))
    {
        list.add(codec["id"].as_str().unwrap_or_default(), codec)?;
    }
    Ok(list.finish())
}

/// The coding of version 3 that the list `codecs` gives.
pub(super) fn of_v3(input: &Input, codecs: &Value, chunk: &Layout) -> Result<Coding> {
    let codecs = codecs.as_array().ok_or_else(|| input.invalid("has no valid codecs"))?;
    let to_bytes = codecs.iter().find(|codec| matches!(name_of(codec), "bytes" | "endian"));
    let order = match to_bytes.and_then(|codec| codec["configuration"]["endian"].as_str()) {
        Some("big") => ByteOrder::Big,
        Some("little") | None => ByteOrder::Little,
        Some(_) => return Err(input.invalid("has no valid endian")),
    };
    let mut list = List::new(input, chunk, order);
    for codec in codecs {
        match name_of(codec) {
            "bytes" | "endian" => {}
            "transpose" => list.transpose(&codec["configuration"]["order"])?,
            "sharding_indexed" => return Err(list.refuse("shards within shards or other codecs")),
            // numcodecs would follow the order of a transposed chunk's memory, not of its axes.
            "numcodecs.delta" if !list.codecs.is_empty() => {
                return Err(list.refuse("the codec \"delta\" after another"));
            }
            name => list.add(name.trim_start_matches("numcodecs."), &codec["configuration"])?,
        }
    }
    to_bytes.map(|_| list.finish()).ok_or_else(|| input.invalid("lacks the codec \"bytes\""))
}

struct List<'a> {
    input: &'a Input,
    dtype: DType,
    order: ByteOrder,
    /// A chunk's shape after the codecs so far.
    shape: Vec<usize>,
    codecs: Vec<Codec>,
}

impl<'a> List<'a> {
    fn new(input: &'a Input, chunk: &Layout, order: ByteOrder) -> Self {
        Self { input, dtype: chunk.dtype(), order, shape: chunk.shape().into(), codecs: Vec::new() }
    }

    fn transpose(&mut self, order: &Value) -> Result<()> {
        let axes = 0..self.shape.len();
        let order = match order.as_str() {
            Some("C") => Some(axes.clone().collect()),
            Some("F") => Some(axes.clone().rev().collect()),
            _ => sizes(order),
        };
        let is_permutation = |order: &Vec<usize>| {
            order.len() == axes.len() && axes.clone().all(|axis| order.contains(&axis))
        };
        let order = order.filter(is_permutation);
        let order = order.ok_or_else(|| self.input.invalid("has no valid order of axes"))?;
        let transposed = order.iter().map(|&axis| self.shape[axis]).collect();
        let shape = std::mem::replace(&mut self.shape, transposed);
        if order.iter().filter(|&&axis| shape[axis] > 1).is_sorted() {
            return Ok(());
        }
        self.push(Codec::Transpose { shape, order, size: self.dtype.size() })
    }

    /// Adds the codec that numcodecs, or version 3, calls `name`.
    fn add(&mut self, name: &str, settings: &Value) -> Result<()> {
        let size = self.dtype.size();
        let is_own_type = |key: &str| {
            let named = settings[key].as_str().map(npy::header::element);
            named.is_none_or(|named| named == Ok((self.dtype, self.order)))
        };
        let keeps_type = is_own_type("dtype") && is_own_type("astype");
        let is_integer =
            self.dtype.is_arithmetic() && !self.dtype.is_float() && self.dtype != DType::Bool;
        let codec = match name {
            "zlib" => Codec::Zlib { level: 0 },
            "gzip" => Codec::Gzip { level: 0 },
            "zstd" => Codec::Zstd { level: 0 },
            "blosc" => Codec::Blosc(blosc::Options { size, shuffle: blosc::Shuffle::None }),
            "lz4" => Codec::Lz4Sized,
            "lzma" if settings["format"].as_u64().unwrap_or(1) == 1 => Codec::Lzma,
            "crc32c" if settings["location"] != "start" => Codec::Crc32c,
            "fletcher32" => Codec::Fletcher32,
            "shuffle" => match settings["elementsize"].as_u64().unwrap_or(4) as usize {
                ..=1 => return Ok(()),
                size => Codec::Shuffle { size },
            },
            "delta" if keeps_type && is_integer => Codec::Delta { size, order: self.order },
            // These round values when they are written, and do nothing when they are read.
            "bitround" | "quantize" if keeps_type => return Ok(()),
            "lzma" | "crc32c" | "delta" | "quantize" => {
                return Err(self.refuse(&format!(
                    "the codec {name:?} with {}",
                    excerpt(&settings.to_string())
                )));
            }
            _ => return Err(self.refuse(&format!("the codec {}", excerpt(name)))),
        };
        self.push(codec)
    }

    fn push(&mut self, codec: Codec) -> Result<()> {
        if self.codecs.len() == MAX_CODECS {
            return Err(self.refuse(&format!("over {MAX_CODECS} codecs")));
        }
        self.codecs.push(codec);
        Ok(())
    }

    fn refuse(&self, feature: &str) -> pinflow::Error {
        unsupported(self.input, feature)
    }

    fn finish(self) -> Coding {
        Coding { chain: Chain::new(self.codecs), order: self.order }
    }
}

pub(super) fn unsupported(input: &Input, feature: &str) -> pinflow::Error {
    input.unsupported(format_args!(
        "uses {feature}, which pinflow does not read. In Python, pass it zarr.open_array(path)"
    ))
}
