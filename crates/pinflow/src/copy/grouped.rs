//! Gathering from a source whose chunks hold several records, so that each chunk is decoded once.
//!
//! The wanted records of one chunk are a *group*. The first thread that needs any of them reads them
//! all in one call, and they are kept until each has been handed out.
//!
//! A *pass* ends when an element is read for the second time. The next pass reads its groups again,
//! because the source may have changed.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::{Coverage, Fill, Source, Store};
use crate::sync::lock;
use crate::{DType, Error, Layout, Result};

/// Records are grouped within windows of the order of this size, which bounds what is kept.
const WINDOW_BYTES: usize = 256 << 20;
const LARGEST_RECORD: usize = 16 << 20;
/// A record of this size takes less time to copy than its chunk takes to look up.
const SMALL_RECORD: usize = 8 << 10;

#[derive(Debug)]
pub(super) struct Groups {
    dtype: DType,
    record_len: usize,
    /// The records of a window.
    window: usize,
    /// The indices, by window and then in order.
    sorted: Vec<usize>,
    /// For each position of the order, its group and its place in `sorted`.
    places: Vec<(usize, usize)>,
    groups: Vec<Group>,
    /// The window that was read last.
    latest: AtomicUsize,
    /// The number of this pass, and the elements that it has read.
    pass: Mutex<(usize, Coverage)>,
}

#[derive(Debug)]
struct Group {
    /// Its part of `sorted`.
    span: Range<usize>,
    kept: Mutex<Option<Kept>>,
}

#[derive(Debug)]
struct Kept {
    records: Arc<Vec<u8>>,
    /// How many of their elements have not been handed out.
    left: usize,
    pass: usize,
}

impl Groups {
    /// `None` if reading the records in their order does as well.
    pub fn new(source: &dyn Source, record: &Layout, indices: &[usize]) -> Option<Self> {
        if !(1..=LARGEST_RECORD).contains(&record.bytes()) {
            return None;
        }
        let depth = source.chunk_shape()?.first().copied().filter(|&depth| depth > 1)?;
        let has_gap_in_chunk =
            |two: &[usize]| two[0] + 1 != two[1] && two[0] / depth == two[1] / depth;
        let saves_look_ups =
            record.bytes() <= SMALL_RECORD && indices.windows(2).any(has_gap_in_chunk);
        if indices.is_sorted() && !saves_look_ups {
            return None;
        }
        let window = WINDOW_BYTES / record.bytes();
        let mut positions: Vec<_> = (0..indices.len()).collect();
        positions.sort_unstable_by_key(|&at| (at / window, indices[at]));
        let key = |at: usize| (at / window, indices[at] / depth);
        let mut places = vec![(0, 0); indices.len()];
        let mut groups = Vec::<Group>::new();
        for members in positions.chunk_by(|&a, &b| key(a) == key(b)) {
            let start = groups.last().map_or(0, |group| group.span.end);
            (start..).zip(members).for_each(|(place, &at)| places[at] = (groups.len(), place));
            groups.push(Group { span: start..start + members.len(), kept: Mutex::default() });
        }
        (groups.len() < indices.len()).then(|| Self {
            dtype: record.dtype(),
            record_len: record.len(),
            window,
            sorted: positions.iter().map(|&at| indices[at]).collect(),
            places,
            groups,
            latest: AtomicUsize::new(0),
            pass: Mutex::default(),
        })
    }

    /// Appends the elements `range` of the gathered records.
    pub fn fill(
        &self,
        source: &dyn Source,
        mut range: Range<usize>,
        out: &mut Fill<'_>,
    ) -> Result<()> {
        let pass = self.note_read(range.clone());
        let step = self.window * self.record_len;
        while !range.is_empty() {
            let window = range.start / step;
            if self.latest.swap(window, Ordering::Relaxed) != window {
                let far = |group: &&Group| (group.span.start / self.window).abs_diff(window) > 1;
                self.groups.iter().filter(far).for_each(|group| *lock(&group.kept) = None);
            }
            let end = range.end.min((window + 1) * step);
            self.fill_within_window(source, range.start..end, pass, out)?;
            range.start = end;
        }
        Ok(())
    }

    /// The number of the pass that a read of `range` belongs to.
    fn note_read(&self, range: Range<usize>) -> usize {
        let (number, read) = &mut *lock(&self.pass);
        if !range.is_empty() && !read.add(range.clone()) {
            *number += 1;
            *read = Coverage::default();
            read.add(range);
        }
        *number
    }

