//! What an array's document says, in either version.

use pinflow::{ByteOrder, DType, Layout, Result};
use serde_json::Value;

use super::coding::{self, Coding, unsupported};
use super::fill;
use super::keys::Keys;
use super::node::{Node, Version, name_of, sizes};
use crate::chunked::Grid;
use crate::codecs::Codec;
use crate::file::Input;
use crate::message::excerpt;
use crate::npy;

/// What a version 3 array may have. Anything else changes how it is read, unless it says otherwise.
const V3_FIELDS: [&str; 11] = [
    "zarr_format",
    "node_type",
    "shape",
    "data_type",
    "chunk_grid",
    "chunk_key_encoding",
    "fill_value",
    "codecs",
    "attributes",
    "dimension_names",
    "storage_transformers",
];
/// A shard's index has 16 bytes for each.
const MAX_CHUNKS_PER_SHARD: usize = 1 << 24;

pub(super) struct Metadata {
    /// The grid of the chunks that are coded one by one. With sharding, these are the inner chunks.
    pub grid: Grid,
    pub coding: Coding,
    pub fill: Vec<u8>,
    pub keys: Keys,
    pub sharding: Option<Sharding>,
}

/// Files that each hold a box of chunks, and an index of their offsets and sizes.
pub(super) struct Sharding {
    /// The chunks of a shard along each axis.
    pub cells: Vec<usize>,
    pub index: Coding,
    /// The bytes of the index as it is stored.
    pub index_len: usize,
    pub index_is_first: bool,
}

impl Metadata {
    pub fn of(node: &Node) -> Result<Self> {
        let Node { input, document, .. } = node;
        let mut metadata = match node.version {
            Version::Two => Self::of_v2(input, document)?,
            Version::Three => Self::of_v3(input, document)?,
        };
        let first = vec![0; metadata.grid.chunk().len()];
        match metadata.keys.other_in(&node.folder, first.len()) {
            None => {}
            // Writers nested their chunks for years before the metadata could say so.
            Some(nested @ Keys { has_prefix: false, .. })
                if node.version == Version::Two && document["dimension_separator"].is_null() =>
            {
                metadata.keys = nested;
            }
            Some(other) => {
                let [said, found] = [metadata.keys, other].map(|keys| keys.of(&first));
                let why = format_args!(
                    "says that chunks have names like {said}, but they are like {found}"
                );
                return Err(input.invalid(why));
            }
        }
        Ok(metadata)
    }

    fn of_v2(input: &Input, document: &Value) -> Result<Self> {
        let (dtype, order) = match document["dtype"].as_str() {
            Some("bfloat16") => (DType::BF16, ByteOrder::Little),
            Some(name) => npy::header::element(name).map_err(|why| input.unsupported(why))?,
            None if document["dtype"].is_array() => {
                return Err(unsupported(input, "a structured type"));
            }
            None => return Err(input.invalid("has no valid dtype")),
        };
        let layout = input.layout(dtype, &field(input, document, "shape")?)?;
        let (grid, chunk) = grid(input, &layout, &field(input, document, "chunks")?)?;
        let coding = coding::of_v2(input, document, &chunk, order)?;
        let keys = with_separator(input, Keys::V2, &document["dimension_separator"])?;
        Ok(Self { grid, coding, fill: fill(input, document, dtype, order)?, keys, sharding: None })
    }

