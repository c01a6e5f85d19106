//! The one thing that a format provides once its header is parsed: the array's bytes, by position.

use std::ops::Range;
use std::sync::Arc;

use pinflow::{ByteOrder, Encoding, Error, ErrorKind, Fill, Hints, Layout, Result, Source};

use crate::file::Input;

/// An array's elements in C order, in the file's byte order. Read from many threads, in any order.
pub(crate) trait Payload: Send + Sync {
    /// Fills `out` from byte `offset` of the array on. The caller stays within the array.
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()>;

    /// The bytes that are decoded together, if any are.
    fn granule(&self) -> Option<usize> {
        None
    }

    /// Itself, if it is one run of one file.
    fn as_plain(&self) -> Option<&Plain> {
        None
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
}

impl<P: Payload> Source for Stored<P> {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        let start = byte_offset(&self.layout, &range)?;
        let Some((plain, check)) = self.payload.as_plain().zip(self.check.as_ref()) else {
            return out
                .read(self.encoding, range.len(), |at, out| self.payload.read(start + at, out));
        };
        let start = plain.offset + start;
        out.read(self.encoding, range.len(), |at, out| {
            plain.input.read_unchecked(start + at, out)
        })?;
        out.check_later(check)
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
