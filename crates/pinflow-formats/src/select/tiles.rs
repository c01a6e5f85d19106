//! Selecting and transposing in tiles, so that each part of the whole is read and decoded once.
//!
//! One sinogram needs a row of every projection. So the first read of a tile, which is a box of whole
//! chunks, keeps all that is selected from it, in the result's order. Tiles stay in memory if those
//! that a pass needs at one time fit there, and go to a scratch file otherwise.
//!
//! A new pass begins when an element is read a second time. Each pass checks that the files behind
//! a tile are unchanged before it uses the tile. To check for every read would cost a system call for
//! each row of a sinogram.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pinflow::{Coverage, Result};
use quick_cache::sync::GuardResult;

use super::copy::{Stride, copy_box};
use super::map::Pick;
use super::whole::Whole;
use super::{Ranges, Traversal};
use crate::cache::{self, Cache, lock};
use crate::file::Input;
use crate::scratch::Scratch;
use crate::{buffers, memory};

/// A tile grows until this many bytes are read for it, unless one chunk has more.
const TILE: usize = 2 << 20;
/// The most bytes of tiles that a pass may need at one time from memory.
const LAYER: usize = 64 << 20;
/// Readers run ahead of each other, into the next layers.
const BUDGET: usize = 3 * LAYER;
const MAX_TILES: usize = 1 << 20;

pub(super) struct Tiles {
    /// The positions of the whole that a tile spans, along each axis. Tiles begin at multiples.
    span: Vec<usize>,
    /// The tiles that have been made, by their place in the grid of tiles.
    kept: Cache<Vec<usize>, Tile>,
    spills: bool,
    /// Whether a pass needs all tiles at one time. Spilled ones are then kept for the next pass.
    is_one_layer: bool,
    spill: Mutex<Option<Arc<Spill>>>,
    pass: Mutex<Pass>,
}

#[derive(Default)]
struct Pass {
    number: usize,
    /// The elements of the result that it has read.
    read: Coverage,
}

struct Tile {
    place: Place,
    len: usize,
    served: AtomicUsize,
    /// The revision of the chunks that the tile was made from.
    revision: u64,
    /// The latest pass in which that revision was found to be current.
    checked_in: AtomicUsize,
}

enum Place {
    Memory(Vec<u8>),
    Scratch(Arc<Spill>, usize),
}

struct Spill {
    file: Scratch,
    /// The offsets of tiles that have been dropped, by their lengths.
    free: Mutex<HashMap<usize, Vec<usize>>>,
}

/// Along one axis: a tile's place, and the numbers of the picked positions that lie in it.
#[derive(Clone)]
struct Segment {
    place: usize,
    held: Range<usize>,
    wanted: Range<usize>,
}

impl Tiles {
    pub fn new(whole: &Whole, traversal: &Traversal) -> Self {
        let Traversal { picks, order, size } = traversal;
        let step = |axis: usize| picks[axis].step.unsigned_abs();
        let unit = |axis: usize| whole.unit(axis);
        let mut span = Vec::from_iter((0..picks.len()).map(|a| step(a).next_multiple_of(unit(a))));
        let extent =
            |span: &[usize], axis: usize| span[axis].div_ceil(step(axis)).min(picks[axis].len);
        // It grows along the last axes of both orders in turn, to lie in long runs in each.
        for as_stored in [true, false].into_iter().cycle() {
            let read = |axis: usize| match extent(&span, axis) {
                count if step(axis) > unit(axis) => count.saturating_mul(unit(axis)),
                count => (count * step(axis)).max(unit(axis)),
            };
            let bytes = (0..picks.len()).map(read).fold(*size, usize::saturating_mul);
            let mut unfinished = order.iter().filter(|&&a| extent(&span, a) < picks[a].len);
            match if as_stored { unfinished.max() } else { unfinished.next_back() } {
                Some(&axis) if bytes <= TILE / 2 => span[axis] *= 2,
                _ => break,
            }
        }
        let mut axes = order.iter().skip_while(|&&axis| extent(&span, axis) == 1);
        let depth = axes.next().map_or(1, |&axis| extent(&span, axis));
        let layer = size * depth * axes.map(|&axis| picks[axis].len).product::<usize>();
        let weigh = |tile: &Tile| if matches!(tile.place, Place::Memory(_)) { tile.len } else { 0 };
        Self {
            span,
            kept: cache::new(BUDGET, MAX_TILES, weigh),
            spills: layer > LAYER,
            is_one_layer: layer == size * picks.iter().map(|pick| pick.len).product::<usize>(),
            spill: Mutex::new(None),
            pass: Mutex::default(),
        }
    }