    fn of_v3(input: &Input, document: &Value) -> Result<Self> {
        let refuse =
            |what: &str, name: &str| unsupported(input, &format!("the {what} {}", excerpt(name)));
        for (key, value) in document.as_object().into_iter().flatten() {
            if !V3_FIELDS.contains(&&**key) && value["must_understand"] != false {
                return Err(refuse("extension", key));
            }
        }
        if let Some(transformer) = document["storage_transformers"].get(0) {
            return Err(refuse("storage transformer", name_of(transformer)));
        }
        let name = name_of(&document["data_type"]);
        let dtype = DType::ALL.iter().copied().find(|dtype| dtype.name() == name);
        let dtype = dtype.ok_or_else(|| refuse("data type", name))?;
        let layout = input.layout(dtype, &field(input, document, "shape")?)?;
        let mut chunk = match name_of(&document["chunk_grid"]) {
            "regular" => field(input, &document["chunk_grid"]["configuration"], "chunk_shape")?,
            other => return Err(refuse("chunk grid", other)),
        };
        let encoding = &document["chunk_key_encoding"];
        let keys = match name_of(encoding) {
            "default" => Keys::V3,
            "v2" => Keys::V2,
            other => return Err(refuse("chunk key encoding", other)),
        };
        let keys = with_separator(input, keys, &encoding["configuration"]["separator"])?;

        let mut codecs = &document["codecs"];
        let mut sharding = None;
        if let Some([only]) = codecs.as_array().map(Vec::as_slice)
            && name_of(only) == "sharding_indexed"
        {
            let settings = &only["configuration"];
            let shard = std::mem::replace(&mut chunk, field(input, settings, "chunk_shape")?);
            sharding = Some(Sharding::new(input, settings, &shard, &chunk)?);
            codecs = &settings["codecs"];
        }
        let (grid, chunk) = grid(input, &layout, &chunk)?;
        let coding = coding::of_v3(input, codecs, &chunk)?;
        Ok(Self { grid, fill: fill(input, document, dtype, coding.order)?, coding, keys, sharding })
    }
}

impl Sharding {
    fn new(input: &Input, settings: &Value, shard: &[usize], chunk: &[usize]) -> Result<Self> {
        let divides = |(&shard, &chunk): (&usize, &usize)| shard > 0 && shard.is_multiple_of(chunk);
        if shard.len() != chunk.len() || !shard.iter().zip(chunk).all(divides) {
            return Err(input.invalid(format_args!(
                "has shards of {shard:?}, which chunks of {chunk:?} do not fill"
            )));
        }
        let cells = Vec::from_iter(shard.iter().zip(chunk).map(|(shard, chunk)| shard / chunk));
        let entries = input.layout(DType::U64, &[&cells[..], &[2]].concat())?;
        if entries.len() / 2 > MAX_CHUNKS_PER_SHARD {
            return Err(unsupported(input, "shards of over 16,777,216 chunks"));
        }
        let index = coding::of_v3(input, &settings["index_codecs"], &entries)?;
        let mut index_len = entries.bytes();
        for codec in index.chain.codecs() {
            match codec {
                Codec::Crc32c => index_len += 4,
                Codec::Transpose { .. } => {}
                other => {
                    return Err(unsupported(input, &format!("{other} for the index of a shard")));
                }
            }
        }
        Ok(Self { cells, index, index_len, index_is_first: settings["index_location"] == "start" })
    }
}

fn field(input: &Input, object: &Value, key: &str) -> Result<Vec<usize>> {
    sizes(&object[key]).ok_or_else(|| input.invalid(format_args!("has no valid {key}")))
}

/// The grid, and the layout of a chunk.
fn grid(input: &Input, layout: &Layout, chunk: &[usize]) -> Result<(Grid, Layout)> {
    // An empty array may have empty chunks.
    let chunk = Vec::from_iter(chunk.iter().map(|&len| len.max(layout.is_empty().into())));
    let grid = Grid::new(layout, &chunk).map_err(|error| error.context(input.path().display()))?;
    Ok((grid, input.layout(layout.dtype(), &chunk)?))
}

fn with_separator(input: &Input, keys: Keys, separator: &Value) -> Result<Keys> {
    match separator.as_str() {
        None => Ok(keys),
        Some(".") => Ok(Keys { separator: '.', ..keys }),
        Some("/") => Ok(Keys { separator: '/', ..keys }),
        Some(other) => Err(input.invalid(format_args!("has the separator {}", excerpt(other)))),
    }
}

fn fill(input: &Input, document: &Value, dtype: DType, order: ByteOrder) -> Result<Vec<u8>> {
    let value = &document["fill_value"];
    fill::element(value, dtype, order).ok_or_else(|| {
        let value = excerpt(&value.to_string());
        input.unsupported(format_args!("has the fill_value {value}, which is no {dtype}"))
    })
}
