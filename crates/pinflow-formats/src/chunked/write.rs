//! Gathering ranges of an array into chunks, which are encoded by the threads that complete them.
//!
//! Chunks that have been begun are held in memory up to a limit, and past it in a scratch file.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use pinflow::{ByteOrder, Coverage, Drain, Encoding, Error, Hints, Layout, Result, Sink};

use super::array::check_size;
use super::grid::{Grid, Ranges, Runs, boxes_of_run, overlap, volume};
use super::read::{LARGEST_PIECE, granule};
use crate::blocks::Blocks;
use crate::cache::lock;
use crate::codecs::Chain;
use crate::payload::byte_offset;
use crate::scratch::Scratch;
use crate::{buffers, memory};

/// Where encoded chunks go.
pub(crate) trait Target: Send + Sync {
    /// Called once for each chunk, from many threads.
    fn put(&self, cell: &[usize], stored: &[u8]) -> Result<()>;
}

/// A [`Sink`] whose chunks are little-endian, and padded with zeros. It takes each element once.
pub(crate) struct Writer<T> {
    grid: Grid,
    chain: Chain,
    target: T,
    /// The most that open chunks take in memory.
    budget: usize,
    open: Mutex<Open>,
    written: Mutex<Coverage>,
    chunks_put: AtomicUsize,
}

#[derive(Default)]
struct Open {
    /// The chunks that are partly written, by their numbers.
    chunks: HashMap<usize, Arc<Mutex<OpenChunk>>>,
    in_memory: usize,
    scratch: Option<Arc<Scratch>>,
}

struct OpenChunk {
    /// The elements that are still to come.
    missing: usize,
    place: Place,
}

enum Place {
    Memory(Vec<u8>),
    Scratch(Arc<Scratch>, usize),
}

/// A chunk of one image, or of about 1 MiB where images are much smaller or larger than that.
pub(crate) fn default_chunk(layout: &Layout) -> Vec<usize> {
    const BYTES: usize = 1 << 20;
    let mut chunk = vec![1; layout.shape().len()];
    let mut bytes = layout.dtype().size();
    for (axis, (step, &len)) in chunk.iter_mut().zip(layout.shape()).enumerate().rev() {
        let len = len.max(1);
        if axis == 0 || bytes * len > LARGEST_PIECE {
            // Chunks of equal share leave the least padding.
            *step = len.div_ceil(len.div_ceil((BYTES / bytes).max(1)));
            break;
        }
        *step = len;
        bytes *= len;
    }
    chunk
}

impl<T: Target> Writer<T> {
    pub fn new(grid: Grid, chain: Chain, target: T) -> Result<Self> {
        check_size(&grid)?;
        let budget = Blocks::budget_for(grid.layer_bytes());
        Ok(Self {
            grid,
            chain,
            target,
            budget,
            open: Mutex::default(),
            written: Mutex::default(),
            chunks_put: AtomicUsize::new(0),
        })
    }

    /// Fails unless every chunk has been put.
    pub fn finish(self) -> Result<T> {
        if self.chunks_put.into_inner() == self.grid.count() {
            return Ok(self.target);
        }
        let written = lock(&self.written).count();
        let all = self.grid.layout().len();
        Err(Error::invalid(format!(
            "it is not complete: {written} of its {all} elements were written"
        )))
    }

