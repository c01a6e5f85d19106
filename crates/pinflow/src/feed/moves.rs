//! Moving records between arrays on the device: by a kernel if they are many and small, and by
//! plain copies otherwise.

use std::ops::Range;

pub(super) use crate::kernels::move_records::kernel_source;
use crate::{DevicePtr, Grid, Kernel, Region, Result, Stream};

/// From this size on, a record takes the device about as long to copy as the host to enqueue.
const LARGE_RECORD: usize = 1 << 20;
/// So few copies cost less than sending their table.
const FEW_RECORDS: usize = 4;
/// Enough to fill any device. Each thread then loops.
const MOST_THREADS: usize = 1 << 22;

/// A row of the destination, and the row of the source that it gets.
pub(super) type Move = [u32; 2];

pub(super) fn needs_kernel(record_bytes: usize, batch_size: usize) -> bool {
    (1..LARGE_RECORD).contains(&record_bytes) && batch_size > FEW_RECORDS
}

/// One batch's moves, during a submission.
pub(super) struct Mover<'a> {
    pub stream: &'a Stream<'a>,
    pub moves: &'a [Move],
    /// The kernel, and the same moves on the device.
    pub kernel: Option<(&'a Kernel, DevicePtr<'a>)>,
}

impl Mover<'_> {
    /// # Safety
    /// The arrays have equal records, and the rows of the moves in `range` lie inside them.
    pub(super) unsafe fn run(
        &self,
        range: Range<usize>,
        from: DevicePtr<'_>,
        to: DevicePtr<'_>,
    ) -> Result<()> {
        let record = to.layout().record();
        match self.kernel.filter(|_| needs_kernel(record.bytes(), range.len())) {
            Some((kernel, table)) => {
                let width =
                    [16, 4].into_iter().find(|&n| record.bytes().is_multiple_of(n)).unwrap_or(1);
                let words = record.bytes() / width;
                let [first, count, row] =
                    [range.start, range.len(), words].map(|n| (n as u64).into());
                let args = [
                    to.into(),
                    from.into(),
                    table.into(),
                    first,
                    count,
                    row,
                    (width as u32).into(),
                ];
                let grid = Grid::linear((range.len() * words).min(MOST_THREADS));
                // SAFETY: the arguments are the kernel's, and the caller vouches for the rows.
                unsafe { self.stream.launch(kernel, grid, &args) }
            }
            None => self.moves[range].iter().try_for_each(|rows| {
                let [write, read] = rows.map(|row| row as usize * record.len());
                self.stream.copy(from, to, Region::new(record.len()).from(read).to(write))
            }),
        }
    }
}
