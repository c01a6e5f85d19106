//! Closures that need `&mut` state, as sources and sinks. A lock keeps their calls apart.

use std::fmt;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use super::source::check_range;
use super::{Drain, Fill, Hints, Sink, Source};
use crate::{Error, ErrorKind, Layout, Result};

/// A source made of a closure that is called for one range at a time, in the job's order: for
/// iterators, decoders and readers that cannot be shared between threads.
///
/// An upload or a pipeline asks for consecutive ranges from zero. A feed asks for the records of its
/// order, so its ranges jump if it is shuffled, sharded, resumed or repeated. A closure that cannot
/// seek should check where each range starts.
///
/// ```
/// use pinflow::{DType, Error, Layout, Serial};
///
/// let (mut squares, mut next) = ((1u32..).map(|n| n * n), 0);
/// let source = Serial::new(Layout::new(DType::U32, &[4])?, |range, out| {
///     if std::mem::replace(&mut next, range.end) != range.start {
///         return Err(Error::callback("the squares come only in order"));
///     }
///     out.put(&squares.by_ref().take(range.len()).collect::<Vec<_>>())
/// });
/// let mut values = [0u32; 4];
/// pinflow::read_into(&source, 0, &mut values)?;
/// assert_eq!(values, [1, 4, 9, 16]);
/// # Ok::<(), pinflow::Error>(())
/// ```
pub struct Serial<F>(Locked<F>);

impl<F: FnMut(Range<usize>, &mut Fill<'_>) -> Result<()> + Send> Serial<F> {
    /// An array of `layout`, whose elements `fill` gives as [`Source::fill_range`] does.
    pub fn new(layout: Layout, fill: F) -> Self {
        Self(Locked::new(layout, fill))
    }

    /// Asks for ranges cut at multiples of `elements` where they can be.
    #[must_use]
    pub fn with_granule(mut self, elements: usize) -> Self {
        self.0.hints = self.0.hints.with_granule(elements);
        self
    }
}

impl<F: FnMut(Range<usize>, &mut Fill<'_>) -> Result<()> + Send> Source for Serial<F> {
    fn layout(&self) -> Layout {
        self.0.layout.clone()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        self.0.lock(&range)?(range, out)
    }

    fn hints(&self) -> Hints {
        self.0.hints
    }
}

/// The mirror of [`Serial`]: a sink made of a closure that is given one range at a time, in order.
pub struct SerialSink<F>(Locked<F>);

impl<F: FnMut(Range<usize>, &mut Drain<'_>) -> Result<()> + Send> SerialSink<F> {
    /// An array of `layout`, whose elements `drain` takes as [`Sink::drain_range`] does.
    pub fn new(layout: Layout, drain: F) -> Self {
        Self(Locked::new(layout, drain))
    }

    /// Asks for ranges cut at multiples of `elements` where they can be.
    #[must_use]
    pub fn with_granule(mut self, elements: usize) -> Self {
        self.0.hints = self.0.hints.with_granule(elements);
        self
    }
}

impl<F: FnMut(Range<usize>, &mut Drain<'_>) -> Result<()> + Send> Sink for SerialSink<F> {
    fn layout(&self) -> Layout {
        self.0.layout.clone()
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        self.0.lock(&range)?(range, from)
    }

    fn hints(&self) -> Hints {
        self.0.hints
    }
}

struct Locked<F> {
    layout: Layout,
    hints: Hints,
    closure: Mutex<F>,
}

impl<F> Locked<F> {
    fn new(layout: Layout, closure: F) -> Self {
        Self { layout, hints: Hints::new().with_serial(true), closure: Mutex::new(closure) }
    }

    fn lock(&self, range: &Range<usize>) -> Result<MutexGuard<'_, F>> {
        check_range(range, self.layout.len())?;
        self.closure.lock().map_err(|_| {
            Error::new(ErrorKind::Callback, "a serial source or sink panicked in an earlier call")
        })
    }
}

impl<F> fmt::Debug for Serial<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Serial({})", self.0.layout)
    }
}

impl<F> fmt::Debug for SerialSink<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SerialSink({})", self.0.layout)
    }
}
