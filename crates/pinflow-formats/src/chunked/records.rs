//! Reading scattered records that share chunks.
//!
//! Looking up a decoded chunk takes a system call, to see that its file is unchanged. That takes
//! longer than copying a small record, so the records of one chunk share a look-up.

use std::ops::Range;

use pinflow::{Layout, Result};

use super::grid::{Ranges, Runs, overlap, volume};
use super::read::{read_box, read_part};
use super::store::{Block, Store};
use crate::blocks::Wait;

/// Fills `out` with runs of records. Each has elements, and all touch the same chunks.
pub(super) fn read_records(store: &dyn Store, runs: &[Range<usize>], out: &mut [u8]) -> Result<()> {
    let layout = store.grid().layout();
    let Some((first, others)) = runs.split_first() else { return Ok(()) };
    let (first_out, out) = out.split_at_mut(first.len() * layout.record().bytes());
    let first = box_of(layout, first);
    // An ordinary read decodes the chunks, and shares that work with the other threads.
    read_box(store, &first, first_out)?;
    store.grid().touched(&first).try_for_each(|cell| {
        read_shares(store, &cell, others, out).map_err(|error| store.chunk_error(&cell, error))
    })
}

/// Reads each run's share of the chunk at `cell`.
fn read_shares(
    store: &dyn Store,
    cell: &[usize],
    runs: &[Range<usize>],
    out: &mut [u8],
) -> Result<()> {
    let layout = store.grid().layout();
    let size = layout.dtype().size();
    let covered = store.grid().covered(cell);
    let (blocks, _) = store.cache();
    let mut all = Block::all(store, cell, &covered, store.revision(cell)?, None);
    if let Some(block) = all.next().filter(|_| all.next().is_none()) {
        let copy = |decoded: &[u8]| {
            let copy_share = |(ranges, out): (Ranges, &mut [u8])| {
                let share = overlap(&covered, &ranges);
                Runs::new(&share, [&block.ranges, &ranges], size).copy(decoded, out);
                volume(&share) * size
            };
            boxes(layout, runs, out).map(copy_share).sum()
        };
        if blocks.serve_cached(&block, copy) {
            return Ok(());
        }
    }
    // The chunk is missing, plain, cut into slabs, or no longer in the cache.
    boxes(layout, runs, out)
        .try_for_each(|(ranges, out)| read_part(store, cell, &ranges, Wait::Yes, out).map(drop))
}

/// Each run as a box, with its part of `out`.
fn boxes<'a>(
    layout: &Layout,
    runs: &[Range<usize>],
    mut out: &'a mut [u8],
) -> impl Iterator<Item = (Ranges, &'a mut [u8])> {
    let bytes = layout.record().bytes();
    runs.iter().map(move |run| {
        let part = out.split_off_mut(..run.len() * bytes).expect("`out` has the runs' size");
        (box_of(layout, run), part)
    })
}

fn box_of(layout: &Layout, run: &Range<usize>) -> Ranges {
    let along = |(axis, &len)| if axis == 0 { run.clone() } else { 0..len };
    layout.shape().iter().enumerate().map(along).collect()
}
