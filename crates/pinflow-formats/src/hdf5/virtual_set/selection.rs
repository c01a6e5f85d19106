//! The elements that a mapping picks from an array: some positions along each axis.
//!
//! The picked elements form a dense array of their own, whose positions are called *ranks* here.

use std::ops::Range;

use pinflow::Result;

use crate::chunked::grid::{Dims, Ranges, positions, volume};
use crate::hdf5::file::Fields;

/// A count or a length that grows with the array. It is small enough that no sum overflows.
pub(super) const UNLIMITED: usize = 1 << 60;

/// The positions along one axis.
#[derive(Clone, Debug)]
pub(super) enum Axis {
    /// Runs of `block`, `stride` apart, with `len` positions in all. The last run may be short.
    Regular { start: usize, stride: usize, block: usize, len: usize },
    /// Runs in order, each with the rank of its first position.
    Listed(Vec<(Range<usize>, usize)>),
}

impl Axis {
    pub fn run(run: Range<usize>) -> Self {
        Self::Regular { start: run.start, stride: UNLIMITED, block: UNLIMITED, len: run.len() }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Regular { len, .. } => *len,
            Self::Listed(runs) => runs.last().map_or(0, |(run, rank)| rank + run.len()),
        }
    }

    /// How many positions lie before `at`.
    pub fn rank(&self, at: usize) -> usize {
        match *self {
            Self::Regular { start, stride, block, len } => {
                let past = at.saturating_sub(start);
                len.min(past / stride * block + block.min(past % stride))
            }
            Self::Listed(ref runs) => runs[..runs.partition_point(|(run, _)| run.start < at)]
                .last()
                .map_or(0, |(run, rank)| rank + run.len().min(at - run.start)),
        }
    }

    /// The position of `rank`, and those that follow it without a gap.
    pub fn run_at(&self, rank: usize) -> Range<usize> {
        match *self {
            Self::Regular { start, stride, block, len } => {
                let first =
                    (rank / block).saturating_mul(stride).min(UNLIMITED) + start + rank % block;
                first..first + (len - rank).min(block - rank % block)
            }
            Self::Listed(ref runs) => {
                let (run, first) = &runs[runs.partition_point(|&(_, first)| first <= rank) - 1];
                run.start + rank - first..run.end
            }
        }
    }

    /// From the first position to just past the last.
    pub fn hull(&self) -> Range<usize> {
        self.len().checked_sub(1).map_or(0..0, |last| self.run_at(0).start..self.run_at(last).end)
    }

    /// Keeps only the first `count` of a regular axis.
    pub fn limit(&mut self, count: usize) {
        if let Self::Regular { len, .. } = self {
            *len = count;
        }
    }

    /// The runs that make up `ranks`, each as ranks and as positions.
    pub fn runs(&self, mut ranks: Range<usize>) -> Vec<[Range<usize>; 2]> {
        let mut runs = Vec::new();
        while !ranks.is_empty() {
            let run = self.run_at(ranks.start);
            let len = run.len().min(ranks.len());
            runs.push([ranks.start..ranks.start + len, run.start..run.start + len]);
            ranks.start += len;
        }
        runs
    }
}

#[derive(Clone, Debug)]
pub(super) struct Selection(pub Vec<Axis>);

/// What a file says.
pub(super) enum Stored {
    All,
    Nothing,
    Some(Selection),
    /// Points, or blocks that form no grid.
    Irregular,
}

impl Selection {
    pub fn all(shape: &[usize]) -> Self {
        Self(shape.iter().map(|&len| Axis::run(0..len)).collect())
    }

    /// The shape of the picked elements.
    pub fn shape(&self) -> Dims {
        self.0.iter().map(Axis::len).collect()
    }

    pub fn unlimited_axis(&self) -> Option<usize> {
        self.0.iter().position(|axis| axis.len() == UNLIMITED)
    }

    /// The ranks of what it picks from the box `ranges`.
    pub fn ranks_within(&self, ranges: &[Range<usize>]) -> Ranges {
        self.0.iter().zip(ranges).map(|(axis, r)| axis.rank(r.start)..axis.rank(r.end)).collect()
    }

