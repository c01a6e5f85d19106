//! Reading one deflate stream of any size by position, in bounded memory.
//!
//! A stream can only be decoded forwards. While it is read in order, a [`Cursor`] serves it. The
//! first read out of order decodes all of it into a scratch file, which serves every later one.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use flate2::{Decompress, FlushDecompress, Status};
use pinflow::{Layout, Result};

use crate::cache::lock;
use crate::codecs::deflate::MAX_RATIO;
use crate::cursor::{BLOCK, Cursor};
use crate::file::Input;
use crate::message::Grouped;
use crate::payload::{Payload, split};
use crate::scratch::Scratch;

/// Streams up to this size are best decoded whole by one thread.
const SMALL: usize = 4 << 20;
const READ_AHEAD: usize = 128 << 10;

pub(crate) struct Stream {
    input: Input,
    /// The compressed bytes lie within this part of the file.
    stored: Range<usize>,
    has_zlib_wrapper: bool,
    /// The decoded bytes before the array.
    header_len: usize,
    /// The bytes of the array.
    len: usize,
    /// The bytes that its cursor has served.
    served: AtomicUsize,
    /// The scratch file and the offset in it, once the stream has been decoded to there.
    unpacked: Mutex<Option<(Arc<Scratch>, usize)>>,
}

impl Stream {
    /// The zlib data from byte `offset` on, which is the array alone.
    pub fn zlib(input: &Input, offset: usize, layout: &Layout) -> Result<Self> {
        match input.read(offset, 2, "its compressed data")?[..] {
            [0x1f, 0x8b] => {
                return Err(input.unsupported(
                    "is compressed with gzip: unpack it with gunzip, and set CompressedData = False",
                ));
            }
            [method, check]
                if method & 15 == 8 && u16::from_be_bytes([method, check]) % 31 == 0 => {}
            _ => return Err(input.invalid("holds no zlib data, though CompressedData is True")),
        }
        Ok(Self { has_zlib_wrapper: true, ..Self::bare(input, offset..input.len(), 0, layout)? })
    }

    /// Deflate data with no wrapper, in which the array follows `header_len` other bytes.
    pub fn bare(
        input: &Input,
        stored: Range<usize>,
        header_len: usize,
        layout: &Layout,
    ) -> Result<Self> {
        if layout.bytes() / MAX_RATIO > stored.len() {
            return Err(input.invalid(format_args!(
                "has {} compressed bytes, too few for the {layout} that its header promises",
                Grouped(stored.len())
            )));
        }
        Ok(Self {
            input: input.clone(),
            stored,
            has_zlib_wrapper: false,
            header_len,
            len: layout.bytes(),
            served: AtomicUsize::new(0),
            unpacked: Mutex::new(None),
        })
    }

    fn id(&self) -> (usize, usize) {
        (self.input.id(), self.stored.start)
    }

    /// A decoder whose next bytes are the array's first.
    fn decoder(&self) -> Result<Decompress> {
        let mut decoder = Decompress::new(self.has_zlib_wrapper);
        self.inflate(&mut decoder, &mut vec![0; self.header_len])?;
        Ok(decoder)
    }

    /// Serves a read from the cursor. `false` if it is out of order.
    fn read_in_order(&self, offset: usize, out: &mut [u8]) -> Result<bool> {
        let pool = self.input.pool();
        let id = self.id();
        let start = || {
            // A cursor is evicted midway only when reads jump among many streams. Once that has
            // been seen, starting another would be work done twice.
            let is_shuffled = self.served.load(Ordering::Relaxed) > 0 || pool.has_unpacked();
            // An error is dropped: decoding to the scratch file meets it again.
            let decoder = (!is_shuffled).then(|| self.decoder().ok()).flatten().ok_or(())?;
            Ok::<_, ()>(Arc::new((self.len, Mutex::new(Cursor::new(decoder, self.len)))))
        };
        let Ok(entry) = pool.cursors.get_or_insert_with(&id, start) else { return Ok(false) };
        let len = out.len();
        for (number, within, out) in split(BLOCK, offset, out) {
            let decode = |decoder: &mut _, block: &mut [u8]| self.decode(decoder, block);
            let Some(block) = lock(&entry.1).block(number, out.len(), decode)? else {
                return Ok(false);
            };
            out.copy_from_slice(&block[within..][..out.len()]);
        }
        let _one_at_a_time = lock(&entry.1);
        if self.served.fetch_add(len, Ordering::Relaxed) + len >= self.len {
            // The next pass starts afresh.
            self.served.store(0, Ordering::Relaxed);
            pool.cursors.remove(&id);
        }
        Ok(true)
    }

