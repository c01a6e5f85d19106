//! NumPy arrays in page-locked memory, and the budgets.

use pinflow::{Bytes, DType, Layout, Pinned};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::OrRaise;
use crate::place::Place;
use crate::shutdown::ActiveCall;
use crate::{deferred, dtype};

/// The `base` object of a NumPy array in pinned memory.
#[pyclass(frozen, module = "pinflow._native")]
struct PinnedMemory {
    place: &'static Place,
    address: usize,
    len: usize,
    /// Absent only while it is dropped.
    bytes: Option<Pinned<u8>>,
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // Another library's copy of pinned memory may outlast the call that queued it.
        if self.place.gpu().is_some() && self.place.device.check().is_ok() {
            let _memory = Box::new(self.bytes.take());
            deferred::hold(deferred::Block { bytes: self.len, queues: Vec::new(), _memory });
        }
    }
}

#[pymethods]
impl PinnedMemory {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        bytes_interface(py, self.address, self.len)
    }
}

/// The `__array_interface__` of a range of writable bytes.
pub fn bytes_interface(py: Python<'_>, address: usize, len: usize) -> PyResult<Bound<'_, PyDict>> {
    let interface = PyDict::new(py);
    interface.set_item("data", (address, false))?;
    interface.set_item("shape", (len,))?;
    interface.set_item("typestr", "|u1")?;
    interface.set_item("version", 3)?;
    Ok(interface)
}

pub fn pinned<'py>(
    py: Python<'py>,
    place: &'static Place,
    layout: &Layout,
) -> PyResult<Bound<'py, PyAny>> {
    let dtype = dtype::to_numpy(py, layout.dtype())?;
    let len = layout.bytes();
    let allocate = || py.detach(|| place.device.pinned_empty::<u8>(len)).or_raise();
    let mut bytes = deferred::with_room(py, place, allocate)?;
    place.warn(py)?;
    let address = bytes.as_mut_ptr() as usize;
    let memory = PinnedMemory { place, address, len, bytes: Some(bytes) };
    let numpy = py.import("numpy")?;
    numpy
        .call_method1("ndarray", (layout.shape(), dtype, numpy.call_method1("asarray", (memory,))?))
}

/// A NumPy array in page-locked memory, which crosses the link with no work by the CPU.
///
/// As with ``numpy.empty``, its contents are unspecified. Past the budget of `set_pinned_budget`,
/// it raises `MemoryError`.
#[pyfunction]
#[pyo3(signature = (shape, dtype=None, device=None))]
pub fn pinned_empty<'py>(
    shape: &Bound<'py, PyAny>,
    dtype: Option<&Bound<'py, PyAny>>,
    device: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let _call = ActiveCall::begin()?;
    let py = shape.py();
    let axes = shape.extract::<isize>().map(|len| vec![len]).or_else(|_| shape.extract())?;
    let Ok(axes) = axes.into_iter().map(usize::try_from).collect::<Result<Vec<_>, _>>() else {
        return Err(PyValueError::new_err(format!("the shape {shape} has a negative length")));
    };
    let dtype = dtype::parse_optional(dtype)?.unwrap_or(DType::F64);
    pinned(py, Place::of(py, device, None)?, &Layout::new(dtype, &axes).or_raise()?)
}

/// Limit the memory that pinflow pins in this process: bytes, or such as ``"8GiB"``.
///
/// The default is a quarter of RAM, or of the container's limit. Staging, `pinned_empty` and
/// ``pinned=True`` all count against it.
#[pyfunction]
pub fn set_pinned_budget(size: &Bound<'_, PyAny>) -> PyResult<()> {
    let bytes = count_bytes(size)?;
    size.py().detach(|| pinflow::set_pinned_budget(bytes));
    Ok(())
}

/// Limit the memory that pinflow itself holds on a device: bytes, or such as ``"8GiB"``.
///
/// The default is all of it. It covers `pinflow.Array`, caches, and the batches and chunks that are
/// in transit. Arrays that a ``framework`` has allocated count against that framework's limit.
#[pyfunction]
#[pyo3(signature = (size, device=None))]
pub fn set_device_budget(
    size: &Bound<'_, PyAny>,
    device: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let py = size.py();
    let bytes = count_bytes(size)?;
    let device = &Place::of(py, device, None)?.device;
    device.set_memory_budget(bytes);
    if device.usage().used > bytes {
        py.detach(|| device.trim());
    }
    Ok(())
}

/// Reads a size: bytes, or such as ``"8GiB"``.
#[pyfunction]
pub fn count_bytes(size: &Bound<'_, PyAny>) -> PyResult<usize> {
    size.str()?.to_str()?.parse().or_raise().map(|Bytes(bytes)| bytes)
}

/// Free the device memory and pinned memory that pinflow keeps for reuse.
///
/// On CUDA it waits until the GPU is idle.
#[pyfunction]
pub fn trim(py: Python<'_>) -> PyResult<()> {
    let places = Place::all();
    places.iter().try_for_each(|place| place.device.check()).or_raise()?;
    deferred::release_all(py)?;
    py.detach(|| places.iter().for_each(|place| place.device.trim()));
    Ok(())
}
