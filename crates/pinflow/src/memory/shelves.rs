//! Idle device blocks by size, so that finding one does not take longer the more there are.

use std::collections::{BTreeMap, VecDeque};

use super::Block;
use super::budget::fits;

/// A block's capacity, and its position among those of that capacity.
pub(super) type Spot = (usize, usize);

#[derive(Default)]
pub(super) struct Shelves {
    /// Oldest first, and none is empty.
    by_capacity: BTreeMap<usize, VecDeque<Block>>,
    bytes: usize,
}

impl Shelves {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn push(&mut self, block: Block) {
        self.bytes += block.capacity();
        self.by_capacity.entry(block.capacity()).or_default().push_back(block);
    }

    /// The blocks that may serve `bytes`: up to the `newest` of each capacity, the oldest first.
    pub(super) fn fitting(
        &self,
        bytes: usize,
        newest: usize,
    ) -> impl Iterator<Item = (Spot, &Block)> {
        let shelves = self.by_capacity.range(bytes..).take_while(move |s| fits(*s.0, bytes));
        shelves.flat_map(move |(&capacity, shelf)| {
            let positions = shelf.len().saturating_sub(newest)..shelf.len();
            positions.map(move |position| ((capacity, position), &shelf[position]))
        })
    }

    pub(super) fn remove(&mut self, (capacity, position): Spot) -> Option<Block> {
        let shelf = self.by_capacity.get_mut(&capacity)?;
        let block = shelf.remove(position)?;
        if shelf.is_empty() {
            self.by_capacity.remove(&capacity);
        }
        self.bytes -= capacity;
        Some(block)
    }

    pub(super) fn remove_all(&mut self, chosen: impl Fn(&Block) -> bool) -> Vec<Block> {
        let blocks = std::mem::take(self).by_capacity.into_values().flatten();
        let (removed, kept): (Vec<_>, Vec<_>) = blocks.partition(chosen);
        kept.into_iter().for_each(|block| self.push(block));
        removed
    }
}
