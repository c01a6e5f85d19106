//! Memory that the host and kernels both use: what a backend offers, and one allocation of it.
//!
//! A backend states facts about each kind. Which one an array gets is decided above it.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{RawMemory, RawQueue};
use crate::Result;
use crate::platform::Pages;

/// Where a [`Shared`](crate::Shared) array keeps its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Device memory, and a mirror of it in pinned host memory. Every device has it.
    Mirrored,
    /// Host memory that kernels use directly: pinned on CUDA, ordinary on `host`.
    HostMemory,
    /// CUDA managed memory.
    Managed,
    /// OpenCL fine-grained shared virtual memory.
    FineSvm,
    /// OpenCL coarse-grained shared virtual memory.
    CoarseSvm,
    /// Host pages given to a Mali with `clImportMemoryARM`.
    ArmImport,
    /// An OpenCL buffer over aligned host pages: `CL_MEM_USE_HOST_PTR`.
    UseHostPtr,
    /// An OpenCL buffer that the host maps: `CL_MEM_ALLOC_HOST_PTR`.
    AllocHostPtr,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mirrored => "device memory with a mirror",
            Self::HostMemory => "host memory",
            Self::Managed => "managed memory",
            Self::FineSvm => "fine-grained SVM",
            Self::CoarseSvm => "coarse-grained SVM",
            Self::ArmImport => "imported host memory",
            Self::UseHostPtr => "a USE_HOST_PTR buffer",
            Self::AllocHostPtr => "an ALLOC_HOST_PTR buffer",
        })
    }
}

/// What one placement is like on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    pub placement: Placement,
    /// Whether the driver is known to keep no second copy.
    pub zero_copy: bool,
    /// Whether the host finds it at the same address every time.
    pub lasting_address: bool,
    /// Whether waiting for the device is all it takes to see its writes, and the reverse.
    pub coherent: bool,
    /// Whether the CPU caches it.
    pub cached: bool,
    /// Whether it counts against the pinned budget instead of the device's.
    pub pinned: bool,
    /// Present if it can be made from existing memory.
    pub adopts: Option<Alignment>,
}

impl Offer {
    /// An offer with every guarantee, which adopts nothing.
    pub(crate) const fn ideal(placement: Placement) -> Self {
        Self {
            placement,
            zero_copy: true,
            lasting_address: true,
            coherent: true,
            cached: true,
            pinned: false,
            adopts: None,
        }
    }

    /// Whether the host must map it before using it, and unmap it before a kernel does.
    pub(crate) fn needs_mapping(&self) -> bool {
        !(self.coherent && self.zero_copy)
    }
}

/// What the address and the size of adopted memory must be multiples of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Alignment {
    pub start: usize,
    pub size: usize,
}

impl Alignment {
    pub(crate) const ANY: Self = Self { start: 1, size: 1 };
}

/// Initialised host memory that stays allocated while any clone lives.
#[derive(Clone)]
pub(crate) struct HostMemory {
    pub bytes: NonNull<[u8]>,
    /// Absent if the caller keeps the memory allocated until the array is dropped.
    pub owner: Option<Arc<dyn Any + Send + Sync>>,
}

// SAFETY: it only names memory. Whoever uses the pointer answers for the access.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// Zeroed pages that nothing else shares.
    pub(crate) fn pages(bytes: usize) -> Result<Self> {
        let pages = Pages::new(bytes)?;
        let bytes = NonNull::slice_from_raw_parts(pages.ptr(), bytes);
        Ok(Self { bytes, owner: Some(Arc::new(pages)) })
    }

    pub(crate) fn ptr(&self) -> NonNull<u8> {
        self.bytes.cast()
    }

    pub(crate) fn address(&self) -> usize {
        self.ptr().as_ptr() as usize
    }
}

/// The placements of a backend, other than a mirror.
pub(crate) trait Sharing {
    /// What the device has, best first.
    fn offers(&self) -> Vec<Offer>;

    /// A placement that transfers can fill in place: the host maps it without a copy, and caches it.
    fn mappable(&self) -> Option<Placement>;

    /// At least `bytes` in an offered placement: `adopted`, which is that long and has the
    /// offer's alignment, or else new memory of any content.
    ///
    /// The result keeps `adopted` for as long as the driver may use it. An error does not.
    unsafe fn share(
        &self,
        placement: Placement,
        bytes: usize,
        adopted: Option<&HostMemory>,
    ) -> Result<Box<dyn RawShared>>;
}

/// What the host does with mapped bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MapAccess {
    Read,
    /// Changes some of them, or reads them too.
    Write,
    /// Writes every byte, so the old ones need not be there.
    Overwrite,
}

/// One allocation from [`Sharing::share`]. Ranges are in bytes, inside it, and not empty.
///
/// Only `free` gives it back. If that fails or cannot be called, it is forgotten, not dropped.
pub(crate) trait RawShared: Send + Sync {
    /// What kernels and commands take.
    fn memory(&self) -> RawMemory;

    /// Where the host finds it, if that never changes.
    fn address(&self) -> Option<NonNull<u8>>;

    /// Enqueues a mapping. The address is usable only once a later event of the queue has completed,
    /// and no queued work may touch the memory until the matching `unmap` has run. Only
    /// [mappable](Sharing::mappable) memory has several at a time.
    unsafe fn map(&self, _: RawQueue, range: Range<usize>, _: MapAccess) -> Result<NonNull<u8>> {
        let start = self.address().expect("memory that needs no mapping has an address");
        // SAFETY: the range lies in the allocation.
        Ok(unsafe { start.add(range.start) })
    }

    /// Enqueues the end of the mapping that gave `ptr`.
    unsafe fn unmap(&self, _: RawQueue, _ptr: NonNull<u8>) -> Result<()> {
        Ok(())
    }

    /// Enqueues a hint that kernels are about to use `range`.
    unsafe fn prefetch(&self, _: RawQueue, _range: Range<usize>) -> Result<()> {
        Ok(())
    }

    /// Enqueues a hint that kernels are about to overwrite `range`, which may change its bytes to
    /// any initialised ones, even if the call fails.
    unsafe fn discard(&self, _: RawQueue, _range: Range<usize>) -> Result<()> {
        Ok(())
    }

    /// Frees it. It is not mapped, and no queued work uses it.
    unsafe fn free(&self) -> Result<()>;
}
