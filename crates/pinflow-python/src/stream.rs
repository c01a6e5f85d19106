//! Other libraries' CUDA streams, and pinflow's own queue for each thread.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use pinflow::{Api, Queue};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::error::OrRaise;
use crate::framework::{self, Framework};
use crate::place::Place;
use crate::signals;
use crate::sync::lock;

pub const LEGACY: usize = 1;
const PER_THREAD: usize = 2;
/// Any other handle is an address, and none lies this low.
const LOWEST_ADDRESS: usize = 4096;

/// The objects that own borrowed streams. Deleters run without the GIL, so they must never drop
/// the last reference. This list holds one, and drops it when the next owner is added.
static OWNERS: Mutex<Vec<Arc<Py<PyAny>>>> = Mutex::new(Vec::new());

#[derive(Clone)]
pub struct Stream {
    pub queue: Queue,
    pub handle: usize,
    /// For CUDA's per-thread stream, the thread whose stream is meant.
    thread: Option<ThreadId>,
    _owner: Option<Arc<Py<PyAny>>>,
}

impl Stream {
    /// This thread's own queue.
    pub fn own(place: &'static Place) -> pinflow::Result<Self> {
        thread_local!(static OWN: RefCell<Vec<Stream>> = const { RefCell::new(Vec::new()) });
        OWN.with_borrow_mut(|own| cached(own, place, || Self::new(place)))
    }

    /// A permanent stream that never gets work. Memory that a framework allocates in it can be
    /// written at once.
    pub fn for_allocating(place: &'static Place) -> pinflow::Result<Self> {
        static STREAMS: Mutex<Vec<Stream>> = Mutex::new(Vec::new());
        cached(&mut lock(&STREAMS), place, || Self::new(place))
    }

    fn new(place: &Place) -> pinflow::Result<Self> {
        let queue = place.device.queue()?;
        let handle = queue.submit((), |stream, ()| Ok(stream.native() as usize))?;
        Ok(Self { queue, handle, thread: None, _owner: None })
    }

    /// Borrows a stream without keeping it alive. It is permanent, or the user keeps it alive.
    pub fn borrowed(place: &Place, handle: usize) -> PyResult<Self> {
        if place.api() != Api::Cuda {
            let message = format!("a stream needs a CUDA device, and {} is none", place.name());
            return Err(PyValueError::new_err(message));
        }
        if (PER_THREAD + 1..LOWEST_ADDRESS).contains(&handle) {
            return Err(PyValueError::new_err(format!("{handle} is not a CUDA stream's handle")));
        }
        let handle = handle.max(LEGACY);
        // SAFETY: DLPack and the array interface require the caller to pass a live handle.
        let queue = unsafe { place.device.borrow_queue(handle as _) }.or_raise()?;
        let thread = (handle == PER_THREAD).then(|| thread::current().id());
        Ok(Self { queue, handle, thread, _owner: None })
    }

    /// The stream in which `framework` now works on a CUDA device, if it shows its streams.
    pub fn current(py: Python<'_>, place: &Place, framework: &Framework) -> PyResult<Option<Self>> {
        let Some(gpu) = place.gpu() else { return Ok(None) };
        match framework.current_stream(py, gpu)? {
            Some(0 | LEGACY) => Self::legacy(place).map(Some),
            other => other.map(|handle| Self::borrowed(place, handle)).transpose(),
        }
    }

    /// The current stream of each framework that uses CUDA.
    pub fn all_current(py: Python<'_>, place: &Place) -> PyResult<Vec<Self>> {
        let current = framework::all(py)?.call_method1("current_streams", (place.gpu(),))?;
        let handles: Vec<usize> = current.extract()?;
        handles.into_iter().map(|handle| Self::borrowed(place, handle)).collect()
    }

    /// CUDA's default stream. It is cached, because every small upload needs it.
    fn legacy(place: &Place) -> PyResult<Self> {
        static STREAMS: Mutex<Vec<Stream>> = Mutex::new(Vec::new());
        cached(&mut lock(&STREAMS), place, || Self::borrowed(place, LEGACY))
    }

    /// A stream that came as a bare number. A framework may destroy a stream with its object,
    /// before the arrays that were made on it, so that object is looked for and kept.
    pub fn from_handle(py: Python<'_>, place: &Place, handle: usize) -> PyResult<Self> {
        let stream = Self::borrowed(place, handle)?;
        if handle <= PER_THREAD {
            return Ok(stream);
        }
        let owner = framework::all(py)?.call_method1("stream_owner", (handle, place.gpu()))?;
        Ok(if owner.is_none() { stream } else { stream.owned_by(&owner) })
    }

    /// Reads a `stream=` argument: a handle, or a stream of PyTorch's, CuPy's or cuda.core's.
    pub fn of(place: &Place, value: &Bound<'_, PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<PyInt>() {
            return Self::from_handle(value.py(), place, handle(value)?);
        }
        let number = if let Some(protocol) = value.getattr_opt("__cuda_stream__")? {
            protocol.call0()?.get_item(1)?
        } else if let Some(number) = value.getattr_opt("cuda_stream")? {
            number
        } else if let Some(number) = value.getattr_opt("ptr")? {
            number
        } else {
            let message = format!("stream should be a CUDA stream or its handle, not {value:?}");
            return Err(PyTypeError::new_err(message));
        };
        Ok(Self::borrowed(place, handle(&number)?)?.owned_by(value))
    }

    fn owned_by(self, owner: &Bound<'_, PyAny>) -> Self {
        let owner = Arc::new(owner.clone().unbind());
        let mut owners = lock(&OWNERS);
        let unused: Vec<_> = owners.extract_if(.., |old| Arc::strong_count(old) == 1).collect();
        owners.push(owner.clone());
        // Their destructors are Python code, which may come back here.
        drop(owners);
        drop(unused);
        Self { _owner: Some(owner), ..self }
    }

    pub fn is_idle(&self) -> PyResult<bool> {
        self.queue.is_idle().or_raise()
    }

    /// Returns once the work that is in it now is done.
    pub fn wait(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_idle()? {
            return Ok(());
        }
        let done = self.queue.record().or_raise()?;
        signals::wait(py, |limit| done.wait_timeout(limit))
    }

    pub fn is(&self, other: &Self) -> bool {
        (self.handle, self.thread) == (other.handle, other.thread)
    }

    /// Whether the handle means the same stream on this thread.
    pub fn is_reachable(&self) -> bool {
        self.thread.is_none_or(|thread| thread == thread::current().id())
    }
}

/// Whether any known stream of a framework is capturing a graph. CUDA cannot list all streams.
pub fn is_any_capturing(py: Python<'_>, place: &Place) -> PyResult<bool> {
    let known = framework::all(py)?.call_method1("streams_that_may_capture", (place.gpu(),))?;
    let known: Vec<usize> = known.extract()?;
    Ok(known.into_iter().any(|handle| Stream::borrowed(place, handle).is_err()))
}

/// Finds the stream of `place` in `streams`, or adds the one that `make` gives.
fn cached<E>(
    streams: &mut Vec<Stream>,
    place: &Place,
    make: impl FnOnce() -> Result<Stream, E>,
) -> Result<Stream, E> {
    match streams.iter().find(|stream| *stream.queue.device() == place.device) {
        Some(known) => Ok(known.clone()),
        None => Ok(streams.push_mut(make()?).clone()),
    }
}

fn handle(number: &Bound<'_, PyAny>) -> PyResult<usize> {
    number.extract().map_err(|_| PyValueError::new_err(format!("{number} is not a CUDA stream")))
}
