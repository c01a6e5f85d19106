//! One array for the CPU and the device.
//!
//! `policy` picks a placement, and `ledger` knows which side is current; both are pure. `storage`
//! applies the ledger to a `mirror`, or to one allocation that is used `in_place`. This file adds
//! the element type, and the borrows that keep the two sides apart.
#![allow(unsafe_code)]

mod builder;
mod growth;
mod in_place;
mod ledger;
mod mirror;
mod policy;
mod storage;

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::ptr::NonNull;

use bytemuck::Pod;

pub use builder::SharedBuilder;
use ledger::Side;
use policy::PlacementRequest;
use storage::Storage;

use crate::memory::Mode;
use crate::{Array, DType, Device, Error, Placement, Queue, Region, Result, Use};

/// A growable array that both the CPU and kernels use.
///
/// Each side asks to read, write or overwrite it, or a range of it, and only what is stale and
/// needed moves. Where the device shares the host's memory, nothing does. The host's slices borrow
/// the array mutably, so a use that would conflict with one does not compile.
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// let queue = gpu.queue()?;
/// let frame = gpu.upload(&[1.0f32, 2.0, 3.0])?;
/// let mut result = gpu.shared::<f32>(3)?;
///
/// result.copy_from(&queue, &frame)?; // an overwrite: the old contents never travel
/// result.prefetch_to_host(..)?; // a download starts, if this device needs one
/// assert_eq!(result.host()?, [1.0, 2.0, 3.0]);
/// # Ok::<(), pinflow::Error>(())
/// ```
///
/// `T` is an [`Element`](crate::Element) or any other plain type, such as your own struct, with an
/// alignment of at most 16.
///
/// Unless it is [mirrored](Placement::Mirrored), dropping it waits for the kernels that use it.
pub struct Shared<T: Pod> {
    storage: Storage,
    reason: String,
    may_move: bool,
    host_reads: bool,
    elements: PhantomData<T>,
}

/// Properties and prefetching.
impl<T: Pod> Shared<T> {
    fn new(storage: Storage, request: &PlacementRequest, reason: String) -> Self {
        const { assert!(align_of::<T>() <= 16, "a shared array aligns to at most 16 bytes") };
        let may_move = !request.lasting_address;
        let host_reads = !request.host_writes_only;
        Self { storage, reason, may_move, host_reads, elements: PhantomData }
    }

    /// How many elements of the storage hold `count` values of `T`. It saturates.
    fn stored(count: usize) -> usize {
        count.saturating_mul(size_of::<T>() / DType::holding::<T>().size())
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.storage.array().len() / Self::stored(1)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The device that it is shared with.
    pub fn device(&self) -> &Device {
        self.storage.array().device()
    }

    /// Where it keeps its elements.
    pub fn placement(&self) -> Placement {
        self.storage.offer().placement
    }

    /// Why it has that placement, and what was wrong with any better one.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Whether the elements are known to exist only once.
    pub fn is_zero_copy(&self) -> bool {
        self.storage.offer().zero_copy
    }

    /// Whether the host may use its [`address`](Self::address) without asking first.
    pub fn is_coherent(&self) -> bool {
        self.storage.offer().coherent
    }

    /// Where the host finds the first element until the array outgrows its capacity. `None` if the
    /// driver may map it elsewhere each time.
    ///
    /// The pointer may be used as the last slice from [`host`](Self::host) or its like could, until
    /// the array's next use. If the array [is coherent](Self::is_coherent), it may be used whenever
    /// no kernel is using the array, as after [`wait`](Self::wait).
    pub fn address(&self) -> Option<NonNull<T>> {
        self.storage.address().map(NonNull::cast)
    }

    /// Waits until every kernel and transfer that uses the array is done on the device.
    pub fn wait(&self) -> Result<()> {
        self.storage.array().wait()
    }

    /// Gives up the values of a range, or with `..` of all elements, so that they never move again.
    /// Until they are overwritten, reading them is an error.
    pub fn discard(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        self.storage.discard(self.resolve(range))
    }

    /// Starts what reading `range` on the host will need, behind the kernels that write it, and
    /// returns. The move overlaps any other kernel.
    pub fn prefetch_to_host(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        self.storage.prefetch(Side::Host, self.resolve(range))
    }

    /// Starts what reading `range` on the device will need, and returns.
    pub fn prefetch_to_device(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        self.storage.prefetch(Side::Device, self.resolve(range))
    }

    /// `range` in the storage's elements. The storage checks its bounds.
    fn resolve(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        let start = match range.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        Self::stored(start)..Self::stored(end)
    }
}

/// The device's access, for [`Queue::submit`].
///
/// With a range, the pointer is still the whole array's, and the kernel keeps to that range. If the
/// submission fails, only what it was to write loses its value.
impl<T: Pod> Shared<T> {
    /// Asks to read every element.
    pub fn read(&self) -> Use<'_> {
        self.read_range(..)
    }

