//! Where elements come from, and how to read them on the CPU.

use std::ops::Range;
use std::sync::Arc;

use super::store::Fence;
use super::{Coded, Encoding, Fill, Hints, Store, Stored};
use crate::{DType, Element, Error, ErrorKind, Layout, Result};

/// An array that can deliver any range of its elements, to many threads at once.
///
/// ```
/// use std::ops::Range;
/// use pinflow::{DType, Fill, Layout, Result, Source};
///
/// struct Ramp(Layout);
///
/// impl Source for Ramp {
///     fn layout(&self) -> Layout {
///         self.0.clone()
///     }
///
///     fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
///         out.put(&range.map(|i| i as u32).collect::<Vec<_>>())
///     }
/// }
///
/// let mut values = [0f32; 3];
/// pinflow::read_into(&Ramp(Layout::new(DType::U32, &[100])?), 10, &mut values)?;
/// assert_eq!(values, [10.0, 11.0, 12.0]);
/// # Ok::<(), pinflow::Error>(())
/// ```
pub trait Source: Send + Sync {
    /// The shape and the element type. They must not change.
    fn layout(&self) -> Layout;

    /// Appends exactly the elements `range`, counted in C order, to `out`, which converts them.
    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()>;

    /// Appends the elements of a box, which is a range along each axis, in C order. The box lies
    /// within the array. A source with [chunks](Self::chunk_shape) can then decode each only once.
    fn fill_box(&self, ranges: &[Range<usize>], out: &mut Fill<'_>) -> Result<()> {
        self.layout().runs_of_box(ranges)?.try_for_each(|run| self.fill_range(run, out))
    }

    /// Appends several runs of whole records, one after another. They lie within the array. A
    /// source with [chunks](Self::chunk_shape) can then share a look-up between them.
    fn fill_records(&self, runs: &[Range<usize>], out: &mut Fill<'_>) -> Result<()> {
        let len = self.layout().record().len();
        runs.iter().try_for_each(|run| out.put_range(&self, run.start * len..run.end * len))
    }

    /// The shape of the chunks that it is stored in, if they are read whole. They tile the array
    /// from its first element.
    fn chunk_shape(&self) -> Option<Vec<usize>> {
        None
    }

    /// Its elements as it stores them, if a kernel can decode that.
    fn coded(&self) -> Option<&dyn Coded> {
        None
    }

    /// The elements `range` as they lie in memory, if that is in another order or byte order. A
    /// source that wraps a [`View`](crate::View) passes this on.
    fn stored(&self, range: Range<usize>) -> Option<Stored<'_>> {
        let _ = range;
        None
    }

    /// How this source is best called.
    fn hints(&self) -> Hints {
        Hints::new()
    }

    /// The longest run of contiguous, natively encoded elements that starts at element `first`,
    /// if it lies in RAM. Pinned memory found this way is sent without a copy.
    ///
    /// A source that has such memory, and the [`in_memory`](Hints::with_in_memory) hint, may be asked
    /// for a range a second time if the thread that first asked loses its core.
    fn memory(&self, first: usize) -> Option<&[u8]> {
        let _ = first;
        None
    }

    /// Whether no other code can reach that [`memory`](Self::memory) while this value lives.
    ///
    /// A feed registers only such memory unasked, because registering changes which copies other
    /// libraries can make of it.
    fn owns_memory(&self) -> bool {
        false
    }
}

macro_rules! slice_sources {
    ($([$($generics:tt)*] $slice:ty),*) => {$(
        impl<T: Element, $($generics)*> Source for $slice {
            fn layout(&self) -> Layout {
                Layout::of(&self[..])
            }

            fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
                check_range(&range, self.len())?;
                out.put(&self[range])
            }

            fn hints(&self) -> Hints {
                Hints::new().with_in_memory(true)
            }

            fn memory(&self, first: usize) -> Option<&[u8]> {
                self.get(first..).filter(|rest| !rest.is_empty()).map(bytemuck::cast_slice)
            }

            fn owns_memory(&self) -> bool {
                true
            }
        }
    )*};
}

slice_sources!([] [T], [] Vec<T>, [const N: usize] [T; N]);

