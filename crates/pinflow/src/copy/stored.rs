//! A source's elements in the order and the bytes in which they lie in memory.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Fill, Gather, Hints, Source};
use crate::{Layout, Result};

/// An axis of [`Stored`] elements: its length, and how far a step along it is in C order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StoredAxis {
    pub len: usize,
    pub step: usize,
}

/// Elements of a transposed or byte-swapped [`View`](crate::View), as they lie in memory. They cross
/// the link like that, and a kernel puts them in order.
pub struct Stored<'a> {
    /// Gives their bytes unchanged, as if those were in this machine's order.
    pub(crate) source: Arc<dyn Source + 'a>,
    pub(crate) swapped: bool,
    /// From the outermost in memory to the innermost. Never empty.
    pub(crate) axes: SmallVec<[StoredAxis; 4]>,
}

impl<'a> Stored<'a> {
    /// Has `check` run before each read, whose error then stops the transfer. These reads do not
    /// pass through the `fill_range` of a source that wraps the view.
    #[must_use]
    pub fn checked(self, check: &'a (dyn Fn() -> Result<()> + Sync)) -> Self {
        Self { source: Arc::new(Checked { source: self.source, check }), ..self }
    }

    pub(crate) fn is_transposed(&self) -> bool {
        !self.axes.is_sorted_by(|outer, inner| outer.step > inner.step)
    }

    /// The records `indices` of a whole source, if each lies apart from the others.
    pub(super) fn gathered(mut self, indices: &'a [usize], record_len: usize) -> Option<Self> {
        let step = self.axes[0].step;
        let is_outermost = self.axes.iter().all(|axis| axis.step <= step);
        // A wrapper may have another shape than the view whose elements it passes on.
        let has_records = self.source.layout().record().len() == record_len;
        (is_outermost && has_records && record_len.is_multiple_of(step)).then_some(())?;
        self.axes[0].len = indices.len() * record_len / step;
        Some(Self { source: Arc::new(Gather::new(self.source, indices).ok()?), ..self })
    }
}

struct Checked<'a> {
    source: Arc<dyn Source + 'a>,
    check: &'a (dyn Fn() -> Result<()> + Sync),
}

impl Source for Checked<'_> {
    fn layout(&self) -> Layout {
        self.source.layout()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        (self.check)()?;
        self.source.fill_range(range, out)
    }

    fn hints(&self) -> Hints {
        self.source.hints()
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        self.source.memory(first)
    }
}

impl fmt::Debug for Stored<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stored({})", self.source.layout())
    }
}
