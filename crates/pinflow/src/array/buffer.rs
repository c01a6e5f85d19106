//! An array whose element type the compiler knows.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use crate::{Array, Device, Element, Error, Layout, Pinned, Result};

/// An [`Array`] of `T`. It has all of an array's methods.
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// let counts = gpu.zeros::<u32>(2)?;
/// let array: pinflow::Array = counts.into();
/// assert_eq!(array.typed::<u32>()?.to_vec()?, [0, 0]);
/// # Ok::<(), pinflow::Error>(())
/// ```
pub struct Buffer<T: Element> {
    array: Array,
    elements: PhantomData<T>,
}

impl Device {
    /// `len` elements of unspecified value, to be overwritten.
    pub fn buffer<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.array(Layout::new(T::DTYPE, &[len])?)?.typed()
    }

    /// `len` zeros.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = self.buffer(len)?;
        self.clear(&buffer)?;
        Ok(buffer)
    }

    /// Copies `values` to a new buffer. They are free to change as soon as it returns.
    pub fn upload<T: Element>(&self, values: &[T]) -> Result<Buffer<T>> {
        self.load(values)?.typed()
    }
}

impl<T: Element> Buffer<T> {
    pub(super) fn new(array: Array) -> Result<Self> {
        if array.layout().dtype() != T::DTYPE {
            return Err(Error::invalid(format!(
                "a {} array is not of {}",
                array.layout(),
                T::DTYPE
            )));
        }
        Ok(Self { array, elements: PhantomData })
    }

    /// Downloads it into a new vector.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.array.to_vec()
    }

    /// Downloads it into pinned memory, which is quicker than a new vector once the pool has some.
    pub fn to_pinned(&self) -> Result<Pinned<T>> {
        let mut values = Pinned::new(self.device().host_pool(), self.len(), false)?;
        self.download(&mut values)?;
        Ok(values)
    }
}

impl<T: Element> Deref for Buffer<T> {
    type Target = Array;

    fn deref(&self) -> &Array {
        &self.array
    }
}

impl<T: Element> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut Array {
        &mut self.array
    }
}

impl<T: Element> From<Buffer<T>> for Array {
    fn from(buffer: Buffer<T>) -> Self {
        buffer.array
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.array.fmt(f)
    }
}
