//! The two kinds of store, and the cache-control instructions behind them.
//!
//! Streaming stores are weakly ordered: a [`Fence`] must follow them before their memory is used.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use super::convert::{Level, Simd};

/// The size of a cache line.
pub(super) const LINE: usize = 64;

/// `N` bytes that start on a cache line.
#[repr(align(64))]
pub(super) struct Aligned<const N: usize>([u8; N]);

/// How a copy writes its destination. Which is faster depends on the machine and the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Store {
    /// Ordinary stores, which leave the data in the cache.
    Cached,
    /// Non-temporal stores, which bypass the cache. Ordinary ones, where the CPU has none.
    Streaming,
}

/// When dropped, orders this thread's stores of the given kind before all its later ones.
pub(super) struct Fence(pub Store);

impl Drop for Fence {
    fn drop(&mut self) {
        if self.0 == Store::Streaming {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: every x86-64 CPU has the instruction.
            unsafe {
                _mm_sfence();
            }
        }
    }
}

/// Starts loading the line at `address`, which need not be valid, into the second-level cache.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Copies `bytes` with streaming stores.
///
/// # Safety
/// As for `copy_nonoverlapping`, and a fence follows.
pub(super) unsafe fn stream(simd: Simd, src: *const u8, dst: *mut u8, bytes: usize) {
    let head = (dst.addr().wrapping_neg() % LINE).min(bytes);
    let end = head + (bytes - head) / LINE * LINE;
    let _: Level = simd.level();
    // SAFETY: the three parts are the caller's bytes.
    unsafe {
        dst.copy_from_nonoverlapping(src, head);
        for i in (head..end).step_by(16) {
            _mm_stream_si128(dst.add(i).cast(), _mm_loadu_si128(src.add(i).cast()));
        }
        dst.add(end).copy_from_nonoverlapping(src.add(end), bytes - end);
    }
}