    /// Whether it needs a scratch file.
    pub fn spills(&self) -> bool {
        self.spills
    }

    /// Counts `elements` of the result as read, and begins a new pass if any has been read before.
    pub fn note_read(&self, whole: &Whole, elements: Range<usize>) -> Result<()> {
        let mut pass = lock(&self.pass);
        if !elements.is_empty() && !pass.read.add(elements.clone()) {
            whole.inputs.iter().try_for_each(Input::check_unchanged)?;
            *pass = Pass { number: pass.number + 1, read: Coverage::default() };
            pass.read.add(elements);
        }
        Ok(())
    }

    /// Fills `to` with `part`.
    pub fn read(
        &self,
        whole: &Whole,
        traversal: &Traversal,
        part: &Ranges,
        to: &mut [u8],
    ) -> Result<()> {
        let along =
            |axis: usize| segments(traversal.picks[axis], self.span[axis], part[axis].clone());
        let axes = Vec::from_iter((0..part.len()).map(along));
        let mut left = Vec::from_iter(0..axes.iter().map(Vec::len).product());
        let pass = lock(&self.pass).number;
        // Tiles that other threads are making come last, so that all threads make tiles.
        for timeout in [Some(Duration::ZERO), None] {
            for number in std::mem::take(&mut left) {
                let segments = combination(&axes, number);
                let key = Vec::from_iter(segments.iter().map(|segment| segment.place));
                if whole.revision.is_some()
                    && let Some(tile) = self.kept.peek(&key)
                    && tile.checked_in.load(Ordering::Relaxed) < pass
                {
                    if tile.revision == revision(whole, traversal, &segments)? {
                        tile.checked_in.fetch_max(pass, Ordering::Relaxed);
                    } else {
                        self.kept.remove_if(&key, |kept| Arc::ptr_eq(kept, &tile));
                    }
                }
                let tile = match self.kept.get_value_or_guard(&key, timeout) {
                    GuardResult::Value(tile) => tile,
                    GuardResult::Guard(guard) => {
                        let tile = Arc::new(self.make(whole, traversal, &segments, pass)?);
                        let _ = guard.insert(tile.clone());
                        tile
                    }
                    GuardResult::Timeout => {
                        left.push(number);
                        continue;
                    }
                };
                let is_used_up = tile.serve(traversal, &segments, part, to)?;
                if is_used_up && !(self.spills && self.is_one_layer) {
                    self.kept.remove_if(&key, |kept| Arc::ptr_eq(kept, &tile));
                }
            }
        }
        Ok(())
    }

    fn make(
        &self,
        whole: &Whole,
        traversal: &Traversal,
        segments: &[&Segment],
        pass: usize,
    ) -> Result<Tile> {
        let revision = revision(whole, traversal, segments)?;
        let held = Vec::from_iter(segments.iter().map(|segment| segment.held.clone()));
        let mut bytes = memory::zeroed(traversal.bytes(&held))?;
        traversal.gather(whole, &held, traversal.passes_over_chunks(whole), &mut bytes)?;
        let len = bytes.len();
        let place = match self.spills {
            true => self.write_out(&bytes).map_err(|error| {
                error.context(format_args!("cannot transpose {}", whole.layout))
            })?,
            false => Place::Memory(bytes),
        };
        Ok(Tile { place, len, served: 0.into(), revision, checked_in: pass.into() })
    }

