//! An array whose chunks an index finds and a chain of codecs decodes: HDF5 and Zarr.

use std::ops::Range;
use std::sync::Arc;

use pinflow::{Bytes, Coded, DType, Error, ErrorKind, Fill, Layout, Part, Result};

use super::grid::{Dims, Grid, ravel, volume};
use super::read::{granule, read_box, read_run};
use super::records::read_records;
use super::store::{Extent, Store};
use crate::blocks::Blocks;
use crate::codecs::{self, Chain, Codec};
use crate::file;
use crate::message::Grouped;
use crate::payload::Payload;
use crate::pool::Pool;

/// The largest chunk that is decoded or encoded in one piece.
pub(crate) const MAX_CHUNK_BYTES: usize = 1 << 30;

/// Where an array's chunks are.
pub(crate) trait Index: Send + Sync {
    /// `None` if the chunk at `cell` is not stored. It is called for each read that is not cached.
    fn find(&self, cell: &[usize]) -> Result<Option<Extent>>;

    /// See [`Store::revision`].
    fn revision(&self, cell: &[usize]) -> Result<u64>;
}

pub(crate) struct Chunked {
    /// For messages.
    name: String,
    id: usize,
    grid: Grid,
    chain: Chain,
    fill: Vec<u8>,
    pool: Arc<Pool>,
    index: Arc<dyn Index>,
}

impl Chunked {
    /// `fill` is the element, as stored, that missing chunks are made of.
    pub fn new(
        name: String,
        grid: Grid,
        chain: Chain,
        fill: Vec<u8>,
        pool: &Arc<Pool>,
        index: Arc<dyn Index>,
    ) -> Result<Self> {
        assert_eq!(fill.len(), grid.layout().dtype().size());
        if !chain.is_plain(0) {
            check_size(&grid).map_err(|error| error.context(format_args!("cannot read {name}")))?;
        }
        let id = file::unique_id();
        Ok(Self { name, id, grid, chain, fill, pool: pool.clone(), index })
    }

    /// See [`crate::Dataset::details`].
    pub fn details(&self) -> Vec<(&'static str, String)> {
        let chunk: Vec<_> = self.grid.chunk().iter().map(usize::to_string).collect();
        let codecs: Vec<_> = self.chain.codecs().iter().map(Codec::to_string).collect();
        let codecs = if codecs.is_empty() { "none".into() } else { codecs.join(", ") };
        vec![("chunks", chunk.join(" x ")), ("codecs", codecs)]
    }

    /// As in "chunk (5, 0, 0) of scan.h5::data".
    fn chunk_name(&self, cell: &[usize]) -> String {
        let cell: Vec<_> = cell.iter().map(usize::to_string).collect();
        format!("chunk ({}) of {}", cell.join(", "), self.name)
    }
}

/// Fails if a chunk is too large to hold.
pub(super) fn check_size(grid: &Grid) -> Result<()> {
    if grid.chunk_bytes() <= MAX_CHUNK_BYTES {
        return Ok(());
    }
    let [size, limit] = [grid.chunk_bytes(), MAX_CHUNK_BYTES].map(Bytes);
    let message = format!("each chunk has {size}, and the limit is {limit}: use smaller chunks");
    Err(Error::new(ErrorKind::Unsupported, message))
}

impl Store for Chunked {
    fn grid(&self) -> &Grid {
        &self.grid
    }

    fn cache(&self) -> (&Blocks, [usize; 2]) {
        (&self.pool.blocks, [self.id, 0])
    }

    fn find(&self, cell: &[usize]) -> Result<Option<Extent>> {
        let Some(extent) = self.index.find(cell)? else { return Ok(None) };
        let stored = extent.bytes.len();
        let len = self.grid.chunk_bytes();
        let plausible =
            if self.is_plain(&extent) { len..=len } else { 1..=codecs::max_stored(len) };
        if !plausible.contains(&stored) {
            let [stored, len] = [stored, len].map(Grouped);
            let message = format!("it is damaged: {stored} bytes are stored for its {len}");
            return Err(Error::invalid(message));
        }
        extent.input.check_holds(extent.bytes.start, stored, "the chunk")?;
        Ok(Some(extent))
    }

