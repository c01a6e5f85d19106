//! Where a page's strips or tiles are, and decoding them.
//!
//! The tables of offsets stay in the file, so memory does not grow with the number of chunks.

use std::ops::Range;

use pinflow::{ByteOrder, DType, Error, Result};

use super::coding::Coding;
use super::compression::Compression;
use super::directory::{Container, Directory, Field, tag};
use super::predictor::unpack;
use crate::blocks::Blocks;
use crate::buffers;
use crate::chunked::{Extent, Grid, Store};
use crate::codecs::{deflate, jpeg, lzma, lzw, packbits, zstd};

/// Table entries that are checked at a time.
const BATCH: usize = 1 << 16;
const MAX_JPEG_TABLES_LEN: usize = 1 << 20;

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
    pub fn new(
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
        let needed = coding.grid.count();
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
            let needed = coding.needed_rows(chunks.start + index) * coding.stored_row_bytes();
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

    /// Undoes the compression and the predictor.
    fn decompress(&self, stored: &mut [u8], out: &mut [u8]) -> Result<()> {
        let Self { container, coding, .. } = self;
        if coding.reversed_bits {
            stored.iter_mut().for_each(|byte| *byte = byte.reverse_bits());
        }
        let padding = coding.chunk_bytes();
        match coding.compression {
            Compression::None => {
                out.copy_from_slice(stored);
                Ok(())
            }
            Compression::Lzw => lzw::decode(stored, out),
            Compression::PackBits => packbits::decode(stored, out),
            Compression::Deflate => deflate::decode(stored, out, padding),
            Compression::Zstd => zstd::decode(stored, out, padding),
            Compression::Lzma => lzma::decode(stored, out, padding),
            Compression::Jpeg => {
                let tables = container.start_of(self.jpeg_tables, MAX_JPEG_TABLES_LEN)?;
                jpeg::decode(&tables, stored, &coding.jpeg_image(), out)
            }
        }?;
        let size = coding.layout.dtype().size();
        let row_bytes = coding.stored_row_bytes();
        coding.predictor.undo(out, row_bytes, coding.interleaved, size, container.order);
        Ok(())
    }
}

impl Store for Chunks<'_> {
    fn grid(&self) -> &Grid {
        &self.coding.grid
    }

    fn cache(&self) -> (&Blocks, [usize; 2]) {
        let input = &self.container.input;
        (&input.pool().blocks, [input.id(), self.page])
    }

    fn find(&self, cell: &[usize]) -> Result<Option<Extent>> {
        let number = self.grid().number(cell);
        let extent = |bytes| Extent { input: self.container.input.clone(), bytes, skipped: 0 };
        Ok(self.extents(number..number + 1)?.pop().flatten().map(extent))
    }

    fn revision(&self, _: &[usize]) -> Result<u64> {
        self.container.input.check_unchanged().map(|()| 0)
    }

    fn is_plain(&self, _: &Extent) -> bool {
        self.coding.has_plain_chunks()
    }

    fn decoded_len(&self, cell: &[usize]) -> usize {
        self.coding.needed_rows(self.grid().number(cell)) * self.coding.row_bytes()
    }

    fn decode(&self, _: &Extent, stored: &mut [u8], out: &mut [u8]) -> Result<()> {
        let coding = &self.coding;
        if !coding.is_packed() {
            return self.decompress(stored, out);
        }
        buffers::with(out.len() / coding.row_bytes() * coding.stored_row_bytes(), |packed| {
            self.decompress(stored, packed)?;
            let rows = packed.chunks(coding.stored_row_bytes());
            for (packed, row) in rows.zip(out.chunks_mut(coding.row_bytes())) {
                unpack(packed, coding.bits, row, self.container.order);
            }
            Ok(())
        })
    }

    fn chunk_error(&self, _: &[usize], error: Error) -> Error {
        self.container.input.cannot_read(format_args!("page {}", self.page), error)
    }

    /// GDAL's "no data", or zero.
    fn fill_value(&self) -> Result<Vec<u8>> {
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
        Ok(element)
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
