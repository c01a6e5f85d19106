//! Moves contiguous runs from one encoding to another, in one pass over memory.
//!
//! Runs are cut into pieces of at most a page, which end where a cache line of the destination
//! does. A piece is converted in registers or in the first-level cache, while later ones are
//! prefetched. Streaming stores only ever write whole lines.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::convert::{Kernel, Simd};
use super::store::{Aligned, LINE, copy_cached, has_fast_strings, prefetch_run};
use super::stream::{Lane, Streamer, streamer};
use super::{Encoding, Store};
use crate::{DType, Result};

/// The most bytes that a piece has, in any of the types that it passes through.
const BLOCK: usize = 4096;
/// How many pieces are streamed side by side.
const LANES: usize = 8;
/// Shorter runs, in bytes, have too few whole lines to stream.
const SHORTEST_STREAM: usize = 256;
/// How far prefetching runs ahead: this many bytes, in at most `MOST_AHEAD` pieces.
const BYTES_AHEAD: usize = 2048;
const MOST_AHEAD: usize = 16;

/// Gives the source and the destination of the run of a given number.
type Runs<'a> = &'a dyn Fn(usize) -> (*const u8, *mut u8);

/// A conversion and a kind of store, chosen once for many runs.
#[derive(Clone)]
pub(super) struct Mover {
    pub src_size: usize,
    pub dst_size: usize,
    steps: SmallVec<[Kernel; 4]>,
    /// Streams bytes as they are. Absent for ordinary stores.
    stream: Option<Streamer>,
    /// Does the work of `steps` and `stream` at once.
    fused: Option<Streamer>,
    /// Whether ordinary stores are faster as a copy of a converted block.
    pub via_block: bool,
}

impl Mover {
    /// Fails if `from` cannot be converted to `to`.
    pub fn new(from: Encoding, to: Encoding, store: Store) -> Result<Self> {
        Self::with_simd(Simd::best(), from, to, store)
    }

    pub fn with_simd(simd: Simd, from: Encoding, to: Encoding, store: Store) -> Result<Self> {
        from.dtype().check_conversion(to.dtype())?;
        let streaming = |from| streamer(simd, from, to).filter(|_| store == Store::Streaming);
        Ok(Self {
            src_size: from.dtype().size(),
            dst_size: to.dtype().size(),
            steps: simd.steps(from, to),
            stream: streaming(to),
            fused: streaming(from),
            via_block: has_fast_strings(),
        })
    }

    /// Whether bytes arrive unchanged.
    pub fn is_plain(&self) -> bool {
        self.steps.is_empty()
    }

    /// The same conversion, for a destination that is in the cache already.
    pub fn cached(&self) -> Self {
        Self { stream: None, fused: None, via_block: false, ..self.clone() }
    }

    /// Moves `src` to `dst`, which has room for exactly as many elements.
    pub fn copy(&self, src: &[u8], dst: &mut [u8]) {
        let len = src.len() / self.src_size;
        assert_eq!(len * self.dst_size, dst.len());
        let run = (src.as_ptr(), dst.as_mut_ptr());
        // SAFETY: both slices hold `len` elements, and `dst` is borrowed exclusively.
        unsafe { self.runs(1, len, &|_| run) }
    }

    /// Moves `count` runs of `len` elements.
    ///
    /// # Safety
    /// Each source is readable, and each destination is the caller's alone.
    pub unsafe fn runs(&self, count: usize, len: usize, runs: Runs<'_>) {
        if len == 0 {
            return;
        }
        let streams = self.stream.is_some() && len * self.dst_size >= SHORTEST_STREAM;
        let step = match self.is_plain() {
            true if streams => BLOCK / self.dst_size,
            true => len,
            false => BLOCK / self.src_size.max(self.dst_size).max(DType::F32.size()),
        };
        let pieces = Pieces { mover: self, runs, count, len, step, run: 0, at: 0 };
        // SAFETY: the pieces make up the caller's runs, and fit a block if they are converted.
        unsafe {
            match self.fused.filter(|_| streams) {
                Some(fused) => self.side_by_side(pieces, fused),
                None => self.one_by_one(pieces, self.stream.filter(|_| streams)),
            }
        }
    }

    /// # Safety
    /// As for `piece`, for each.
    unsafe fn one_by_one(&self, pieces: Pieces<'_>, stream: Option<Streamer>) {
        // The hardware takes over within a long plain run.
        let most = if self.is_plain() { BYTES_AHEAD } else { BLOCK };
        let fetch = |piece: Piece| prefetch_run(piece.src, most.min(piece.len * self.src_size));
        let depth = (BYTES_AHEAD / (pieces.len * self.src_size)).clamp(1, MOST_AHEAD);
        let mut ahead = pieces.clone().skip(1);
        ahead.by_ref().take(depth - 1).for_each(fetch);
        for piece in pieces {
            if let Some(later) = ahead.next() {
                fetch(later);
            }
            // SAFETY: the terms are the same. A short plain run is too cheap to set blocks up for.
            unsafe {
                match stream {
                    None if self.is_plain() => {
                        copy_cached(piece.src, piece.dst, piece.len * self.dst_size)
                    }
                    _ => self.piece(piece, stream),
                }
            }
        }
    }