    /// Takes the elements of the box `ranges`.
    fn write_box(&self, ranges: &Ranges, bytes: &[u8]) -> Result<()> {
        let grid = &self.grid;
        let len = grid.chunk_bytes();
        // Each chunk that is now complete: it lies in the box, or has been gathered.
        let mut complete = Vec::new();
        for cell in grid.touched(ranges) {
            let covered = grid.covered(&cell);
            let part = overlap(&covered, ranges);
            let runs =
                Runs::new(&part, [ranges, &grid.padded(&cell)], grid.layout().dtype().size());
            if part == covered {
                complete.push((cell, runs, None));
            } else if let Some(place) = self.gather(&cell, volume(&part), &runs, bytes)? {
                complete.push((cell, runs, Some(place)));
            }
        }
        pinflow::parallel_for(complete.into_iter(), |(cell, runs, gathered)| {
            let put = |plain: &[u8]| self.chain.encode(plain, &|out| self.target.put(&cell, out));
            match (gathered, runs.single()) {
                (Some(Place::Memory(chunk)), _) => put(&chunk),
                (Some(Place::Scratch(scratch, at)), _) => {
                    buffers::with(len, |chunk| scratch.read(at, chunk).and_then(|()| put(chunk)))
                }
                (None, Some([from, _])) if runs.run_len() == len => put(&bytes[from..][..len]),
                (None, _) => buffers::with(len, |chunk| {
                    chunk.fill(0);
                    runs.copy(bytes, chunk);
                    put(chunk)
                }),
            }?;
            self.chunks_put.fetch_add(1, Ordering::Relaxed);
            Ok(())
        })
    }

    /// Adds `count` elements to the chunk at `cell`, and gives it if that completes it.
    fn gather(
        &self,
        cell: &[usize],
        count: usize,
        runs: &Runs,
        bytes: &[u8],
    ) -> Result<Option<Place>> {
        let chunk = self.open_chunk(cell)?;
        let mut chunk = lock(&chunk);
        match &mut chunk.place {
            Place::Memory(memory) => runs.copy(bytes, memory),
            Place::Scratch(scratch, at) => runs.offsets().try_for_each(|[from, to]| {
                scratch.write(*at + to, &bytes[from..][..runs.run_len()])
            })?,
        }
        chunk.missing -= count;
        if chunk.missing > 0 {
            return Ok(None);
        }
        let place = std::mem::replace(&mut chunk.place, Place::Memory(Vec::new()));
        let mut open = lock(&self.open);
        open.chunks.remove(&self.grid.number(cell));
        if let Place::Memory(memory) = &place {
            open.in_memory -= memory.len();
        }
        Ok(Some(place))
    }

    fn open_chunk(&self, cell: &[usize]) -> Result<Arc<Mutex<OpenChunk>>> {
        let number = self.grid.number(cell);
        let len = self.grid.chunk_bytes();
        let mut open = lock(&self.open);
        if let Some(chunk) = open.chunks.get(&number) {
            return Ok(chunk.clone());
        }
        let place = if open.in_memory + len <= self.budget {
            open.in_memory += len;
            Place::Memory(memory::zeroed(len)?)
        } else {
            let scratch = open.scratch.take().map_or_else(|| Scratch::new().map(Arc::new), Ok)?;
            let at = open.scratch.insert(scratch.clone()).allocate(len);
            // The file must reach to the end of the padding.
            scratch.write(at + len - 1, &[0])?;
            Place::Scratch(scratch, at)
        };
        let chunk = OpenChunk { missing: volume(&self.grid.covered(cell)), place };
        Ok(open.chunks.entry(number).or_insert(Arc::new(Mutex::new(chunk))).clone())
    }
}

impl<T: Target> Sink for Writer<T> {
    fn layout(&self) -> Layout {
        self.grid.layout().clone()
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        let layout = self.grid.layout();
        let size = layout.dtype().size();
        byte_offset(layout, &range)?;
        if !lock(&self.written).add(range.clone()) {
            let why = "are written twice, which an array in chunks does not allow";
            return Err(Error::invalid(format!("some of the elements {range:?} {why}")));
        }
        let encoding = Encoding::new(layout.dtype(), ByteOrder::Little);
        from.write(encoding, range.len(), |offset, mut bytes| {
            let first = range.start + offset / size;
            boxes_of_run(layout.shape(), first..first + bytes.len() / size).try_for_each(|ranges| {
                let share = bytes.split_off(..volume(&ranges) * size);
                self.write_box(&ranges, share.expect("the boxes make up the run"))
            })
        })
    }

    fn hints(&self) -> Hints {
        let bytes = granule(&self.grid).unwrap_or(0);
        Hints::new().with_granule(bytes / self.grid.layout().dtype().size())
    }
}

#[cfg(test)]
impl<T> Writer<T> {
    pub(super) fn with_budget(self, budget: usize) -> Self {
        Self { budget, ..self }
    }
}
