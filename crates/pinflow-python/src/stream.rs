//! Other libraries' CUDA streams, and one queue of our own for each thread.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use pinflow::{Api, Queue};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::error::OrRaise;
use crate::framework::loaded_module;
use crate::place::{Place, lock};

pub const LEGACY: usize = 1;
const PER_THREAD: usize = 2;
/// Any other handle is an address, and none lies this low.
const LOWEST_ADDRESS: usize = 4096;

/// The objects that own borrowed streams. Deleters run without the GIL, so they must never drop
/// the last reference. This list does, later.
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
        OWN.with_borrow_mut(|own| {
            if let Some(known) = own.iter().find(|own| *own.queue.device() == place.device) {
                return Ok(known.clone());
            }
            let queue = place.device.queue()?;
            let handle = queue.submit((), |stream, ()| Ok(stream.native() as usize))?;
            Ok(own.push_mut(Self { queue, handle, thread: None, _owner: None }).clone())
        })
    }

    /// A stream that is never destroyed, or whose lifetime is its user's promise.
    pub fn lasting(place: &Place, handle: usize) -> PyResult<Self> {
        if place.api() != Api::Cuda {
            let message = format!("a stream needs a CUDA device, and {} is none", place.name());
            return Err(PyValueError::new_err(message));
        }
        if (PER_THREAD + 1..LOWEST_ADDRESS).contains(&handle) {
            return Err(PyValueError::new_err(format!("{handle} is not a CUDA stream's handle")));
        }
        let handle = handle.max(LEGACY);
        // SAFETY: DLPack and the array interface make the caller vouch for the handle.
        let queue = unsafe { place.device.borrow_queue(handle as _) }.or_raise()?;
        let thread = (handle == PER_THREAD).then(|| thread::current().id());
        Ok(Self { queue, handle, thread, _owner: None })
    }

    /// A stream that came as a bare number. CuPy destroys a stream with its object, which may be
    /// before the arrays that were made on it, so that object is looked for and kept.
    pub fn numbered(py: Python<'_>, place: &Place, handle: usize) -> PyResult<Self> {
        let stream = Self::lasting(place, handle)?;
        if let Some(cupy) = loaded_module(intern!(py, "cupy")).filter(|_| handle > PER_THREAD) {
            let index = place.device.info().index;
            let current = cupy.getattr("cuda")?.call_method1("get_current_stream", (index,))?;
            if current.getattr("ptr")?.eq(handle)? {
                return Ok(stream.owned_by(&current));
            }
        }
        Ok(stream)
    }

    /// Reads a `stream=` argument: a handle, or a stream of PyTorch's, CuPy's or cuda.core's.
    pub fn of(place: &Place, value: &Bound<'_, PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<PyInt>() {
            return Self::numbered(value.py(), place, handle(value)?);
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
        Ok(Self::lasting(place, handle(&number)?)?.owned_by(value))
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

    pub fn is(&self, other: &Self) -> bool {
        (self.handle, self.thread) == (other.handle, other.thread)
    }

    /// Whether the handle means the same stream on this thread.
    pub fn is_reachable(&self) -> bool {
        self.thread.is_none_or(|thread| thread == thread::current().id())
    }
}

fn handle(number: &Bound<'_, PyAny>) -> PyResult<usize> {
    number.extract().map_err(|_| PyValueError::new_err(format!("{number} is not a CUDA stream")))
}
