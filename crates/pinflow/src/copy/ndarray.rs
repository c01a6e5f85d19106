//! `ndarray`'s views as views of ours, with their shapes and strides.
#![allow(unsafe_code)]

use ndarray::{ArrayView, ArrayViewMut, Dimension};

use super::{View, ViewMut};
use crate::{Element, Error, Layout, Result};

/// The layout, and the strides in bytes. That of an axis of one element may be anything.
fn geometry<T: Element>(shape: &[usize], strides: &[isize]) -> Result<(Layout, Vec<isize>)> {
    let in_bytes = |(&len, &stride): (&usize, &isize)| {
        if len > 1 { stride.saturating_mul(size_of::<T>() as isize) } else { 0 }
    };
    Ok((Layout::new(T::DTYPE, shape)?, shape.iter().zip(strides).map(in_bytes).collect()))
}

impl<'a, T: Element, D: Dimension> TryFrom<ArrayView<'a, T, D>> for View<'a> {
    type Error = Error;

    fn try_from(view: ArrayView<'a, T, D>) -> Result<Self> {
        let (layout, strides) = geometry::<T>(view.shape(), view.strides())?;
        // SAFETY: `view` borrows exactly these elements for `'a`.
        unsafe { Self::from_raw(view.as_ptr().cast(), layout, &strides) }
    }
}

impl<'a, T: Element, D: Dimension> TryFrom<ArrayViewMut<'a, T, D>> for ViewMut<'a> {
    type Error = Error;

    fn try_from(mut view: ArrayViewMut<'a, T, D>) -> Result<Self> {
        let (layout, strides) = geometry::<T>(view.shape(), view.strides())?;
        // SAFETY: `view` borrows exactly these elements mutably for `'a`, and ends here.
        unsafe { Self::from_raw(view.as_mut_ptr().cast(), layout, &strides) }
    }
}
