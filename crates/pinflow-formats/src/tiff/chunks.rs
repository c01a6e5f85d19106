//! Where a page's strips or tiles are, and reading them.
//!
//! The tables of offsets stay in the file, so memory does not grow with the number of chunks.

use std::ops::Range;

use pinflow::{ByteOrder, DType, Result};

use super::coding::Coding;
use super::compression::Compression;
use super::directory::{Container, Directory, Field, tag};
use super::predictor::unpack;
use crate::blocks::{BlockId, Encoded};
use crate::codecs::{deflate, jpeg, lzma, lzw, packbits, zstd};
use crate::payload::split;

/// Table entries that are checked at a time.
const BATCH: usize = 1 << 16;
const MAX_JPEG_TABLES_LEN: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Chunks<'a> {
    container: &'a Container,
    coding: Coding,
    offsets: Field,
    /// Uncompressed pages can do without.
    byte_counts: Option<Field>,
    jpeg_tables: Option<Field>,
    no_data: Option<Field>,
    /// Counted from one, as messages give it.
    page: usize,
}

/// What [`Chunks::check`] finds.
pub(super) struct Survey {
    /// The offset of the whole page, if it lies there just as it is wanted.
    pub plain: Option<usize>,
    /// The number of chunks that are not stored.
    pub absent: usize,
}

