//! Reading one zlib stream of any size by position, in bounded memory.
//!
//! A stream can only be decoded forwards. A [`Cursor`] keeps the last blocks, for threads that
//! arrive out of turn, and a fixed number of snapshots of the decoder, to go back to.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZError, MZFlush, MZStatus};
use pinflow::{Layout, Result};

use crate::cache::lock;
use crate::file::{Grouped, Input};
use crate::payload::{Payload, split};

/// Streams up to this size are decoded in one go.
const SMALL: usize = 4 << 20;
const BLOCK: usize = 1 << 20;
const RECENT_BLOCKS: usize = 32;
const SNAPSHOTS: usize = 256;
const READ_AHEAD: usize = 128 << 10;
/// The best that deflate can do.
const MAX_RATIO: usize = 1032;

pub(super) struct Stream {
    input: Input,
    offset: usize,
    /// Of the decoded data.
    len: usize,
}

pub(crate) struct Cursor {
    /// Absent after an error.
    current: Option<Decoder>,
    /// In order; the first is the stream's start.
    snapshots: Vec<Decoder>,
    recent: VecDeque<(usize, Arc<Vec<u8>>)>,
}

#[derive(Clone)]
struct Decoder {
    state: Box<InflateState>,
    /// The next byte of the file, and the next of the decoded data.
    read: usize,
    written: usize,
}

impl Stream {
    pub fn open(input: &Input, offset: usize, layout: &Layout) -> Result<Self> {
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
        let stored = input.len() - offset;
        if layout.bytes() / MAX_RATIO > stored {
            return Err(input.invalid(format_args!(
                "has {} compressed bytes, too few for the {layout} that its header promises",
                Grouped(stored)
            )));
        }
        Ok(Self { input: input.clone(), offset, len: layout.bytes() })
    }

    fn start(&self) -> Decoder {
        Decoder { state: InflateState::new_boxed(DataFormat::Zlib), read: self.offset, written: 0 }
    }

    fn block(&self, cursor: &mut Cursor, number: usize) -> Result<Arc<Vec<u8>>> {
        if let Some((_, block)) = cursor.recent.iter().find(|(kept, _)| *kept == number) {
            return Ok(block.clone());
        }
        let (start, interval) = (number * BLOCK, self.len.div_ceil(SNAPSHOTS * BLOCK) * BLOCK);
        let snapshot = &cursor.snapshots[(start / interval).min(cursor.snapshots.len() - 1)];
        let nearer = |decoder: &Decoder| (snapshot.written..=start).contains(&decoder.written);
        let mut decoder = cursor.current.take().filter(nearer).unwrap_or_else(|| snapshot.clone());
        loop {
            let reached = decoder.written / BLOCK;
            let mut block = vec![0; BLOCK.min(self.len - decoder.written)];
            self.decode(&mut decoder, &mut block)?;
            if decoder.written == cursor.snapshots.len() * interval {
                cursor.snapshots.push(decoder.clone());
            }
            let block = Arc::new(block);
            cursor.recent.truncate(RECENT_BLOCKS - 1);
            cursor.recent.push_front((reached, block.clone()));
            if reached == number {
                cursor.current = Some(decoder);
                return Ok(block);
            }
        }
    }

    /// Fills `out` with the next bytes. After the last ones, checks that the stream ends well.
    fn decode(&self, decoder: &mut Decoder, out: &mut [u8]) -> Result<()> {
        if self.inflate(decoder, out)? < out.len() {
            return Err(self.input.invalid(format_args!(
                "unpacks to {} bytes, but its header promises {}",
                Grouped(decoder.written),
                Grouped(self.len)
            )));
        }
        if decoder.written == self.len && self.inflate(decoder, &mut [0])? > 0 {
            return Err(self.input.invalid(format_args!(
                "unpacks to more than the {} bytes that its header promises",
                Grouped(self.len)
            )));
        }
        Ok(())
    }

    /// Decodes until `out` is full or the stream ends. Gives the number of bytes.
    fn inflate(&self, decoder: &mut Decoder, out: &mut [u8]) -> Result<usize> {
        let mut done = 0;
        while done < out.len() {
            let ahead = READ_AHEAD.min(self.input.len() - decoder.read);
            let stored = self.input.read(decoder.read, ahead, "its compressed data")?;
            let step = inflate(&mut decoder.state, &stored, &mut out[done..], MZFlush::None);
            decoder.read += step.bytes_consumed;
            decoder.written += step.bytes_written;
            done += step.bytes_written;
            match step.status {
                Ok(MZStatus::StreamEnd) => break,
                Ok(MZStatus::Ok) | Err(MZError::Buf)
                    if step.bytes_consumed + step.bytes_written > 0 => {}
                Ok(MZStatus::Ok) | Err(MZError::Buf) => {
                    let why = "ends inside its compressed data. Was the copy cut short?";
                    return Err(self.input.invalid(why));
                }
                _ => return Err(self.input.invalid("has damaged compressed data")),
            }
        }
        Ok(done)
    }
}

impl Payload for Stream {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let (pool, id) = (self.input.pool(), self.input.id());
        if self.len <= SMALL {
            let decode = |whole: &mut [u8]| self.decode(&mut self.start(), whole);
            return pool.read_block(((id, 0, 0), self.len), offset, out, decode);
        }
        let snapshots = SNAPSHOTS.min(self.len / BLOCK) * size_of::<InflateState>();
        let cursor =
            pool.cursors.get(id, self.len.min(RECENT_BLOCKS * BLOCK) + snapshots, || {
                let snapshots = vec![self.start()];
                Ok(Mutex::new(Cursor { current: None, snapshots, recent: VecDeque::new() }))
            })?;
        for (number, within, out) in split(BLOCK, offset, out) {
            let block = self.block(&mut lock(&cursor), number)?;
            out.copy_from_slice(&block[within..][..out.len()]);
        }
        Ok(())
    }

    fn granule(&self) -> Option<usize> {
        (self.len <= SMALL).then_some(self.len)
    }
}
