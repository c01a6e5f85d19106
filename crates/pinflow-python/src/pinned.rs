//! NumPy arrays in page-locked memory.

use pinflow::{Bytes, DType, Layout, Pinned};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::dtype;
use crate::error::OrRaise;
use crate::place::Place;

/// The base of such an array. Dropping it keeps the memory for the next of its size.
#[pyclass(frozen, module = "pinflow._native")]
struct PinnedMemory {
    address: usize,
    bytes: Pinned<u8>,
}

#[pymethods]
impl PinnedMemory {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("data", (self.address, false))?;
        interface.set_item("shape", (self.bytes.len(),))?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("version", 3)?;
        Ok(interface)
    }
}

pub fn empty<'py>(py: Python<'py>, place: &Place, layout: &Layout) -> PyResult<Bound<'py, PyAny>> {
    let dtype = dtype::to_numpy(py, layout.dtype())?;
    let mut bytes = py.detach(|| place.device.pinned_empty(layout.bytes())).or_raise()?;
    place.warn(py)?;
    let memory = PinnedMemory { address: bytes.as_mut_ptr() as usize, bytes };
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
    let py = shape.py();
    let axes = shape.extract::<isize>().map(|len| vec![len]).or_else(|_| shape.extract())?;
    let Ok(axes) = axes.into_iter().map(usize::try_from).collect::<Result<Vec<_>, _>>() else {
        return Err(PyValueError::new_err(format!("the shape {shape} has a negative length")));
    };
    let dtype = dtype::parse_optional(dtype)?.unwrap_or(DType::F64);
    empty(py, Place::of(py, device)?, &Layout::new(dtype, &axes).or_raise()?)
}

/// Limit the memory that pinflow pins in this process: bytes, or such as ``"8GiB"``.
///
/// The default is a quarter of RAM, or of the container's limit. Staging, `pinned_empty` and
/// ``pinned=True`` all count against it.
#[pyfunction]
pub fn set_pinned_budget(size: &Bound<'_, PyAny>) -> PyResult<()> {
    let Bytes(bytes) = size.str()?.to_str()?.parse().or_raise()?;
    size.py().detach(|| pinflow::set_pinned_budget(bytes));
    Ok(())
}
