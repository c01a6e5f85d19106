//! The axes that a stack's pages are arranged along.

use pinflow::Layout;

/// The shape of a whole array, and which of its axes is depth.
pub(super) struct Axes {
    pub shape: Vec<usize>,
    pub z: Option<usize>,
}

impl Axes {
    /// Pages along `outer`, the slowest first, each with its letter. Axes of one page are dropped.
    pub fn of_pages(outer: &[(char, usize)], page: &Layout) -> Self {
        let long = || outer.iter().filter(|(_, len)| *len > 1);
        Self {
            shape: long().map(|&(_, len)| len).chain(page.shape().iter().copied()).collect(),
            z: long().position(|&(letter, _)| letter == 'Z'),
        }
    }

    /// Pages along one axis of no known meaning.
    pub fn flat(pages: usize, page: &Layout) -> Self {
        Self::of_pages(&[('I', pages)], page)
    }
}
