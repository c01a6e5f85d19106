//! Exclusively borrowed memory with a shape, strides and a byte order, to be written to.
//!
//! No two elements of a mutable view share a byte, so threads with different ranges cannot race.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use super::ByteOrder;
use super::strides::Strided;
use crate::{Element, Error, Layout, Result};

/// The mirror of [`View`](crate::View): an array in borrowed memory that a job writes to. It
/// converts into a [`Destination`](crate::Destination). Gaps between elements are left untouched.
///
/// ```
/// use pinflow::{DType, Layout, ViewMut};
///
/// # let gpu = pinflow::Device::best()?;
/// let mut table = [0u8; 6];
/// let last_column = ViewMut::strided(&mut table, Layout::new(DType::U8, &[2])?, 2, &[3])?;
/// gpu.upload(&[7u8, 8])?.download(last_column)?;
/// assert_eq!(table, [0, 0, 7, 0, 0, 8]);
/// # Ok::<(), pinflow::Error>(())
/// ```
#[derive(Debug)]
pub struct ViewMut<'a> {
    memory: Strided,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> ViewMut<'a> {
    /// `values`, in one dimension.
    pub fn new<T: Element>(values: &'a mut [T]) -> Self {
        let layout = Layout::of(values);
        Self::over(Strided::dense(values.as_mut_ptr().cast(), layout))
    }

    /// `values` of any plain type, such as your own struct, with the layout of [`Layout::of_pod`].
    pub fn of_pod<T: bytemuck::Pod>(values: &'a mut [T]) -> Result<Self> {
        let layout = Layout::of_pod::<T>(values.len())?;
        Self::from_bytes(bytemuck::cast_slice_mut(values), layout)
    }

    /// `bytes` as an array of `layout` in C order. The sizes must be equal.
    pub fn from_bytes(bytes: &'a mut [u8], layout: Layout) -> Result<Self> {
        Strided::filling(bytes, layout).map(Self::over)
    }

    /// An array whose first element is at `bytes[offset]`, with `strides` in bytes, one for each
    /// axis. Fails if any element lies outside `bytes`, or if axes overlap or interleave, which
    /// they never do in a slice, flip or transpose of a plain array.
    pub fn strided(
        bytes: &'a mut [u8],
        layout: Layout,
        offset: usize,
        strides: &[isize],
    ) -> Result<Self> {
        Self::disjoint(Strided::within(bytes, layout, offset, strides)?, strides)
    }

    /// Another library's array, given by its first element and its `strides` in bytes. Fails if
    /// axes overlap or interleave.
    ///
    /// # Safety
    /// Every element must be writable, lie in the allocation of `first`, and be accessed by
    /// nothing else for `'a`. It need not be initialised.
    pub unsafe fn from_raw(first: *mut u8, layout: Layout, strides: &[isize]) -> Result<Self> {
        Self::disjoint(Strided::new(first, layout, strides)?, strides)
    }

    /// The same elements, in the same order, under another shape.
    pub fn shaped(self, shape: &[usize]) -> Result<Self> {
        self.memory.shaped(shape).map(Self::over)
    }

    /// Says in which order to store the bytes of each element. The default is this machine's.
    #[must_use]
    pub fn byte_order(self, order: ByteOrder) -> Self {
        Self::over(self.memory.ordered(order))
    }

    /// The shape and the element type.
    pub fn layout(&self) -> Layout {
        self.memory.layout().clone()
    }

    fn disjoint(memory: Strided, strides: &[isize]) -> Result<Self> {
        if memory.may_overlap() {
            return Err(Error::invalid(format!(
                "cannot write to {} with strides {strides:?}: its elements may overlap, as those \
                 of a broadcast do. Write to a copy instead",
                memory.layout()
            )));
        }
        Ok(Self::over(memory))
    }

    fn over(memory: Strided) -> Self {
        Self { memory, borrow: PhantomData }
    }

    pub(super) fn strided_memory(&self) -> &Strided {
        &self.memory
    }
}