    /// Where the decoded stream lies. The first call decodes it.
    fn unpack(&self) -> Result<(Arc<Scratch>, usize)> {
        let mut unpacked = lock(&self.unpacked);
        if let Some(place) = &*unpacked {
            return Ok(place.clone());
        }
        let failed = |error| self.input.cannot_read("its compressed data out of order", error);
        let scratch = self.input.pool().unpacked().map_err(failed)?;
        self.input.pool().cursors.remove(&self.id());
        let start = scratch.allocate(self.len);
        let mut decoder = self.decoder()?;
        let mut buffer = vec![0; BLOCK.min(self.len)];
        for offset in (0..self.len).step_by(BLOCK) {
            let block = &mut buffer[..BLOCK.min(self.len - offset)];
            self.decode(&mut decoder, block)?;
            scratch.write(start + offset, block).map_err(failed)?;
        }
        Ok(unpacked.insert((scratch, start)).clone())
    }

    /// Fills `out` with the next bytes. After the last ones, checks that the stream ends well.
    fn decode(&self, decoder: &mut Decompress, out: &mut [u8]) -> Result<()> {
        let decoded =
            |decoder: &Decompress| (decoder.total_out() as usize).saturating_sub(self.header_len);
        if self.inflate(decoder, out)? < out.len() {
            return Err(self.input.invalid(format_args!(
                "unpacks to {} bytes, but its header promises {}",
                Grouped(decoded(decoder)),
                Grouped(self.len)
            )));
        }
        if decoded(decoder) == self.len && self.inflate(decoder, &mut [0])? > 0 {
            return Err(self.input.invalid(format_args!(
                "unpacks to more than the {} bytes that its header promises",
                Grouped(self.len)
            )));
        }
        Ok(())
    }

    /// Decodes until `out` is full or the stream ends. Gives the number of bytes.
    fn inflate(&self, decoder: &mut Decompress, out: &mut [u8]) -> Result<usize> {
        let start = decoder.total_out();
        let done = |decoder: &Decompress| (decoder.total_out() - start) as usize;
        while done(decoder) < out.len() {
            let before = (decoder.total_in(), decoder.total_out());
            let at = self.stored.start + decoder.total_in() as usize;
            let ahead = READ_AHEAD.min(self.stored.end - at);
            let stored = self.input.read(at, ahead, "its compressed data")?;
            match decoder.decompress(&stored, &mut out[done(decoder)..], FlushDecompress::None) {
                Ok(Status::StreamEnd) => break,
                Ok(_) if (decoder.total_in(), decoder.total_out()) != before => {}
                Ok(_) => {
                    let why = "ends inside its compressed data. Was the copy cut short?";
                    return Err(self.input.invalid(why));
                }
                Err(_) => return Err(self.input.invalid("has damaged compressed data")),
            }
        }
        Ok(done(decoder))
    }
}

impl Payload for Stream {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.input.check_unchanged()?;
        let is_unpacked = lock(&self.unpacked).is_some();
        if !is_unpacked && out.len() == self.len {
            return self.decode(&mut self.decoder()?, out);
        }
        if !is_unpacked && self.read_in_order(offset, out)? {
            return Ok(());
        }
        let (scratch, start) = self.unpack()?;
        scratch.read(start + offset, out)
    }

    fn granule(&self) -> Option<usize> {
        (self.len <= SMALL).then_some(self.len)
    }
}
