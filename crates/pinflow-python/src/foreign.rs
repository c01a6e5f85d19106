//! An array that a Python object keeps alive, in host memory or on a device.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::time::Duration;

use pinflow::{ByteOrder, DType, Fill, Hints, Layout, Source, View, ViewMut};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::error::OrRaise;
use crate::place::Place;
use crate::stream::Stream;
use crate::{dtype, signals};

/// An object that keeps memory allocated.
pub type Owner = Arc<dyn Send + Sync>;

/// A view of an array of any library, with the object that keeps its memory alive.
#[derive(Clone)]
pub struct Foreign {
    /// The address of the first element. On OpenCL, the buffer's handle.
    pub address: usize,
    pub layout: Layout,
    /// In bytes.
    pub strides: SmallVec<[isize; 4]>,
    pub order: ByteOrder,
    pub writable: bool,
    /// The device, and a stream that is ordered after all work on the array. `None` for host memory.
    pub on: Option<(&'static Place, Stream)>,
    pub owner: Owner,
}

impl Foreign {
    /// A writable array in C order.
    pub fn dense(
        address: usize,
        layout: Layout,
        on: Option<(&'static Place, Stream)>,
        owner: Owner,
    ) -> Self {
        let strides = layout.strides().into();
        Self { address, layout, strides, order: ByteOrder::NATIVE, writable: true, on, owner }
    }

    /// Its device, which for host memory is `host`.
    pub fn place(&self, py: Python<'_>) -> PyResult<&'static Place> {
        self.on.as_ref().map_or_else(|| Place::host(py), |on| Ok(on.0))
    }

    pub fn stream(&self) -> Option<&Stream> {
        self.on.as_ref().map(|on| &on.1)
    }

    /// Whether the elements lie in C order, without gaps, in native byte order.
    pub fn is_dense(&self) -> bool {
        let axes = self.layout.shape().iter().zip(&self.strides).zip(self.layout.strides());
        let in_order = axes.filter(|((len, _), _)| **len > 1).all(|((_, is), dense)| *is == dense);
        self.layout.is_empty() || (in_order && self.order == ByteOrder::NATIVE)
    }

    /// The addresses from its lowest element to the end of its highest.
    pub fn span(&self) -> Range<usize> {
        if self.layout.is_empty() {
            return self.address..self.address;
        }
        let axes = self.layout.shape().iter().zip(&self.strides);
        let reach = axes.map(|(&len, &stride)| stride.saturating_mul(len as isize - 1));
        reach.fold(self.address..self.address + self.layout.dtype().size(), |span, reach| {
            span.start.saturating_add_signed(reach.min(0))
                ..span.end.saturating_add_signed(reach.max(0))
        })
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let ours = self.span();
        let theirs = other.span();
        let place = |array: &Self| array.on.as_ref().map(|on| on.0);
        // An OpenCL handle is not an address. Two handles overlap only if they are equal.
        if place(self).is_some_and(|place| place.api() == pinflow::Api::OpenCl) {
            return place(self) == place(other) && !ours.is_empty() && ours.start == theirs.start;
        }
        place(self) == place(other) && ours.start < theirs.end && theirs.start < ours.end
    }

    pub fn check_writable(&self) -> PyResult<()> {
        if self.writable { Ok(()) } else { Err(PyValueError::new_err("the output is read-only")) }
    }

    /// Fails unless it can be the `out=` for an array of `layout`, with this `dtype=`.
    pub fn check_takes(&self, layout: &Layout, dtype: Option<DType>) -> PyResult<()> {
        let out = &self.layout;
        self.check_writable()?;
        if let Some(dtype) = dtype.filter(|&dtype| dtype != out.dtype()) {
            return Err(PyTypeError::new_err(format!("dtype is {dtype}, but out is {out}")));
        }
        if layout.shape() != out.shape() {
            let message = format!("the shapes differ: the array is {layout}, but out is {out}");
            return Err(PyValueError::new_err(message));
        }
        dtype::check_conversion(layout.dtype(), out.dtype())
    }

    pub fn check_apart(&self, array: &Self) -> PyResult<()> {
        if self.overlaps(array) {
            return Err(PyValueError::new_err(
                "out shares memory with the array. Copy one of them",
            ));
        }
        Ok(())
    }

    /// Host memory as a source.
    pub fn into_source(self) -> PyResult<HostSource> {
        assert!(self.on.is_none());
        // SAFETY: the owner keeps the elements allocated, and goes wherever the view does. As with
        // NumPy's own functions, the user leaves them unchanged meanwhile.
        let view = unsafe { View::from_raw(self.address as _, self.layout.clone(), &self.strides) };
        Ok(HostSource { view: view.or_raise()?.byte_order(self.order), array: self })
    }

    /// The given records of host memory, to be written to.
    pub fn view_mut(&self, records: Option<Range<usize>>) -> PyResult<ViewMut<'_>> {
        assert!(self.on.is_none());
        self.check_writable()?;
        let (offset, layout) = match (records, self.strides.first()) {
            (Some(records), Some(stride)) => {
                assert!(records.end <= self.layout.records());
                (records.start as isize * stride, self.layout.record().stacked(records.len()))
            }
            _ => (0, Ok(self.layout.clone())),
        };
        let first = self.address.wrapping_add_signed(offset);
        // SAFETY: the owner keeps the elements allocated, and says that they may be written. As
        // with NumPy's own functions, the user keeps other threads away meanwhile.
        let view = unsafe { ViewMut::from_raw(first as _, layout.or_raise()?, &self.strides) };
        Ok(view.or_raise()?.byte_order(self.order))
    }

    /// Waits for the work queued on a dense array, and gives it as a `pinflow::Array`. Host
    /// memory becomes an array of the `host` device.
    pub fn borrow(&self, py: Python<'_>) -> PyResult<Borrowed> {
        self.wait_for_stream(py)?;
        self.borrow_unordered(py)
    }

    /// Like `borrow`, for the bytes of its [`span`](Self::span).
    pub fn borrow_span(&self, py: Python<'_>) -> PyResult<Borrowed> {
        let span = self.span();
        self.wait_for_stream(py)?;
        self.borrow_from(py, span.start, Layout::new(DType::U8, &[span.len()]).or_raise()?)
    }

    /// Like `borrow`, without the wait. The caller has seen the array's stream idle, or uses the
    /// array only in that stream.
    pub fn borrow_unordered(&self, py: Python<'_>) -> PyResult<Borrowed> {
        assert!(self.is_dense());
        self.borrow_from(py, self.address, self.layout.clone())
    }

    fn borrow_from(&self, py: Python<'_>, start: usize, layout: Layout) -> PyResult<Borrowed> {
        // SAFETY: the owner keeps the memory until the borrow has been handed back to its stream,
        // in which all work on it lies. Every caller orders its first use behind that work.
        let array =
            unsafe { self.place(py)?.device.borrow_array(start as _, layout) }.or_raise()?;
        let stream = self.stream().cloned();
        Ok(Borrowed { array: Some(array), stream, _owner: self.owner.clone() })
    }

    /// Returns once the work that was queued on it in its stream is done.
    pub fn wait_for_stream(&self, py: Python<'_>) -> PyResult<()> {
        self.stream().map_or(Ok(()), |stream| stream.wait(py))
    }

    /// Returns once no copy in a current stream of `place`, or in `named`, can still use this host
    /// memory. Only pinned memory has copies that outlast their call.
    pub fn wait_if_pinned(
        &self,
        py: Python<'_>,
        place: &Place,
        named: Option<&Stream>,
    ) -> PyResult<()> {
        if !self.is_pinned_for(place) {
            return Ok(());
        }
        Stream::all_current(py, place)?.iter().chain(named).try_for_each(|stream| stream.wait(py))
    }

    /// The current streams of `place`, if this is host memory that a copy in them may still use.
    pub fn streams_that_may_copy(&self, py: Python<'_>, place: &Place) -> PyResult<Vec<Stream>> {
        if self.is_pinned_for(place) { Stream::all_current(py, place) } else { Ok(Vec::new()) }
    }

    fn is_pinned_for(&self, place: &Place) -> bool {
        self.on.is_none() && place.gpu().is_some() && place.device.is_pinned(self.address as _)
    }
}

/// Another library's array as a `pinflow::Array`. Dropping it orders that library's stream after
/// pinflow's work on the array, without waiting.
pub struct Borrowed {
    array: Option<pinflow::Array>,
    stream: Option<Stream>,
    _owner: Owner,
}

impl Borrowed {
    /// Waits for the work on the array. Ctrl-C ends the wait.
    pub fn finish(&self, py: Python<'_>) -> PyResult<()> {
        signals::wait_if_needed(py, |limit| self.wait_timeout(limit))
    }
}

impl Deref for Borrowed {
    type Target = pinflow::Array;

