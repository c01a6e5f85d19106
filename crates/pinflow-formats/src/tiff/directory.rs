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
    pub const SAMPLES_PER_PIXEL: u16 = 277;
    pub const ROWS_PER_STRIP: u16 = 278;
    pub const STRIP_BYTE_COUNTS: u16 = 279;
    pub const PLANAR_CONFIGURATION: u16 = 284;
    pub const PREDICTOR: u16 = 317;
    pub const TILE_WIDTH: u16 = 322;
    pub const TILE_HEIGHT: u16 = 323;
    pub const TILE_OFFSETS: u16 = 324;
    pub const TILE_BYTE_COUNTS: u16 = 325;
    pub const SUB_DIRECTORIES: u16 = 330;
    pub const EXTRA_SAMPLES: u16 = 338;
    pub const SAMPLE_FORMAT: u16 = 339;
    pub const YCBCR_SUBSAMPLING: u16 = 530;
    pub const IMAGE_DEPTH: u16 = 32997;
    pub const METAMORPH_PLANES: u16 = 33629;
}

const MAX_FIELDS: usize = 4096;
const MAX_TEXT_LEN: usize = 1 << 20;

pub(super) struct Container {
    pub input: Input,
    pub order: ByteOrder,
    /// The size of an offset: 4 bytes, or 8 in BigTIFF.
    word: usize,
}

pub(super) struct Directory {
    fields: Vec<(u16, Field)>,
    /// The offset of the next directory, or zero.
    pub next: usize,
    /// The bytes that this one takes.
    pub len: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Field {
    /// The bytes of one value, or zero for types that are neither integers nor text.
    size: u8,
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
    /// The container, and the offset of its first directory.
    pub fn open(input: &Input) -> Result<(Self, usize)> {
        let (order, word) = match input.head(4)?[..] {
            [b'I', b'I', 42, 0] => (ByteOrder::Little, 4),
            [b'I', b'I', 43, 0] => (ByteOrder::Little, 8),
            [b'M', b'M', 0, 42] => (ByteOrder::Big, 4),
            [b'M', b'M', 0, 43] => (ByteOrder::Big, 8),
            _ => return Err(input.invalid("does not begin with the TIFF signature")),
        };
        let container = Self { input: input.clone(), order, word };
        let first = container.integer(&input.read(word, word, "its header")?);
        Ok((container, first))
    }

    /// The directory at `offset`, which is that of page number `page`.
    pub fn directory(&self, offset: usize, page: usize) -> Result<Directory> {
        let read = |at, len| self.input.read(at, len, format_args!("the directory of page {page}"));
        let count_len = if self.word == 8 { 8 } else { 2 };
        let count = self.integer(&read(offset, count_len)?);
        if count > MAX_FIELDS {
            return Err(self.input.invalid(format_args!(
                "is damaged: page {page} claims {count} tags, and the limit is {MAX_FIELDS}"
            )));
        }
        let entry_len = 4 + 2 * self.word;
        let bytes = read(offset + count_len, count * entry_len + self.word)?;
        let (entries, next) = bytes.split_at(count * entry_len);
        let fields = entries.chunks(entry_len).map(|entry| self.entry(entry)).collect();
        Ok(Directory { fields, next: self.integer(next), len: count_len + bytes.len() })
    }

    fn entry(&self, entry: &[u8]) -> (u16, Field) {
        let size = match self.integer(&entry[2..4]) {
            1 | 2 | 6 | 7 => 1,
            3 | 8 => 2,
            4 | 9 | 13 => 4,
            16..=18 => 8,
            _ => 0,
        };
        let (count, value) = entry[4..].split_at(self.word);
        let mut inline = [0; 8];
        inline[..self.word].copy_from_slice(value);
        (self.integer(&entry[..2]) as u16, Field { size, count: self.integer(count), inline })
    }

    /// Some of the values of `field`.
    pub fn integers(&self, field: Field, range: Range<usize>) -> Result<Vec<usize>> {
        let bytes = self.bytes(field, range)?;
        Ok(bytes.chunks(field.size.into()).map(|value| self.integer(value)).collect())
    }

    /// The first value of a field, if it is there.
    pub fn first(&self, directory: &Directory, tag: u16) -> Result<Option<usize>> {
        let field = directory.field(tag).filter(|field| field.count > 0);
        field.map(|field| Ok(self.integer(&self.bytes(field, 0..1)?))).transpose()
    }

    /// The start of a text field, or nothing.
    pub fn text(&self, directory: &Directory, tag: u16) -> Result<String> {
        let Some(field) = directory.field(tag).filter(|field| field.size == 1) else {
            return Ok(String::new());
        };
        let bytes = self.bytes(field, 0..field.count.min(MAX_TEXT_LEN))?;
        Ok(String::from_utf8_lossy(&bytes).trim_end_matches('\0').into())
    }

    fn bytes(&self, field: Field, range: Range<usize>) -> Result<Vec<u8>> {
        let size = usize::from(field.size);
        let total = field.count.checked_mul(size).filter(|_| size > 0 && range.end <= field.count);
        let Some(total) = total else {
            return Err(self.input.invalid("is damaged: a tag has the wrong type or length"));
        };
        let (start, len) = (range.start * size, range.len() * size);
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
