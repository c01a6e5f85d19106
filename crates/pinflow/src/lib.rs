//! Moves data between host and GPU at the speed of the link, in bounded memory, without races.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("pinflow needs a 64-bit target: sizes and file offsets are `usize`");

mod error;

mod layout;

mod backend;

pub use error::{Error, ErrorKind, Result};

pub use half::{bf16, f16};
pub use layout::{Bytes, DType, Element, Layout};

pub use backend::{Api, DeviceInfo, Grid, HostArgs, KernelSource};
