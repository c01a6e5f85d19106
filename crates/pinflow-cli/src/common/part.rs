//! `--select` and `--transpose`: the part of the input that a command works on.

use std::str::FromStr;

use pinflow::Error;
use pinflow_formats::{Dataset, Index};

use super::input::numbers;

#[derive(clap::Args, Clone, Debug, Default)]
pub struct PartArgs {
    /// Read only this part, in NumPy's notation, like 10:90,::2,512:
    #[arg(long, value_name = "INDEX", allow_hyphen_values = true)]
    select: Option<Selection>,

    /// Then put the axes in this order: 1,0,2 turns projections into sinograms
    #[arg(long, value_name = "AXES", allow_hyphen_values = true)]
    transpose: Option<Axes>,
}

/// Where the frames of a stack lie once a part of it is taken.
pub struct Frames {
    /// The indices and axes that take the same part of each frame from another stack, such as the
    /// darks. They keep that stack's first axis first.
    indices: Vec<Index>,
    axes: Vec<isize>,
    /// The axis of the part that counts the frames. `None` if the part is one frame.
    pub axis: Option<usize>,
}

impl PartArgs {
    pub fn is_given(&self) -> bool {
        self.select.is_some() || self.transpose.is_some()
    }

    pub fn apply(&self, data: &Dataset) -> pinflow::Result<Dataset> {
        self.transpose(&self.select(data)?)
    }

    pub fn select(&self, data: &Dataset) -> pinflow::Result<Dataset> {
        let Some(Selection(indices)) = &self.select else { return Ok(data.clone()) };
        data.select(indices).map_err(|error| error.context("--select"))
    }

    pub fn transpose(&self, data: &Dataset) -> pinflow::Result<Dataset> {
        let Some(Axes(axes)) = &self.transpose else { return Ok(data.clone()) };
        data.transpose(axes).map_err(|error| error.context("--transpose"))
    }

    /// Finds the frames in the part of `input`, which is a stack unless `is_one_frame`. The options
    /// have already been applied to `input` without an error.
    pub fn frames(&self, input: &Dataset, is_one_frame: bool) -> Frames {
        let mut indices = self.select.clone().map_or(Vec::new(), |selection| selection.0);
        let given = indices.iter().filter(|index| index.takes_an_axis()).count();
        let spare = vec![Index::ALL; input.layout().shape().len() - given];
        match indices.iter().position(|&index| index == Index::Ellipsis) {
            Some(at) => drop(indices.splice(at..=at, spare)),
            None => indices.extend(spare),
        }
        let first = indices.iter().position(|index| index.takes_an_axis());
        let first = first.filter(|_| !is_one_frame);
        let kept = first.filter(|&at| !matches!(indices[at], Index::At(_)));
        let count = indices.iter().filter(|index| !matches!(index, Index::At(_))).count() as isize;
        match first {
            Some(at) => indices[at] = Index::ALL,
            None => indices.insert(0, Index::ALL),
        }

        let mut axes = match &self.transpose {
            Some(Axes(axes)) => axes.iter().map(|axis| axis.rem_euclid(count)).collect(),
            None => Vec::from_iter(0..count),
        };
        let own = first.unwrap_or(0) as isize;
        let axis = kept.and_then(|_| axes.iter().position(|&axis| axis == own));
        match axis {
            Some(at) => drop(axes.remove(at)),
            None => axes.iter_mut().for_each(|axis| *axis += isize::from(*axis >= own)),
        }
        axes.insert(0, own);
        Frames { indices, axes, axis }
    }
}

impl Frames {
    /// Whether `--select` keeps the frames' axis, but puts a new axis before it.
    pub fn come_after_a_new_axis(&self) -> bool {
        self.axis.is_some() && self.indices.first() == Some(&Index::NewAxis)
    }

    /// Takes the input's part from every frame of `stack`, which may be a single frame.
    pub fn part_of(&self, stack: &Dataset, is_one_frame: bool) -> pinflow::Result<Dataset> {
        let new_axis = is_one_frame.then_some(Index::NewAxis);
        stack.select(new_axis.as_slice())?.select(&self.indices)?.transpose(&self.axes)
    }
}

#[derive(Clone, Debug)]
struct Selection(Vec<Index>);

impl FromStr for Selection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Index::parse_list(text).map(Self)
    }
}

#[derive(Clone, Debug)]
struct Axes(Vec<isize>);

impl FromStr for Axes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        numbers(text).map(Self).ok_or("write the numbers of the axes, from 0, like 1,0,2")
    }
}
