//! A slice as a sink, which a pass needs in order to write only some columns of each record.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use pinflow::{Drain, Element, Hints, Layout, Result, Sink};

/// The elements under one lock. Threads with different ranges rarely meet in a piece so small.
const PIECE: usize = 16 << 10;

pub struct SliceSink<'a, T> {
    layout: Layout,
    pieces: Vec<Mutex<&'a mut [T]>>,
}

impl<'a, T: Element> SliceSink<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        let layout = Layout::of(values);
        Self { layout, pieces: values.chunks_mut(PIECE).map(Mutex::new).collect() }
    }
}

impl<T: Element> Sink for SliceSink<'_, T> {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn drain_range(&self, mut range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        while !range.is_empty() {
            let skip = range.start % PIECE;
            let len = range.len().min(PIECE - skip);
            let piece = self.pieces[range.start / PIECE].lock();
            from.take(&mut piece.unwrap_or_else(PoisonError::into_inner)[skip..][..len])?;
            range.start += len;
        }
        Ok(())
    }

    fn hints(&self) -> Hints {
        Hints::new().with_in_memory(true)
    }
}
