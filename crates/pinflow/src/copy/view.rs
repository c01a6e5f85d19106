//! Borrowed memory with a shape, strides and a byte order, as a source.
//!
//! Every element of a view may be read for as long as it lives. The gaps between them are not.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::strides::Strided;
use super::{ByteOrder, Fill, Hints, Source, Stored};
use crate::{Element, Layout, Result};

/// An array in borrowed memory, with any strides, alignment and byte order.
///
/// ```
/// use pinflow::{DType, Layout, View};
///
/// let rows = [1u8, 2, 3, 4, 5, 6];
/// let transposed = View::strided(&rows, Layout::new(DType::U8, &[3, 2])?, 0, &[1, 3])?;
/// let mut values = [0u8; 6];
/// pinflow::read_into(&transposed, 0, &mut values)?;
/// assert_eq!(values, [1, 4, 2, 5, 3, 6]);
/// # Ok::<(), pinflow::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct View<'a> {
    memory: Strided,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> View<'a> {
    /// `values`, in one dimension.
    pub fn new<T: Element>(values: &'a [T]) -> Self {
        Self::over(Strided::dense(values.as_ptr().cast_mut().cast(), Layout::of(values)))
    }

    /// `values` of any plain type, such as your own struct, with the layout of [`Layout::of_pod`].
    pub fn of_pod<T: bytemuck::Pod>(values: &'a [T]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), Layout::of_pod::<T>(values.len())?)
    }

    /// `bytes` as an array of `layout` in C order. The sizes must be equal.
    pub fn from_bytes(bytes: &'a [u8], layout: Layout) -> Result<Self> {
        Strided::filling(std::ptr::from_ref(bytes).cast_mut(), layout).map(Self::over)
    }

    /// An array whose first element is at `bytes[offset]`, with `strides` in bytes, one for each
    /// axis. They may be negative or zero. Fails if any element lies outside `bytes`.
    pub fn strided(
        bytes: &'a [u8],
        layout: Layout,
        offset: usize,
        strides: &[isize],
    ) -> Result<Self> {
        let bytes = std::ptr::from_ref(bytes).cast_mut();
        Strided::within(bytes, layout, offset, strides).map(Self::over)
    }

    /// Another library's array, given by its first element and its `strides` in bytes.
    ///
    /// # Safety
    /// Every element must be initialised, lie in the allocation of `first`, and stay unchanged
    /// for `'a`.
    pub unsafe fn from_raw(first: *const u8, layout: Layout, strides: &[isize]) -> Result<Self> {
        Strided::new(first.cast_mut(), layout, strides).map(Self::over)
    }

    /// The same elements, in the same order, under another shape.
    pub fn shaped(self, shape: &[usize]) -> Result<Self> {
        self.memory.shaped(shape).map(Self::over)
    }

    /// Says in which order the bytes of each element are stored. The default is this machine's.
    #[must_use]
    pub fn byte_order(self, order: ByteOrder) -> Self {
        Self::over(self.memory.ordered(order))
    }

    fn over(memory: Strided) -> Self {
        Self { memory, borrow: PhantomData }
    }

    pub(super) fn strided_memory(&self) -> &Strided {
        &self.memory
    }
}

impl Source for View<'_> {
    fn layout(&self) -> Layout {
        self.memory.layout().clone()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        out.put_view(self, range)
    }

    fn stored(&self, range: Range<usize>) -> Option<Stored<'_>> {
        let (memory, axes) = self.memory.in_memory_order(range)?;
        let swapped = !self.memory.encoding().is_native();
        Some(Stored { source: Arc::new(Self::over(memory)), swapped, axes })
    }

    fn hints(&self) -> Hints {
        self.memory.hints()
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        let (start, bytes) = self.memory.run_at(first)?;
        // SAFETY: the run consists of elements only, which the view borrows.
        Some(unsafe { std::slice::from_raw_parts(start, bytes) })
    }
}
