//! Background transfers that are free to move, but far back in their line.
//!
//! Each step of the schedule looks at all of its entries. These wait outside it, oldest first, so
//! that the cost of a transfer does not grow with the number behind it.

use std::collections::VecDeque;

use super::Pace;
use super::entry::Entry;

/// Enough to keep the ring and the link busy, however small they are.
const ACTIVE: usize = 64;

#[derive(Default)]
pub(super) struct Backlog([Line; 2]);

/// One direction's.
#[derive(Default)]
struct Line {
    /// How many the schedule has that are admitted.
    active: usize,
    waiting: VecDeque<Entry>,
}

impl Backlog {
    /// Whether an entry that has just been admitted may stay in the schedule. If not, `keep` it.
    pub(super) fn lets_in(&mut self, entry: &Entry) -> bool {
        let Some(line) = self.line(entry) else { return true };
        let room = line.active < ACTIVE;
        line.active += usize::from(room);
        room
    }

    pub(super) fn keep(&mut self, entry: Entry) {
        self.0[entry.transfer.span.end.direction() as usize].waiting.push_back(entry);
    }

    /// The entry that takes the place of an admitted one which has ended.
    pub(super) fn successor(&mut self, ended: &Entry) -> Option<Entry> {
        let line = self.line(ended)?;
        let next = line.waiting.pop_front();
        line.active -= usize::from(next.is_none());
        next
    }

    pub(super) fn has_active(&self) -> bool {
        self.0.iter().any(|line| line.active > 0)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.0.iter().flat_map(|line| &line.waiting)
    }

    fn line(&mut self, entry: &Entry) -> Option<&mut Line> {
        let line = &mut self.0[entry.transfer.span.end.direction() as usize];
        (entry.transfer.port.pace == Pace::Owned).then_some(line)
    }
}
