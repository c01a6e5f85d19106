//! Several sources as one.

use std::ops::Range;

use super::source::check_range;
use super::{Codec, Coded, Fill, Hints, Part, Source, Store, fill_exact};
use crate::{DType, Error, Layout, Result};

/// Sources joined along their first axis, or stacked along a new one, without a copy.
///
/// ```
/// use pinflow::{Concat, Source};
///
/// let images = vec![vec![1u16, 2], vec![3, 4], vec![5, 6]];
/// assert_eq!(Concat::new(&images)?.layout().shape(), [6]);
/// assert_eq!(Concat::stack(&images)?.layout().shape(), [3, 2]);
/// # Ok::<(), pinflow::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Concat<S> {
    parts: Vec<S>,
    layout: Layout,
    hints: Hints,
    spans: Vec<Span>,
    /// That of the first part that has one.
    codec: Option<Codec>,
}

/// The elements of the whole that one part gives, and the type that it holds them in.
#[derive(Clone, Debug)]
struct Span {
    start: usize,
    end: usize,
    dtype: DType,
}

impl<S: Source> Concat<S> {
    /// Joins `parts` along their first axis. Their other axes and their types must agree.
    pub fn new(parts: impl IntoIterator<Item = S>) -> Result<Self> {
        Self::build(parts, false, None)
    }

    /// Like [`Concat::new`], for parts of any types, which are converted to `dtype`.
    pub fn new_as(parts: impl IntoIterator<Item = S>, dtype: DType) -> Result<Self> {
        Self::build(parts, false, Some(dtype))
    }

    /// Makes each of `parts` one record. Their shapes and their types must agree.
    pub fn stack(parts: impl IntoIterator<Item = S>) -> Result<Self> {
        Self::build(parts, true, None)
    }

    /// Like [`Concat::stack`], for parts of any types, which are converted to `dtype`.
    pub fn stack_as(parts: impl IntoIterator<Item = S>, dtype: DType) -> Result<Self> {
        Self::build(parts, true, Some(dtype))
    }

    fn build(
        parts: impl IntoIterator<Item = S>,
        stack: bool,
        common: Option<DType>,
    ) -> Result<Self> {
        let parts: Vec<S> = parts.into_iter().collect();
        let first = parts.first().ok_or_else(|| Error::invalid("there are no parts to join"))?;
        let first = first.layout();
        let record_of = |layout: &Layout| if stack { layout.clone() } else { layout.record() };
        let record = record_of(&first).with_dtype(common.unwrap_or(first.dtype()))?;
        let mut hints = Hints::new().with_in_memory(true);
        let (mut spans, mut records, mut start) = (Vec::new(), 0usize, 0usize);
        let mut cuts = 0;
        let mut codec = None;
        for (i, part) in parts.iter().enumerate() {
            let layout = part.layout();
            let own = part.hints();
            let mismatch =
                |why| Error::invalid(format!("part {i} is {layout}, but part 0 is {first}: {why}"));
            if record_of(&layout).shape() != record.shape() {
                return Err(mismatch(match stack {
                    true => "stacked parts need the same shape",
                    false => "joined parts may differ only along the first axis",
                }));
            } else if common.is_none() && layout.dtype() != first.dtype() {
                return Err(mismatch("name a common element type to convert them to"));
            }
            let dtype = layout.dtype();
            dtype.check_conversion(record.dtype()).map_err(|e| e.context(format!("part {i}")))?;
            // A sum that saturates is refused with the layout, below.
            records = records.saturating_add(if stack { 1 } else { layout.records() });
            let end = start.saturating_add(layout.len());
            spans.push(Span { start, end, dtype });
            codec = codec.or_else(|| part.coded().map(Coded::codec));
            hints.serial |= own.serial;
            hints.in_memory &= own.in_memory;
            if own.granule > 1 {
                cuts = gcd(gcd(cuts, own.granule), start);
            }
            start = end;
        }
        let layout = record.stacked(records)?;
        Ok(Self { parts, layout, hints: hints.with_granule(cuts), spans, codec })
    }

