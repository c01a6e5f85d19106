//! Writing to the page cache through a shared mapping, on Linux.
//!
//! `pwrite` locks the whole file, so threads take turns. Through a mapping they copy at once. A mapping
//! reports a failure as SIGBUS, so it is used only where none can happen: nothing else can shorten
//! the file, its space is reserved, and the pages have been made writable first.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::ptr;
use std::sync::{Arc, Mutex};

use pinflow::Coverage;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use crate::cache::{self, Cache, lock};

/// A smaller file does not repay a mapping, and a smaller write does not repay its page faults.
const LEAST_FILE: usize = 64 << 20;
const LEAST_WRITE: usize = 64 << 10;
/// The file is mapped in parts, so that its page tables do not grow with it.
const WINDOW: usize = 256 << 20;
const WINDOWS: usize = 8;
/// Written pages are unmapped in batches of this size, because each unmapping interrupts every
/// other thread.
const RESIDENT: usize = 32 << 20;
/// A huge page. Threads that write within one wait for the one that has the system clear it.
pub(super) const BEST_WRITE: usize = 2 << 20;
/// ext4, XFS, tmpfs and overlayfs. Others may need new space to write where it was reserved.
const FILE_SYSTEMS: [u32; 4] = [0xef53, 0x5846_5342, 0x0102_1994, 0x794c_7630];

pub(super) struct Mapped {
    len: usize,
    windows: Cache<usize, Window>,
    /// What has been copied, or is being copied. No two threads copy to the same bytes.
    claimed: Mutex<Coverage>,
    /// The bytes of the file that have been written and are still mapped.
    resident: Mutex<Vec<Range<usize>>>,
}

struct Window {
    start: *mut c_void,
    len: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Window {}
// SAFETY: its bytes are only written, each by the one thread that claimed it.
unsafe impl Sync for Window {}

impl Mapped {
    /// For a nameless `file` of `len` bytes, which is never shortened. `None` where it does not suit.
    pub fn new(file: &File, len: usize) -> Option<Self> {
        let suits = len >= LEAST_FILE
            && file.metadata().ok()?.blocks() as usize * 512 >= len
            && FILE_SYSTEMS.contains(&(rustix::fs::fstatfs(file).ok()?.f_type as u32));
        let windows = || cache::new(WINDOWS, WINDOWS, |_| 1);
        suits.then(|| Self {
            len,
            windows: windows(),
            claimed: Mutex::default(),
            resident: Mutex::default(),
        })
    }

    /// Writes the start of `bytes` at `offset` of `file`, and gives the rest, which needs `pwrite`.
    pub fn write<'a>(&self, file: &File, mut offset: usize, mut bytes: &'a [u8]) -> &'a [u8] {
        let range = offset..offset + bytes.len();
        if bytes.len() < LEAST_WRITE || range.end > self.len || !lock(&self.claimed).add(range) {
            return bytes;
        }
        while !bytes.is_empty() {
            let within = offset % WINDOW;
            let first = offset - within;
            let (share, rest) = bytes.split_at(bytes.len().min(WINDOW - within).min(RESIDENT));
            let map = || Window::new(file, first, WINDOW.min(self.len - first)).map(Arc::new);
            let window = self.windows.get_or_insert_with(&first, map);
            // SAFETY: the bytes lie within the file and the window, and this thread has claimed them.
            if window.and_then(|window| unsafe { window.write(within, share) }).is_err() {
                break;
            }
            self.release(offset..offset + share.len());
            offset += share.len();
            bytes = rest;
        }
        bytes
    }

    /// Counts `written`, and takes the written pages out of the process once there are many.
    fn release(&self, written: Range<usize>) {
        let mut resident = lock(&self.resident);
        resident.push(written);
        if resident.iter().map(Range::len).sum::<usize>() < RESIDENT {
            return;
        }
        let mut done = std::mem::take(&mut *resident);
        drop(resident);
        done.sort_by_key(|range| range.start);
        let goes_on = |before: &Range<usize>, after: &Range<usize>| {
            before.end == after.start && !after.start.is_multiple_of(WINDOW)
        };
        for run in done.chunk_by(goes_on) {
            let within = run[0].start % WINDOW;
            let first = run[0].start - within;
            if let Some(window) = self.windows.get(&first) {
                // If it fails, the pages stay until the window goes.
                let _ =
                    window.advise(within..run[run.len() - 1].end - first, Advice::LinuxDontNeed);
            }
        }
    }
}

impl Window {
    fn new(file: &File, offset: usize, len: usize) -> rustix::io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the system picks an address that nothing else uses.
        let start =
            unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset as u64) }?;
        let window = Self { start, len };
        // Without huge pages it is only slower.
        let _ = window.advise(0..len, Advice::LinuxHugepage);
        Ok(window)
    }

    /// # Safety
    /// The bytes from `offset` on must lie within the window, and no other thread may write them.
    unsafe fn write(&self, offset: usize, bytes: &[u8]) -> rustix::io::Result<()> {
        self.advise(offset..offset + bytes.len(), Advice::LinuxPopulateWrite)?;
        // SAFETY: by the caller's promise. No reference to the mapping exists, so `bytes` lie elsewhere.
        unsafe {
            self.start
                .cast::<u8>()
                .add(offset)
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(())
    }

    /// Gives `advice` about the pages that hold `range` of the window.
    fn advise(&self, range: Range<usize>, advice: Advice) -> rustix::io::Result<()> {
        assert!(range.end <= self.len);
        let first = range.start - range.start % rustix::param::page_size();
        // SAFETY: the pages are this window's. No advice changes what a shared mapping holds.
        unsafe { madvise(self.start.byte_add(first), range.end - first, advice) }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: it is this window's mapping, and no thread is using it.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}
