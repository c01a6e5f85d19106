//! Page-locking the weights that `pinflow.offload` has taken over.

use pinflow::Registered;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::OrRaise;
use crate::foreign::Owner;
use crate::import::in_memory;
use crate::place::Place;
use crate::shutdown::ActiveCall;
use crate::{deferred, memory, stream};

/// The base of the array that [`registered`] gives. Transfers hold that array, so none is under way
/// when this is dropped.
#[pyclass(frozen, module = "pinflow._native")]
struct RegisteredMemory {
    place: &'static Place,
    address: usize,
    len: usize,
    /// Absent only while it is dropped. The registration goes first.
    memory: Option<(Registered, Owner)>,
}

impl Drop for RegisteredMemory {
    fn drop(&mut self) {
        let Some((registration, owner)) = self.memory.take() else { return };
        // Unregistering waits for the GPU, which would spoil a graph capture.
        Python::try_attach(|py| {
            if matches!(stream::is_any_capturing(py, self.place), Ok(true)) {
                let _memory = Box::new((registration, owner));
                deferred::hold(deferred::Block { bytes: self.len, queues: Vec::new(), _memory });
            } else {
                py.detach(|| drop(registration));
                drop(owner);
            }
        });
    }
}

#[pymethods]
impl RegisteredMemory {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        memory::bytes_interface(py, self.address, self.len)
    }
}

/// The bytes of a writable array, as an array that is page-locked for as long as it lives. Past the
/// pinned budget they stay as they are.
#[pyfunction]
pub fn registered<'py>(array: &Bound<'py, PyAny>, gpu: usize) -> PyResult<Bound<'py, PyAny>> {
    let _call = ActiveCall::begin()?;
    let py = array.py();
    let place = Place::cuda(py, gpu)?;
    let array = in_memory(array)?.array;
    array.check_writable()?;
    let address = array.span().start;
    let len = array.span().len();
    // SAFETY: the owner keeps the memory until the registration has been dropped.
    let register = || unsafe { place.device.register_raw(address as _, len) };
    let registration = py.detach(|| place.device.beside_captures(register)).or_raise()?;
    let memory = Some((registration, array.owner));
    py.import("numpy")?.call_method1("asarray", (RegisteredMemory { place, address, len, memory },))
}
