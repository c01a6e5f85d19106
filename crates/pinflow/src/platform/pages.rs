//! Zeroed, page-aligned host memory straight from the operating system.

use std::ptr::NonNull;

use crate::{Bytes, Error, ErrorKind, Result};

/// The smallest page size of the supported systems.
pub(crate) const PAGE: usize = 4096;
/// The size of a transparent huge page.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// An allocation that shares no page with any other, and becomes resident only when touched.
#[derive(Debug)]
pub(crate) struct Pages {
    base: NonNull<u8>,
    mapped: usize,
    ptr: NonNull<u8>,
}

// SAFETY: `Pages` owns its memory, and hands out only raw pointers.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// At least `bytes`, in huge pages where the size and the system allow.
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let align = if bytes >= HUGE_PAGE { HUGE_PAGE } else { PAGE };
        let mapped = bytes.max(1).saturating_add(align - PAGE);
        let base = NonNull::new(map(mapped)).ok_or_else(|| {
            let message = format!("the system has no room for {} of host memory", Bytes(bytes));
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        // SAFETY: `base` is page-aligned, and the mapping is longer by the largest possible offset.
        let ptr = unsafe { base.add(base.align_offset(align)) };
        prefer_huge_pages(ptr, bytes);
        Ok(Self { base, mapped, ptr })
    }

    pub(crate) fn ptr(&self) -> NonNull<u8> {
        self.ptr
    }
}

/// Asks for huge pages behind the whole ones in this range, which cuts page faults 512-fold.
pub(crate) fn prefer_huge_pages(ptr: NonNull<u8>, bytes: usize) {
    let skip = ptr.align_offset(HUGE_PAGE);
    let whole = bytes.saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        // SAFETY: the advice changes no contents, and a failure only costs speed.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(ptr.as_ptr().wrapping_add(skip).cast(), whole, libc::MADV_HUGEPAGE);
        }
    }
}

#[cfg(unix)]
fn map(bytes: usize) -> *mut u8 {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new anonymous mapping touches no existing memory.
    let ptr = unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, kind, -1, 0) };
    if ptr == libc::MAP_FAILED { std::ptr::null_mut() } else { ptr.cast() }
}

#[cfg(not(unix))]
fn map(bytes: usize) -> *mut u8 {
    match std::alloc::Layout::from_size_align(bytes, PAGE) {
        // SAFETY: `bytes` is not zero.
        Ok(layout) => unsafe { std::alloc::alloc_zeroed(layout.pad_to_align()) },
        Err(_) => std::ptr::null_mut(),
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the allocation that `map` made, with its size.
        unsafe {
            #[cfg(unix)]
            libc::munmap(self.base.as_ptr().cast(), self.mapped);
            #[cfg(not(unix))]
            std::alloc::dealloc(
                self.base.as_ptr(),
                std::alloc::Layout::from_size_align_unchecked(self.mapped, PAGE).pad_to_align(),
            );
        }
    }
}