    /// The part that holds `element`.
    fn find(&self, element: usize) -> Option<(usize, &Span)> {
        let part = self.spans.partition_point(|span| span.end <= element);
        Some((part, self.spans.get(part)?))
    }

    /// The coded source that holds element `at`, unless it differs in type or codec from the whole.
    fn coded_at(&self, at: usize) -> Option<(&dyn Coded, &Span)> {
        let (index, span) = self.find(at)?;
        let coded = self.parts[index].coded()?;
        let fits = span.dtype == self.layout.dtype() && Some(coded.codec()) == self.codec;
        fits.then_some((coded, span))
    }

    /// Gives `range` of the part that has `span`.
    fn fill(&self, part: &S, span: &Span, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        let common = self.layout.dtype();
        if span.dtype == common || out.dtype() == common {
            return out.put_range(part, range);
        }
        // The values are those of the common type, so its rounding cannot be skipped.
        out.read(common, range.len(), |offset, buffer| {
            let first = range.start + offset / common.size();
            let range = first..first + buffer.len() / common.size();
            fill_exact(part, range, buffer, common, Store::Cached)
        })
    }
}

impl<S: Source> Source for Concat<S> {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        check_range(&range, self.layout.len())?;
        let mut at = range.start;
        while let Some((part, span)) = self.find(at).filter(|_| at < range.end) {
            let end = range.end.min(span.end);
            self.fill(&self.parts[part], span, at - span.start..end - span.start, out)?;
            at = end;
        }
        Ok(())
    }

    fn fill_records(&self, runs: &[Range<usize>], out: &mut Fill<'_>) -> Result<()> {
        let record = self.layout.record();
        let len = record.len();
        let elements = |run: &Range<usize>| run.start * len..run.end * len;
        let holder = |run: &Range<usize>| {
            let Range { start, end } = elements(run);
            self.find(start).filter(|(_, span)| end <= span.end).map(|(part, _)| part)
        };
        for runs in runs.chunk_by(|a, b| holder(a) == holder(b)) {
            match holder(&runs[0]).filter(|&part| self.parts[part].layout().record() == record) {
                Some(part) => {
                    let first = self.spans[part].start / len;
                    let own =
                        Vec::from_iter(runs.iter().map(|run| run.start - first..run.end - first));
                    self.parts[part].fill_records(&own, out)?;
                }
                None => runs.iter().try_for_each(|run| self.fill_range(elements(run), out))?,
            }
        }
        Ok(())
    }

    fn hints(&self) -> Hints {
        self.hints
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        let dtype = self.layout.dtype();
        let (part, span) = self.find(first).filter(|(_, span)| span.dtype == dtype)?;
        let memory = self.parts[part].memory(first - span.start)?;
        Some(&memory[..memory.len().min((span.end - first) * dtype.size())])
    }

    fn owns_memory(&self) -> bool {
        self.parts.iter().all(S::owns_memory)
    }

    fn coded(&self) -> Option<&dyn Coded> {
        self.codec.map(|_| self as _)
    }
}

impl<S: Source> Coded for Concat<S> {
    fn codec(&self) -> Codec {
        self.codec.unwrap_or(Codec::Packed)
    }

    fn part(&self, at: usize) -> Result<Part> {
        let Some((coded, span)) = self.coded_at(at) else {
            return Ok(Part::uncoded(at..self.find(at).map_or(at, |(_, span)| span.end)));
        };
        Ok(coded.part(at - span.start)?.moved(0..span.end - span.start, span.start))
    }

    fn fill_part(&self, part: &Part, bytes: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        self.coded_at(part.elements.start).map_or(Ok(()), |(coded, span)| {
            coded.fill_part(&part.moved(span.start..span.end, 0), bytes, out)
        })
    }

    fn part_memory(&self, part: &Part) -> Option<&[u8]> {
        let (coded, span) = self.coded_at(part.elements.start)?;
        coded.part_memory(&part.moved(span.start..span.end, 0))
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