    fn write_out(&self, bytes: &[u8]) -> Result<Place> {
        let spill = match &mut *lock(&self.spill) {
            Some(spill) => spill.clone(),
            none => none
                .insert(Arc::new(Spill { file: Scratch::new()?, free: Mutex::default() }))
                .clone(),
        };
        let free = lock(&spill.free).get_mut(&bytes.len()).and_then(Vec::pop);
        let offset = free.unwrap_or_else(|| spill.file.allocate(bytes.len()));
        spill.file.write(offset, bytes).map(|()| Place::Scratch(spill, offset))
    }
}

impl Drop for Tile {
    fn drop(&mut self) {
        if let Place::Scratch(spill, offset) = &self.place {
            lock(&spill.free).entry(self.len).or_default().push(*offset);
        }
    }
}

impl Tile {
    /// Copies its share of `part` to `to`. `true` once it has given as much as it holds.
    fn serve(
        &self,
        traversal: &Traversal,
        segments: &[&Segment],
        part: &Ranges,
        to: &mut [u8],
    ) -> Result<bool> {
        let held = Vec::from_iter(segments.iter().map(|segment| segment.held.clone()));
        let own_strides = traversal.strides(&held);
        let strides = traversal.strides(part);
        let mut axes = Vec::new();
        let mut first = 0;
        let mut target = 0;
        // A part is one run of the result, so its share is one run of the tile.
        let mut len = traversal.size;
        for (axis, Segment { held, wanted, .. }) in segments.iter().enumerate() {
            axes.push(Stride { len: wanted.len(), from: own_strides[axis], to: strides[axis] });
            first += (wanted.start - held.start) * own_strides[axis] as usize;
            target += (wanted.start - part[axis].start) * strides[axis] as usize;
            len *= wanted.len();
        }
        let to = &mut to[target..];
        match &self.place {
            Place::Memory(bytes) => copy_box(axes, traversal.size, bytes, first, to),
            Place::Scratch(spill, offset) => buffers::with(len, |bytes| {
                spill
                    .file
                    .read(offset + first, bytes)
                    .map(|()| copy_box(axes, traversal.size, bytes, 0, to))
            })?,
        }
        Ok(self.served.fetch_add(len, Ordering::Relaxed) + len >= self.len)
    }
}

/// The present revision of the chunks that the tile of `segments` is made from.
fn revision(whole: &Whole, traversal: &Traversal, segments: &[&Segment]) -> Result<u64> {
    let picks = traversal.picks.iter().zip(segments).map(|(pick, s)| pick.part(s.held.clone()));
    whole.revision.as_ref().map_or(Ok(0), |revision| revision.at(&Vec::from_iter(picks)))
}

/// Cuts the positions of `pick` that have the numbers `wanted` at the multiples of `span`.
fn segments(pick: Pick, span: usize, wanted: Range<usize>) -> Vec<Segment> {
    let step = pick.step.unsigned_abs();
    let mut found = Vec::new();
    let mut at = wanted.start;
    while at < wanted.end {
        let position = pick.at(at);
        let below = position % span / step;
        let above = (span - 1 - position % span) / step;
        let (before, after) = if pick.step > 0 { (below, above) } else { (above, below) };
        let held = at.saturating_sub(before)..pick.len.min(at + after + 1);
        let end = held.end.min(wanted.end);
        found.push(Segment { place: position / span, held, wanted: at..end });
        at = end;
    }
    found
}

/// One segment of each axis. The numbers count the combinations in C order.
fn combination(axes: &[Vec<Segment>], mut number: usize) -> Vec<&Segment> {
    let mut chosen = Vec::new();
    for segments in axes.iter().rev() {
        chosen.push(&segments[number % segments.len()]);
        number /= segments.len();
    }
    chosen.reverse();
    chosen
}
