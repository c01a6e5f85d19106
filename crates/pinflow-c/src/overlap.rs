//! Refuses a pipeline whose outputs overlap one another or an input.
//!
//! A pipeline reads some chunks while it writes others, so such a job's result would depend on
//! timing. Rust's borrows rule it out, and C's pointers do not. An output that is exactly an input
//! is safe, because each chunk is read before it is written.

use std::ops::Range;

use pinflow::Layout;

use crate::status::{Failure, Result};

/// The most parts of two views that are compared. Only views that interleave, with strides that are
/// not multiples of one another, need many.
const MOST_COMPARISONS: usize = 1 << 18;

/// The bytes of host memory that a view describes.
#[derive(Clone, Debug, PartialEq)]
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

    /// From its lowest byte to its highest, gaps included, along the axes whose stride `counts`.
    fn extent(&self, counts: impl Fn(i128) -> bool) -> Range<i128> {
        let axes = self.axes.iter().filter(|(_, stride)| counts(*stride));
        let spans = axes.map(|(len, stride)| (len - 1) * stride);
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

    /// Whether the two use different bytes of every `period`, as two channels of an image do.
    fn alternates_with(&self, other: &Self, period: i128) -> bool {
        let [ours, theirs] = [self, other].map(|view| view.extent(|stride| stride % period != 0));
        let gap = (theirs.start - ours.end).rem_euclid(period);
        (ours.end - ours.start) + gap + (theirs.end - theirs.start) <= period
    }

    /// Whether they share a byte. It fails if the `comparisons` that are left cannot tell.
    fn overlaps(&self, other: &Self, comparisons: &mut usize) -> Result<bool> {
        let [ours, theirs] = [self, other].map(|view| view.extent(|_| true));
        let mut periods = self.axes.iter().chain(&other.axes).map(|(_, stride)| stride.abs());
        if ours.end <= theirs.start
            || theirs.end <= ours.start
            || periods.any(|period| self.alternates_with(other, period))
        {
            return Ok(false);
        }
        *comparisons = comparisons.checked_sub(1).ok_or_else(|| {
            Failure::invalid(
                "an output lies between the elements of another view, too irregularly to tell \
                 whether they overlap. Write to other memory",
            )
        })?;
        let ours_is_larger = ours.end - ours.start >= theirs.end - theirs.start;
        let [larger, smaller] = if ours_is_larger { [self, other] } else { [other, self] };
        let split = |one: &Self, rest| one.halves().map(|halves| (halves, rest));
        match split(larger, smaller).or_else(|| split(smaller, larger)) {
            Some(([front, back], rest)) => {
                Ok(front.overlaps(rest, comparisons)? || back.overlaps(rest, comparisons)?)
            }
            None => Ok(true),
        }
    }
}

fn any_overlap(ours: &[Footprint], theirs: &[Footprint]) -> Result<bool> {
    let pairs = ours.iter().flat_map(|ours| theirs.iter().map(move |theirs| (ours, theirs)));
    let mut answers = pairs.map(|(ours, theirs)| ours.overlaps(theirs, &mut { MOST_COMPARISONS }));
    answers.find(|answer| !matches!(answer, Ok(false))).unwrap_or(Ok(false))
}

/// Each side lists its footprints: one for a view or a sink, one a record for a table, and none for a
/// source.
pub(crate) fn check(inputs: &[Vec<Footprint>], outputs: &[Vec<Footprint>]) -> Result<()> {
    for (index, output) in outputs.iter().enumerate() {
        for (earlier, other) in outputs[..index].iter().enumerate() {
            if any_overlap(output, other)? {
                return Err(Failure::invalid(format!("outputs {earlier} and {index} overlap")));
            }
        }
        for (number, input) in inputs.iter().enumerate() {
            if input != output && any_overlap(output, input)? {
                return Err(Failure::invalid(format!(
                    "output {index} overlaps input {number}, so it would overwrite elements before \
                     they are read. Write to other memory, or give both the same address, element \
                     size, shape and strides"
                )));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use pinflow::DType;
    use proptest::prelude::*;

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
        assert!(!overlap((0, &[N, 500], &[4000, 4]), (2000, &[N, 500], &[4000, 4])));
        assert!(!overlap((0, &[N], &[8]), (4, &[N], &[16])));
        // The slices' pitch is not a multiple of the rows'.
        let pitches = &[4_000_100, 4000, 4];
        assert!(!overlap((0, &[9000, 1000, 500], pitches), (2000, &[9000, 1000, 500], pitches)));
    }

    #[test]
    fn interleaved_views_that_first_meet_far_from_their_start_are_refused() {
        // The second view drifts by a byte an element, and so reaches the first after a million.
        const STRIDE: isize = 1 << 20;
        assert!(overlap((0, &[2 << 20], &[STRIDE]), (4, &[2 << 20], &[STRIDE + 1])));
    }

    fn small_footprint() -> impl Strategy<Value = Footprint> {
        let stride = (-40..40i128).prop_filter("no axis has stride 0", |stride| *stride != 0);
        (0..60i128, 1..5i128, prop::collection::vec((2..5i128, stride), 0..4))
            .prop_map(|(first, element_size, axes)| Footprint { first, element_size, axes })
    }

    fn bytes_of(view: &Footprint) -> HashSet<i128> {
        let axes = view.axes.iter().copied().chain([(view.element_size, 1)]);
        axes.fold(HashSet::from([view.first]), |bytes, (len, stride)| {
            bytes.iter().flat_map(|byte| (0..len).map(move |step| byte + step * stride)).collect()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]

        #[test]
        fn the_answer_is_that_of_comparing_every_byte(a in small_footprint(), b in small_footprint()) {
            let expected = !bytes_of(&a).is_disjoint(&bytes_of(&b));
            prop_assert_eq!(any_overlap(&[a], &[b]).ok(), Some(expected));
        }
    }
}
