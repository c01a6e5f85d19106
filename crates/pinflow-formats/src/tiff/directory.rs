//! TIFF's container: a chain of directories, each a list of tagged fields.
//!
//! A field's values stay in the file until they are asked for, and every read is checked against
//! the file's length first.

use std::ops::Range;

use pinflow::{ByteOrder, Result};

use crate::file::Input;

pub(super) mod tag {
    pub const SUBFILE_TYPE: u16 = 254;
    pub const WIDTH: u16 = 256;
    pub const HEIGHT: u16 = 257;
    pub const BITS_PER_SAMPLE: u16 = 258;
    pub const COMPRESSION: u16 = 259;
    pub const PHOTOMETRIC: u16 = 262;
    pub const FILL_ORDER: u16 = 266;
    pub const DESCRIPTION: u16 = 270;
    pub const STRIP_OFFSETS: u16 = 273;
    pub const ORIENTATION: u16 = 274;
    pub const SAMPLES_PER_PIXEL: u16 = 277;
    pub const ROWS_PER_STRIP: u16 = 278;
    pub const STRIP_BYTE_COUNTS: u16 = 279;
    pub const X_RESOLUTION: u16 = 282;
    pub const Y_RESOLUTION: u16 = 283;
    pub const PLANAR_CONFIGURATION: u16 = 284;
    pub const RESOLUTION_UNIT: u16 = 296;
    pub const PREDICTOR: u16 = 317;
    pub const TILE_WIDTH: u16 = 322;
    pub const TILE_HEIGHT: u16 = 323;
    pub const TILE_OFFSETS: u16 = 324;
    pub const TILE_BYTE_COUNTS: u16 = 325;
    pub const SUB_DIRECTORIES: u16 = 330;
    pub const EXTRA_SAMPLES: u16 = 338;
    pub const SAMPLE_FORMAT: u16 = 339;
    pub const JPEG_TABLES: u16 = 347;
    pub const YCBCR_SUBSAMPLING: u16 = 530;
    pub const IMAGE_DEPTH: u16 = 32997;
    pub const TILE_DEPTH: u16 = 32998;
    pub const METAMORPH_PLANES: u16 = 33629;
    pub const GDAL_NO_DATA: u16 = 42113;
}

/// The most pages in a file that is read or written.
pub(super) const MAX_PAGES: usize = 1 << 24;
/// The type of a field of fractions.
pub(super) const RATIONAL: u16 = 5;
const MAX_FIELDS: usize = 4096;
/// Most directories fit in so many bytes, and then take one read.
const USUAL_DIRECTORY_LEN: usize = 512;

pub(super) struct Container {
    pub input: Input,
    pub order: ByteOrder,
    /// The size of an offset: 4 bytes, or 8 in BigTIFF.
    word: usize,
}

pub(super) struct Directory {
    fields: Vec<(u16, Field)>,
    pub offset: usize,
    /// The offset of the next directory, or zero.
    pub next: usize,
    /// The bytes that this one takes.
    pub len: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Field {
    /// The bytes of one value, or zero for types that are neither integers nor text.
    size: u8,
    is_rational: bool,
    pub count: usize,
    /// The values if they fit, or else their offset.
    inline: [u8; 8],
}

impl Directory {
    pub fn field(&self, tag: u16) -> Option<Field> {
        self.fields.iter().find(|(own, _)| *own == tag).map(|&(_, field)| field)
    }
}

impl Container {
    /// The container, and its first directory.
    pub fn open(input: &Input) -> Result<(Self, Directory)> {
        let (order, word) = match input.head(4)?[..] {
            [b'I', b'I', 42, 0] => (ByteOrder::Little, 4),
            [b'I', b'I', 43, 0] => (ByteOrder::Little, 8),
            [b'M', b'M', 0, 42] => (ByteOrder::Big, 4),
            [b'M', b'M', 0, 43] => (ByteOrder::Big, 8),
            _ => return Err(input.invalid("does not begin with the TIFF signature")),
        };
        let container = Self { input: input.clone(), order, word };
        let first = container.integer(&input.read(word, word, "its header")?);
        if first == 0 {
            return Err(input.invalid("has no pages. Was it written to the end?"));
        }
        container.directory(first, 1).map(|first| (container, first))
    }

