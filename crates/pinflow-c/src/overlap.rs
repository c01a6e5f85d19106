//! Refuses a pipeline whose outputs overlap one another or an input.
//!
//! A pipeline reads some chunks while it writes others, so such a job's result would depend on
//! timing. Rust's borrows rule it out, and C's pointers do not. An output that is exactly an input
//! is safe, because each chunk is read before it is written.

use std::ops::Range;

use pinflow::Layout;

use crate::status::{Failure, Result};

/// The most pairs of parts that are compared. Views that interleave finely without overlapping, such
/// as two channels of an image, would take a comparison for each element.
const MOST_COMPARISONS: usize = 1 << 14;

/// The bytes of host memory that a view describes.
#[derive(Clone, PartialEq)]
pub(crate) struct Footprint {
    first: i128,
    element_size: i128,
    /// The length and the stride of each axis that is longer than 1.
    axes: Vec<(i128, i128)>,
}

impl Footprint {
    /// `layout` is not empty.
    pub(crate) fn new(first: usize, layout: &Layout, strides: &[isize]) -> Self {
        let axes = layout.shape().iter().zip(strides).filter(|(len, _)| **len > 1);
        Self {
            first: first as i128,
            element_size: layout.dtype().size() as i128,
            axes: axes.map(|(&len, &stride)| (len as i128, stride as i128)).collect(),
        }
    }

    /// From its lowest byte to its highest, gaps included.
    fn extent(&self) -> Range<i128> {
        let spans = self.axes.iter().map(|(len, stride)| (len - 1) * stride);
        let below: i128 = spans.clone().map(|span| span.min(0)).sum();
        let above: i128 = spans.map(|span| span.max(0)).sum();
        self.first + below..self.first + above + self.element_size
    }

    /// Its two halves along the axis with the largest stride, unless it is one element.
    fn halves(&self) -> Option<[Self; 2]> {
        let long = (0..self.axes.len()).filter(|&axis| self.axes[axis].0 > 1);
        let axis = long.max_by_key(|&axis| self.axes[axis].1.abs())?;
        let (len, stride) = self.axes[axis];
        let [mut front, mut back] = [self.clone(), self.clone()];
        front.axes[axis].0 = len / 2;
        back.axes[axis].0 = len - len / 2;
        back.first += len / 2 * stride;
        Some([front, back])
    }

    /// Whether a shared byte is found within the `comparisons` that are left.
    fn overlaps(&self, other: &Self, comparisons: &mut usize) -> bool {
        let [ours, theirs] = [self.extent(), other.extent()];
        if ours.end <= theirs.start || theirs.end <= ours.start || *comparisons == 0 {
            return false;
        }
        *comparisons -= 1;
        let ours_is_larger = ours.end - ours.start >= theirs.end - theirs.start;
        let [larger, smaller] = if ours_is_larger { [self, other] } else { [other, self] };
        let split = |one: &Self, rest| one.halves().map(|halves| (halves, rest));
        match split(larger, smaller).or_else(|| split(smaller, larger)) {
            Some((halves, rest)) => halves.iter().any(|half| half.overlaps(rest, comparisons)),
            None => true,
        }
    }
}

/// Each side lists its footprints: one for a view, one a record for a table, and none for a handle.
pub(crate) fn check(inputs: &[Vec<Footprint>], outputs: &[Vec<Footprint>]) -> Result<()> {
    let overlap = |ours: &[Footprint], theirs: &[Footprint]| {
        let mut pairs =
            ours.iter().flat_map(|ours| theirs.iter().map(move |theirs| (ours, theirs)));
        pairs.any(|(ours, theirs)| ours.overlaps(theirs, &mut { MOST_COMPARISONS }))
    };
    for (index, output) in outputs.iter().enumerate() {
        if let Some(earlier) = outputs[..index].iter().position(|other| overlap(output, other)) {
            return Err(Failure::invalid(format!("outputs {earlier} and {index} overlap")));
        }
        let clashes = |input: &Vec<Footprint>| input != output && overlap(output, input);
        if let Some(input) = inputs.iter().position(clashes) {
            return Err(Failure::invalid(format!(
                "output {index} overlaps input {input}, so it would overwrite elements before they \
                 are read. Write to other memory, or give both the same address, element size, \
                 shape and strides"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use pinflow::DType;

    use super::*;

    fn overlap(a: (usize, &[usize], &[isize]), b: (usize, &[usize], &[isize])) -> bool {
        let [a, b] = [a, b].map(|(first, shape, strides)| {
            vec![Footprint::new(first, &Layout::new(DType::F32, shape).unwrap(), strides)]
        });
        check(&[a], &[b]).is_err()
    }

    #[test]
    fn views_that_share_a_byte_are_refused_unless_they_are_the_same() {
        const N: usize = 1 << 30;
        assert!(!overlap((0, &[N], &[4]), (0, &[N], &[4])));
        assert!(overlap((0, &[N], &[4]), (4, &[N], &[4])));
        assert!(overlap((0, &[N], &[4]), (4 * N - 1, &[N], &[4])));
        assert!(overlap((0, &[N], &[4]), (4 * N - 4, &[N], &[-4])));
        assert!(overlap((0, &[1000, 1000], &[4000, 4]), (0, &[1000, 1000], &[4, 4000])));
        assert!(overlap((0, &[1000, 500], &[4000, 4]), (1996, &[1000, 500], &[4000, 4])));
    }

    #[test]
    fn neighbours_channels_and_halves_of_an_image_are_accepted() {
        const N: usize = 1 << 30;
        assert!(!overlap((0, &[N], &[4]), (4 * N, &[N], &[4])));
        assert!(!overlap((0, &[N], &[8]), (4, &[N], &[8])));
        assert!(!overlap((0, &[1000, 500], &[4000, 4]), (2000, &[1000, 500], &[4000, 4])));
    }
}
