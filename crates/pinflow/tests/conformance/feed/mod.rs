//! Feeds: their orders, their cache, and how they end.

mod cache;
mod cuda;
mod endings;
mod orders;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pinflow::{Array, Batch, DType, Error, Feed, Fill, Layout, Result, Source};

use crate::support::assert_same;

/// Records that are computed as they are read, like those of a file, with a count of the reads.
#[derive(Clone)]
struct Records {
    layout: Layout,
    reads: Arc<AtomicUsize>,
    /// A record that cannot be read.
    broken: Option<usize>,
}

impl Records {
    fn new(records: usize, bytes: usize) -> Self {
        let layout = Layout::new(DType::U8, &[records, bytes]).unwrap();
        Self { layout, reads: Arc::default(), broken: None }
    }
}

fn byte(element: usize) -> u8 {
    ((element as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

impl Source for Records {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        self.reads.fetch_add(1, Relaxed);
        let len = self.layout.record().len();
        if self.broken.is_some_and(|at| range.start < (at + 1) * len && at * len < range.end) {
            return Err(Error::callback("bad sector"));
        }
        out.put(&range.map(byte).collect::<Vec<_>>())
    }
}

fn bytes_of(array: &Array) -> Vec<u8> {
    let mut bytes = vec![0u8; array.len()];
    array.download(&mut bytes).unwrap();
    bytes
}

fn expected(indices: &[usize], len: usize) -> Vec<u8> {
    indices.iter().flat_map(|index| index * len..(index + 1) * len).map(byte).collect()
}

/// Asserts that each array holds the [`Records`] that the batch names.
#[track_caller]
fn check(batch: &Batch) {
    for array in batch.arrays() {
        assert_eq!(array.layout().records(), batch.indices().len());
        assert_same(&bytes_of(array), &expected(batch.indices(), array.layout().record().len()));
    }
}

/// Checks every batch that is left, and gives their indices.
fn drain(feed: &mut Feed) -> Vec<usize> {
    let checked = feed.map(Result::unwrap).inspect(check);
    checked.flat_map(|batch| batch.indices().to_vec()).collect()
}

/// A list in which some records come much more often than others.
fn with_repeats(records: usize, visits: usize) -> Vec<usize> {
    let random = |i: usize| usize::from(byte(i * i)) << 8 | usize::from(byte(i * i * 7 + i));
    (0..visits).map(|i| random(i) * records / 65_536 / (1 + i % 3 * 4)).collect()
}
