//! Telling whether the Zarr chunks under a part of an array have been rewritten.
//!
//! Tiles outlive the read that made them, so they keep the revision of the chunks that they hold.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use pinflow::Result;

use super::map::{Map, Pick};
use crate::chunked::Index;
use crate::chunked::grid::Dims;

/// Hashes the identity of each chunk that holds picked elements. There is a pick for each axis, and
/// none is empty.
type HashChunks = dyn Fn(&[Pick], &mut DefaultHasher) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Revision(Arc<HashChunks>);

impl Revision {
    /// A number that differs once any chunk under `picks` has been rewritten.
    pub fn at(&self, picks: &[Pick]) -> Result<u64> {
        let mut hasher = DefaultHasher::new();
        self.0(picks, &mut hasher).map(|()| hasher.finish())
    }

    /// For an array in chunks of the shape `chunk`.
    pub fn of_chunks(chunk: Vec<usize>, index: Arc<dyn Index>) -> Self {
        Self(Arc::new(move |picks, hasher| {
            let axes = Vec::from_iter(picks.iter().zip(&chunk).map(|(&p, &len)| cells(p, len)));
            for mut number in 0..axes.iter().map(Vec::len).product() {
                let mut cell = Dims::new();
                for cells in &axes {
                    cell.push(cells[number % cells.len()]);
                    number /= cells.len();
                }
                hasher.write_u64(index.revision(&cell)?);
            }
            Ok(())
        }))
    }

    /// For the selection `map` from this array.
    pub fn selected(self, map: Map) -> Self {
        Self(Arc::new(move |picks, hasher| {
            let part = Map { picks: picks.into(), axes: Vec::new() };
            self.0(&map.then(&part).picks, hasher)
        }))
    }

    /// For the records `indices` of this array.
    pub fn taken(self, indices: Vec<usize>) -> Self {
        Self(Arc::new(move |picks, hasher| {
            let mut record = picks.to_vec();
            (0..picks[0].len).try_for_each(|at| {
                record[0] = Pick { start: indices[picks[0].at(at)], step: 1, len: 1 };
                self.0(&record, hasher)
            })
        }))
    }

    /// For this array as the only record of a stack.
    pub fn stacked(self) -> Self {
        Self(Arc::new(move |picks, hasher| self.0(&picks[1..], hasher)))
    }

    /// For arrays that are joined along the first axis, each given with its number of records.
    pub fn joined(parts: impl Iterator<Item = (Option<Self>, usize)>) -> Option<Self> {
        let mut placed = Vec::new();
        let mut start = 0;
        for (revision, records) in parts {
            let range = start..start + records;
            start = range.end;
            placed.extend(revision.filter(|_| records > 0).map(|revision| (range, revision)));
        }
        if placed.is_empty() {
            return None;
        }
        Some(Self(Arc::new(move |picks, hasher| {
            let wanted = picks[0].hull();
            let first = placed.partition_point(|(records, _)| records.end <= wanted.start);
            let mut within = picks.to_vec();
            for (records, revision) in placed[first..].iter().take_while(|p| p.0.start < wanted.end)
            {
                let start = wanted.start.max(records.start);
                let len = wanted.end.min(records.end) - start;
                within[0] = Pick { start: start - records.start, step: 1, len };
                revision.0(&within, hasher)?;
            }
            Ok(())
        })))
    }
}

/// Along one axis, the chunks of `len` positions that hold any of `pick`.
fn cells(pick: Pick, len: usize) -> Vec<usize> {
    let hull = pick.hull();
    match pick.step.unsigned_abs() > len {
        true => (0..pick.len).map(|index| pick.at(index) / len).collect(),
        false => (hull.start / len..hull.end.div_ceil(len)).collect(),
    }
}
