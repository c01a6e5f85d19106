//! How large a pipeline's chunks are, and how many it has on the device. A pure function.

use crate::memory::DevicePool;
use crate::{Bytes, Error, ErrorKind, Result};

/// One chunk each for the upload, the step and the download, and one to absorb jitter.
const DEPTH: usize = 4;
/// Below this depth stages wait for each other, so chunks shrink first.
const LEAST_OVERLAP: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sizing {
    /// Records in a chunk.
    pub chunk: usize,
    /// Slots for each input and output.
    pub depth: usize,
}

pub(super) struct Needs<'a> {
    /// The bytes of one record, for each input and output.
    pub records: &'a [usize],
    /// The number of records, if known.
    pub total: Option<usize>,
    /// The caller's choice of records in a chunk.
    pub chunk: Option<usize>,
    /// The size to aim at for one chunk of all inputs and outputs together.
    pub target: usize,
    pub available: usize,
    pub max_allocation: usize,
}

impl Needs<'_> {
    pub(super) fn size(&self) -> Result<Sizing> {
        if self.chunk == Some(0) {
            return Err(Error::invalid("a chunk needs at least one record"));
        }
        let record = self.records.iter().fold(0usize, |sum, &bytes| sum.saturating_add(bytes));
        let total = self.total.unwrap_or(usize::MAX).max(1);
        let mut chunk = self.chunk.unwrap_or(self.target / record.max(1)).clamp(1, total);
        // The step may allocate too, so the default leaves it half.
        while self.chunk.is_none() && chunk > 1 && self.depth(chunk, self.available / 2) < DEPTH {
            chunk /= 2;
        }
        let roomy = self.depth(chunk, self.available / 2).max(LEAST_OVERLAP);
        match self.depth(chunk, self.available).min(roomy).min(total.div_ceil(chunk)) {
            0 => Err(self.too_small(chunk, record)),
            depth => Ok(Sizing { chunk, depth }),
        }
    }

    /// How many chunks of this size fit `room`.
    fn depth(&self, chunk: usize, room: usize) -> usize {
        let slot = |&bytes: &usize| bytes.checked_mul(chunk).filter(|&n| n <= self.max_allocation);
        let one =
            self.records.iter().map(|r| slot(r).map(DevicePool::footprint)).sum::<Option<usize>>();
        one.map_or(0, |one| room.checked_div(one).unwrap_or(DEPTH).min(DEPTH))
    }

    fn too_small(&self, chunk: usize, record: usize) -> Error {
        let (what, remedy) = match chunk {
            1 => ("one record".into(), "Raise the budget"),
            _ => (format!("a chunk of {chunk} records"), "Raise the budget, or use smaller chunks"),
        };
        let needed = Bytes(record.saturating_mul(chunk));
        let message = if self.depth(chunk, usize::MAX) == 0 {
            let most = Bytes(self.max_allocation);
            format!("{what} needs {needed} of device memory, but the largest allocation is {most}")
        } else {
            let left = Bytes(self.available);
            format!(
                "{what} needs {needed} of device memory, but its budget has {left} left. {remedy}"
            )
        };
        Error::new(ErrorKind::OutOfMemory, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn size(available: usize, chunk: Option<usize>) -> Result<Sizing> {
        let (records, total, target) = (&[MIB, MIB], Some(1000), 32 * MIB);
        Needs { records, total, chunk, target, available, max_allocation: usize::MAX }.size()
    }

    #[test]
    fn chunks_shrink_before_overlap_is_given_up() {
        assert_eq!(size(1000 * MIB, None).unwrap(), Sizing { chunk: 16, depth: 4 });
        assert_eq!(size(32 * MIB, None).unwrap(), Sizing { chunk: 2, depth: 4 });
        assert_eq!(size(4 * MIB, None).unwrap(), Sizing { chunk: 1, depth: 2 });
        assert_eq!(size(2 * MIB, None).unwrap(), Sizing { chunk: 1, depth: 1 });
    }

    #[test]
    fn a_budget_below_one_chunk_is_refused_with_both_sizes() {
        let message = size(MIB, None).unwrap_err().to_string();
        assert!(message.contains("one record needs 2 MiB") && message.contains("1 MiB left"));
        assert!(size(32 * MIB, Some(17)).is_err());
    }
}