    /// The boxes without gaps that make up `ranks` along so many first axes, each as ranks and as
    /// positions.
    pub fn boxes(&self, ranks: &[Range<usize>]) -> impl Iterator<Item = [Ranges; 2]> + use<> {
        let runs: Vec<_> = self.0.iter().zip(ranks).map(|(axis, r)| axis.runs(r.clone())).collect();
        positions(runs.iter().map(|runs| 0..runs.len()).collect()).map(move |choice| {
            [0, 1].map(|side| {
                runs.iter().zip(&choice).map(|(runs, &n)| runs[n][side].clone()).collect()
            })
        })
    }
}

impl Stored {
    pub fn parse(fields: &mut Fields<'_>) -> Result<Self> {
        const REGULAR: u8 = 1;
        let kind = fields.number(4)?;
        let version = fields.number(4)?;
        let (flags, size) = match (kind, version) {
            (0, 1) => return fields.skip(8).map(|_| Self::Nothing),
            (1, _) => return Ok(Self::Irregular),
            (2, 1) => fields.skip(8).map(|_| (0, 4))?,
            (2, 2) => (fields.bytes(5)?[0], 8),
            (2, 3) => (fields.byte()?, fields.number(1)?),
            (3, 1) => return fields.skip(8).map(|_| Self::All),
            _ => return Err(fields.damaged()),
        };
        let axes = fields.number(4)?;
        if !(1..=32).contains(&axes) || size == 0 {
            return Err(fields.damaged());
        }
        if flags & REGULAR != 0 {
            let axes = (0..axes).map(|_| regular_axis(fields, size)).collect::<Result<_>>()?;
            return Ok(Self::Some(Selection(axes)));
        }
        let mut blocks = Vec::new();
        for _ in 0..fields.number(size)? {
            let corners = (0..2 * axes).map(|_| fields.number(size)).collect::<Result<Vec<_>>>()?;
            let block = (0..axes).map(|a| corners[a]..corners[axes + a].min(UNLIMITED - 2) + 1);
            let block: Ranges = block.collect();
            let len = block.iter().try_fold(1usize, |len, range| len.checked_mul(range.len()));
            len.filter(|&len| len > 0).ok_or_else(|| fields.damaged())?;
            blocks.push(block);
        }
        Ok(Self::of_blocks(&blocks, axes))
    }

    /// Blocks do not overlap, so they fill the grid of their positions if the sizes agree.
    fn of_blocks(blocks: &[Ranges], axes: usize) -> Self {
        let axis = |axis: usize| {
            let mut ranges: Vec<_> = blocks.iter().map(|block| block[axis].clone()).collect();
            ranges.sort_by_key(|range| range.start);
            let mut runs: Vec<(Range<usize>, usize)> = Vec::new();
            for range in ranges {
                match runs.last_mut() {
                    Some((run, _)) if range.start <= run.end => run.end = run.end.max(range.end),
                    last => {
                        let rank = last.map_or(0, |(run, rank)| *rank + run.len());
                        runs.push((range, rank));
                    }
                }
            }
            Axis::Listed(runs)
        };
        let selection = Selection((0..axes).map(axis).collect());
        let listed = blocks.iter().try_fold(0usize, |sum, block| sum.checked_add(volume(block)));
        let grid = selection.shape().iter().try_fold(1usize, |len, &axis| len.checked_mul(axis));
        if grid.is_some() && grid == listed { Self::Some(selection) } else { Self::Irregular }
    }
}

fn regular_axis(fields: &mut Fields<'_>, size: usize) -> Result<Axis> {
    let start = fields.number(size)?.min(UNLIMITED);
    let stride = fields.number(size)?.min(UNLIMITED);
    let count = fields.limited(size)?.map_or(UNLIMITED, |count| count.min(UNLIMITED));
    let block = fields.limited(size)?.map_or(UNLIMITED, |block| block.min(UNLIMITED));
    let len = count.saturating_mul(block).min(UNLIMITED);
    match len {
        // The blocks of an unlimited count stay apart, since each may have a source of its own.
        _ if len == 0 || count == 1 || (stride == block && count < UNLIMITED) => {
            Ok(Axis::run(start..start + len))
        }
        _ if stride < block => Err(fields.damaged()),
        _ => Ok(Axis::Regular { start, stride, block, len }),
    }
}
