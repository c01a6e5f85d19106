//! The one thing that a format provides once its header is parsed: the array's bytes, by position.

use std::ops::Range;
use std::sync::Arc;

use pinflow::{ByteOrder, Coded, Encoding, Error, ErrorKind, Fill, Hints, Layout, Result, Source};

use crate::buffers;
use crate::file::Input;

/// The least that is decoded at a time on the way to a conversion.
const STEP: usize = 256 << 10;

/// An array's elements in C order, in the file's byte order. Read from many threads, in any order.
pub(crate) trait Payload: Send + Sync {
    /// Fills `out` from byte `offset` of the array on. The caller stays within the array.
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()>;

    /// Fills `out` with a box of the array, whose layout is `layout`.
    fn read_box(&self, layout: &Layout, ranges: &[Range<usize>], mut out: &mut [u8]) -> Result<()> {
        let size = layout.dtype().size();
        layout.runs_of_box(ranges)?.try_for_each(|run| {
            let share = out.split_off_mut(..run.len() * size).expect("`out` has the box's size");
            self.read(run.start * size, share)
        })
    }

    /// Fills `out` with runs of records. Each has elements, and all touch the same chunks.
    fn read_records(
        &self,
        layout: &Layout,
        runs: &[Range<usize>],
        mut out: &mut [u8],
    ) -> Result<()> {
        let bytes = layout.record().bytes();
        runs.iter().try_for_each(|run| {
            let share = out.split_off_mut(..run.len() * bytes).expect("`out` has the runs' size");
            self.read(run.start * bytes, share)
        })
    }

    /// The bytes that are best read together, if any are.
    fn granule(&self) -> Option<usize> {
        None
    }

    /// See [`Source::chunk_shape`].
    fn chunk_shape(&self) -> Option<Vec<usize>> {
        None
    }

    /// See [`Source::coded`]. It counts only for an array that is stored little-endian.
    fn coded(&self) -> Option<&dyn Coded> {
        None
    }

    /// Itself, if it is one run of one file.
    fn as_plain(&self) -> Option<&Plain> {
        None
    }
}

impl Payload for Arc<dyn Payload> {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        (**self).read(offset, out)
    }

    fn read_box(&self, layout: &Layout, ranges: &[Range<usize>], out: &mut [u8]) -> Result<()> {
        (**self).read_box(layout, ranges, out)
    }

    fn read_records(&self, layout: &Layout, runs: &[Range<usize>], out: &mut [u8]) -> Result<()> {
        (**self).read_records(layout, runs, out)
    }

    fn granule(&self) -> Option<usize> {
        (**self).granule()
    }

    fn chunk_shape(&self) -> Option<Vec<usize>> {
        (**self).chunk_shape()
    }

    fn coded(&self) -> Option<&dyn Coded> {
        (**self).coded()
    }

    fn as_plain(&self) -> Option<&Plain> {
        (**self).as_plain()
    }
}

/// Elements that lie in the file just as they are wanted.
pub(crate) struct Plain {
    pub input: Input,
    pub offset: usize,
}

impl Payload for Plain {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.input.read_into(self.offset + offset, out)
    }

    fn granule(&self) -> Option<usize> {
        self.input.pool().direct.granule()
    }

    fn as_plain(&self) -> Option<&Plain> {
        Some(self)
    }
}

/// A payload with what it takes to be a [`Source`].
pub(crate) struct Stored<P> {
    layout: Layout,
    encoding: Encoding,
    payload: P,
    /// For a plain payload, the check that its file is unchanged. Small reads share one call of it.
    check: Option<Arc<dyn Fn() -> Result<()> + Send + Sync>>,
}

impl<P: Payload> Stored<P> {
    pub fn new(layout: Layout, order: ByteOrder, payload: P) -> Self {
        let input = payload.as_plain().map(|plain| plain.input.clone());
        let check = input.map(|input| Arc::new(move || input.check_unchanged()) as _);
        Self { encoding: Encoding::new(layout.dtype(), order), layout, payload, check }
    }

    /// Appends the array's `bytes`, and cuts them only at the payload's granules.
    fn fill_by_granules(&self, mut bytes: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        let size = self.layout.dtype().size();
        let step = STEP.next_multiple_of(self.payload.granule().unwrap_or(1).max(size));
        while !bytes.is_empty() {
            let start = bytes.start;
            bytes.start = match out.is_direct(self.encoding) {
                true => bytes.end,
                false => bytes.end.min((start + 1).next_multiple_of(step)),
            };
            self.fill_whole((bytes.start - start) / size, out, |out| {
                self.payload.read(start, out)
            })?;
        }
        Ok(())
    }