macro_rules! pointer_sources {
    ($($pointer:ty: $owner:literal),*) => {$(
        impl<S: Source + ?Sized> Source for $pointer {
            fn layout(&self) -> Layout {
                S::layout(self)
            }

            fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
                S::fill_range(self, range, out)
            }

            fn fill_box(&self, ranges: &[Range<usize>], out: &mut Fill<'_>) -> Result<()> {
                S::fill_box(self, ranges, out)
            }

            fn fill_records(&self, runs: &[Range<usize>], out: &mut Fill<'_>) -> Result<()> {
                S::fill_records(self, runs, out)
            }

            fn chunk_shape(&self) -> Option<Vec<usize>> {
                S::chunk_shape(self)
            }

            fn coded(&self) -> Option<&dyn Coded> {
                S::coded(self)
            }

            fn stored(&self, range: Range<usize>) -> Option<Stored<'_>> {
                S::stored(self, range)
            }

            fn hints(&self) -> Hints {
                S::hints(self)
            }

            fn memory(&self, first: usize) -> Option<&[u8]> {
                S::memory(self, first)
            }

            fn owns_memory(&self) -> bool {
                $owner && S::owns_memory(self)
            }
        }
    )*};
}

pointer_sources!(&S: false, Box<S>: true, Arc<S>: false);

/// Fills `out` with the elements of `source` from `first` on, converted to `T`, on this thread.
pub fn read_into<T: Element>(
    source: &(impl Source + ?Sized),
    first: usize,
    out: &mut [T],
) -> Result<()> {
    read_bytes_into(source, first, bytemuck::cast_slice_mut(out), T::DTYPE)
}

/// Like [`read_into`], for an element type that is known only at run time.
pub fn read_bytes_into(
    source: &(impl Source + ?Sized),
    first: usize,
    out: &mut [u8],
    dtype: DType,
) -> Result<()> {
    let layout = source.layout();
    let range = first..first.saturating_add(Encoding::from(dtype).count(out)?);
    check_range(&range, layout.len())?;
    layout.dtype().check_conversion(dtype)?;
    fill_exact(&source, range, out, dtype, Store::Cached)
}

/// Like [`read_into`], for a box: a range along each axis.
///
/// ```
/// let table = pinflow::View::new(&[0u8, 1, 2, 10, 11, 12, 20, 21, 22]).shaped(&[3, 3])?;
/// let mut corner = [0u16; 4];
/// pinflow::read_box_into(&table, &[1..3, 0..2], &mut corner)?;
/// assert_eq!(corner, [10, 11, 20, 21]);
/// # Ok::<(), pinflow::Error>(())
/// ```
pub fn read_box_into<T: Element>(
    source: &(impl Source + ?Sized),
    ranges: &[Range<usize>],
    out: &mut [T],
) -> Result<()> {
    drop(source.layout().runs_of_box(ranges)?);
    let out = bytemuck::cast_slice_mut(out);
    check_size(out, ranges.iter().map(Range::len).product(), T::DTYPE)?;
    let mut fill = Fill::new(out, T::DTYPE, Store::Cached);
    source.fill_box(ranges, &mut fill)?;
    match fill.remaining() {
        0 => fill.finish(),
        lack => Err(Error::invalid(format!("a source gave {lack} elements too few of {ranges:?}"))),
    }
}

/// The runs of memory that `source` lies in, up to the first element that lies in none.
pub(crate) fn memory_runs(source: &dyn Source) -> impl Iterator<Item = &[u8]> {
    let (layout, mut at) = (source.layout(), 0);
    let size = layout.dtype().size();
    std::iter::from_fn(move || {
        let run =
            (at < layout.len()).then(|| source.memory(at))?.filter(|run| run.len() >= size)?;
        at += run.len() / size;
        Some(run)
    })
}

/// Fills all of `dst` with the elements `range` as `dtype`. However the call ends, what it stored
/// is ordered before this thread's later stores.
pub(crate) fn fill_exact(
    source: &dyn Source,
    range: Range<usize>,
    dst: &mut [u8],
    dtype: DType,
    store: Store,
) -> Result<()> {
    check_size(dst, range.len(), dtype)?;
    let _fence = Fence(store);
    let mut fill = Fill::new(dst, dtype, store);
    fill.put_range(source, range).and_then(|()| fill.finish())
}

/// Fails unless `range` lies within `len` elements.
#[inline]
pub(crate) fn check_range(range: &Range<usize>, len: usize) -> Result<()> {
    if range.start <= range.end && range.end <= len {
        return Ok(());
    }
    let message = format!("elements {range:?} do not lie within an array of {len}");
    Err(Error::new(ErrorKind::OutOfRange, message))
}

/// Fails unless `bytes` are exactly `count` elements of `dtype`.
pub(super) fn check_size(bytes: &[u8], count: usize, dtype: DType) -> Result<()> {
    if count.checked_mul(dtype.size()) == Some(bytes.len()) {
        return Ok(());
    }
    Err(Error::invalid(format!("{} bytes are not {count} elements of {dtype}", bytes.len())))
}
