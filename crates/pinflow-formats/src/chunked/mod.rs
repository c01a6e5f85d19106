//! Arrays that are stored as a grid of chunks, under TIFF, HDF5 and Zarr.
//!
//! A format says where each chunk is and how it is coded. This layer cuts reads and writes at the
//! chunks, decodes each chunk once, and bounds the memory that this takes.

mod array;
pub(crate) mod grid;
mod read;
mod records;
mod store;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use self::array::{Chunked, Index, MAX_CHUNK_BYTES};
pub(crate) use self::grid::Grid;
pub(crate) use self::read::{LARGEST_PIECE, granule, read_run};
pub(crate) use self::store::{Block, Extent, Store};
pub(crate) use self::write::{Target, Writer, default_chunk};
