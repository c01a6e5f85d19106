//! Reading a run or a box of a chunked array, from many threads at once.
//!
//! A plain chunk is read from its file, and only as much of it as is wanted. A coded chunk that is
//! wanted whole is decoded straight into the output. Any other goes through the cache.

use std::ops::Range;

use pinflow::Result;

use super::grid::{Grid, Runs, boxes_of_run, overlap, repeat, volume};
use super::store::{Block, Extent, Store, load};
use crate::blocks::{Encoded, Wait};
use crate::buffers;

/// The most that the engine asks one thread for. A larger chunk is read by several at once.
pub(crate) const LARGEST_PIECE: usize = 4 << 20;
/// Runs of a plain chunk are read together if they are shorter than this, and closer.
const SHORT_RUN: usize = 8 << 10;
const MAX_SPAN: usize = 1 << 20;

/// Fills `out` from byte `offset` of the array on.
pub(crate) fn read_run(store: &dyn Store, offset: usize, mut out: &mut [u8]) -> Result<()> {
    let layout = store.grid().layout();
    let size = layout.dtype().size();
    boxes_of_run(layout.shape(), offset / size..(offset + out.len()) / size).try_for_each(
        |ranges| {
            let share =
                out.split_off_mut(..volume(&ranges) * size).expect("the boxes make up the run");
            read_box(store, &ranges, share)
        },
    )
}

/// Fills `out` with the box `ranges`, in C order.
pub(crate) fn read_box(store: &dyn Store, ranges: &[Range<usize>], out: &mut [u8]) -> Result<()> {
    let mut read = |cell: &[usize], wait| {
        read_part(store, cell, ranges, wait, out).map_err(|error| store.chunk_error(cell, error))
    };
    // Threads that need the same chunks share the work, by leaving for later those that are taken.
    let mut taken = Vec::new();
    for cell in store.grid().touched(ranges) {
        if !read(&cell, Wait::No)? {
            taken.push(cell);
        }
    }
    taken.iter().try_for_each(|cell| read(cell, Wait::Yes).map(drop))
}

/// Reads the share of the chunk at `cell`, unless that means waiting and `wait` forbids it.
pub(super) fn read_part(
    store: &dyn Store,
    cell: &[usize],
    ranges: &[Range<usize>],
    wait: Wait,
    out: &mut [u8],
) -> Result<bool> {
    let grid = store.grid();
    let size = grid.layout().dtype().size();
    let (blocks, _) = store.cache();
    let part = overlap(&grid.covered(cell), ranges);
    let copy = |block: &Block, out: &mut [u8], decoded: &[u8]| {
        let share = overlap(&part, &block.ranges);
        Runs::new(&share, [&block.ranges, ranges], size).copy(decoded, out);
        volume(&share) * size
    };
    let revision = store.revision(cell)?;
    let mut all = Block::all(store, cell, &part, revision, None);
    let only = all.next().filter(|_| all.next().is_none());
    if only.as_ref().is_some_and(|b| blocks.serve_cached(b, |decoded| copy(b, out, decoded))) {
        return Ok(true);
    }

    let runs = Runs::new(&part, [&grid.padded(cell), ranges], size);
    let len = store.decoded_len(cell);
    match store.find(cell)? {
        None => {
            let element = store.fill_value()?;
            runs.offsets().for_each(|[_, to]| repeat(&element, &mut out[to..][..runs.run_len()]));
        }
        Some(extent) if store.is_plain(&extent) => read_plain(&extent, &runs, out)?,
        Some(extent) if part == grid.covered(cell) => match runs.single() {
            Some([_, to]) if runs.run_len() == len => load(store, &extent, &mut out[to..][..len])?,
            _ => buffers::with(len, |chunk| {
                load(store, &extent, chunk).map(|()| runs.copy(chunk, out))
            })?,
        },
        Some(extent) => {
            blocks.make_room(grid.layer_bytes());
            // Leaving a chunk half done would count the first half twice.
            let wait = if only.is_some() { wait } else { Wait::Yes };
            for block in Block::all(store, cell, &part, revision, Some(&extent)) {
                let next_are_wanted = || len > LARGEST_PIECE || blocks.is_next_in_order(block.id());
                if wait == Wait::Yes && next_are_wanted() {
                    blocks.work_ahead(block.id(), Block::from_chunk(store, grid.number(cell) + 1));
                }
                if !blocks.serve(&block, wait, |decoded| copy(&block, out, decoded))? {
                    return Ok(false);
                }
            }
        }
    }
    Ok(true)
}

fn read_plain(extent: &Extent, runs: &Runs, out: &mut [u8]) -> Result<()> {
    let Extent { input, bytes, .. } = extent;
    let len = runs.run_len();
    let mut offsets = runs.offsets().peekable();
    let mut together = Vec::new();
    while let Some([start, to]) = offsets.next() {
        let mut end = start + len;
        let is_near = |from: usize, end| from - end < SHORT_RUN && from - start < MAX_SPAN;
        while let Some(run) = offsets.next_if(|run| len < SHORT_RUN && is_near(run[0], end)) {
            together.push(run);
            end = run[0] + len;
        }
        if together.is_empty() {
            input.read_unchecked(bytes.start + start, &mut out[to..][..len])?;
            continue;
        }
        buffers::with(end - start, |span| {
            input.read_unchecked(bytes.start + start, span)?;
            for [from, to] in together.drain(..).chain([[start, to]]) {
                out[to..][..len].copy_from_slice(&span[from - start..][..len]);
            }
            Ok(())
        })?;
    }
    input.check_unchanged()
}

/// The bytes at whose multiples reads of coded chunks are best cut, if there are such.
///
/// This is the largest whole number of chunks, or of their rows, that one thread reads at once.
pub(crate) fn granule(grid: &Grid) -> Option<usize> {
    let layout = grid.layout();
    let shape = layout.shape();
    let inner = |axis| shape[axis..].iter().product::<usize>() * layout.dtype().size();
    let lead = grid.leading_axis()?;
    let band = |axis: usize| grid.chunk()[axis].min(shape[axis]) * inner(axis + 1);
    // Bands start afresh in each plane, so their multiples fit only if they divide it.
    let plane = (lead > 0 && !shape[lead].is_multiple_of(grid.chunk()[lead])).then(|| inner(lead));
    let bands = (lead..if grid.chunks_are_runs() { lead + 1 } else { shape.len() }).map(band);
    plane.into_iter().chain(bands).find(|&bytes| bytes <= LARGEST_PIECE)
}
