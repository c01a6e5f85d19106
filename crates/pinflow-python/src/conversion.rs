//! Conversions whose result depends on the framework that gets it.
//!
//! Most conversions are the engine's own. Two follow a framework's rule instead, which is applied
//! on the host while the source is read.

use std::fmt::Display;
use std::ops::Range;

use pinflow::{DType, Element, Error, Fill, Hints, Layout, Result, Source};
use pyo3::prelude::*;

use crate::dtype;
use crate::error::OrRaise;
use crate::framework::Framework;

/// This many elements stay in the CPU's cache between the rule and the conversion.
const BLOCK: usize = 4096;
/// The largest finite `float8_e4m3fn`.
const E4M3_MAX: f32 = 448.0;

/// How a source's elements become those of a new or given array.
#[derive(Clone, Copy)]
pub struct Conversion {
    pub dtype: DType,
    rule: Option<Rule>,
}

/// What happens to a value that the new type cannot hold.
#[derive(Clone, Copy)]
enum Rule {
    /// It is an error. This is for 64-bit integers that JAX narrows without being asked.
    Refuse,
    /// It becomes the largest finite `float8_e4m3fn` of its sign, where the engine gives NaN.
    Saturate,
}

impl Conversion {
    /// The engine's own conversion.
    pub fn to(dtype: DType) -> Self {
        Self { dtype, rule: None }
    }

    /// For a new array of `framework`, in the type that the user has `asked` for, if any.
    pub fn for_new(
        py: Python<'_>,
        framework: Option<&Framework>,
        stored: DType,
        asked: Option<DType>,
    ) -> PyResult<Self> {
        let wanted = asked.unwrap_or(stored);
        let dtype = match framework {
            Some(framework) => framework.element_type(py, wanted, asked.is_some())?,
            None => wanted,
        };
        dtype::check_conversion(stored, dtype)?;
        if dtype != wanted && !stored.is_float() {
            return Ok(Self { dtype, rule: Some(Rule::Refuse) });
        }
        Self::rounding_as(py, || Ok(framework), stored, dtype)
    }

    /// For the existing array `out`, whose elements are of `dtype`.
    pub fn for_given(out: &Bound<'_, PyAny>, stored: DType, dtype: DType) -> PyResult<Self> {
        Self::rounding_as(out.py(), || Framework::owning(out), stored, dtype)
    }

    fn rounding_as<'a>(
        py: Python<'_>,
        framework: impl FnOnce() -> PyResult<Option<&'a Framework>>,
        stored: DType,
        dtype: DType,
    ) -> PyResult<Self> {
        let saturates = dtype == DType::F8E4M3
            && stored != dtype
            && framework()?.map_or(Ok(false), |framework| framework.saturates_e4m3(py))?;
        Ok(Self { dtype, rule: saturates.then_some(Rule::Saturate) })
    }

    /// Whether the values must pass through [`apply`](Self::apply).
    pub fn has_rule(self) -> bool {
        self.rule.is_some()
    }

    pub fn layout(self, stored: &Layout) -> PyResult<Layout> {
        stored.with_dtype(self.dtype).or_raise()
    }

    pub fn apply<'a>(self, source: impl Source + 'a) -> Box<dyn Source + 'a> {
        match self.rule {
            Some(rule) => Box::new(WithRule { source, rule }),
            None => Box::new(source),
        }
    }
}

struct WithRule<S> {
    source: S,
    rule: Rule,
}

/// The elements of one read.
#[derive(Clone, Copy)]
enum Part<'a> {
    Run { first: usize, len: usize },
    Box(&'a [Range<usize>]),
}

impl<S: Source> WithRule<S> {
    fn fill(&self, part: Part<'_>, out: &mut Fill<'_>) -> Result<()> {
        match (self.rule, self.source.layout().dtype()) {
            (Rule::Refuse, DType::U64) => put_if_all_fit::<u64, u32>(&self.read(part)?, out),
            (Rule::Refuse, _) => put_if_all_fit::<i64, i32>(&self.read(part)?, out),
            (Rule::Saturate, _) => {
                // PyTorch too converts by way of float32.
                let mut values = self.read::<f32>(part)?;
                values.iter_mut().for_each(|value| *value = value.clamp(-E4M3_MAX, E4M3_MAX));
                out.put(&values)
            }
        }
    }

    fn read<T: Element + Default>(&self, part: Part<'_>) -> Result<Vec<T>> {
        match part {
            Part::Run { first, len } => {
                let mut values = vec![T::default(); len];
                pinflow::read_into(&self.source, first, &mut values).map(|()| values)
            }
            Part::Box(ranges) => {
                let mut values = vec![T::default(); ranges.iter().map(Range::len).product()];
                pinflow::read_box_into(&self.source, ranges, &mut values).map(|()| values)
            }
        }
    }
}

fn put_if_all_fit<Wide, Narrow>(values: &[Wide], out: &mut Fill<'_>) -> Result<()>
where
    Wide: Element + Display,
    Narrow: Element + TryFrom<Wide>,
{
    match values.iter().find(|&&value| Narrow::try_from(value).is_err()) {
        None => out.put(values),
        Some(value) => Err(Error::invalid(format!(
            "{value} does not fit {}, the widest such type that the framework holds. For JAX, set \
             jax_enable_x64",
            Narrow::DTYPE
        ))),
    }
}

// It offers neither the source's memory nor its coded form, because those would bypass the rule.
impl<S: Source> Source for WithRule<S> {
    fn layout(&self) -> Layout {
        self.source.layout()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        let run = |first: usize| Part::Run { first, len: BLOCK.min(range.end - first) };
        range.clone().step_by(BLOCK).try_for_each(|first| self.fill(run(first), out))
    }

    fn fill_box(&self, ranges: &[Range<usize>], out: &mut Fill<'_>) -> Result<()> {
        self.fill(Part::Box(ranges), out)
    }

    fn chunk_shape(&self) -> Option<Vec<usize>> {
        self.source.chunk_shape()
    }

    fn hints(&self) -> Hints {
        self.source.hints()
    }
}
