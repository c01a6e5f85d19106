//! Where elements go, and how to write them from the CPU.

use std::ops::Range;
use std::sync::Arc;

use super::source::check_range;
use super::{Drain, Hints, Store};
use crate::{Element, Layout, Result};

/// An array that accepts any range of its elements, from many threads at once.
///
/// The ranges of one job never overlap. For plain memory, see [`Destination`](crate::Destination).
///
/// ```
/// use std::ops::Range;
/// use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
/// use pinflow::{DType, Drain, Layout, Result, Sink};
///
/// struct Total(Layout, AtomicU64);
///
/// impl Sink for Total {
///     fn layout(&self) -> Layout {
///         self.0.clone()
///     }
///
///     fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
///         let mut values = vec![0u64; range.len()];
///         from.take(&mut values)?;
///         self.1.fetch_add(values.iter().sum(), Relaxed);
///         Ok(())
///     }
/// }
///
/// # let gpu = pinflow::Device::best()?;
/// let total = Total(Layout::new(DType::U64, &[3])?, AtomicU64::new(0));
/// gpu.upload(&[1u8, 2, 3])?.download(&total)?;
/// assert_eq!(total.1.into_inner(), 6);
/// # Ok::<(), pinflow::Error>(())
/// ```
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
    let (layout, range) = (sink.layout(), first..first.saturating_add(values.len()));
    check_range(&range, layout.len())?;
    T::DTYPE.check_conversion(layout.dtype())?;
    Drain::new(bytemuck::cast_slice(values), T::DTYPE, Store::Cached).take_range(&sink, range)
}
