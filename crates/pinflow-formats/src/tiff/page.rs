//! Where a page's samples are, and reading them.
//!
//! Opening checks every chunk against the file's length, but keeps only where the page's tables
//! are: memory does not grow with the number of strips or tiles.

use std::ops::Range;
use std::sync::Arc;

use pinflow::Result;

use super::codec::{Compression, unpack};
use super::coding::Coding;
use super::directory::{Container, Directory, Field, tag};
use crate::payload::split;
use crate::pool::BlockId;

/// Table entries that are checked at a time.
const BATCH: usize = 1 << 16;

pub(super) enum Page {
    /// The whole page lies at this offset, just as it is wanted.
    Plain(usize),
    Chunked(Box<Chunks>),
}

pub(super) struct Chunks {
    coding: Arc<Coding>,
    offsets: Field,
    /// Uncompressed pages can do without.
    byte_counts: Option<Field>,
    /// Counted from one, as messages give it.
    page: usize,
}

impl Chunks {
    pub fn find(
        container: &Container,
        directory: &Directory,
        coding: Arc<Coding>,
        page: usize,
    ) -> Result<Self> {
        let either = |tiles, strips| directory.field(tiles).or(directory.field(strips));
        let offsets = either(tag::TILE_OFFSETS, tag::STRIP_OFFSETS);
        let byte_counts = either(tag::TILE_BYTE_COUNTS, tag::STRIP_BYTE_COUNTS);
        let needed = coding.planes * coding.bands_per_plane() * coding.chunks_per_band();
        let has_counts = byte_counts.is_some() || coding.compression == Compression::None;
        match offsets.filter(|_| has_counts) {
            Some(offsets) if offsets.count == needed => {
                Ok(Self { coding, offsets, byte_counts, page })
            }
            found => Err(container.input.invalid(format_args!(
                "is damaged: page {page} lists {} strips or tiles, but {} needs {needed}",
                found.map_or(0, |offsets| offsets.count),
                coding.layout
            ))),
        }
    }

    pub fn len(&self) -> usize {
        self.offsets.count
    }

    /// The page, once each chunk is known to be in the file and large enough.
    pub fn check(self, container: &Container) -> Result<Page> {
        let mut joined: Option<Range<usize>> = None;
        let mut contiguous = self.coding.is_plain();
        for start in (0..self.len()).step_by(BATCH) {
            for extent in self.extents(container, start..self.len().min(start + BATCH))? {
                let joined = joined.get_or_insert(extent.start..extent.start);
                contiguous &= joined.end == extent.start;
                joined.end = extent.end;
            }
        }
        Ok(match joined {
            Some(joined) if contiguous => Page::Plain(joined.start),
            _ => Page::Chunked(Box::new(self)),
        })
    }

    /// The bytes of the file to read for each of `chunks`.
    fn extents(&self, container: &Container, chunks: Range<usize>) -> Result<Vec<Range<usize>>> {
        let (input, coding, page) = (&container.input, &self.coding, self.page);
        let offsets = container.integers(self.offsets, chunks.clone())?;
        let counts = self.byte_counts.map(|f| container.integers(f, chunks.clone())).transpose()?;
        let extent = |(index, offset): (usize, usize)| {
            let band = (chunks.start + index) / coding.chunks_per_band();
            let needed = coding.rows(band) * coding.stored_row_bytes();
            let stored = counts.as_ref().map_or(needed, |counts| counts[index]);
            if offset == 0 || stored == 0 {
                return Err(input.unsupported(format_args!(
                    "has no data for a strip or tile of page {page}: it is sparse or unfinished"
                )));
            }
            if stored < needed.div_ceil(coding.compression.max_ratio()) {
                return Err(input.invalid(format_args!(
                    "is damaged: page {page} has {stored} bytes for a strip or tile of {needed}"
                )));
            }
            // No method doubles its input, so more than that is padding or a lie.
            let useful = match coding.compression {
                Compression::None => needed,
                _ => stored.min(2 * coding.chunk_height * coding.stored_row_bytes() + 1024),
            };
            input.check_holds(offset, useful, format_args!("page {page}"))?;
            Ok(offset..offset + useful)
        };
        offsets.into_iter().enumerate().map(extent).collect()
    }

    /// Fills `out` from byte `offset` of the page on.
    pub fn read(&self, container: &Container, offset: usize, out: &mut [u8]) -> Result<()> {
        let (input, coding) = (&container.input, &self.coding);
        for (plane, offset, out) in split(coding.layout.bytes() / coding.planes, offset, out) {
            for (band, offset, out) in split(coding.band_bytes(), offset, out) {
                let band = plane * coding.bands_per_plane() + band;
                if coding.is_plain() {
                    let start = self.extents(container, band..band + 1)?[0].start;
                    input.read_into(start + offset, out)?;
                    continue;
                }
                let decode = |out: &mut [u8]| self.band(container, band, out);
                input.pool().read_block(self.block(container, band), offset, out, decode)?;
            }
        }
        Ok(())
    }

    /// The band that holds byte `offset` of the page, and all after it.
    pub fn bands_from(&self, offset: usize) -> Range<usize> {
        let coding = &self.coding;
        let (plane, per_plane) = (coding.layout.bytes() / coding.planes, coding.bands_per_plane());
        offset / plane * per_plane + offset % plane / coding.band_bytes()..coding.planes * per_plane
    }

    /// A band's name in the pool, and its decoded size.
    pub fn block(&self, container: &Container, band: usize) -> (BlockId, usize) {
        let row_bytes = self.coding.width * self.coding.pixel_bytes();
        ((container.input.id(), self.page, band), self.coding.rows(band) * row_bytes)
    }

    /// Decodes a whole band.
    pub fn band(&self, container: &Container, band: usize, out: &mut [u8]) -> Result<()> {
        let coding = &self.coding;
        let across = coding.chunks_per_band();
        let extents = self.extents(container, band * across..(band + 1) * across)?;
        if coding.chunk_width == coding.width && !coding.is_packed() {
            return self.chunk(container, extents[0].clone(), out);
        }
        let mut chunk = vec![0; coding.rows(band) * coding.stored_row_bytes()];
        let step = coding.chunk_width * coding.pixel_bytes();
        for (column, extent) in extents.into_iter().enumerate() {
            self.chunk(container, extent, &mut chunk)?;
            let rows = out.chunks_mut(coding.width * coding.pixel_bytes());
            for (row, stored) in rows.zip(chunk.chunks(coding.stored_row_bytes())) {
                let end = row.len().min((column + 1) * step);
                let share = &mut row[column * step..end];
                match coding.is_packed() {
                    true => unpack(stored, coding.bits, share, container.order),
                    false => share.copy_from_slice(&stored[..share.len()]),
                }
            }
        }
        Ok(())
    }

    fn chunk(&self, container: &Container, extent: Range<usize>, out: &mut [u8]) -> Result<()> {
        let (input, coding, page) = (&container.input, &self.coding, self.page);
        let mut stored = input.read(extent.start, extent.len(), format_args!("page {page}"))?;
        if coding.reversed_bits {
            stored.iter_mut().for_each(|byte| *byte = byte.reverse_bits());
        }
        let padding = coding.chunk_height * coding.stored_row_bytes();
        coding.compression.decode(&stored, out, padding).ok_or_else(|| {
            input.invalid(format_args!("has damaged compressed data in page {page}"))
        })?;
        let (row_bytes, size) = (coding.stored_row_bytes(), coding.layout.dtype().size());
        coding.predictor.undo(out, row_bytes, coding.interleaved, size, container.order);
        Ok(())
    }
}
