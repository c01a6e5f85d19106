//! Where elements go, and how to write them from the CPU.

use std::ops::Range;
use std::sync::Arc;

use super::source::check_range;
use super::{Drain, Encoding, Hints, Store};
use crate::{DType, Element, Layout, Result};

/// An array that accepts any range of its elements, from many threads at once.
///
/// The ranges of one job never overlap. For plain memory, see [`Destination`](crate::Destination).
pub trait Sink: Send + Sync {
    /// The shape and the element type. They must not change.
    fn layout(&self) -> Layout;

    /// Takes exactly the elements `range`, counted in C order, out of `from`, which converts them.
    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()>;

    /// How this sink is best called.
    fn hints(&self) -> Hints {
        Hints::new()
    }
}

macro_rules! pointer_sinks {
    ($($pointer:ty),*) => {$(
        impl<S: Sink + ?Sized> Sink for $pointer {
            fn layout(&self) -> Layout {
                S::layout(self)
            }

            fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
                S::drain_range(self, range, from)
            }

            fn hints(&self) -> Hints {
                S::hints(self)
            }
        }
    )*};
}

pointer_sinks!(&S, Box<S>, Arc<S>);

/// Writes `values` to the elements of `sink` from `first` on, converting them, on this thread.
pub fn write_from<T: Element>(
    sink: &(impl Sink + ?Sized),
    first: usize,
    values: &[T],
) -> Result<()> {
    write_bytes_from(sink, first, bytemuck::cast_slice(values), T::DTYPE)
}

/// Like [`write_from`], for an element type that is known only at run time.
pub fn write_bytes_from(
    sink: &(impl Sink + ?Sized),
    first: usize,
    bytes: &[u8],
    dtype: DType,
) -> Result<()> {
    let layout = sink.layout();
    let range = first..first.saturating_add(Encoding::from(dtype).count(bytes)?);
    check_range(&range, layout.len())?;
    dtype.check_conversion(layout.dtype())?;
    Drain::new(bytes, dtype, Store::Cached).take_range(&sink, range)
}