    fn fill_within_window(
        &self,
        source: &dyn Source,
        range: Range<usize>,
        pass: usize,
        out: &mut Fill<'_>,
    ) -> Result<()> {
        let len = self.record_len;
        let positions = range.start / len..range.end.div_ceil(len);
        let share = |at: usize| range.start.saturating_sub(at * len)..len.min(range.end - at * len);
        // Each group that is needed, with the number of its elements that are.
        let mut needed: Vec<_> =
            positions.clone().map(|at| (self.places[at].0, share(at).len())).collect();
        needed.sort_unstable();
        needed.dedup_by(|next, first| (next.0 == first.0).then(|| first.1 += next.1).is_some());

        // Threads share the work, by leaving for later the groups that others are reading.
        let mut records = vec![None; needed.len()];
        for waits in [false, true] {
            for (slot, &(number, count)) in
                records.iter_mut().zip(&needed).filter(|(slot, _)| slot.is_none())
            {
                let group = &self.groups[number];
                let kept = if waits { Some(lock(&group.kept)) } else { group.kept.try_lock().ok() };
                let Some(mut kept) = kept else { continue };
                let found = match kept.take().filter(|found| found.pass >= pass) {
                    Some(found) => found,
                    None => {
                        let records = Arc::new(self.read(source, group)?);
                        Kept { records, left: group.span.len() * len, pass }
                    }
                };
                *slot = Some(found.records.clone());
                *kept = (found.left > count).then(|| Kept { left: found.left - count, ..found });
            }
        }
        let size = self.dtype.size();
        positions.into_iter().try_for_each(|at| {
            let (number, place) = self.places[at];
            let bytes = &records[needed.partition_point(|&(other, _)| other < number)];
            let first = (place - self.groups[number].span.start) * len + share(at).start;
            let bytes = bytes.as_ref().expect("the second round waits for every group");
            out.put_bytes(&bytes[first * size..][..share(at).len() * size], self.dtype)
        })
    }

    fn read(&self, source: &dyn Source, group: &Group) -> Result<Vec<u8>> {
        let records = &self.sorted[group.span.clone()];
        let runs = records.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len());
        let mut bytes = vec![0; records.len() * self.record_len * self.dtype.size()];
        let mut out = Fill::new(&mut bytes, self.dtype, Store::Cached);
        let result = source.fill_records(&runs.collect::<Vec<_>>(), &mut out);
        let result = result.and_then(|()| match out.remaining() {
            0 => out.finish(),
            lack => Err(Error::invalid(format!("a source gave {lack} elements too few"))),
        });
        // An error is blamed on the first record that is not complete.
        let reached = records[records.len() - out.remaining().div_ceil(self.record_len).max(1)];
        result.map_err(|error| error.context(format_args!("record {reached}")))?;
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Gather, read_into};

    const UNREADABLE: usize = 995;

    /// A thousand records of three elements, ten to a chunk. It remembers one chunk, and counts how
    /// often that changes.
    #[derive(Default)]
    struct Forgetful(Mutex<(Option<usize>, usize)>);

    impl Source for Forgetful {
        fn layout(&self) -> Layout {
            Layout::new(DType::U32, &[1000, 3]).unwrap()
        }

        fn chunk_shape(&self) -> Option<Vec<usize>> {
            Some(vec![10, 3])
        }

        fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
            if range.start == UNREADABLE * 3 {
                return Err(Error::invalid("bad sector"));
            }
            let (chunk, decoded) = &mut *lock(&self.0);
            *decoded += usize::from(chunk.replace(range.start / 30) != Some(range.start / 30));
            out.put(&range.map(|at| at as u32).collect::<Vec<_>>())
        }
    }

    #[test]
    fn a_chunk_is_decoded_once_for_all_its_records_however_the_batch_is_cut() {
        let indices: Vec<_> = (0..700).map(|at| at * 337 % 500).collect();
        let expected =
            indices.iter().flat_map(|index| (0..3).map(move |at| (index * 3 + at) as f32));
        let source = Forgetful::default();
        let batch = Gather::new(&source, &indices).unwrap();
        let mut found = vec![0f32; 2100];
        for (number, piece) in found.chunks_mut(64).enumerate() {
            read_into(&batch, number * 64, piece).unwrap();
        }
        assert!(found.into_iter().eq(expected));
        assert_eq!(lock(&source.0).1, 50);
    }

    #[test]
    fn an_error_names_the_record_that_failed_and_not_the_first_of_its_group() {
        let batch = Gather::new(Forgetful::default(), [998, UNREADABLE, 990, 992, 993]).unwrap();
        let error = read_into(&batch, 0, &mut [0u32; 15]).unwrap_err();
        assert_eq!(error.to_string(), "record 995: bad sector");
    }
}
