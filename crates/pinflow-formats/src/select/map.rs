//! Which elements of an array a selection takes, and in which order. No data is read here.

use std::ops::Range;

use pinflow::{Error, ErrorKind, Layout, Result};

use super::Index;

/// Evenly spaced positions along one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pick {
    pub start: usize,
    pub step: isize,
    pub len: usize,
}

/// An axis of the result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Axis {
    /// That axis of the whole.
    Of(usize),
    /// One that the whole lacks, of length 1 or 0.
    New(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Map {
    /// A pick for each axis of the whole. An axis that the result lacks has one position.
    pub picks: Vec<Pick>,
    pub axes: Vec<Axis>,
}

impl Pick {
    pub fn whole(len: usize) -> Self {
        Self { start: 0, step: 1, len }
    }

    /// The picked position with the number `index`.
    pub fn at(self, index: usize) -> usize {
        self.start.wrapping_add_signed(self.step.wrapping_mul(index as isize))
    }

    /// The picked positions with the numbers `indices`.
    pub fn part(self, indices: Range<usize>) -> Self {
        self.then(Self { start: indices.start, step: 1, len: indices.len() })
    }

    /// The shortest range that holds its positions, of which there is at least one.
    pub fn hull(self) -> Range<usize> {
        let last = self.at(self.len - 1);
        self.start.min(last)..self.start.max(last) + 1
    }

    /// What `next` picks from its positions.
    fn then(self, next: Self) -> Self {
        let step = if next.len > 1 { self.step * next.step } else { 1 };
        Self { start: if next.len > 0 { self.at(next.start) } else { 0 }, step, len: next.len }
    }

    /// Python's `slice.indices`, for an axis of `len`.
    fn of_slice(start: Option<isize>, stop: Option<isize>, step: isize, len: usize) -> Self {
        let len = len as isize;
        let (first, past) = if step > 0 { (0, len) } else { (len - 1, -1) };
        let clip = |bound: isize| {
            (if bound < 0 { bound + len } else { bound }).clamp(first.min(past), first.max(past))
        };
        let start = start.map_or(first, clip);
        let span = (stop.map_or(past, clip) - start) * step.signum();
        let len = (span.max(0) as usize).div_ceil(step.unsigned_abs());
        Self { start: if len > 0 { start as usize } else { 0 }, step, len }
    }
}

impl Map {
    /// All of an array of `shape`.
    pub fn whole(shape: &[usize]) -> Self {
        let picks = shape.iter().copied().map(Pick::whole).collect();
        Self { picks, axes: (0..shape.len()).map(Axis::Of).collect() }
    }

    /// NumPy's `array[indices]`.
    pub fn select(layout: &Layout, indices: &[Index]) -> Result<Self> {
        let shape = layout.shape();
        let out_of_range = |message| Err(Error::new(ErrorKind::OutOfRange, message));
        let given = indices.iter().filter(|index| index.takes_an_axis()).count();
        let Some(spare) = shape.len().checked_sub(given) else {
            return out_of_range(format!("{given} indices are too many for an array of {layout}"));
        };
        if indices.iter().filter(|&&index| index == Index::Ellipsis).count() > 1 {
            return out_of_range("an index can have only one ellipsis (...)".into());
        }
        let mut map = Self { axes: Vec::new(), ..Self::whole(shape) };
        let mut axis = 0;
        for &index in indices {
            match index {
                Index::At(position) => {
                    let Some(start) = count_from_either_end(position, shape[axis]) else {
                        return out_of_range(format!(
                            "there is no index {position} along axis {axis} of {layout}"
                        ));
                    };
                    map.picks[axis] = Pick { start, step: 1, len: 1 };
                }
                Index::Slice { step: 0, .. } => {
                    return Err(Error::invalid("a slice's step cannot be zero"));
                }
                Index::Slice { start, stop, step } => {
                    map.picks[axis] = Pick::of_slice(start, stop, step, shape[axis]);
                    map.axes.push(Axis::Of(axis));
                }
                Index::Ellipsis => {
                    map.axes.extend((axis..axis + spare).map(Axis::Of));
                    axis += spare;
                }
                Index::NewAxis => map.axes.push(Axis::New(1)),
            }
            axis += usize::from(index.takes_an_axis());
        }
        map.axes.extend((axis..shape.len()).map(Axis::Of));
        Ok(map)
    }

    /// NumPy's `array.transpose(*axes)`.
    pub fn transpose(layout: &Layout, axes: &[isize]) -> Result<Self> {
        let count = layout.shape().len();
        let order: Vec<_> = match axes {
            [] => (0..count).rev().collect(),
            _ => axes.iter().filter_map(|&axis| count_from_either_end(axis, count)).collect(),
        };
        if axes.len() > count || !(0..count).all(|axis| order.contains(&axis)) {
            return Err(Error::invalid(format!(
                "the axes {axes:?} do not fit an array of {layout}: name each of its {count} axes \
                 once, counting from 0"
            )));
        }
        Ok(Self { axes: order.into_iter().map(Axis::Of).collect(), ..Self::whole(layout.shape()) })
    }

    /// What `next` takes from this one's result. The step of a single position becomes 1.
    pub fn then(&self, next: &Self) -> Self {
        let mut picks = self.picks.clone();
        for (axis, &pick) in self.axes.iter().zip(&next.picks) {
            if let &Axis::Of(own) = axis {
                picks[own] = picks[own].then(pick);
            }
        }
        let follow = |&axis: &Axis| match axis {
            Axis::Of(between) => match self.axes[between] {
                Axis::New(_) => Axis::New(next.picks[between].len),
                own => own,
            },
            new => new,
        };
        Self { picks, axes: next.axes.iter().map(follow).collect() }
    }

    pub fn shape(&self) -> Vec<usize> {
        let len = |&axis: &Axis| match axis {
            Axis::Of(own) => self.picks[own].len,
            Axis::New(len) => len,
        };
        self.axes.iter().map(len).collect()
    }

    /// The axes of the whole along which the result has several elements, in the result's order.
    pub fn varying(&self) -> Vec<usize> {
        let own = self.axes.iter().filter_map(|axis| axis.of_whole());
        own.filter(|&own| self.picks[own].len > 1).collect()
    }
}

impl Axis {
    pub fn of_whole(self) -> Option<usize> {
        match self {
            Self::Of(own) => Some(own),
            Self::New(_) => None,
        }
    }
}

fn count_from_either_end(position: isize, len: usize) -> Option<usize> {
    let from_start = if position < 0 { position + len as isize } else { position };
    usize::try_from(from_start).ok().filter(|&position| position < len)
}
