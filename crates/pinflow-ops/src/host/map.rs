//! `kernels/map.cu` in Rust.

use pinflow::{DType, HostArgs, Result};

use super::number::{Number, Real};
use super::{in_pieces, with_type};
use crate::program::HostKernel;

pub fn scale(dtype: DType) -> HostKernel {
    with_type!(dtype, T => scale_as::<T>)
}

pub fn flatfield(dtype: DType) -> HostKernel {
    with_type!(dtype, T => flatfield_as::<T>)
}

fn scale_as<T: Number>(args: &HostArgs<'_>) -> Result<()> {
    let input = args.input::<T>(0)?;
    let output = args.output::<T>(1)?;
    let mul = args.value::<T::Real>(4)?;
    let add = args.value::<T::Real>(5)?;
    in_pieces(output, 1, |first, piece| {
        for (out, x) in piece.iter_mut().zip(&input[first..]) {
            *out = T::narrow(x.widen() * mul + add);
        }
    })
}

fn flatfield_as<T: Number>(args: &HostArgs<'_>) -> Result<()> {
    let input = args.input::<T>(0)?;
    let output = args.output::<T>(1)?;
    let dark = args.input::<T::Real>(4)?;
    let flat = args.input::<T::Real>(5)?;
    let take_log = args.value::<u32>(7)? != 0;
    in_pieces(output, 1, |mut first, mut piece| {
        let mut column = first % dark.len();
        while !piece.is_empty() {
            let (row, rest) = piece.split_at_mut(piece.len().min(dark.len() - column));
            let operands = input[first..].iter().zip(&dark[column..]).zip(&flat[column..]);
            for (out, ((x, &dark), &flat)) in row.iter_mut().zip(operands) {
                let ratio = (x.widen() - dark) / (flat - dark);
                *out = T::narrow(if take_log { -ratio.ln() } else { ratio });
            }
            (first, column, piece) = (first + row.len(), 0, rest);
        }
    })
}
