//! What the driver knows about an address, whoever allocated it.

use std::ffi::{c_uint, c_void};
use std::ops::Range;

use super::api::*;
use super::context::Entered;
use crate::{DeviceInfo, Error, Result};

pub(super) struct Pointer {
    address: usize,
    /// Zero for memory that the driver does not know.
    memory_type: CUmemorytype,
    managed: bool,
    ordinal: i32,
    /// The allocation around the address.
    extent: Option<Range<usize>>,
}

/// Reads attributes of `address`. Unlike `cuPointerGetAttribute`, this succeeds on ordinary memory.
///
/// # Safety
/// Each slot points to a value of its attribute's type.
unsafe fn read<const N: usize>(
    cuda: &Entered<'_>,
    address: usize,
    slots: [(CUpointer_attribute, *mut c_void); N],
) -> Result<()> {
    let mut which = slots.map(|slot| slot.0);
    let mut values = slots.map(|slot| slot.1);
    // SAFETY: the caller vouches for the slots, and the address is not dereferenced.
    let status = unsafe {
        cuda.cuPointerGetAttributes(N as c_uint, which.as_mut_ptr(), values.as_mut_ptr(), address)
    };
    cuda.check(status, "cuPointerGetAttributes", format_args!("look up the address {address:#x}"))
}

impl Pointer {
    pub fn query(cuda: &Entered<'_>, address: usize) -> Result<Self> {
        let mut memory_type = 0_i32;
        let mut managed = 0_u32;
        let mut ordinal = 0_i32;
        let mut start = 0_usize;
        let mut len = 0_usize;
        let slots = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut memory_type).cast()),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut managed).cast()),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut ordinal).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (&raw mut start).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut len).cast()),
        ];
        // SAFETY: each slot has the type of its attribute.
        unsafe { read(cuda, address, slots)? };

        // Where pinned memory has a second address on the device, the range may be given there.
        let range = start..start.saturating_add(len);
        let mut inside = address;
        if memory_type == CU_MEMORYTYPE_HOST && !range.is_empty() && !range.contains(&address) {
            let slot = (CU_POINTER_ATTRIBUTE_DEVICE_POINTER, (&raw mut inside).cast());
            // SAFETY: the slot is a device pointer.
            unsafe { read(cuda, address, [slot])? };
        }
        let first = range.contains(&inside).then(|| address.checked_sub(inside - start)).flatten();
        let extent = first.map(|first| first..first.saturating_add(len));
        Ok(Self { address, memory_type, managed: managed != 0, ordinal, extent })
    }

    pub fn pinned_extent(self) -> Option<Range<usize>> {
        self.extent.filter(|_| self.memory_type == CU_MEMORYTYPE_HOST && !self.managed)
    }

    /// Checks that `bytes` from this address are managed memory, and if `whole`, begin an allocation.
    pub fn check_managed(self, bytes: usize, whole: bool) -> Result<()> {
        let problem = match self.extent.filter(|_| self.managed) {
            None => "is not managed memory",
            Some(extent) if extent.end - self.address < bytes => "is too near its allocation's end",
            Some(extent) if whole && extent.start != self.address => {
                "does not begin its allocation, as a device without concurrent managed access needs"
            }
            Some(_) => return Ok(()),
        };
        Err(Error::invalid(format!("the address {:#x} {problem}", self.address)))
    }

    /// Checks that `bytes` from this address are memory of `device`.
    pub fn check_on(self, device: &DeviceInfo, bytes: usize) -> Result<()> {
        let room = self.extent.map_or(usize::MAX, |extent| extent.end - self.address);
        let problem = match self.memory_type {
            0 => "is not CUDA memory. Is it a host address, or already freed?".into(),
            CU_MEMORYTYPE_HOST if !self.managed && !device.shares_memory => {
                "is pinned host memory, not device memory".into()
            }
            CU_MEMORYTYPE_DEVICE if !self.managed && self.ordinal as usize != device.index => {
                format!("is memory of cuda:{}, not of {}", self.ordinal, device.id())
            }
            _ if room < bytes => format!("has {room} bytes left in its allocation, not {bytes}"),
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("the address {:#x} {problem}", self.address)))
    }
}
