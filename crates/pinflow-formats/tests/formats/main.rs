//! The formats through the public API, on files that the tests make and on public ones.

mod corpus;
mod folders;
mod metaimage;
mod mrc;
mod npy;
#[cfg(unix)]
mod output;
mod safetensors;
mod support;
mod tiff;
