//! One HDF5 file: its superblock, and reading its structures.
//!
//! Every address in this module's types is an offset in the file, user block included.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use pinflow::{Error, Result};

use super::checksum::lookup3;
use crate::file::Input;
use crate::format::{HDF5_SIGNATURE, find_hdf5_signature};
use crate::message::Grouped;

/// The size limit for any one structure.
const MAX_BLOCK: usize = 256 << 20;
/// The superblock's flags: a writer has not closed the file, and it lets others read meanwhile.
const UNCLOSED: u8 = 1;
const SWMR: u8 = 4;

#[derive(Clone)]
pub(super) struct File {
    pub input: Input,
    /// Where the superblock is. Stored addresses count from there.
    pub base: usize,
    pub address_size: usize,
    pub length_size: usize,
    /// The root group's header.
    pub root: usize,
    /// A header with settings of the whole file.
    pub extension: Option<usize>,
    /// Where the superblock says how long the file is.
    pub end_field: usize,
    /// What its checksum covers, if it has one.
    pub checked: Option<Range<usize>>,
    /// Whether a program is writing it in SWMR mode, or stopped doing so without closing it.
    pub is_unclosed: bool,
}

impl File {
    pub fn open(input: &Input) -> Result<Self> {
        const WHAT: &str = "its superblock";
        // A writer may hold chunks and headers in its memory. One in SWMR mode takes no lock.
        let being_written = || input.invalid("is open for writing in a program. Close it there");
        if input.is_locked() {
            return Err(being_written());
        }
        let base =
            find_hdf5_signature(input)?.ok_or_else(|| input.invalid("is not an HDF5 file"))?;
        let start = input.read(base, 16, WHAT)?;
        let version = start[8];
        let (sizes, fixed) = match version {
            0 => (13, 24),
            1 => (13, 28),
            2 | 3 => (9, 12),
            _ => {
                return Err(
                    input.unsupported(format_args!("has a superblock of version {version}"))
                );
            }
        };
        // Locks may be turned off, and only version 3 has flags that tell of a writer.
        if version < 3 && input.has_hdf5_writer() {
            return Err(being_written());
        }
        let flags = if version == 3 { start[11] } else { 0 };
        let mut file = Self {
            input: input.clone(),
            base,
            address_size: start[sizes].into(),
            length_size: start[sizes + 1].into(),
            root: 0,
            extension: None,
            end_field: base + fixed + 2 * usize::from(start[sizes]),
            checked: None,
            is_unclosed: flags & UNCLOSED != 0,
        };
        if ![file.address_size, file.length_size].iter().all(|size| matches!(size, 2 | 4 | 8)) {
            return Err(file.damaged(WHAT));
        }
        let len = fixed + 4 * file.address_size;
        let bytes = match version {
            0 | 1 => file.read(base, len + file.length_size + file.address_size, WHAT)?,
            _ => file.read_checked(base, len, HDF5_SIGNATURE, WHAT)?,
        };
        let mut fields = file.fields(&bytes[fixed..], WHAT);
        let stored_base = fields.number(file.address_size)?;
        let extension = fields.address()?;
        let end = fields.number(file.address_size)?.saturating_sub(stored_base);
        if version < 2 {
            if fields.address()?.is_some() {
                return Err(
                    input.unsupported("is one of a family of files: join them with h5repart")
                );
            }
            fields.length()?;
        }
        file.root = fields.defined_address()?;
        if version >= 2 {
            file.extension = extension;
            file.checked = Some(base..base + len);
        }
        if flags & (UNCLOSED | SWMR) == UNCLOSED {
            return Err(input.invalid(
                "has not been closed by the program that writes it, and may lack data. If that \
                 program has ended, `h5clear -s` makes the file readable",
            ));
        } else if !file.is_unclosed {
            input.check_holds(base, end, "its content")?;
        }
        Ok(file)
    }

    /// Reads `what`, which takes `len` bytes at `at`.
    pub fn read(&self, at: usize, len: usize, what: &str) -> Result<Vec<u8>> {
        if len > MAX_BLOCK {
            return Err(self.damaged_at(what, at));
        }
        self.input.read(at, len, what)
    }

