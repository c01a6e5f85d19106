//! Memory for the devices that live in RAM, and the copies that they run on it.
//!
//! A memory handle is the address of its first byte, so a handle plus an offset is a handle too.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;

use crate::backend::{Command, Place};
use crate::{Bytes, Error, ErrorKind, Result};

/// What CUDA guarantees for device memory, and so what kernels assume.
const ALIGNMENT: usize = 256;

/// Zeroed bytes, aligned like device memory. A large block takes no RAM until it is touched.
pub(in crate::backend) struct Block {
    /// Used only through `range`.
    _padded: Vec<u8>,
    range: Range<usize>,
}

impl Block {
    pub fn new(bytes: usize) -> Result<Self> {
        // A large alignment would make the allocator write every page. With padding it uses `calloc`.
        let Ok(mut padded) = bytemuck::try_zeroed_vec(bytes.saturating_add(ALIGNMENT)) else {
            let message = format!("the host has no room for {}", Bytes(bytes));
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        };
        let start = (padded.as_mut_ptr() as usize).next_multiple_of(ALIGNMENT);
        Ok(Self { _padded: padded, range: start..start + bytes })
    }

    pub fn range(&self) -> Range<usize> {
        self.range.clone()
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
            Command::CopyRows { .. } => command.rows().for_each(|row| run(row)),
            Command::Zero { to, bytes } => to.address().write_bytes(0, bytes),
        }
    }
}
