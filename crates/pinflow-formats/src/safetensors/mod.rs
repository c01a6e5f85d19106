//! safetensors files and sharded sets: named tensors, each a plain run of little-endian bytes.

mod checkpoint;
mod header;
mod index;
mod json;
mod load;
mod quantised;
mod set;
mod tensors;

pub(crate) use self::set::Selection;
pub use self::tensors::Tensors;
