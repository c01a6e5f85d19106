//! safetensors files and their indexes: named tensors, each a plain run of little-endian bytes.

pub(crate) mod header;
pub(crate) mod index;
mod json;