    /// Asks to read and write every element.
    pub fn write(&mut self) -> Use<'_> {
        self.write_range(..)
    }

    /// Asks to replace every element, so that the old ones do not move.
    pub fn overwrite(&mut self) -> Use<'_> {
        self.overwrite_range(..)
    }

    /// Asks to read `range`.
    pub fn read_range(&self, range: impl RangeBounds<usize>) -> Use<'_> {
        self.device_use(range, Mode::Read)
    }

    /// Asks to read and write `range`.
    pub fn write_range(&mut self, range: impl RangeBounds<usize>) -> Use<'_> {
        self.device_use(range, Mode::Write)
    }

    /// Asks to replace `range`. The rest is kept.
    pub fn overwrite_range(&mut self, range: impl RangeBounds<usize>) -> Use<'_> {
        self.device_use(range, Mode::Overwrite)
    }

    /// Overwrites it with an array of the same type and length, by a copy on the device.
    pub fn copy_from(&mut self, queue: &Queue, from: &Array) -> Result<()> {
        let all = self.matching(from)?;
        queue.submit((from.read(), self.overwrite()), |stream, (a, b)| stream.copy(a, b, all))
    }

    /// Overwrites an array of the same type and length with it, by a copy on the device.
    pub fn copy_to(&self, queue: &Queue, to: &mut Array) -> Result<()> {
        let all = self.matching(to)?;
        queue.submit((self.read(), to.overwrite()), |stream, (a, b)| stream.copy(a, b, all))
    }

    fn matching(&self, other: &Array) -> Result<Region> {
        let [ours, theirs] = [self.storage.array().layout(), other.layout()];
        if ours.len() != theirs.len() || ours.dtype() != theirs.dtype() {
            let message = format!("cannot copy between {theirs} and a shared {ours}");
            return Err(Error::invalid(message));
        }
        Ok(Region::new(self.len()))
    }

    fn device_use(&self, range: impl RangeBounds<usize>, mode: Mode) -> Use<'_> {
        let whole = Use::new(self.storage.array(), mode).counting::<T>();
        whole.tracked(self.resolve(range), &self.storage)
    }
}

/// The host's access. Each call waits for the kernels and moves that it conflicts with.
impl<T: Pod> Shared<T> {
    /// Every element, to read.
    pub fn host(&mut self) -> Result<&[T]> {
        self.host_range(..)
    }

    /// Every element, to read and write.
    pub fn host_mut(&mut self) -> Result<&mut [T]> {
        self.host_mut_range(..)
    }

    /// Every element, to replace. They hold arbitrary values, as the current ones are not fetched.
    pub fn host_overwrite(&mut self) -> Result<&mut [T]> {
        self.host_overwrite_range(..)
    }

    /// The elements of `range`, to read.
    pub fn host_range(&mut self, range: impl RangeBounds<usize>) -> Result<&[T]> {
        // SAFETY: nothing writes the elements while `self` is borrowed.
        Ok(unsafe { self.lend(range, Mode::Read)?.as_ref() })
    }

    /// The elements of `range`, to read and write.
    pub fn host_mut_range(&mut self, range: impl RangeBounds<usize>) -> Result<&mut [T]> {
        // SAFETY: nothing else uses the elements while `self` is borrowed.
        Ok(unsafe { self.lend(range, Mode::Write)?.as_mut() })
    }

    /// The elements of `range`, to replace. The rest is kept.
    pub fn host_overwrite_range(&mut self, range: impl RangeBounds<usize>) -> Result<&mut [T]> {
        // SAFETY: as in `host_mut_range`.
        Ok(unsafe { self.lend(range, Mode::Overwrite)?.as_mut() })
    }

    /// Aligned, initialised elements, which the device has finished with.
    fn lend(&mut self, range: impl RangeBounds<usize>, mode: Mode) -> Result<NonNull<[T]>> {
        if mode != Mode::Overwrite && !self.host_reads {
            return Err(Error::invalid(
                "the host cannot read a shared array that was made with `host_writes_only`. \
                 Overwrite it, or leave that out",
            ));
        }
        let range = self.resolve(range);
        let len = range.len() / Self::stored(1);
        let (first, uninitialised) = self.storage.lend(range, mode)?;
        if uninitialised {
            // SAFETY: the storage has lent that many elements for writing.
            unsafe { first.cast::<T>().write_bytes(0, len) };
        }
        Ok(NonNull::slice_from_raw_parts(first.cast(), len))
    }
}

impl<T: Pod> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layout = self.storage.array().layout();
        let device = self.device().info().id();
        write!(f, "Shared({layout} with {device}, in {})", self.placement())
    }
}