    fn revision(&self, cell: &[usize]) -> Result<u64> {
        // Plain chunks are never cached.
        if self.chain.is_plain(0) { Ok(0) } else { self.index.revision(cell) }
    }

    fn fill_value(&self) -> Result<Vec<u8>> {
        Ok(self.fill.clone())
    }

    fn is_plain(&self, extent: &Extent) -> bool {
        self.chain.is_plain(extent.skipped)
    }

    fn decode(&self, extent: &Extent, stored: &mut [u8], out: &mut [u8]) -> Result<()> {
        self.chain.decode(stored, extent.skipped, out)
    }

    fn chunk_error(&self, cell: &[usize], error: Error) -> Error {
        error.context(format_args!("cannot read {}", self.chunk_name(cell)))
    }
}

impl Payload for Chunked {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        read_run(self, offset, out)
    }

    fn read_box(&self, _: &Layout, ranges: &[Range<usize>], out: &mut [u8]) -> Result<()> {
        read_box(self, ranges, out)
    }

    fn read_records(&self, _: &Layout, runs: &[Range<usize>], out: &mut [u8]) -> Result<()> {
        read_records(self, runs, out)
    }

    fn granule(&self) -> Option<usize> {
        let is_read_anywhere = self.chain.is_plain(0) && self.grid.chunks_are_runs();
        if is_read_anywhere { self.pool.direct.granule() } else { granule(&self.grid) }
    }

    fn chunk_shape(&self) -> Option<Vec<usize>> {
        (!self.chain.is_plain(0)).then(|| self.grid.chunk().to_vec())
    }

    fn coded(&self) -> Option<&dyn Coded> {
        let size = self.grid.layout().dtype().size();
        let suits = matches!(self.chain.codecs(), [Codec::Bitshuffle(options)]
            if options.size == size && options.suits_the_kernel());
        (suits && self.grid.chunks_are_runs()).then_some(self)
    }
}

/// A part is a chunk, and its id is the chunk's number and its file's fingerprint.
impl Coded for Chunked {
    fn codec(&self) -> pinflow::Codec {
        pinflow::Codec::BitshuffleLz4
    }

    fn part(&self, at: usize) -> Result<Part> {
        let grid = &self.grid;
        let cell = grid.cell_of(at);
        let covered = grid.covered(&cell);
        let corner: Dims = covered.iter().map(|range| range.start).collect();
        let start = ravel(&corner, grid.layout().shape());
        let elements = start..start + volume(&covered);
        Ok(match self.find(&cell).map_err(|error| self.chunk_error(&cell, error))? {
            Some(extent) if !self.is_plain(&extent) => Part {
                elements,
                skip: 0,
                len: grid.chunk().iter().product(),
                bytes: extent.bytes.len(),
                id: [grid.number(&cell) as u64, extent.input.fingerprint()],
            },
            _ => Part::uncoded(elements),
        })
    }

    fn fill_part(&self, part: &Part, bytes: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        let cell = self.grid.cell(part.id[0] as usize);
        let mut fill = || {
            let is_same = |extent: &Extent| {
                extent.bytes.len() == part.bytes && extent.input.fingerprint() == part.id[1]
            };
            let extent = self.find(&cell)?.filter(is_same);
            let extent = extent.ok_or_else(|| Error::invalid("it changed while it was read"))?;
            let start = extent.bytes.start + bytes.start;
            out.read(DType::U8, bytes.len(), |at, out| {
                extent.input.read_unchecked(start + at, out)
            })?;
            extent.input.check_unchanged()
        };
        fill().map_err(|error| self.chunk_error(&cell, error))
    }
}
