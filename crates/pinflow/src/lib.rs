//! Moves data between host and GPU at the speed of the link, in bounded memory, without races.
//!
//! ```
//! let gpu = pinflow::Device::best()?;
//! let on_device = gpu.upload(&[1.0f32, 2.0, 3.0])?;
//! assert_eq!(on_device.to_vec()?, [1.0, 2.0, 3.0]);
//! # Ok::<(), pinflow::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Open a CUDA or OpenCL GPU, or the CPU | [`Device`] |
//! | Hold device memory, and copy it up and down | [`Array`], [`Buffer`], [`Pending`], [`Pinned`] |
//! | Run your own kernels on it | [`Queue::submit`] |
//! | Describe data in memory, in a file or made on demand | [`Source`], [`Sink`], [`View`] |
//! | Keep data that is sent again and again in a smaller form | [`Packed`] |
//! | Stream more than the device holds through a kernel | [`Pipeline`] |
//! | Visit it in any order, with a device cache | [`Feed`] |
//! | Use one array on both the CPU and the device | [`Shared`] |
//! | Test all that without a GPU | [`sim`], a feature that is on by default |

#[cfg(not(target_pointer_width = "64"))]
compile_error!("pinflow needs a 64-bit target: sizes and file offsets are `usize`");

mod bytes;
mod error;
mod platform;
mod sync;

mod layout;

mod backend;

mod copy;

mod memory;

mod pack;

mod kernels;

mod report;

mod transfer;

mod array;
mod device;
mod queue;

mod window;

mod feed;
mod pipeline;
mod shared;

pub use bytes::Bytes;
pub use error::{Error, ErrorKind, Result};

pub use platform::memory as host_memory;

pub use half::{bf16, f16};
pub use layout::{DType, Element, Layout};

#[doc(hidden)]
pub use copy::Coverage;
pub use copy::{ByteOrder, Encoding, Fill, Hints, Source, View};
pub use copy::{Codec, Coded, Part, Stored};
pub use copy::{Concat, Gather, Serial, SerialSink};
pub use copy::{Destination, Drain, Sink, ViewMut, write_from};
pub use copy::{default_threads, parallel_for};
pub use copy::{read_box_into, read_bytes_into, read_into};

#[cfg(any(test, feature = "sim"))]
pub use backend::sim;
pub use backend::{Api, DeviceInfo, Grid, HostArgs, KernelSource, Placement};

pub use kernels::portable_kernel;
pub use memory::{Pinned, Usage, fault_in, pinned_usage, set_pinned_budget};
pub use pack::Packed;

pub use report::{Bottleneck, Report, Route, Traffic, Wire};
pub use transfer::WireChoice;

pub use array::{Array, Buffer, HostBuffer, HostBufferMut, Images, Pending, TransferError};
pub use device::{Device, DeviceBuilder, Registered, Trace};
pub use queue::{Access, Arg, DevicePtr, Event, Kernel, Queue, Region, Stream, Use};

pub use feed::{Batch, Feed, FeedBuilder, Order, Position};
pub use pipeline::{Frames, Pipeline, Step};
pub use shared::{Shared, SharedBuilder};

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/feed.md")]
#[doc = include_str!("../../../docs/guide.md")]
#[doc = include_str!("../../../docs/packing.md")]
#[doc = include_str!("../../../docs/safety.md")]
#[doc = include_str!("../../../docs/shared-arrays.md")]
#[doc = include_str!("../../../docs/wire-forms.md")]
struct Manual;
