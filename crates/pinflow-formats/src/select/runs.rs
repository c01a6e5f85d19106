//! A selection as runs of consecutive elements of the whole, which are read where they lie.

use std::ops::Range;

use pinflow::Layout;

use super::Traversal;

pub(super) struct Runs {
    /// The elements of each run.
    pub len: usize,
    /// Where the first one begins in the whole.
    pub origin: usize,
    /// The axes that count the runs, fastest first: a length, and a stride in elements.
    pub outer: Vec<(usize, isize)>,
}

impl Runs {
    pub fn new(whole: &Layout, traversal: &Traversal) -> Self {
        let strides =
            Vec::from_iter(whole.strides().iter().map(|&bytes| bytes / traversal.size as isize));
        let starts = traversal.picks.iter().zip(&strides);
        let origin = starts.map(|(pick, &stride)| pick.start * stride as usize).sum();
        let mut runs = Self { len: 1, origin, outer: Vec::new() };
        for &axis in traversal.order.iter().rev() {
            let pick = traversal.picks[axis];
            match pick.step * strides[axis] {
                stride if runs.outer.is_empty() && stride == runs.len as isize => {
                    runs.len *= pick.len
                }
                stride => runs.outer.push((pick.len, stride)),
            }
        }
        runs
    }

    /// The run that holds the selection's element `at`: where it lies in the whole, and the number of
    /// its elements before that one.
    pub fn find(&self, at: usize) -> (Range<usize>, usize) {
        let mut number = at / self.len;
        let mut start = self.origin;
        for &(len, stride) in &self.outer {
            start = start.wrapping_add_signed((number % len) as isize * stride);
            number /= len;
        }
        (start..start + self.len, at % self.len)
    }

    /// Whether every run begins at a multiple of `elements`, both here and in the whole.
    pub fn are_aligned(&self, elements: usize) -> bool {
        let aligned = |count: usize| count.is_multiple_of(elements);
        let repeats =
            |&(_, stride): &(_, isize)| aligned(self.len) && aligned(stride.unsigned_abs());
        aligned(self.origin) && self.outer.iter().all(repeats)
    }
}
