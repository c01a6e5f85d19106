//! Finding a chunk, by any of HDF5's six kinds of index.
//!
//! An index stays in the file, and a small cache holds the nodes in use. So memory does not grow
//! with the number of chunks.

mod extensible;
mod fixed;

use pinflow::Result;

use self::extensible::ExtensibleArray;
use self::fixed::FixedArray;
use super::btree::BTree;
use super::file::{Fields, File};
use super::old_btree;
use crate::chunked::grid::{Dims, Grid, ravel};
use crate::chunked::{Extent, Index};

const WHAT: &str = "an index of chunks";
/// The layout message's flags.
const EDGES_ARE_PLAIN: u8 = 1;
const SINGLE_IS_FILTERED: u8 = 2;

pub(super) struct ChunkIndex {
    file: File,
    grid: Grid,
    /// `None` if no chunk has been written.
    kind: Option<Kind>,
    /// The axes in the order that numbers the chunks, and the most chunks along each.
    axes: Dims,
    most_cells: Dims,
    edges_are_plain: bool,
}

enum Kind {
    OldBTree(usize),
    /// The only chunk's address, size and skipped filters.
    Single((usize, usize, u32)),
    /// All chunks lie in order from this address on.
    Implicit(usize),
    Fixed(FixedArray),
    Extensible(ExtensibleArray),
    BTree(BTree),
}

impl ChunkIndex {
    /// The index of a layout message before version 4.
    pub fn old(file: &File, grid: &Grid, root: Option<usize>) -> Self {
        Self {
            file: file.clone(),
            grid: grid.clone(),
            kind: root.map(Kind::OldBTree),
            axes: Dims::new(),
            most_cells: Dims::new(),
            edges_are_plain: false,
        }
    }

    /// From the rest of a later layout message. `limits` says how far the array may grow.
    pub fn parse(
        fields: &mut Fields<'_>,
        flags: u8,
        grid: &Grid,
        limits: &[Option<usize>],
    ) -> Result<Self> {
        let file = fields.file;
        let kind = match fields.byte()? {
            1 if grid.count() <= 1 => {
                let (size, skipped) = match flags & SINGLE_IS_FILTERED {
                    0 => (grid.chunk_bytes(), 0),
                    _ => (fields.length()?, fields.number(4)? as u32),
                };
                fields.address()?.map(|at| Ok(Kind::Single((at, size, skipped))))
            }
            2 => fields.address()?.map(|at| Ok(Kind::Implicit(at))),
            3 => fields.skip(1)?.address()?.map(|at| FixedArray::open(file, at).map(Kind::Fixed)),
            4 => {
                let at = fields.skip(5)?.address()?;
                at.map(|at| ExtensibleArray::open(file, at).map(Kind::Extensible))
            }
            5 => fields.skip(6)?.address()?.map(|at| BTree::open(file, at).map(Kind::BTree)),
            _ => return Err(fields.damaged()),
        };
        // The axis that can grow without limit comes first.
        let mut axes: Dims = (0..limits.len()).collect();
        axes.sort_by_key(|&axis| limits[axis].is_some());
        let most = |&axis: &usize| match limits[axis] {
            Some(limit) => limit.div_ceil(grid.chunk()[axis]),
            None => grid.cells()[axis],
        };
        let most_cells: Dims = axes.iter().map(most).collect();
        let count = most_cells.iter().try_fold(1usize, |count, &cells| count.checked_mul(cells));
        let kind = kind.transpose()?;
        if count.is_none_or(|count| count > 1 << 60) && !matches!(kind, None | Some(Kind::BTree(_)))
        {
            return Err(fields.damaged());
        }
        let edges_are_plain = flags & EDGES_ARE_PLAIN != 0;
        Ok(Self { file: file.clone(), grid: grid.clone(), kind, axes, most_cells, edges_are_plain })
    }

    /// An address, and for a filtered chunk its size and its skipped filters.
    fn entry(&self, bytes: Option<Vec<u8>>) -> Result<Option<(usize, usize, u32)>> {
        let Some(bytes) = bytes else { return Ok(None) };
        let mut fields = self.file.fields(&bytes, WHAT);
        let Some(at) = fields.address()? else { return Ok(None) };
        Ok(Some(match fields.rest.len() {
            0 => (at, self.grid.chunk_bytes(), 0),
            rest => (at, fields.number(rest.saturating_sub(4))?, fields.number(4)? as u32),
        }))
    }
}

impl Index for ChunkIndex {
    fn revision(&self, _: &[usize]) -> Result<u64> {
        self.file.input.check_unchanged().map(|()| 0)
    }

    fn find(&self, cell: &[usize]) -> Result<Option<Extent>> {
        let Self { file, grid, .. } = self;
        let number =
            || ravel(&self.axes.iter().map(|&a| cell[a]).collect::<Dims>(), &self.most_cells);
        let found = match &self.kind {
            None => None,
            Some(Kind::OldBTree(root)) => old_btree::find_chunk(file, *root, cell, grid.chunk())?,
            Some(Kind::Single(entry)) => Some(*entry),
            Some(Kind::Implicit(first)) => {
                let size = grid.chunk_bytes();
                Some((number().saturating_mul(size).saturating_add(*first), size, 0))
            }
            Some(Kind::Fixed(array)) => self.entry(array.get(file, number())?)?,
            Some(Kind::Extensible(array)) => self.entry(array.get(file, number())?)?,
            Some(Kind::BTree(tree)) => {
                let key = tree.record_size.saturating_sub(8 * cell.len());
                let record = tree.find(file, |record| {
                    let words = record[key..].as_chunks().0.iter();
                    words.map(|&word| usize::from_le_bytes(word)).cmp(cell.iter().copied())
                })?;
                self.entry(record.map(|record| record[..key].to_vec()))?
            }
        };
        if found.is_none() {
            // The index may have come from the cache, and no read of a chunk follows.
            file.input.check_unchanged()?;
        }
        Ok(found.map(|(at, size, skipped)| {
            let is_plain = self.edges_are_plain && grid.covered(cell) != grid.padded(cell);
            let skipped = if is_plain { u32::MAX } else { skipped };
            Extent { input: file.input.clone(), bytes: at..at.saturating_add(size), skipped }
        }))
    }
}

/// The entries of a data block of an array. If they are more than a page, the block's pages follow
/// it, each with a checksum.
struct DataBlock {
    at: usize,
    signature: &'static [u8],
    /// The bytes before the entries, or before the block's own checksum.
    prefix: usize,
    entries: usize,
    entry_size: usize,
    page: usize,
}

impl DataBlock {
    fn get(&self, file: &File, n: usize) -> Result<Vec<u8>> {
        let Self { at, signature, prefix, entries, entry_size, page } = *self;
        let (bytes, offset) = if entries <= page {
            let block = file.checked_block(at, prefix + entries * entry_size, signature, WHAT)?;
            (block, prefix + n * entry_size)
        } else {
            let at = at + prefix + 4 + n / page * (page * entry_size + 4);
            let len = page.min(entries - n / page * page) * entry_size;
            (file.checked_block(at, len, b"", WHAT)?, n % page * entry_size)
        };
        Ok(bytes[offset..][..entry_size].to_vec())
    }
}

/// Whether `bitmap` says that page `n` has been written.
fn is_written(bitmap: &[u8], n: usize) -> bool {
    bitmap[n / 8] << (n % 8) & 0x80 != 0
}
