//! The operations, as values.

use std::fmt;

use pinflow::{Array, DType, Error, Layout, Queue, Result, Source};

/// Enqueues work that reads a chunk of whole records, and overwrites an array of the same layout.
pub type ChunkFn<'a> = dyn Fn(&Queue, &Array, &mut Array) -> Result<()> + 'a;

/// What a [`Job`](crate::Job) computes. A record is a slice along the first axis.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Op<'a> {
    /// The input, through the device and back.
    Copy,
    /// `x * mul + add`, rounded after each step.
    Scale {
        /// The factor.
        mul: f64,
        /// The offset.
        add: f64,
    },
    /// `(x - dark) / (flat - dark)`.
    Flatfield {
        /// One record taken in the dark, or a stack of them, which is averaged.
        dark: &'a dyn Source,
        /// One record taken without the object, or a stack of them, which is averaged.
        flat: &'a dyn Source,
        /// Whether to take `-ln` of the result.
        log: bool,
    },
    /// The mean of all records. That of integers is exact, and then truncated.
    Mean,
    /// The maximum of all records. Any NaN in a column makes its result NaN.
    Max,
    /// Your own work on each chunk.
    Custom(&'a ChunkFn<'a>),
}

impl Op<'_> {
    /// The type to compute in for elements of type `stored`, unless the job names another: `f32`,
    /// but a copy keeps the type.
    pub fn default_dtype(&self, stored: DType) -> DType {
        if matches!(self, Self::Copy) { stored } else { DType::F32 }
    }

    /// The layout of the result, for the records that a job visits in its type.
    pub fn output_layout(&self, input: &Layout) -> Result<Layout> {
        let dtype = input.dtype();
        match self {
            Self::Copy | Self::Custom(_) => Ok(input.clone()),
            _ if !dtype.is_arithmetic() => Err(Error::invalid(format!(
                "{dtype} elements have no arithmetic: they can only be copied, or go to your own kernel"
            ))),
            Self::Scale { .. } | Self::Flatfield { .. } => Ok(input.clone()),
            Self::Mean | Self::Max if input.records() == 0 => Err(Error::invalid(format!(
                "the input is {input}: with no records, it has no mean or maximum"
            ))),
            Self::Mean | Self::Max => Ok(input.record()),
        }
    }
}

impl fmt::Debug for Op<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Copy => f.write_str("Copy"),
            Self::Scale { mul, add } => write!(f, "Scale(x * {mul} + {add})"),
            Self::Flatfield { dark, flat, log } => {
                write!(f, "Flatfield(dark {}, flat {}, log {log})", dark.layout(), flat.layout())
            }
            Self::Mean => f.write_str("Mean"),
            Self::Max => f.write_str("Max"),
            Self::Custom(_) => f.write_str("Custom"),
        }
    }
}
