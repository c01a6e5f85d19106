//! Element types and shapes, as values.
//!
//! A [`Layout`]'s size in bytes always fits an `isize`, so arithmetic inside one cannot overflow.

mod dtype;

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

pub use dtype::{DType, Element};

use crate::{Error, ErrorKind, Result};

/// An element type and a shape. Elements are numbered in C order: the last axis varies fastest.
///
/// A *record* is a slice along the first axis: one image of a stack, one row of a table.
///
/// ```
/// use pinflow::{DType, Layout};
///
/// let stack = Layout::new(DType::U16, &[100, 960, 1248])?;
/// assert_eq!(stack.records(), 100);
/// assert_eq!(stack.record().bytes(), 960 * 1248 * 2);
/// # Ok::<(), pinflow::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    dtype: DType,
    shape: SmallVec<[usize; 4]>,
}

impl Layout {
    /// An array of `shape`. An empty shape is a scalar. Fails if the size overflows.
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Self { dtype, shape: shape.into() };
        // Empty axes count as one, so that every part of an accepted shape is accepted too.
        let bytes = shape.iter().try_fold(dtype.size(), |n, &axis| n.checked_mul(axis.max(1)));
        match bytes {
            Some(bytes) if isize::try_from(bytes).is_ok() => Ok(layout),
            _ => Err(Error::invalid(format!("the size of {layout} overflows 63 bits"))),
        }
    }

    /// The one-dimensional layout of `values`.
    pub fn of<T: Element>(values: &[T]) -> Self {
        Self { dtype: T::DTYPE, shape: [values.len()][..].into() }
    }

    /// The layout of `len` values of any plain type. Unless `T` is an [`Element`], each value is one
    /// record of bytes.
    pub fn of_pod<T: bytemuck::Pod>(len: usize) -> Result<Self> {
        match DType::holding::<T>() {
            dtype if dtype.size() == size_of::<T>() => Self::new(dtype, &[len]),
            bytes => Self::new(bytes, &[len, size_of::<T>()]),
        }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The distance in bytes between neighbours along each axis.
    pub fn strides(&self) -> Vec<isize> {
        let mut strides = vec![0; self.shape.len()];
        let mut step = self.dtype.size();
        for (stride, &axis) in strides.iter_mut().zip(&self.shape).rev() {
            *stride = step as isize;
            step *= axis.max(1);
        }
        strides
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// The length of the first axis. A scalar is one record.
    pub fn records(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The layout of one record: all axes but the first.
    pub fn record(&self) -> Self {
        Self { dtype: self.dtype, shape: self.shape.get(1..).unwrap_or_default().into() }
    }

    /// `count` arrays of this layout, along a new first axis.
    pub fn stacked(&self, count: usize) -> Result<Self> {
        let mut shape = self.shape.clone();
        shape.insert(0, count);
        Self::new(self.dtype, &shape)
    }

    /// The same shape with another element type.
    pub fn with_dtype(&self, dtype: DType) -> Result<Self> {
        Self::new(dtype, &self.shape)
    }

    /// The runs of consecutive elements that make up a box, which is a range along each axis.
    pub fn runs_of_box(
        &self,
        ranges: &[Range<usize>],
    ) -> Result<impl Iterator<Item = Range<usize>>> {
        let mut axes: Vec<_> = ranges.iter().cloned().zip(self.shape.iter().copied()).collect();
        let fits =
            |(range, len): &(Range<usize>, usize)| range.start <= range.end && range.end <= *len;
        if ranges.len() != self.shape.len() || !axes.iter().all(fits) {
            let message = format!("{ranges:?} is not a box within a {self} array");
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        // From the innermost axis outwards, axes merge into one run until the box covers one only in part.
        let mut run = 0..1;
        let mut step = 1;
        while let Some((range, len)) = axes.pop_if(|_| run.len() == step) {
            run = range.start * step..range.end * step;
            step *= len;
        }
        let count = axes.iter().map(|(range, _)| range.len()).product::<usize>();
        Ok((0..count * usize::from(!run.is_empty())).map(move |mut index| {
            let mut start = run.start;
            let mut step = step;
            for (range, len) in axes.iter().rev() {
                start += (range.start + index % range.len()) * step;
                index /= range.len();
                step *= len;
            }
            start..start + run.len()
        }))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, rest)) = self.shape.split_first() else {
            return write!(f, "scalar {}", self.dtype);
        };
        write!(f, "{first}")?;
        rest.iter().try_for_each(|axis| write!(f, " x {axis}"))?;
        write!(f, " {}", self.dtype)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_that_overflows_is_an_error_even_with_an_empty_axis() {
        assert!(Layout::new(DType::F32, &[1 << 31, 1 << 31]).is_err());
        assert!(Layout::new(DType::U8, &[0, 1 << 40, 1 << 40]).is_err());
        assert!(Layout::new(DType::U8, &[1 << 31, 1 << 31]).is_ok());
    }

    #[test]
    fn a_scalar_is_one_record_of_one_element() {
        let scalar = Layout::new(DType::F64, &[]).unwrap();
        assert_eq!((scalar.len(), scalar.records(), scalar.record().bytes()), (1, 1, 8));
    }

    #[test]
    fn a_box_is_cut_into_the_longest_runs() {
        let layout = Layout::new(DType::U8, &[2, 3, 4]).unwrap();
        let runs = |ranges: &[Range<usize>]| Some(Vec::from_iter(layout.runs_of_box(ranges).ok()?));
        assert_eq!(runs(&[0..2, 1..3, 0..4]).unwrap(), [4..12, 16..24]);
        assert_eq!(runs(&[0..2, 1..3, 2..3]).unwrap(), [6..7, 10..11, 18..19, 22..23]);
        assert!(runs(&[0..2, 1..1, 0..4]).unwrap().is_empty());
        assert_eq!([runs(&[0..2, 0..3]), runs(&[0..2, 0..4, 0..4])], [None, None]);
    }

    #[test]
    fn strides_are_bytes_in_c_order() {
        let layout = Layout::new(DType::U16, &[2, 3, 4]).unwrap();
        assert_eq!(layout.strides(), [24, 8, 2]);
        assert_eq!(layout.to_string(), "2 x 3 x 4 uint16");
    }
}
