//! `kernels/reduce.cu` in Rust. A cell may be smaller here, and then the state's end is unused.

use bytemuck::Pod;
use pinflow::{DType, HostArgs, Result};

use super::number::Number;
use super::{in_pieces, with_type};
use crate::program::HostKernel;

/// The kernels that add, fold and finish a mean.
pub fn mean(dtype: DType) -> [HostKernel; 3] {
    with_type!(dtype, T => [add::<T, Mean>, fold::<T, Mean>, finish::<T, Mean>])
}

/// The three kernels of a maximum.
pub fn max(dtype: DType) -> [HostKernel; 3] {
    with_type!(dtype, T => [add::<T, Max>, fold::<T, Max>, finish::<T, Max>])
}

trait Reduce<T> {
    type Cell: Pod + Send;

    fn cell(value: T) -> Self::Cell;
    fn merge(a: Self::Cell, b: Self::Cell) -> Self::Cell;
    fn result(cell: Self::Cell, records: u64) -> T;
}

struct Mean;

impl<T: Number> Reduce<T> for Mean {
    type Cell = T::Sum;

    fn cell(value: T) -> T::Sum {
        value.to_sum()
    }

    fn merge(a: T::Sum, b: T::Sum) -> T::Sum {
        T::add_sums(a, b)
    }

    fn result(sum: T::Sum, records: u64) -> T {
        T::mean(sum, records)
    }
}

struct Max;

impl<T: Number> Reduce<T> for Max {
    type Cell = T::Rank;

    fn cell(value: T) -> T::Rank {
        value.to_rank()
    }

    fn merge(a: T::Rank, b: T::Rank) -> T::Rank {
        a.max(b)
    }

    fn result(rank: T::Rank, _: u64) -> T {
        T::from_rank(rank)
    }
}

fn add<T: Number, R: Reduce<T>>(args: &HostArgs<'_>) -> Result<()> {
    let state: &mut [R::Cell] = bytemuck::cast_slice_mut(args.output::<u64>(0)?);
    let width = args.value::<u64>(1)? as usize;
    let input = args.input::<T>(2)?;
    in_pieces(&mut state[..width], input.len() / width, |first, cells| {
        for row in input.chunks(width) {
            for (cell, &x) in cells.iter_mut().zip(row.get(first..).unwrap_or_default()) {
                *cell = R::merge(*cell, R::cell(x));
            }
        }
    })
}

fn fold<T: Number, R: Reduce<T>>(args: &HostArgs<'_>) -> Result<()> {
    let state: &mut [R::Cell] = bytemuck::cast_slice_mut(args.output::<u64>(0)?);
    let count = args.value::<u64>(1)? as usize;
    let offset = args.value::<u64>(2)? as usize;
    let (kept, others) = state.split_at_mut(offset);
    kept.iter_mut().zip(&others[..count]).for_each(|(cell, &other)| *cell = R::merge(*cell, other));
    Ok(())
}

fn finish<T: Number, R: Reduce<T>>(args: &HostArgs<'_>) -> Result<()> {
    let state: &[R::Cell] = bytemuck::cast_slice(args.input::<u64>(0)?);
    let output = args.output::<T>(1)?;
    let records = args.value::<u64>(4)?;
    output.iter_mut().zip(state).for_each(|(out, &cell)| *out = R::result(cell, records));
    Ok(())
}