    /// Like [`File::read`], but fails unless the bytes start with `signature`.
    pub fn read_signed(
        &self,
        at: usize,
        len: usize,
        signature: &[u8],
        what: &str,
    ) -> Result<Vec<u8>> {
        let bytes = self.read(at, len, what)?;
        if bytes.starts_with(signature) { Ok(bytes) } else { Err(self.damaged_at(what, at)) }
    }

    /// Like [`File::read_signed`], but also verifies the checksum that follows the bytes.
    pub fn read_checked(
        &self,
        at: usize,
        len: usize,
        signature: &[u8],
        what: &str,
    ) -> Result<Vec<u8>> {
        let mut bytes = self.read_signed(at, len.saturating_add(4), signature, what)?;
        let sum = bytes.split_off(len);
        // A fuzzer would never get past a checksum.
        let is_sound = sum == lookup3(&bytes) || cfg!(fuzzing);
        if is_sound { Ok(bytes) } else { Err(self.damaged_at(what, at)) }
    }

    /// [`File::read_checked`], through the cache.
    pub fn checked_block(
        &self,
        at: usize,
        len: usize,
        signature: &[u8],
        what: &str,
    ) -> Result<Arc<Vec<u8>>> {
        self.cached(at, len, || self.read_checked(at, len, signature, what))
    }

    /// The structure at `at`, from the cache or else from `read`.
    ///
    /// A damaged file may have two structures at one address. `variant` tells them apart.
    pub fn cached(
        &self,
        at: usize,
        variant: usize,
        read: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Arc<Vec<u8>>> {
        let key = [self.input.id(), at, variant];
        self.input.pool().indexes.get_or_insert_with(&key, || read().map(Arc::new))
    }

    pub fn fields<'a>(&'a self, bytes: &'a [u8], what: &'a str) -> Fields<'a> {
        Fields { file: self, rest: bytes, what }
    }

    pub fn damaged(&self, what: impl Display) -> Error {
        self.input.invalid(format_args!("is damaged: {what} is not valid"))
    }

    pub fn damaged_at(&self, what: &str, at: usize) -> Error {
        self.damaged(format_args!("{what} at byte {}", Grouped(at)))
    }
}

/// The little-endian fields of a structure, taken one after another.
#[derive(Clone)]
pub(super) struct Fields<'a> {
    pub file: &'a File,
    pub rest: &'a [u8],
    what: &'a str,
}

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(|| self.damaged())
    }

    pub fn skip(&mut self, len: usize) -> Result<&mut Self> {
        self.bytes(len).map(|_| self)
    }

    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.bytes(1)?[0])
    }

    /// An unsigned number of `size` bytes.
    pub fn number(&mut self, size: usize) -> Result<usize> {
        if size > 8 {
            return Err(self.damaged());
        }
        self.bytes(size).map(little)
    }

    /// An unsigned number of `size` bytes. `None` if all its bits are set, which means "none" or
    /// "unlimited".
    pub fn limited(&mut self, size: usize) -> Result<Option<usize>> {
        let is_limited = self.rest.iter().take(size).any(|&byte| byte != 0xff);
        Ok(Some(self.number(size)?).filter(|_| is_limited))
    }

    pub fn length(&mut self) -> Result<usize> {
        self.number(self.file.length_size)
    }

    pub fn address(&mut self) -> Result<Option<usize>> {
        let stored = self.limited(self.file.address_size)?;
        // With this bound, no sum of an address and a structure's size overflows.
        Ok(stored.map(|address| address.min(1 << 60) + self.file.base))
    }

    pub fn defined_address(&mut self) -> Result<usize> {
        self.address()?.ok_or_else(|| self.damaged())
    }

    /// The bytes up to a zero, which is taken too.
    pub fn text(&mut self) -> Result<&'a [u8]> {
        let len = self.rest.iter().position(|&byte| byte == 0).ok_or_else(|| self.damaged())?;
        Ok(&self.bytes(len + 1)?[..len])
    }

    pub fn damaged(&self) -> Error {
        self.file.damaged(self.what)
    }
}

/// The number in up to eight bytes.
pub(super) fn little(bytes: &[u8]) -> usize {
    bytes.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte))
}

/// The bytes that HDF5 sets aside for numbers up to `most`.
pub(super) fn size_for(most: usize) -> usize {
    most.max(1).ilog2() as usize / 8 + 1
}