    /// Appends `count` elements that one call of `read` fetches.
    fn fill_whole(
        &self,
        count: usize,
        out: &mut Fill<'_>,
        read: impl Fn(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        if out.is_direct(self.encoding) {
            return out.read(self.encoding, count, |_, out| read(out));
        }
        buffers::with(count * self.layout.dtype().size(), |stored| {
            read(stored).and_then(|()| out.put_bytes(stored, self.encoding))
        })
    }
}

impl<P: Payload> Source for Stored<P> {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        let start = byte_offset(&self.layout, &range)?;
        // `Fill::read` may cut a read into pieces that are too small to keep a disk busy.
        let plain = self.payload.as_plain().filter(|plain| plain.granule().is_none());
        let Some((plain, check)) = plain.zip(self.check.as_ref()) else {
            return self.fill_by_granules(start..range.end * self.layout.dtype().size(), out);
        };
        let start = plain.offset + start;
        out.read(self.encoding, range.len(), |at, out| {
            plain.input.read_unchecked(start + at, out)
        })?;
        out.check_later(check)
    }

    fn fill_box(&self, ranges: &[Range<usize>], out: &mut Fill<'_>) -> Result<()> {
        let mut runs = self.layout.runs_of_box(ranges)?;
        if self.payload.as_plain().is_some() {
            return runs.try_for_each(|run| self.fill_range(run, out));
        }
        let count = ranges.iter().map(Range::len).product();
        self.fill_whole(count, out, |out| self.payload.read_box(&self.layout, ranges, out))
    }

    fn fill_records(&self, runs: &[Range<usize>], out: &mut Fill<'_>) -> Result<()> {
        let Self { layout, payload, .. } = self;
        let depth = payload.chunk_shape().and_then(|chunk| chunk.first().copied());
        // The cells along the first axis that a run touches.
        let cells = |run: &Range<usize>| {
            let depth = depth.filter(|_| !run.is_empty() && !layout.is_empty())?;
            Some(run.start / depth..run.end.div_ceil(depth))
        };
        runs.chunk_by(|a, b| cells(a).is_some() && cells(a) == cells(b)).try_for_each(|runs| {
            if let [only] = runs {
                return self.fill_range(elements_of_records(layout, only)?, out);
            }
            let lens = runs.iter().map(|run| elements_of_records(layout, run).map(|all| all.len()));
            let count = lens.sum::<Result<_>>()?;
            self.fill_whole(count, out, |out| payload.read_records(layout, runs, out))
        })
    }

    fn chunk_shape(&self) -> Option<Vec<usize>> {
        self.payload.chunk_shape()
    }

    fn coded(&self) -> Option<&dyn Coded> {
        let little = Encoding::new(self.layout.dtype(), ByteOrder::Little);
        self.payload.coded().filter(|_| self.encoding == little)
    }

    fn hints(&self) -> Hints {
        Hints::new().with_granule(self.payload.granule().unwrap_or(0) / self.layout.dtype().size())
    }
}

/// Where the elements `range` begin, if they lie within `layout`.
pub(crate) fn byte_offset(layout: &Layout, range: &Range<usize>) -> Result<usize> {
    if range.start > range.end || range.end > layout.len() {
        let message = format!("elements {range:?} do not lie within {layout}");
        return Err(Error::new(ErrorKind::OutOfRange, message));
    }
    Ok(range.start * layout.dtype().size())
}

/// The elements of the records `run`, if they lie within `layout`.
pub(crate) fn elements_of_records(layout: &Layout, run: &Range<usize>) -> Result<Range<usize>> {
    let len: usize = layout.shape().iter().skip(1).product();
    let elements = run.start.saturating_mul(len)..run.end.saturating_mul(len);
    byte_offset(layout, &elements).map(|_| elements)
}

/// Cuts a read at the multiples of `unit`: each unit's number, the offset in it, and its share.
pub(crate) fn split(
    unit: usize,
    mut offset: usize,
    mut out: &mut [u8],
) -> impl Iterator<Item = (usize, usize, &mut [u8])> {
    std::iter::from_fn(move || {
        if out.is_empty() {
            return None;
        }
        let number = offset / unit;
        let within = offset % unit;
        let share = out.split_off_mut(..out.len().min(unit - within))?;
        offset += share.len();
        Some((number, within, share))
    })
}