impl<'a> Chunks<'a> {
    pub fn find(
        container: &'a Container,
        directory: &Directory,
        coding: Coding,
        page: usize,
    ) -> Result<Self> {
        let either = |tiles, strips| directory.field(tiles).or(directory.field(strips));
        let offsets = either(tag::TILE_OFFSETS, tag::STRIP_OFFSETS);
        let byte_counts = either(tag::TILE_BYTE_COUNTS, tag::STRIP_BYTE_COUNTS);
        let jpeg_tables = directory.field(tag::JPEG_TABLES);
        let no_data = directory.field(tag::GDAL_NO_DATA);
        let needed = coding.bands() * coding.chunks_per_band();
        let has_counts = byte_counts.is_some() || coding.compression == Compression::None;
        match offsets.filter(|_| has_counts) {
            Some(offsets) if offsets.count == needed => {
                Ok(Self { container, coding, offsets, byte_counts, jpeg_tables, no_data, page })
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

    /// Fails unless each chunk is in the file and large enough, or is marked as absent.
    pub fn check(&self) -> Result<Survey> {
        let mut joined: Option<Range<usize>> = None;
        let mut contiguous = self.coding.is_plain();
        let mut absent = 0;
        for start in (0..self.len()).step_by(BATCH) {
            self.container.input.pool().check_cancelled()?;
            for extent in self.extents(start..self.len().min(start + BATCH))? {
                let Some(extent) = extent else {
                    absent += 1;
                    continue;
                };
                let joined = joined.get_or_insert(extent.start..extent.start);
                contiguous &= joined.end == extent.start;
                joined.end = extent.end;
            }
        }
        let plain = joined.filter(|_| contiguous && absent == 0).map(|joined| joined.start);
        Ok(Survey { plain, absent })
    }

    /// The bytes of the file to read for each of `chunks`. A sparse file has none for some.
    fn extents(&self, chunks: Range<usize>) -> Result<Vec<Option<Range<usize>>>> {
        let Self { container, coding, page, .. } = self;
        let input = &container.input;
        let offsets = container.integers(self.offsets, chunks.clone())?;
        let counts = self.byte_counts.map(|f| container.integers(f, chunks.clone())).transpose()?;
        let extent = |(index, offset): (usize, usize)| {
            let needed = coding.needed_bytes((chunks.start + index) / coding.chunks_per_band());
            let stored = counts.as_ref().map_or(needed, |counts| counts[index]);
            if offset == 0 && stored == 0 {
                return Ok(None);
            }
            if offset == 0 || stored == 0 {
                return Err(input.invalid(format_args!(
                    "has no data for a strip or tile of page {page}. Was it written to the end?"
                )));
            }
            if stored < needed.div_ceil(coding.compression.max_ratio()) {
                return Err(input.invalid(format_args!(
                    "is damaged: page {page} has {stored} bytes for a strip or tile of {needed}"
                )));
            }
            let useful = match coding.compression {
                Compression::None => needed,
                method => stored.min(method.max_stored(coding.chunk_bytes())),
            };
            input.check_holds(offset, useful, format_args!("page {page}"))?;
            Ok(Some(offset..offset + useful))
        };
        offsets.into_iter().enumerate().map(extent).collect()
    }

    /// Fills `out` from byte `offset` of the page on.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let input = &self.container.input;
        let coding = &self.coding;
        for (slice, offset, out) in split(coding.slice_bytes(), offset, out) {
            for (row, offset, out) in split(coding.band_bytes(), offset, out) {
                let (number, skipped) = coding.locate(slice, row);
                if !coding.is_plain() {
                    input.pool().blocks.read(
                        &Band { chunks: self, number },
                        skipped + offset,
                        out,
                    )?;
                } else if let [Some(strip)] = &self.extents(number..number + 1)?[..] {
                    input.read_into(strip.start + offset, out)?;
                } else {
                    self.fill_absent(out)?;
                }
            }
        }
        Ok(())
    }

    /// The band that holds byte `offset` of the page, and all after it.
    pub fn bands_from(self, offset: usize) -> impl Iterator<Item = Band<Self>> {
        let coding = &self.coding;
        let row = offset % coding.slice_bytes() / coding.band_bytes();
        let (first, _) = coding.locate(offset / coding.slice_bytes(), row);
        (first..coding.bands()).map(move |number| Band { chunks: self.clone(), number })
    }

    /// Decodes a whole band.
    fn band(&self, band: usize, out: &mut [u8]) -> Result<()> {
        let coding = &self.coding;
        let across = coding.chunks_per_band();
        let extents = self.extents(band * across..(band + 1) * across)?;
        if extents.contains(&None) {
            self.fill_absent(out)?;
        }
        if coding.chunk_width == coding.width && coding.chunk_depth == 1 && !coding.is_packed() {
            return extents[0].clone().map_or(Ok(()), |extent| self.chunk(extent, out));
        }
        let what = format_args!("page {}", self.page);
        let mut chunk = self.container.input.allocate(coding.needed_bytes(band), what)?;
        let step = coding.chunk_width * coding.pixel_bytes();
        let stored_row = coding.stored_row_bytes();
        for (column, extent) in extents.into_iter().enumerate() {
            let Some(extent) = extent else { continue };
            self.chunk(extent, &mut chunk)?;
            let slices = chunk.chunks(coding.chunk_height * stored_row);
            let stored = slices.flat_map(|slice| slice.chunks(stored_row).take(coding.rows(band)));
            for (row, stored) in out.chunks_mut(coding.row_bytes()).zip(stored) {
                let end = row.len().min((column + 1) * step);
                let share = &mut row[column * step..end];
                match coding.is_packed() {
                    true => unpack(stored, coding.bits, share, self.container.order),
                    false => share.copy_from_slice(&stored[..share.len()]),
                }
            }
        }
        Ok(())
    }

    fn chunk(&self, extent: Range<usize>, out: &mut [u8]) -> Result<()> {
        let Self { container, coding, page, .. } = self;
        let what = format_args!("page {page}");
        let mut stored = container.input.read(extent.start, extent.len(), what)?;
        if coding.reversed_bits {
            stored.iter_mut().for_each(|byte| *byte = byte.reverse_bits());
        }
        let padding = coding.chunk_bytes();
        let decoded = match coding.compression {
            Compression::None => {
                out.copy_from_slice(&stored);
                Ok(())
            }
            Compression::Lzw => lzw::decode(&stored, out),
            Compression::PackBits => packbits::decode(&stored, out),
            Compression::Deflate => deflate::decode(&stored, out, padding),
            Compression::Zstd => zstd::decode(&stored, out, padding),
            Compression::Lzma => lzma::decode(&stored, out, padding),
            Compression::Jpeg => {
                let tables = container.start_of(self.jpeg_tables, MAX_JPEG_TABLES_LEN)?;
                jpeg::decode(&tables, &stored, &coding.jpeg_image(), out)
            }
        };
        decoded.map_err(|error| container.input.cannot_read(what, error))?;
        let size = coding.layout.dtype().size();
        let row_bytes = coding.stored_row_bytes();
        coding.predictor.undo(out, row_bytes, coding.interleaved, size, container.order);
        Ok(())
    }

    /// Fills `out` with the value of chunks that are not stored: GDAL's "no data", or zero.
    fn fill_absent(&self, out: &mut [u8]) -> Result<()> {
        let text = self.container.text(self.no_data, 64)?.trim().replace(',', ".");
        let dtype = self.coding.layout.dtype();
        let mut element = vec![0; dtype.size()];
        if let Ok(value) = text.parse::<f64>()
            && dtype.is_float()
        {
            pinflow::read_bytes_into(&vec![value], 0, &mut element, dtype)?;
        } else if let Some(value) = text.parse().ok().filter(|&value| holds(dtype, value)) {
            element.copy_from_slice(&value.to_le_bytes()[..dtype.size()]);
        }
        if self.container.order == ByteOrder::Big {
            element.reverse();
        }
        out.chunks_exact_mut(element.len()).for_each(|out| out.copy_from_slice(&element));
        Ok(())
    }
}

/// Whether `dtype` is an integer type with `value` in its range.
fn holds(dtype: DType, value: i128) -> bool {
    let bits = 8 * dtype.size();
    match dtype {
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => value >> bits == 0,
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => matches!(value >> (bits - 1), 0 | -1),
        _ => false,
    }
}

/// A band of a page whose chunks are owned or borrowed.
pub(super) struct Band<C> {
    chunks: C,
    number: usize,
}

impl<'a, C: std::borrow::Borrow<Chunks<'a>>> Encoded for Band<C> {
    fn id(&self) -> BlockId {
        let chunks = self.chunks.borrow();
        (chunks.container.input.id(), chunks.page, self.number)
    }

    fn len(&self) -> usize {
        let coding = &self.chunks.borrow().coding;
        coding.slices(self.number) * coding.rows(self.number) * coding.row_bytes()
    }

    fn decode(&self, out: &mut [u8]) -> Result<()> {
        self.chunks.borrow().band(self.number, out)
    }

    fn allocate(&self) -> Result<Vec<u8>> {
        let chunks = self.chunks.borrow();
        let what = format_args!("a strip or a row of tiles of page {}", chunks.page);
        chunks.container.input.allocate(self.len(), what)
    }
}
