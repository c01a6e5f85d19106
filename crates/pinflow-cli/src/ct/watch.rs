//! Ends that count a job's progress as its data passes, and stop it on Ctrl-C.

use std::ops::Range;

use pinflow::{Drain, Fill, Hints, Layout, Result, Sink, Source};

use crate::common::Progress;

/// A source or a sink, whose elements each count as this many bytes.
pub struct Watched<'a, T>(pub T, pub &'a Progress, pub usize);

impl<T: Source> Source for Watched<'_, T> {
    fn layout(&self) -> Layout {
        self.0.layout()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        self.1.advance(range.len() * self.2)?;
        self.0.fill_range(range, out)
    }

    fn hints(&self) -> Hints {
        self.0.hints()
    }
}

impl<T: Sink> Sink for Watched<'_, T> {
    fn layout(&self) -> Layout {
        self.0.layout()
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        self.1.advance(range.len() * self.2)?;
        self.0.drain_range(range, from)
    }

    fn hints(&self) -> Hints {
        self.0.hints()
    }
}
