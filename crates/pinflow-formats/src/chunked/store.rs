//! What a format tells the chunked layer, and the blocks that the layer keeps of it.

use std::ops::Range;

use pinflow::{Error, Result};

use super::grid::{Dims, Grid, Ranges, volume};
use crate::blocks::{BlockId, Blocks, Encoded};
use crate::file::Input;
use crate::{buffers, memory};

/// Where a chunk is stored.
pub(crate) struct Extent {
    pub input: Input,
    pub bytes: Range<usize>,
    /// A bit for each codec that the chunk did not go through.
    pub skipped: u32,
}

/// The chunks of one array.
pub(crate) trait Store {
    fn grid(&self) -> &Grid;

    /// The cache of decoded blocks, and the array's key in it.
    fn cache(&self) -> (&Blocks, [usize; 2]);

    /// `None` if the chunk is not stored. Otherwise, its size has been checked.
    fn find(&self, cell: &[usize]) -> Result<Option<Extent>>;

    /// A number that differs once the chunk has been rewritten, or an error if its file must not
    /// change and has. It is asked before the cache is.
    fn revision(&self, cell: &[usize]) -> Result<u64>;

    /// The element that a chunk which is not stored is made of.
    fn fill_value(&self) -> Result<Vec<u8>>;

    /// Whether the chunk lies in its file just as it is wanted.
    fn is_plain(&self, extent: &Extent) -> bool;

    /// How much of the chunk is decoded. Only padding may be left out.
    fn decoded_len(&self, _cell: &[usize]) -> usize {
        self.grid().chunk_bytes()
    }

    /// Fills `out`, which has [`Store::decoded_len`] bytes. It may overwrite `stored`.
    fn decode(&self, extent: &Extent, stored: &mut [u8], out: &mut [u8]) -> Result<()>;

    /// Adds the name of the chunk at `cell` to `error`.
    fn chunk_error(&self, cell: &[usize], error: Error) -> Error;
}

/// Reads and decodes the whole chunk at `extent`.
pub(super) fn load(store: &dyn Store, extent: &Extent, out: &mut [u8]) -> Result<()> {
    buffers::with(extent.bytes.len(), |stored| {
        extent.input.read_into(extent.bytes.start, stored)?;
        store.decode(extent, stored, out)
    })
}

/// What the cache keeps of a chunk: as a rule, all of it.
///
/// A pass in C order needs a layer of chunks at once. Where the cache cannot hold one, it keeps a
/// slab of each chunk, and each chunk is decoded once for each of its slabs.
pub(crate) struct Block<'a> {
    store: &'a dyn Store,
    cell: Dims,
    /// The box that it holds, with padding.
    pub(super) ranges: Ranges,
    /// The offset of its first byte in the chunk.
    offset: usize,
    revision: u64,
    /// Where the chunk is stored, if that has been looked up.
    extent: Option<&'a Extent>,
}

impl<'a> Block<'a> {
    /// The blocks of the chunk at `cell` that hold a part of the box `wanted`.
    pub(super) fn all(
        store: &'a dyn Store,
        cell: &[usize],
        wanted: &[Range<usize>],
        revision: u64,
        extent: Option<&'a Extent>,
    ) -> impl Iterator<Item = Self> + use<'a> {
        let grid = store.grid();
        let chunk = grid.padded(cell);
        let cell = Dims::from(cell);
        let cut = grid.leading_axis().map(|axis| {
            let steps = grid.chunk()[axis];
            let slabs = grid.layer_bytes().div_ceil(store.cache().0.largest_layer);
            (axis, (steps / slabs.max(1)).max(1))
        });
        let slabs = cut.map_or(0..1, |(axis, depth)| {
            let Range { start, end } = chunk[axis];
            let within = |at: usize| at.clamp(start, end) - start;
            within(wanted[axis].start) / depth..within(wanted[axis].end).div_ceil(depth)
        });
        slabs.map(move |slab| {
            let mut ranges = chunk.clone();
            let mut offset = 0;
            if let Some((axis, depth)) = cut {
                let start = chunk[axis].start + slab * depth;
                ranges[axis] = start..chunk[axis].end.min(start + depth);
                offset = slab * depth * volume(&chunk[axis + 1..]) * grid.layout().dtype().size();
            }
            Self { store, cell: cell.clone(), ranges, offset, revision, extent }
        })
    }

    /// The first block of each chunk from number `first` on.
    pub fn from_chunk(store: &'a dyn Store, first: usize) -> impl Iterator<Item = Self> {
        let grid = store.grid();
        (first..grid.count()).map_while(move |number| {
            let cell = grid.cell(number);
            Self::all(store, &cell, &grid.covered(&cell), store.revision(&cell).ok()?, None).next()
        })
    }

    fn size(&self) -> usize {
        self.store.grid().layout().dtype().size()
    }

    fn load(&self, extent: &Extent, out: &mut [u8]) -> Result<()> {
        match self.store.decoded_len(&self.cell) {
            whole if whole == out.len() => load(self.store, extent, out),
            whole => buffers::with(whole, |chunk| {
                load(self.store, extent, chunk)?;
                out.copy_from_slice(&chunk[self.offset..][..out.len()]);
                Ok(())
            }),
        }
    }
}

impl Encoded for Block<'_> {
    fn id(&self) -> BlockId {
        let (_, owner) = self.store.cache();
        let chunk = self.store.grid().number(&self.cell);
        BlockId { owner, chunk, offset: self.offset, revision: self.revision }
    }

    fn len(&self) -> usize {
        let rest = self.store.decoded_len(&self.cell) - self.offset;
        rest.min(volume(&self.ranges) * self.size())
    }

    fn useful_len(&self) -> usize {
        let covered = self.store.grid().covered(&self.cell);
        volume(&super::grid::overlap(&self.ranges, &covered)) * self.size()
    }

    fn decode(&self, out: &mut [u8]) -> Result<()> {
        if let Some(extent) = self.extent {
            return self.load(extent, out);
        }
        let found = self.store.find(&self.cell)?.filter(|extent| !self.store.is_plain(extent));
        self.load(&found.ok_or_else(|| Error::invalid("there is nothing to decode"))?, out)
    }

    fn allocate(&self) -> Result<Vec<u8>> {
        memory::zeroed(self.len())
    }
}
