//! The operation of a run, with the files that it needs read and checked.

use std::path::PathBuf;

use pinflow::{Array, Concat, DType, Device, Layout, Queue, Report, Source};
use pinflow_formats::{Dataset, Output};
use pinflow_ops::Job;

use super::args::Op;
use super::calibration::Calibration;
use super::kernel::KernelFile;
use crate::common::{DeviceArgs, PartArgs, Result};

pub enum Task<'a> {
    /// An operation that needs no file.
    Plain(pinflow_ops::Op<'static>),
    Flatfield {
        calibration: Box<Calibration>,
        log: bool,
    },
    Kernel(KernelFile<'a>),
}

impl<'a> Task<'a> {
    pub fn read(
        op: Op<'a>,
        whole: &Dataset,
        part: &PartArgs,
        ordered: bool,
        dtype: DType,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        Ok(match op {
            Op::Copy => Self::Plain(pinflow_ops::Op::Copy),
            Op::Scale { mul, add } => Self::Plain(pinflow_ops::Op::Scale { mul, add }),
            Op::Mean => Self::Plain(pinflow_ops::Op::Mean),
            Op::Max => Self::Plain(pinflow_ops::Op::Max),
            Op::Flatfield { dark, flat, log } => {
                if !dtype.is_float() {
                    notices.push(format!(
                        "the corrected values are near 1, and --dtype {dtype} cuts off their fractions"
                    ));
                }
                let calibration = Calibration::open(dark, flat, whole, part, ordered, notices)?;
                Self::Flatfield { calibration: Box::new(calibration), log }
            }
            Op::Kernel(path) => Self::Kernel(KernelFile::read(path, dtype)?),
        })
    }

    pub fn files(&self) -> Vec<PathBuf> {
        match self {
            Self::Plain(_) => Vec::new(),
            Self::Flatfield { calibration, .. } => calibration.files.clone(),
            Self::Kernel(file) => vec![file.path.into()],
        }
    }

    pub fn output_layout(&self, input: &Layout) -> pinflow::Result<Layout> {
        match self {
            Self::Plain(op) => op.output_layout(input),
            Self::Flatfield { .. } | Self::Kernel(_) => Ok(input.clone()),
        }
    }

    pub fn open_device(&self, args: &DeviceArgs) -> Result<Device> {
        match self {
            Self::Kernel(file) => file.open_device(args),
            _ => args.open(),
        }
    }

    /// The input as the operation's records. A single image that is corrected is one record.
    pub fn records<'d>(&self, data: &'d Dataset) -> Result<Box<dyn Source + 'd>> {
        Ok(match self {
            Self::Flatfield { calibration, .. } if calibration.axis.is_none() => {
                Box::new(Concat::stack([data])?)
            }
            _ => Box::new(data),
        })
    }

    pub fn run(&self, job: Job<'_>, device: &Device, output: &Output) -> pinflow::Result<Report> {
        match self {
            Self::Plain(op) => job.run(*op, output),
            Self::Flatfield { calibration, log } => {
                let Calibration { dark, flat, axis, .. } = &**calibration;
                let job = job.frame_axis(axis.unwrap_or(0));
                job.run(pinflow_ops::Op::Flatfield { dark, flat, log: *log }, output)
            }
            Self::Kernel(file) => {
                let kernel = file.build(device)?;
                let launch = |queue: &Queue, input: &Array, output: &mut Array| {
                    kernel.launch(queue, input, output)
                };
                job.run(pinflow_ops::Op::Custom(&launch), output)
            }
        }
    }
}
