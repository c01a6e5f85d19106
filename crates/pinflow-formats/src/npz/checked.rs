//! Verifying a member's CRC-32 while many threads read its parts in any order.
//!
//! Each read is summed by its own thread, and the sums of neighbouring runs are combined. The read
//! that completes the member fails if the sum is wrong, and so does every later one.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use crc32fast::Hasher;
use pinflow::{Error, Result};

use crate::cache::lock;
use crate::payload::Payload;

/// Once reads have left more separate runs than this, the member is verified in a pass of its own.
const MAX_RUNS: usize = 1024;
const PASS_BLOCK: usize = 1 << 20;

pub(super) struct Checked {
    elements: Box<dyn Payload>,
    len: usize,
    /// The checksum of the member's bytes before the elements.
    header_sum: Hasher,
    expected: u32,
    damaged: Error,
    /// The runs that have been read, by their start: the end and the sum. Absent once a thread has
    /// taken on the verdict.
    runs: Mutex<Option<BTreeMap<usize, (usize, Hasher)>>>,
    verdict: OnceLock<Result<()>>,
}

impl Checked {
    /// `expected` is the sum of `header` and the `len` bytes of `elements`.
    pub fn new(
        elements: Box<dyn Payload>,
        header: &[u8],
        len: usize,
        expected: u32,
        damaged: Error,
    ) -> Self {
        let runs = Mutex::new(Some(BTreeMap::new()));
        let header_sum = sum(header);
        Self { elements, len, header_sum, expected, damaged, runs, verdict: OnceLock::new() }
    }

    /// Counts the `bytes` at `start`, and gives the verdict if it is now due.
    fn count(&self, mut start: usize, bytes: &[u8]) -> Option<Result<()>> {
        let mut end = start + bytes.len();
        let mut run_sum = sum(bytes);
        let mut guard = lock(&self.runs);
        let runs = guard.as_mut()?;
        let before = runs.range(..end).next_back().map(|(&start, &(end, _))| start..end);
        if before.as_ref().is_some_and(|before| before.start <= start && end <= before.end) {
            return None;
        }
        // A sum cannot be cut, so a read that overlaps another in part cannot be counted.
        let overlaps = before.as_ref().is_some_and(|before| before.end > start);
        if overlaps || runs.len() >= MAX_RUNS {
            *guard = None;
            drop(guard);
            return Some(self.sum_all().and_then(|all| self.judge(&all)));
        }
        if let Some((after_end, after_sum)) = runs.remove(&end) {
            run_sum.combine(&after_sum);
            end = after_end;
        }
        if let Some(before) = before.filter(|before| before.end == start) {
            let (_, mut before_sum) = runs.remove(&before.start)?;
            before_sum.combine(&run_sum);
            run_sum = before_sum;
            start = before.start;
        }
        if end - start < self.len {
            runs.insert(start, (end, run_sum));
            return None;
        }
        *guard = None;
        Some(self.judge(&run_sum))
    }

    fn sum_all(&self) -> Result<Hasher> {
        let mut all = Hasher::new();
        let mut buffer = vec![0; PASS_BLOCK.min(self.len)];
        for offset in (0..self.len).step_by(PASS_BLOCK) {
            let block = &mut buffer[..PASS_BLOCK.min(self.len - offset)];
            self.elements.read(offset, block)?;
            all.update(block);
        }
        Ok(all)
    }

    fn judge(&self, elements_sum: &Hasher) -> Result<()> {
        let mut whole = self.header_sum.clone();
        whole.combine(elements_sum);
        if whole.finalize() == self.expected { Ok(()) } else { Err(self.damaged.clone()) }
    }
}

impl Payload for Checked {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.elements.read(offset, out)?;
        if self.verdict.get().is_none()
            && !out.is_empty()
            && let Some(verdict) = self.count(offset, out)
        {
            self.verdict.get_or_init(|| verdict);
        }
        self.verdict.get().cloned().unwrap_or(Ok(()))
    }

    fn granule(&self) -> Option<usize> {
        self.elements.granule()
    }
}

fn sum(bytes: &[u8]) -> Hasher {
    let mut hasher = Hasher::new();
    hasher.update(bytes);
    hasher
}
