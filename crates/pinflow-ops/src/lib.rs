//! Scaling, flat-field correction, mean and maximum of arrays of any size, streamed through a GPU.
//!
//! A [`Job`] reads any [`pinflow::Source`], applies one [`Op`] on CUDA, OpenCL or the CPU, and writes
//! to a slice or a [`pinflow::Sink`]. Its memory grows with neither the array nor its records.
//!
//! ```
//! use pinflow::{Device, View};
//! use pinflow_ops::{Job, Op};
//!
//! let gpu = Device::best()?;
//! let frames = View::new(&[30u16, 50, 70, 90]).shaped(&[2, 2])?;
//! let flatfield = Op::Flatfield { dark: &[10u16, 10], flat: &[90u16, 170], log: false };
//! let mut corrected = [0f32; 4];
//! Job::new(&gpu, &frames).run_into(flatfield, &mut corrected)?;
//! assert_eq!(corrected, [0.25, 0.25, 0.75, 0.5]);
//! # Ok::<(), pinflow::Error>(())
//! ```

mod band;
mod passes;
mod slice_sink;

mod host;
mod program;

mod flatfield;
mod reduce;
mod scale;

mod job;
mod op;

pub use flatfield::check_calibration;
pub use job::Job;
pub use op::{ChunkFn, Op};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/operations.md")]
struct Manual;
