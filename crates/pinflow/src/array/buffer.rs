//! An array whose element type the compiler knows.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use crate::{Array, DType, Destination, Device, Element, Error, Layout, Pinned};
use crate::{Report, Result, Source, Use, View};

/// An [`Array`] of `T`. It has all of an array's methods.
///
/// `T` is an [`Element`] or any other plain type, such as your own struct. The device holds a struct
/// as bytes, but a buffer's lengths and positions always count whole `T`s.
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
    /// Allocates `len` elements, whose values are unspecified until they are written.
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.array(Layout::of_pod::<T>(len)?)?.typed()
    }

    /// Allocates `len` elements that are zero.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = self.buffer(len)?;
        self.clear(&buffer)?;
        Ok(buffer)
    }

    /// Copies `values` to a new buffer. The caller may change them as soon as this returns.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        self.load(View::of_pod(values)?)?.typed()
    }
}

impl Array {
    /// Converts to a [`Buffer`]. Fails unless the elements are `T`, or the bytes of whole structs `T`.
    pub fn typed<T: Pod>(self) -> Result<Buffer<T>> {
        Buffer::<T>::check_holds(self.layout())?;
        Ok(Buffer { array: self, elements: PhantomData })
    }
}

impl<T: Pod> Buffer<T> {
    /// The number of `T`s.
    pub fn len(&self) -> usize {
        self.array.layout().bytes() / size_of::<T>()
    }

    /// Whether the buffer is empty.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Downloads the buffer into a new vector.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.array.to_vec_of(self.len())
    }

    /// Like [`Array::read`]. The pointer counts `T`s.
    pub fn read(&self) -> Use<'_> {
        self.array.read().counting::<T>()
    }

    /// Like [`Array::write`]. The pointer counts `T`s.
    pub fn write(&mut self) -> Use<'_> {
        self.array.write().counting::<T>()
    }

    /// Like [`Array::overwrite`]. The pointer counts `T`s.
    pub fn overwrite(&mut self) -> Use<'_> {
        self.array.overwrite().counting::<T>()
    }

    /// Like [`Array::upload_at`], where `first` counts `T`s. Give structs as a [`View::of_pod`].
    pub fn upload_at(&mut self, first: usize, source: impl Source) -> Result<Report> {
        self.array.upload_at(Self::array_position(first, &source.layout())?, source)
    }

    /// Like [`Array::download_at`], where `first` counts `T`s.
    pub fn download_at<'a>(&self, first: usize, to: impl Into<Destination<'a>>) -> Result<Report> {
        let to = to.into();
        self.array.download_at(Self::array_position(first, &to.layout())?, to)
    }

    /// The array's element at which the `T` numbered `first` begins. Structs do not convert, so the
    /// `host` side of their transfer must be whole structs too.
    fn array_position(first: usize, host: &Layout) -> Result<usize> {
        let elements_each = size_of::<T>() / DType::holding::<T>().size();
        if elements_each > 1 {
            Self::check_holds(host)?;
        }
        Ok(first.saturating_mul(elements_each))
    }

    fn check_holds(layout: &Layout) -> Result<()> {
        if layout.dtype() == DType::holding::<T>() && layout.bytes().is_multiple_of(size_of::<T>())
        {
            return Ok(());
        }
        Err(Error::invalid(format!("a {layout} array is not of {}", std::any::type_name::<T>())))
    }
}

impl<T: Element> Buffer<T> {
    /// Downloads the buffer into pinned memory. Dropped pinned memory is reused, so repeated calls
    /// are faster than [`to_vec`](Self::to_vec).
    pub fn to_pinned(&self) -> Result<Pinned<T>> {
        let mut values = self.device().pinned_empty(self.len())?;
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
