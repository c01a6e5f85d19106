//! Device memory as users hold it, and its transfers.
#![allow(unsafe_code)]

mod buffer;
mod images;
mod pending;
mod transfers;

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

pub use buffer::Buffer;
pub use images::Images;
pub use pending::{HostBuffer, HostBufferMut, Pending, TransferError};

use crate::backend::{RawMemory, omits};
use crate::memory::{Block, Mode};
use crate::{Device, Error, Layout, Queue, Result, Use};

/// Device memory with a [`Layout`].
///
/// An array records its last write and its reads, so that a use on any queue waits only for the
/// uses that it conflicts with. Reading takes `&self`, and writing takes `&mut self`. An array may
/// be dropped while work on it is queued: its memory is not reused before that work is done.
///
/// The element type is known only at run time. A [`Buffer`] has it as a type parameter.
///
/// ```
/// use pinflow::{DType, Layout};
///
/// # let gpu = pinflow::Device::best()?;
/// let mut image = gpu.array(Layout::new(DType::F32, &[2, 2])?)?;
/// image.upload([1u16, 2, 3, 4])?;
/// image.upload_at(2, [0.5f64, 0.25])?;
/// assert_eq!(image.to_vec::<f64>()?, [1.0, 2.0, 0.5, 0.25]);
/// # Ok::<(), pinflow::Error>(())
/// ```
pub struct Array {
    device: Device,
    block: ManuallyDrop<Block>,
    layout: Layout,
}

impl Device {
    /// Allocates an array, whose contents are unspecified until they are written.
    pub fn array(&self, layout: Layout) -> Result<Array> {
        Array::allocate(self, layout, false)
    }

    /// Wraps the caller's own device memory. pinflow never frees it.
    ///
    /// Dropping the array waits for its uses. [`Array::hand_over`] does not.
    ///
    /// # Safety
    /// `memory` is a `CUdeviceptr` or `cl_mem` of this device (on `host`, an address) that holds
    /// `layout`, and stays valid until the array's uses are over. Work on it that pinflow did not
    /// see has finished, or is in a queue on which the array is [submitted](Queue::submit) for
    /// writing before any other use.
    pub unsafe fn borrow_array(&self, memory: *mut c_void, layout: Layout) -> Result<Array> {
        let memory = RawMemory(memory as usize);
        let bytes = layout.bytes();
        self.driver().check()?;
        if bytes > 0 {
            if memory.0 == 0 {
                return Err(Error::invalid(format!("the memory of a {layout} array is null")));
            }
            // SAFETY: the caller vouches for the handle.
            self.driver().call(|backend| unsafe { backend.check_memory(memory, bytes) })?;
        }
        Ok(Array::wrap(self, Block::borrowed(self.driver(), memory, bytes), layout))
    }
}

impl Array {
    /// If `mappable`, transfers map the array and copy in place. The backend must support mapping.
    pub(crate) fn allocate(device: &Device, layout: Layout, mappable: bool) -> Result<Self> {
        Ok(Self::wrap(device, device.pool().take(layout.bytes(), mappable)?, layout))
    }

    pub(crate) fn wrap(device: &Device, block: Block, layout: Layout) -> Self {
        Self { device: device.clone(), block: ManuallyDrop::new(block), layout }
    }

    /// Its element type and shape.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.layout.is_empty()
    }

    /// The device that holds the array.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Gives the same elements another shape.
    pub fn reshape(&mut self, shape: &[usize]) -> Result<()> {
        let layout = Layout::new(self.layout.dtype(), shape)?;
        if layout.len() != self.len() {
            return Err(Error::invalid(format!("cannot reshape {} to {layout}", self.layout)));
        }
        self.set_layout(layout)
    }

    /// Asks [`Queue::submit`] for access that only reads.
    pub fn read(&self) -> Use<'_> {
        Use::new(self, Mode::Read)
    }

    /// Asks [`Queue::submit`] for access that reads and writes.
    pub fn write(&mut self) -> Use<'_> {
        Use::new(self, Mode::Write)
    }

    /// Asks [`Queue::submit`] for access that replaces every element. After a write has failed,
    /// the array allows only this kind of access.
    pub fn overwrite(&mut self) -> Use<'_> {
        Use::new(self, Mode::Overwrite)
    }

    /// Waits until every transfer and kernel that uses the array is done. Fails if the last write
    /// failed. Uses of an array are ordered without this call, so it is mainly for timing.
    pub fn wait(&self) -> Result<()> {
        self.wait_until(None).map(drop)
    }

    /// Like [`wait`](Self::wait), but gives `false` if the uses take longer than `limit`.
    pub fn wait_timeout(&self, limit: Duration) -> Result<bool> {
        self.wait_until(Instant::now().checked_add(limit))
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Result<bool> {
        self.device.driver().check()?;
        let uses = self.block.dependencies(Mode::Write);
        for earlier in &uses {
            if !self.device.engine().wait_done(&earlier.fence, deadline)? {
                return Ok(false);
            }
        }
        uses.iter().try_for_each(|earlier| earlier.check()).map(|()| true)
    }

    /// Ends a [borrow](Device::borrow_array) without waiting: later work in `queue` follows every
    /// use of the array.
    pub fn hand_over(mut self, queue: &Queue) -> Result<()> {
        queue.submit(self.write(), |_, _| Ok(()))?;
        if !self.block.is_ours() {
            *self.block = Block::borrowed(self.device.driver(), RawMemory(0), 0);
        }
        Ok(())
    }

    pub(crate) fn block(&self) -> &Block {
        &self.block
    }

    /// Changes the layout to one that fits the same block.
    pub(crate) fn set_layout(&mut self, layout: Layout) -> Result<()> {
        if layout.bytes() > self.block.capacity() {
            return Err(Error::invalid(format!("{layout} does not fit a {} array", self.layout)));
        }
        self.layout = layout;
        Ok(())
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        if self.device.driver().is_forked() {
            return;
        }
        if !self.block.is_ours() && !omits!(self.device.driver(), Borrow) {
            // The owner may free the memory next. A failed write does not matter any more.
            drop(self.wait());
        }
        // SAFETY: the field is not used again.
        let block = unsafe { ManuallyDrop::take(&mut self.block) };
        if block.is_ours() {
            self.device.pool().give_back(block);
        }
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array({} on {})", self.layout, self.device.info().id())
    }
}
