//! An array that a Python object keeps alive, in host memory or on a device.

use std::ops::{Deref, DerefMut, Range};

use pinflow::{ByteOrder, Fill, Hints, Layout, Source, View, ViewMut};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::error::OrRaise;
use crate::loan::Loan;
use crate::place::Place;
use crate::signals;
use crate::stream::Stream;

pub struct Foreign {
    /// Of the first element. On OpenCL, the buffer's handle.
    pub address: usize,
    pub layout: Layout,
    /// In bytes.
    pub strides: SmallVec<[isize; 4]>,
    pub order: ByteOrder,
    pub writable: bool,
    /// The device, and a stream that is behind all work on the array. Absent for host memory.
    pub on: Option<(&'static Place, Stream)>,
    pub _owner: Owner,
}

/// What keeps the memory allocated.
#[expect(dead_code, reason = "it is only held")]
pub enum Owner {
    Object(Py<PyAny>),
    Loan(Loan),
}

impl Foreign {
    /// Whether the elements lie in C order, without gaps, as this machine reads them.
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
        let (ours, theirs) = (self.span(), other.span());
        let place = |array: &Self| array.on.as_ref().map(|on| on.0);
        // OpenCL's handles are no addresses, and two are either the same buffer or apart.
        if place(self).is_some_and(|place| place.api() == pinflow::Api::OpenCl) {
            return place(self) == place(other) && !ours.is_empty() && ours.start == theirs.start;
        }
        place(self) == place(other) && ours.start < theirs.end && theirs.start < ours.end
    }

    pub fn check_writable(&self) -> PyResult<()> {
        if self.writable { Ok(()) } else { Err(PyValueError::new_err("the output is read-only")) }
    }

    /// Host memory as a source.
    pub fn into_source(self) -> PyResult<Memory> {
        assert!(self.on.is_none());
        // SAFETY: the owner keeps the elements allocated, and goes wherever the view does. As with
        // NumPy's own functions, the user leaves them unchanged meanwhile.
        let view = unsafe { View::from_raw(self.address as _, self.layout.clone(), &self.strides) };
        Ok(Memory { view: view.or_raise()?.byte_order(self.order), array: self })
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

    /// A dense array as one of the engine's, once the work that was queued on it is done. Host
    /// memory becomes an array of the `host` device.
    pub fn borrow(&self, py: Python<'_>) -> PyResult<Borrowed<'_>> {
        assert!(self.is_dense());
        self.borrow_from(py, self.address, self.layout.clone())
    }

    /// Like `borrow`, for the bytes of its [`span`](Self::span).
    pub fn borrow_span(&self, py: Python<'_>) -> PyResult<Borrowed<'_>> {
        let span = self.span();
        self.borrow_from(py, span.start, Layout::new(pinflow::DType::U8, &[span.len()]).or_raise()?)
    }

    /// Returns once the work that was queued on it in its stream is done.
    pub fn wait_for_stream(&self, py: Python<'_>) -> PyResult<()> {
        self.borrow_span(py).map(drop)
    }

    fn borrow_from(&self, py: Python<'_>, start: usize, layout: Layout) -> PyResult<Borrowed<'_>> {
        let place = self.on.as_ref().map_or_else(|| Place::host(py), |on| Ok(on.0))?;
        // SAFETY: the owner keeps the memory until the borrow has been handed back to its stream,
        // in which all work on it lies, and on which it is submitted first.
        let array = unsafe { place.device.borrow_array(start as _, layout) }.or_raise()?;
        let stream = self.on.as_ref().map(|on| &on.1);
        let mut borrowed = Borrowed { array: Some(array), stream };
        if let Some(stream) = stream {
            stream.queue.submit(borrowed.write(), |_, _| Ok(())).or_raise()?;
            borrowed.finish(py)?;
        }
        Ok(borrowed)
    }
}

/// Dropping it puts the owner's stream behind our work on the array, without waiting.
pub struct Borrowed<'a> {
    array: Option<pinflow::Array>,
    stream: Option<&'a Stream>,
}

impl Borrowed<'_> {
    /// Waits for the work on it, where Ctrl-C can end the wait.
    pub fn finish(&self, py: Python<'_>) -> PyResult<()> {
        signals::wait(py, |limit| self.wait_timeout(limit))
    }
}

impl Deref for Borrowed<'_> {
    type Target = pinflow::Array;

    fn deref(&self) -> &pinflow::Array {
        self.array.as_ref().expect("only the destructor takes the array")
    }
}

impl DerefMut for Borrowed<'_> {
    fn deref_mut(&mut self) -> &mut pinflow::Array {
        self.array.as_mut().expect("only the destructor takes the array")
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        if let (Some(array), Some(stream)) = (self.array.take(), self.stream) {
            // If that fails, the array is dropped, which waits instead.
            drop(array.hand_over(&stream.queue));
        }
    }
}

/// An array in host memory, as a source.
pub struct Memory {
    view: View<'static>,
    pub array: Foreign,
}

impl Source for Memory {
    fn layout(&self) -> Layout {
        self.view.layout()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> pinflow::Result<()> {
        self.view.fill_range(range, out)
    }

    fn hints(&self) -> Hints {
        self.view.hints()
    }

    fn memory(&self, first: usize) -> Option<&[u8]> {
        self.view.memory(first)
    }
}
