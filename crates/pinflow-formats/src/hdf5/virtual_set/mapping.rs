//! One part of a virtual set: the elements that it takes from a source, in C order on both sides.

use std::ops::Range;

use pinflow::{Layout, Result};

use super::conversion::Conversion;
use super::selection::Selection;
use crate::buffers;
use crate::chunked::grid::{Ranges, Runs, boxes_of_run, volume};
use crate::hdf5::storage::Array;

/// Both selections lie within their arrays, and pick the same number of elements, which is not zero.
pub(super) struct Mapping {
    pub target: Selection,
    pub source: Array,
    pub picked: Selection,
    pub conversion: Conversion,
}

/// Has `fill` write the box `part`, as a dense array, to its place in `out`, which holds `whole`.
fn place(
    part: &[Range<usize>],
    whole: &[Range<usize>],
    size: usize,
    out: &mut [u8],
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let runs = Runs::new(part, [part, whole], size);
    match runs.single() {
        Some([_, to]) => fill(&mut out[to..][..runs.run_len()]),
        None => {
            buffers::with(volume(part) * size, |dense| fill(dense).map(|()| runs.copy(dense, out)))
        }
    }
}

impl Mapping {
    /// Writes its share of the box `ranges` to `out`, which holds that box in the set's type.
    pub fn read(&self, ranges: &[Range<usize>], out: &mut [u8]) -> Result<()> {
        let size = self.conversion.to.dtype().size();
        let all = self.target.ranks_within(ranges);
        let mut boxes = self.target.boxes(&all);
        let last = self.target.0.last().zip(all.last());
        if volume(&all) == 0 || last.is_none_or(|(axis, r)| axis.run_at(r.start).len() >= r.len()) {
            return boxes.try_for_each(|[ranks, part]| {
                place(&part, ranges, size, out, |out| self.read_converted(&ranks, out))
            });
        }
        // Rows with gaps are read at once and then spread, since each run would otherwise be a call.
        buffers::with(volume(&all) * size, |dense| {
            self.read_converted(&all, dense)?;
            for [ranks, part] in boxes {
                let moved = |axis: usize| {
                    let by = part[axis].start - ranks[axis].start;
                    all[axis].start + by..all[axis].end + by
                };
                let around: Ranges = (0..all.len()).map(moved).collect();
                Runs::new(&part, [&around, ranges], size).copy(dense, out);
            }
            Ok(())
        })
    }

    /// [`Mapping::read_stored`], converted to the virtual set's type.
    fn read_converted(&self, ranks: &[Range<usize>], out: &mut [u8]) -> Result<()> {
        if self.conversion.is_identity() {
            return self.read_stored(ranks, out);
        }
        buffers::with(volume(ranks) * self.source.layout.dtype().size(), |stored| {
            self.read_stored(ranks, stored).and_then(|()| self.conversion.apply(stored, out))
        })
    }

    /// Fills `out` with the source's elements for the target's `ranks`.
    fn read_stored(&self, ranks: &[Range<usize>], mut out: &mut [u8]) -> Result<()> {
        let shape = self.target.shape();
        let picked = self.picked.shape();
        let is_long = |len: &&usize| **len > 1;
        if shape.iter().filter(is_long).eq(picked.iter().filter(is_long)) {
            let mut long = ranks.iter().zip(&shape).filter(|(_, len)| is_long(len));
            let mut along =
                |len| is_long(&len).then(|| long.next()).flatten().map(|(r, _)| r.clone());
            let ranks: Ranges = picked.iter().map(|len| along(len).unwrap_or(0..1)).collect();
            return self.read_picked(&ranks, out);
        }
        let dtype = self.source.layout.dtype();
        let runs = Layout::new(dtype, &shape)?;
        runs.runs_of_box(ranks)?.flat_map(|run| boxes_of_run(&picked, run)).try_for_each(|ranks| {
            let share = out.split_off_mut(..volume(&ranks) * dtype.size());
            self.read_picked(&ranks, share.expect("the boxes make up the ranks"))
        })
    }

    /// Fills `out` with the box `ranks` of what is picked from the source.
    fn read_picked(&self, ranks: &[Range<usize>], out: &mut [u8]) -> Result<()> {
        let Array { layout, payload, .. } = &self.source;
        let size = layout.dtype().size();
        let Some((last, outer)) = ranks.split_last() else { return payload.read(0, out) };
        // Gaps along the last axis are read too, since each run would otherwise be a call.
        let runs = self.picked.0[outer.len()].runs(last.clone());
        let hull = runs[0][1].start..runs[runs.len() - 1][1].end;
        self.picked.boxes(outer).try_for_each(|[mut part, mut ranges]| {
            part.push(last.clone());
            ranges.push(hull.clone());
            place(&part, ranks, size, out, |mut out| {
                if runs.len() == 1 {
                    return payload.read_box(layout, &ranges, out);
                }
                buffers::with(volume(&ranges) * size, |rows| {
                    payload.read_box(layout, &ranges, rows)?;
                    for row in rows.chunks(hull.len() * size) {
                        for [_, run] in &runs {
                            let share = out.split_off_mut(..run.len() * size);
                            let share = share.expect("the runs make up the box");
                            share.copy_from_slice(
                                &row[(run.start - hull.start) * size..][..share.len()],
                            );
                        }
                    }
                    Ok(())
                })
            })
        })
    }

    /// The source's first element for the virtual set's `record`, which the mapping has a part in,
    /// if it takes that whole record as one run.
    pub fn start_of(&self, record: usize, layout: &Layout) -> Option<usize> {
        let len = layout.record().len();
        let source = &self.source.layout;
        let rank = self.target.0.first()?.rank(record);
        let picked = self.picked.shape();
        if self.target.shape()[1..] != layout.shape()[1..] {
            None
        } else if picked[..] == *source.shape() {
            Some(rank * len)
        } else if picked[1..] == source.shape()[1..] && source.record().len() == len {
            Some(self.picked.0[0].run_at(rank).start * len)
        } else {
            None
        }
    }
}
