//! Memory for the devices that live in RAM, and the copies that they run on it.
//!
//! A memory handle is the address of its first byte, so a handle plus an offset is a handle too.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::{self, NonNull};

use crate::backend::{Command, Place};
use crate::{Bytes, Error, ErrorKind, Result};

/// What CUDA guarantees for device memory, and so what kernels assume.
const ALIGNMENT: usize = 256;

/// Zeroed bytes, aligned like device memory. A large block takes no RAM until it is touched.
pub(in crate::backend) struct Block {
    base: NonNull<u8>,
    layout: Layout,
}

// SAFETY: a block only owns its allocation, and hands out nothing but its address.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    pub fn new(bytes: usize) -> Result<Self> {
        // Asked for a large alignment, the allocator writes every page. Padding keeps it on `calloc`.
        let layout = bytes.checked_add(ALIGNMENT).and_then(|size| Layout::array::<u8>(size).ok());
        let block = layout.and_then(|layout| {
            // SAFETY: the layout is not empty.
            Some(Self { base: NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?, layout })
        });
        block.ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, format!("the host has no room for {}", Bytes(bytes)))
        })
    }

    pub fn ptr(&self) -> NonNull<u8> {
        let padding = self.base.addr().get().wrapping_neg() % ALIGNMENT;
        // SAFETY: the padding is part of the allocation.
        unsafe { self.base.add(padding) }
    }

    pub fn range(&self) -> Range<usize> {
        let start = self.ptr().as_ptr() as usize;
        start..start + self.layout.size() - ALIGNMENT
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `new` allocated `base` with this layout.
        unsafe { alloc::dealloc(self.base.as_ptr(), self.layout) }
    }
}

/// Disjoint address ranges, each with a value.
pub(in crate::backend) struct Extents<T>(BTreeMap<usize, (usize, T)>);

impl<T> Default for Extents<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Extents<T> {
    /// The last extent that shares a byte with `range`.
    pub fn overlapping(&self, range: &Range<usize>) -> Option<(Range<usize>, &T)> {
        let (&start, (end, value)) = self.0.range(..range.end).next_back()?;
        (*end > range.start).then_some((start..*end, value))
    }

    pub fn holding(&self, address: usize) -> Option<(Range<usize>, &T)> {
        self.overlapping(&(address..address.saturating_add(1)))
    }

    /// Adds a range that overlaps no other.
    pub fn insert(&mut self, range: Range<usize>, value: T) {
        self.0.insert(range.start, (range.end, value));
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn iter(&self) -> impl Iterator<Item = (Range<usize>, &T)> {
        self.0.iter().map(|(&start, (end, value))| (start..*end, value))
    }

    pub fn remove(&mut self, start: usize) -> Option<T> {
        self.0.remove(&start).map(|(_, value)| value)
    }
}

impl Place {
    /// The address, on a device whose handles are addresses.
    pub(in crate::backend) fn address(self) -> *mut u8 {
        (self.memory.0 + self.offset) as *mut u8
    }
}

/// Carries out `command` on the calling thread.
///
/// # Safety
/// Its handles are addresses, and its ranges are valid and free of conflicting access.
pub(in crate::backend) unsafe fn run(command: Command) {
    // SAFETY: the caller vouches for the ranges, and a command's two sides never overlap.
    unsafe {
        match command {
            Command::Upload { from, to, bytes } => {
                ptr::copy_nonoverlapping(from, to.address(), bytes);
            }
            Command::Download { from, to, bytes } => {
                ptr::copy_nonoverlapping(from.address(), to, bytes);
            }
            Command::Copy { from, to, bytes } => {
                ptr::copy_nonoverlapping(from.address(), to.address(), bytes);
            }
            Command::CopyRows { from, from_pitch, to, to_pitch, bytes, rows } => {
                for row in 0..rows {
                    let source = from.address().add(row * from_pitch);
                    ptr::copy_nonoverlapping(source, to.address().add(row * to_pitch), bytes);
                }
            }
            Command::Zero { to, bytes } => to.address().write_bytes(0, bytes),
        }
    }
}
