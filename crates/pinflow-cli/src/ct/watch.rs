//! A source or sink that counts a job's progress as its data passes, and stops the job on Ctrl-C.

use std::ops::Range;

use pinflow::{Drain, Fill, Hints, Layout, Result, Sink, Source};

use crate::common::Progress;

pub struct Watched<'a, T> {
    inner: T,
    progress: &'a Progress,
    /// What each element adds to the progress.
    element_bytes: usize,
}

impl<'a, T> Watched<'a, T> {
    pub fn new(inner: T, progress: &'a Progress, element_bytes: usize) -> Self {
        Self { inner, progress, element_bytes }
    }
}

impl<T: Source> Source for Watched<'_, T> {
    fn layout(&self) -> Layout {
        self.inner.layout()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        self.progress.advance(range.len() * self.element_bytes)?;
        self.inner.fill_range(range, out)
    }

    fn hints(&self) -> Hints {
        self.inner.hints()
    }
}

impl<T: Sink> Sink for Watched<'_, T> {
    fn layout(&self) -> Layout {
        self.inner.layout()
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        self.progress.advance(range.len() * self.element_bytes)?;
        self.inner.drain_range(range, from)
    }

    fn hints(&self) -> Hints {
        self.inner.hints()
    }
}
