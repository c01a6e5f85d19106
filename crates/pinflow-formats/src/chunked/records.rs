//! Reading scattered records that share chunks.
//!
//! Looking up a decoded chunk takes a system call, to see that its file is unchanged. That takes
//! longer than copying a small record, so the records of one chunk share a look-up.

use std::ops::Range;

use pinflow::Result;

use super::grid::{Ranges, Runs, overlap, volume};
use super::read::{read_box, read_part};
use super::store::{Block, Store};
use crate::blocks::Wait;

/// A box of whole records, and where its bytes go.
type Wanted<'a> = (Ranges, &'a mut [u8]);

/// Fills `out` with these runs of records, one after another.
pub(super) fn read_records(
    store: &dyn Store,
    records: &[Range<usize>],
    mut out: &mut [u8],
) -> Result<()> {
    let layout = store.grid().layout();
    let record_bytes = layout.record().bytes();
    let mut wanted = Vec::with_capacity(records.len());
    for run in records.iter().filter(|run| record_bytes > 0 && !run.is_empty()) {
        let along = |(axis, &len)| if axis == 0 { run.clone() } else { 0..len };
        let share = out.split_off_mut(..run.len() * record_bytes).expect("`out` has their size");
        wanted.push((layout.shape().iter().enumerate().map(along).collect(), share));
    }
    let layers = |(ranges, _): &Wanted<'_>| {
        let (run, depth) = ranges.first().zip(store.grid().chunk().first())?;
        Some(run.start / depth..run.end.div_ceil(*depth))
    };
    for sharing in wanted.chunk_by_mut(|a, b| layers(a) == layers(b)) {
        let ((first, out), others) = sharing.split_first_mut().expect("no group is empty");
        // This brings the chunks into the cache.
        read_box(store, first, out)?;
        if others.is_empty() {
            continue;
        }
        for cell in store.grid().touched(first) {
            read_shares(store, &cell, others).map_err(|error| store.chunk_error(&cell, error))?;
        }
    }
    Ok(())
}

/// Reads each box's share of the chunk at `cell`, which all of them touch.
fn read_shares(store: &dyn Store, cell: &[usize], wanted: &mut [Wanted<'_>]) -> Result<()> {
    let size = store.grid().layout().dtype().size();
    let covered = store.grid().covered(cell);
    let (blocks, _) = store.cache();
    let mut all = Block::all(store, cell, &covered, store.revision(cell)?, None);
    if let Some(block) = all.next().filter(|_| all.next().is_none()) {
        let copy = |decoded: &[u8]| {
            let copy_share = |(ranges, out): &mut Wanted<'_>| {
                let share = overlap(&covered, ranges);
                Runs::new(&share, [&block.ranges, ranges], size).copy(decoded, out);
                volume(&share) * size
            };
            wanted.iter_mut().map(copy_share).sum()
        };
        if blocks.serve_cached(&block, copy) {
            return Ok(());
        }
    }
    let read = |(ranges, out): &mut Wanted<'_>| read_part(store, cell, ranges, Wait::Yes, out);
    wanted.iter_mut().map(read).try_for_each(|result| result.map(drop))
}