    fn deref(&self) -> &pinflow::Array {
        self.array.as_ref().expect("only the destructor takes the array")
    }
}

impl DerefMut for Borrowed {
    fn deref_mut(&mut self) -> &mut pinflow::Array {
        self.array.as_mut().expect("only the destructor takes the array")
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if let (Some(array), Some(stream)) = (self.array.take(), &self.stream)
            && !matches!(array.wait_timeout(Duration::ZERO), Ok(true))
        {
            // If that fails, the array is dropped, which waits instead.
            drop(array.hand_over(&stream.queue));
        }
    }
}

/// An array in host memory, as a source.
#[derive(Clone)]
pub struct HostSource {
    view: View<'static>,
    pub array: Foreign,
}

impl Source for HostSource {
    fn layout(&self) -> Layout {
        self.view.layout()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> pinflow::Result<()> {
        self.view.fill_range(range, out)
    }

    fn fill_box(&self, ranges: &[Range<usize>], out: &mut Fill<'_>) -> pinflow::Result<()> {
        self.view.fill_box(ranges, out)
    }

    fn stored(&self, range: Range<usize>) -> Option<pinflow::Stored<'_>> {
        self.view.stored(range)
    }

    fn hints(&self) -> Hints {
        self.view.hints()
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        self.view.memory(first)
    }
}