    /// # Safety
    /// As for `piece`, for each, and `fused` does this mover's conversion.
    unsafe fn side_by_side(&self, mut pieces: Pieces<'_>, fused: Streamer) {
        let mut take = || pieces.by_ref().take(LANES).collect::<SmallVec<[Piece; LANES]>>();
        let per_line = LINE / self.dst_size;
        let mut group = take();
        while !group.is_empty() {
            let following = take();
            let mut lanes = SmallVec::<[Lane; LANES]>::new();
            for (i, &piece) in group.iter().enumerate() {
                if !piece.dst.addr().is_multiple_of(self.dst_size) {
                    // SAFETY: the terms are the same. No element of this piece starts a line.
                    unsafe { self.piece(piece, self.stream) };
                    continue;
                }
                let (head, rest) = self.split(piece, to_line(piece.dst) / self.dst_size);
                let (body, tail) = self.split(rest, rest.len & !(per_line - 1));
                let next = following.get(i).unwrap_or(&piece).src;
                let lines = body.len * self.dst_size / LINE;
                lanes.push(Lane { src: body.src, dst: body.dst, lines, next });
                for edge in [head, tail] {
                    if edge.len > 0 {
                        // SAFETY: this is a part of the piece.
                        unsafe { self.piece(edge, None) };
                    }
                }
            }
            // SAFETY: the lanes are the pieces' whole lines.
            unsafe { fused(&lanes) };
            group = following;
        }
    }

    /// Converts one piece in the first-level cache, and stores it.
    ///
    /// # Safety
    /// Its source is readable, its destination is the caller's alone, and it fits a block unless
    /// the mover is plain.
    unsafe fn piece(&self, Piece { mut src, dst, len }: Piece, stream: Option<Streamer>) {
        let mut blocks = MaybeUninit::<[Aligned<BLOCK>; 2]>::uninit();
        let bytes = len * self.dst_size;
        // SAFETY: each step reads what the one before it wrote, and writes the other block. The
        // stores cover `bytes`, of which the lane's begin a line.
        unsafe {
            for (i, kernel) in self.steps.iter().enumerate() {
                if i + 1 == self.steps.len() && stream.is_none() && !self.via_block {
                    return kernel(src, dst, len);
                }
                let block = blocks.as_mut_ptr().cast::<u8>().add(i % 2 * BLOCK);
                kernel(src, block, len);
                src = block;
            }
            let Some(stream) = stream else { return copy_cached(src, dst, bytes) };
            let head = to_line(dst).min(bytes);
            let lines = (bytes - head) / LINE;
            let end = head + lines * LINE;
            dst.copy_from_nonoverlapping(src, head);
            stream(&[Lane { src: src.add(head), dst: dst.add(head), lines, next: src }]);
            dst.add(end).copy_from_nonoverlapping(src.add(end), bytes - end);
        }
    }

    /// At most the first `len` elements of `piece`, and the rest.
    #[inline]
    fn split(&self, piece: Piece, len: usize) -> (Piece, Piece) {
        let len = len.min(piece.len);
        let src = piece.src.wrapping_add(len * self.src_size);
        let dst = piece.dst.wrapping_add(len * self.dst_size);
        (Piece { len, ..piece }, Piece { src, dst, len: piece.len - len })
    }
}

/// The bytes from `address` to the start of a line.
fn to_line(address: *mut u8) -> usize {
    address.addr().wrapping_neg() % LINE
}

/// `len` elements that are contiguous on both sides.
#[derive(Clone, Copy)]
struct Piece {
    src: *const u8,
    dst: *mut u8,
    len: usize,
}

/// Cuts `count` runs of `len` into pieces of at most `step`: all of a run, or several lines.
#[derive(Clone)]
struct Pieces<'a> {
    mover: &'a Mover,
    runs: Runs<'a>,
    count: usize,
    len: usize,
    step: usize,
    run: usize,
    at: usize,
}

impl Iterator for Pieces<'_> {
    type Item = Piece;

    #[inline]
    fn next(&mut self) -> Option<Piece> {
        if self.run == self.count {
            return None;
        }
        let (src, dst) = (self.runs)(self.run);
        let (_, rest) = self.mover.split(Piece { src, dst, len: self.len }, self.at);
        if rest.len <= self.step {
            (self.run, self.at) = (self.run + 1, 0);
            return Some(rest);
        }
        let len = self.step - rest.dst.addr() % LINE / self.mover.dst_size;
        self.at += len;
        Some(Piece { len, ..rest })
    }
}