    /// The directory at `offset`, which is that of page number `page`.
    pub fn directory(&self, offset: usize, page: usize) -> Result<Directory> {
        let read = |at, len| self.input.read(at, len, format_args!("the directory of page {page}"));
        let count_len = if self.word == 8 { 8 } else { 2 };
        let room = self.input.len().saturating_sub(offset);
        let mut bytes = read(offset, room.clamp(count_len, USUAL_DIRECTORY_LEN))?;
        let count = self.integer(&bytes[..count_len]);
        if count > MAX_FIELDS {
            return Err(self.input.invalid(format_args!(
                "is damaged: page {page} claims {count} tags, and the limit is {MAX_FIELDS}"
            )));
        }
        let entry_len = 4 + 2 * self.word;
        let len = count_len + count * entry_len + self.word;
        if len > bytes.len() {
            bytes = read(offset, len)?;
        }
        let (entries, next) = bytes[count_len..len].split_at(count * entry_len);
        let fields = entries.chunks(entry_len).map(|entry| self.entry(entry)).collect();
        Ok(Directory { fields, offset, next: self.integer(next), len })
    }

    fn entry(&self, entry: &[u8]) -> (u16, Field) {
        let kind = self.integer(&entry[2..4]) as u16;
        let size = match kind {
            1 | 2 | 6 | 7 => 1,
            3 | 8 => 2,
            4 | 9 | 13 => 4,
            16..=18 => 8,
            _ => 0,
        };
        let (count, value) = entry[4..].split_at(self.word);
        let mut inline = [0; 8];
        inline[..self.word].copy_from_slice(value);
        let field =
            Field { size, is_rational: kind == RATIONAL, count: self.integer(count), inline };
        (self.integer(&entry[..2]) as u16, field)
    }

    /// Some of the values of `field`.
    pub fn integers(&self, field: Field, range: Range<usize>) -> Result<Vec<usize>> {
        let bytes = self.bytes(field, range)?;
        Ok(bytes.chunks(field.size.into()).map(|value| self.integer(value)).collect())
    }

    /// The first value of a field, if it is there.
    pub fn first(&self, directory: &Directory, tag: u16) -> Result<Option<usize>> {
        let field = directory.field(tag).filter(|field| field.count > 0);
        let value = |field: Field| match usize::from(field.size) {
            size @ 1.. if field.count == 1 && size <= self.word => {
                Ok(self.integer(&field.inline[..size]))
            }
            _ => Ok(self.integer(&self.bytes(field, 0..1)?)),
        };
        field.map(value).transpose()
    }

    /// The numerator and the denominator of a field of one fraction, if it is there and in the file.
    pub fn rational(&self, directory: &Directory, tag: u16) -> Result<Option<[f64; 2]>> {
        let is_whole = |field: &Field| {
            self.word == 8 || self.integer(&field.inline[..4]) + 8 <= self.input.len()
        };
        let field = directory.field(tag).filter(|f| f.is_rational && f.count == 1 && is_whole(f));
        let parts = field.map(|field| self.integers(Field { size: 4, count: 2, ..field }, 0..2));
        Ok(parts.transpose()?.map(|parts| [parts[0] as f64, parts[1] as f64]))
    }

    /// Up to `len` bytes of a field of bytes or text. Nothing if it is absent or of another type.
    pub fn start_of(&self, field: Option<Field>, len: usize) -> Result<Vec<u8>> {
        let field = field.filter(|field| field.size == 1);
        field.map_or(Ok(Vec::new()), |field| self.bytes(field, 0..field.count.min(len)))
    }

    /// Up to `len` bytes of a field, as text.
    pub fn text(&self, field: Option<Field>, len: usize) -> Result<String> {
        let bytes = self.start_of(field, len)?;
        Ok(self.input.decode(&bytes, "one of its tags")?.trim_end_matches('\0').into())
    }

    fn bytes(&self, field: Field, range: Range<usize>) -> Result<Vec<u8>> {
        let size = usize::from(field.size);
        let total = field.count.checked_mul(size).filter(|_| size > 0 && range.end <= field.count);
        let Some(total) = total else {
            return Err(self.input.invalid("is damaged: a tag has the wrong type or length"));
        };
        let start = range.start * size;
        let len = range.len() * size;
        if total <= self.word {
            return Ok(field.inline[start..][..len].to_vec());
        }
        let offset = self.integer(&field.inline[..self.word]);
        self.input.read(offset.saturating_add(start), len, "one of its tags")
    }

    fn integer(&self, bytes: &[u8]) -> usize {
        let push = |value: usize, &byte: &u8| value << 8 | usize::from(byte);
        match self.order {
            ByteOrder::Little => bytes.iter().rev().fold(0, push),
            ByteOrder::Big => bytes.iter().fold(0, push),
        }
    }
}
