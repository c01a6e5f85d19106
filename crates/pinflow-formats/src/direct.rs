//! Reading past the page cache, for data that is not in it and would not fit.
//!
//! Such data would only push everything else out, and filling the cache takes most of the CPU time
//! of a cold read. A part that is cached already is read from there.

use std::collections::HashSet;
use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use pinflow::Result;

use crate::buffers::{self, ALIGNMENT};
use crate::cache::{self, Cache, lock};
use crate::platform::{DirectFile, FileId};

/// A smaller read gains more from the system's reading ahead.
const SMALLEST_READ: usize = 64 << 10;
const LARGEST_READ: usize = 4 << 20;
/// The size of read that keeps a disk busy.
const GOOD_READ: usize = 1 << 20;
/// Asking whether a page is cached costs a small read if it is not, so such an answer is kept for
/// so many reads.
const READS_PER_PROBE: usize = 32;
const OPEN_FILES: usize = 16;
/// A file of this size counts once, however often it is opened.
const LARGE_FILE: usize = 64 << 20;

/// What the files of one data set share.
pub(crate) struct DirectReads {
    /// The most data that goes through the cache.
    limit: usize,
    total: AtomicUsize,
    counted: Mutex<HashSet<FileId>>,
    /// The files opened for direct reads, by an input's id. `None` where the file system has no
    /// direct reads.
    files: Cache<usize, Option<DirectFile>>,
    /// The reads to go before the next probe.
    unprobed: AtomicUsize,
}

impl DirectReads {
    /// `PINFLOW_DIRECT_IO` of 1 says that no data fits the cache, and 0 that all does.
    pub fn new() -> Self {
        Self::with_limit(match std::env::var("PINFLOW_DIRECT_IO").as_deref() {
            Ok("1") => 0,
            Ok("0") => usize::MAX,
            _ => pinflow::host_memory() / 4 * 3,
        })
    }

    fn with_limit(limit: usize) -> Self {
        Self {
            limit,
            total: AtomicUsize::new(0),
            counted: Mutex::default(),
            files: cache::new(OPEN_FILES, OPEN_FILES, |_| 1),
            unprobed: AtomicUsize::new(0),
        }
    }

    /// Counts a file of `len` bytes towards the size of the data.
    pub fn count(&self, file: &FileId, len: usize) {
        if !self.exceeds_cache()
            && (len < LARGE_FILE || lock(&self.counted).insert(file.to_owned()))
        {
            self.total.fetch_add(len, Ordering::Relaxed);
        }
    }

    /// Whether the data is too large for the cache.
    fn exceeds_cache(&self) -> bool {
        self.total.load(Ordering::Relaxed) > self.limit
    }

    /// The bytes that are best read at a time, if that matters.
    pub fn granule(&self) -> Option<usize> {
        self.exceeds_cache().then_some(GOOD_READ)
    }

    /// Fills `out` from the input `id`, which is open as `file`, if that is best done directly and
    /// works. An ordinary read then gives any error.
    pub fn read(&self, id: usize, file: &File, offset: usize, out: &mut [u8]) -> bool {
        if out.len() < SMALLEST_READ || !self.exceeds_cache() {
            return false;
        }
        let open = || Result::<_>::Ok(Arc::new(DirectFile::reopen(file)));
        let Ok(opened) = self.files.get_or_insert_with(&id, open) else { return false };
        let Some(file) = &*opened else { return false };
        let middle = offset + out.len() / 2;
        let count_down = |left: usize| left.checked_sub(1);
        let probes =
            self.unprobed.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count_down).is_err();
        if probes {
            if file.is_cached(middle) {
                return false;
            }
            self.unprobed.store(READS_PER_PROBE, Ordering::Relaxed);
        }
        let mut pieces = (offset..).step_by(LARGEST_READ).zip(out.chunks_mut(LARGEST_READ));
        let result = pieces.try_for_each(|(offset, out)| read_aligned(file, offset, out));
        if probes {
            file.evict(middle / ALIGNMENT * ALIGNMENT, ALIGNMENT);
        }
        result.is_ok()
    }
}

/// Goes through a buffer of this thread where `out` is unaligned, or is memory that a disk cannot
/// write to.
fn read_aligned(file: &DirectFile, offset: usize, out: &mut [u8]) -> Result<()> {
    let is_aligned = (offset | out.len() | out.as_ptr().addr()).is_multiple_of(ALIGNMENT);
    if is_aligned && file.read_at_least(offset, out, out.len()).is_ok() {
        return Ok(());
    }
    let skip = offset % ALIGNMENT;
    buffers::with((skip + out.len()).next_multiple_of(ALIGNMENT), |buffer| {
        file.read_at_least(offset - skip, buffer, skip + out.len())?;
        out.copy_from_slice(&buffer[skip..][..out.len()]);
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::platform::file_id;

    #[test]
    fn only_cold_parts_of_data_that_is_too_large_are_read_directly_and_stay_cold() {
        let bytes: Vec<_> = (0..9_000_001usize).map(|at| (at % 251) as u8).collect();
        let folder = std::env::current_exe().unwrap().with_file_name("");
        let mut file = tempfile::tempfile_in(&folder).unwrap();
        file.write_all(&bytes).and_then(|()| file.sync_all()).unwrap();
        let id = file_id(&folder, &file.metadata().unwrap());
        let reads = DirectReads::with_limit(10_000_000);
        let read = |offset: usize, len| {
            let read = buffers::with(len, |out| {
                let is_direct = reads.read(0, &file, offset, out);
                assert!(!is_direct || *out == bytes[offset..][..len]);
                Ok(is_direct)
            });
            read.unwrap()
        };
        reads.count(&id, bytes.len());
        assert!(!reads.exceeds_cache());
        reads.count(&id, bytes.len());
        assert!(reads.exceeds_cache() && !read(5, 100_000));

        let uncached = DirectFile::reopen(&file).inspect(|file| file.evict(0, 1 << 30));
        let Some(uncached) = uncached.filter(|file| !file.is_cached(0)) else {
            // Unlike `eprintln!`, this is not captured by the test harness.
            return std::io::stderr().write_all(b"skipped: no direct reads here\n").unwrap();
        };
        assert!(
            read(128, 5_000_000)
                && read(8192, 1 << 20)
                && read(8_000_000, 1_000_001)
                && !read(7, 100)
        );
        assert!(!uncached.is_cached(1_000_000));
    }
}
