//! Page-locked host memory as a slice.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use super::{HostBlock, HostPool};
use crate::{Destination, Element, Fill, Hints, Layout, Result, Source};

/// Page-locked host memory, which the device reads and writes directly, with no CPU copy.
///
/// It is an ordinary, cached slice of exactly the size asked for, and counts against the
/// [pinned budget](crate::set_pinned_budget). Dropping it keeps the memory for the next buffer of
/// about that size, until [`Device::trim`](crate::Device::trim).
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// let mut frame = gpu.pinned::<u16>(1 << 20)?;
/// frame.fill(7);
/// let on_device = gpu.upload(&frame)?;
/// assert_eq!(on_device.to_vec()?, *frame);
/// # Ok::<(), pinflow::Error>(())
/// ```
pub struct Pinned<T: Element> {
    block: ManuallyDrop<HostBlock>,
    len: usize,
    pool: Arc<HostPool>,
    elements: PhantomData<T>,
}

impl<T: Element> Pinned<T> {
    pub(crate) fn new(pool: &Arc<HostPool>, len: usize, zeroed: bool) -> Result<Self> {
        let block = pool.take_for_buffer(Layout::new(T::DTYPE, &[len])?.bytes(), zeroed)?;
        Ok(Self::wrap(pool, block, len))
    }

    /// Like `new`, for a buffer that lives long: its block is barely larger than asked for, and
    /// is ordinary memory if the pinned budget is full.
    pub(crate) fn lasting(pool: &Arc<HostPool>, len: usize, zeroed: bool) -> Result<Self> {
        let bytes = Layout::new(T::DTYPE, &[len])?.bytes();
        let block = pool.take(bytes, zeroed).or_else(|refusal| {
            pool.driver().check()?;
            pool.note_refusal(&refusal);
            HostBlock::pageable(pool.driver(), bytes)
        })?;
        Ok(Self::wrap(pool, block, len))
    }

    pub(crate) fn register(pool: &Arc<HostPool>, mut values: Vec<T>) -> Self {
        let bytes = NonNull::from(bytemuck::cast_slice_mut::<T, u8>(&mut values));
        // SAFETY: moving a vector does not move its elements, and nothing else can reach it.
        unsafe { Self::adopt(pool, bytes, Box::new(values)) }
    }

    /// # Safety
    /// `bytes` are initialised elements, which `owner` keeps allocated and nothing else uses.
    pub(crate) unsafe fn adopt(
        pool: &Arc<HostPool>,
        bytes: NonNull<[u8]>,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        // SAFETY: the caller's promise is passed on.
        let mut block = unsafe { HostBlock::adopt(pool.driver(), bytes, owner) };
        pool.register(&mut block);
        Self::wrap(pool, block, bytes.len() / size_of::<T>())
    }

    fn wrap(pool: &Arc<HostPool>, block: HostBlock, len: usize) -> Self {
        Self { block: ManuallyDrop::new(block), len, pool: pool.clone(), elements: PhantomData }
    }

    /// Whether all of it is really page-locked.
    ///
    /// Where the driver refuses, the buffer works all the same, at the speed of pageable memory,
    /// and [`Device::notices`](crate::Device::notices) says why.
    pub fn is_pinned(&self) -> bool {
        self.block.pinned_bytes() == self.block.len()
    }

    /// The elements as a vector: the very one that was [registered](crate::Device::register), or
    /// else a copy. Unregistering waits until the GPU is idle.
    pub fn into_vec(mut self) -> Vec<T> {
        self.block.take_owner().unwrap_or_else(|| self.to_vec())
    }
}

impl<T: Element> Deref for Pinned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block holds `len` aligned, initialised elements, and a transfer that writes
        // them owns or mutably borrows `self`.
        unsafe { std::slice::from_raw_parts(self.block.ptr().cast().as_ptr(), self.len) }
    }
}

impl<T: Element> DerefMut for Pinned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and any transfer at all owns or borrows `self`.
        unsafe { std::slice::from_raw_parts_mut(self.block.ptr().cast().as_ptr(), self.len) }
    }
}

impl<T: Element> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        self.pool.give_back(unsafe { ManuallyDrop::take(&mut self.block) });
    }
}

impl<T: Element> fmt::Debug for Pinned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pinned({})", Layout::of(self))
    }
}

impl<T: Element> Source for Pinned<T> {
    fn layout(&self) -> Layout {
        Layout::of(self)
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        Source::fill_range(&**self, range, out)
    }

    fn hints(&self) -> Hints {
        (**self).hints()
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        (**self).memory(first)
    }
}

impl<'a, T: Element> From<&'a mut Pinned<T>> for Destination<'a> {
    fn from(pinned: &'a mut Pinned<T>) -> Self {
        (&mut **pinned).into()
    }
}
