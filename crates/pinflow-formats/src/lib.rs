//! NumPy, safetensors, HDF5, Zarr, TIFF, MRC, MetaImage and raw files as pinflow sources and sinks.
//!
//! [`open`] reads a header and gives a [`Dataset`], whose elements pinflow's workers then read
//! straight into pinned memory. [`create`] gives an [`Output`], which appears whole or not at all.
//!
//! ```
//! use pinflow::{DType, Layout};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("stack.tif");
//! let output = pinflow_formats::create(&path, &Layout::new(DType::U16, &[2, 1, 3])?)?;
//! pinflow::write_from(&output, 0, &[1u16, 2, 3, 4, 5, 6])?;
//! output.commit()?;
//!
//! let stack = pinflow_formats::open(&path)?;
//! assert_eq!(stack.layout().shape(), [2, 1, 3]);
//! let mut second_image = [0f32; 3];
//! pinflow::read_into(&stack, 3, &mut second_image)?;
//! assert_eq!(second_image, [4.0, 5.0, 6.0]);
//! # Ok::<(), pinflow::Error>(())
//! ```

// The binary headers are parsed here, and libraries do JSON, XML, zip, text and the codecs. The
// `tiff` crate (0.11) drops extra samples and fails on some LZW tiles, `npyz` rejects Python 2
// headers, and `safetensors` wants the whole file as a slice. `rust-hdf5` gives no chunk addresses,
// and HDF5's own library needs CMake and lets in one thread at a time.

mod blocks;
mod buffers;
mod cache;
mod chunked;
mod codecs;
mod compression;
mod cursor;
mod direct;
mod file;
mod geometry;
mod memory;
mod message;
mod payload;
mod platform;
mod pool;
mod scratch;
mod select;
mod stream;
mod text;
mod version;
mod writers;

mod hdf5;
mod metaimage;
mod mrc;
mod npy;
mod npz;
mod raw;
mod safetensors;
mod tiff;
mod zarr;

mod dataset;
mod folder;
mod foreign;
mod format;
mod join;
mod named;
mod open;
mod output;
mod tensors;

pub use compression::Compression;
pub use dataset::Dataset;
pub use format::Format;
pub use named::split_name;
pub use open::{Contents, OpenOptions, detect, open};
pub use output::{CreateOptions, Output, create};
pub use select::Index;
pub use tensors::Tensors;
pub use text::open_text;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/formats.md")]
struct Manual;
