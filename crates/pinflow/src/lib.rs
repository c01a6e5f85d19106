//! Moves data between host and GPU at the speed of the link, in bounded memory, without races.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("pinflow needs a 64-bit target: sizes and file offsets are `usize`");

mod error;
mod platform;

mod layout;

mod backend;

mod copy;

pub use error::{Error, ErrorKind, Result};

pub use half::{bf16, f16};
pub use layout::{Bytes, DType, Element, Layout};

pub use copy::{ByteOrder, Encoding, Fill, Hints, Source, View, read_bytes_into, read_into};
pub use copy::{Concat, Gather, Serial, SerialSink};
pub use copy::{Destination, Drain, Sink, ViewMut, write_bytes_from, write_from};

pub use backend::sim;
pub use backend::{Api, DeviceInfo, Grid, HostArgs, KernelSource};
