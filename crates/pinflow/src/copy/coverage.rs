//! Which elements of an array have been read or written, as runs that neither overlap nor touch.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end of each run, by its start.
#[derive(Debug, Default)]
pub struct Coverage(BTreeMap<usize, usize>);

impl Coverage {
    /// Tells whether all of the range is new.
    pub fn add(&mut self, Range { mut start, mut end }: Range<usize>) -> bool {
        let is_new = self.0.range(..end).next_back().is_none_or(|(_, &last)| last <= start);
        while let Some((&first, &last)) = self.0.range(..=end).next_back()
            && last >= start
        {
            self.0.remove(&first);
            start = start.min(first);
            end = end.max(last);
        }
        self.0.insert(start, end);
        is_new
    }

    /// The number of elements in all runs.
    pub fn count(&self) -> usize {
        self.0.iter().map(|(start, end)| end - start).sum()
    }
}
