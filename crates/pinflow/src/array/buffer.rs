//! An array whose element type the compiler knows.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use crate::{Array, DType, Device, Element, Error, Layout, Pinned, Result, View};

/// An [`Array`] of `T`. It has all of an array's methods.
///
/// `T` is an [`Element`] or any other plain type, such as your own struct. For those the array
/// holds bytes, so the positions and lengths in its methods count bytes.
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// let counts = gpu.zeros::<u32>(2)?;
/// let array: pinflow::Array = counts.into();
/// assert_eq!(array.typed::<u32>()?.to_vec()?, [0, 0]);
/// # Ok::<(), pinflow::Error>(())
/// ```
pub struct Buffer<T: Pod> {
    array: Array,
    elements: PhantomData<T>,
}

impl Device {
    /// `len` elements of unspecified value, to be overwritten.
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.array(Layout::of_pod::<T>(len)?)?.typed()
    }

    /// `len` zeros.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = self.buffer(len)?;
        self.clear(&buffer)?;
        Ok(buffer)
    }

    /// Copies `values` to a new buffer. They are free to change as soon as it returns.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        self.load(View::of_pod(values)?)?.typed()
    }
}

impl<T: Pod> Buffer<T> {
    pub(super) fn new(array: Array) -> Result<Self> {
        let layout = array.layout();
        if layout.dtype() != DType::holding::<T>() || !layout.bytes().is_multiple_of(size_of::<T>())
        {
            let name = std::any::type_name::<T>();
            return Err(Error::invalid(format!("a {layout} array is not of {name}")));
        }
        Ok(Self { array, elements: PhantomData })
    }

    /// The number of `T`s.
    pub fn len(&self) -> usize {
        self.array.layout().bytes() / size_of::<T>()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Downloads it into a new vector.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.array.to_vec_of(self.len())
    }
}

impl<T: Element> Buffer<T> {
    /// Downloads it into pinned memory, which is quicker than a new vector once the pool has some.
    pub fn to_pinned(&self) -> Result<Pinned<T>> {
        let mut values = Pinned::new(self.device().host_pool(), self.len(), false)?;
        self.download(&mut values)?;
        Ok(values)
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = Array;

    fn deref(&self) -> &Array {
        &self.array
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut Array {
        &mut self.array
    }
}

impl<T: Pod> From<Buffer<T>> for Array {
    fn from(buffer: Buffer<T>) -> Self {
        buffer.array
    }
}

impl<T: Pod> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.array.fmt(f)
    }
}
