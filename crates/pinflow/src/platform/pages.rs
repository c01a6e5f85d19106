//! Zeroed, page-aligned host memory straight from the operating system.

use std::ptr::NonNull;

use memmap2::{MmapMut, MmapRaw};

use crate::{Bytes, Error, ErrorKind, Result};

/// The smallest page size of the supported systems.
pub(crate) const PAGE: usize = 4096;
/// The size of a transparent huge page.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// An allocation that shares no page with any other, and becomes resident only when touched.
#[derive(Debug)]
pub(crate) struct Pages {
    mapping: MmapRaw,
    /// The bytes before the first that is aligned.
    padding: usize,
}

impl Pages {
    /// At least `bytes`, in huge pages where the size and the system allow.
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let align = if bytes >= HUGE_PAGE { HUGE_PAGE } else { PAGE };
        let mapping =
            MmapMut::map_anon(bytes.max(1).saturating_add(align - PAGE)).map_err(|_| {
                let message = format!("the system has no room for {} of host memory", Bytes(bytes));
                Error::new(ErrorKind::OutOfMemory, message)
            })?;
        let pages = Self { padding: mapping.as_ptr().align_offset(align), mapping: mapping.into() };
        prefer_huge_pages(pages.ptr(), bytes);
        Ok(pages)
    }

    pub(crate) fn ptr(&self) -> NonNull<u8> {
        NonNull::new(self.mapping.as_mut_ptr().wrapping_add(self.padding)).expect("it is mapped")
    }

    /// Gives the RAM back to the system, and keeps the addresses.
    ///
    /// # Safety
    /// Nothing needs the contents any more.
    pub(crate) unsafe fn discard(&self) {
        #[cfg(unix)]
        // SAFETY: the caller's promise. After a failure the RAM goes back with the addresses.
        let _ = unsafe { self.mapping.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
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
