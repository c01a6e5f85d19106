//! `download`.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::import::{host_output, import_dense, not_an_array, note_write};
use crate::place::Place;
use crate::shutdown::Call;
use crate::{dtype, memory, ndarray, report};

type Object<'py> = Bound<'py, PyAny>;

/// Copy an array from a device, and give it as a NumPy array.
///
/// ``x`` is ours, PyTorch's, CuPy's, JAX's, or any other with DLPack or the CUDA array interface.
/// The call waits for the work that is queued on it in its library's current stream, or in
/// ``stream``.
///
/// ``out`` is a NumPy array or CPU tensor of the same shape, with any strides and type, to write
/// into and return. With ``pinned``, the result lies in page-locked memory that is reused once it
/// is dropped, which is the quickest way to a new array. ``dtype`` converts on the way.
#[pyfunction]
#[pyo3(signature = (x, out=None, pinned=false, *, dtype=None, stream=None))]
pub fn download<'py>(
    x: &Object<'py>,
    out: Option<&Object<'py>>,
    pinned: bool,
    dtype: Option<&Object<'py>>,
    stream: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let _call = Call::begin()?;
    let py = x.py();
    let dtype = dtype::parse_optional(dtype)?;
    let from = import_dense(x, stream)?.ok_or_else(|| not_an_array("x", x))?;
    let place = from.place(py)?;
    let layout = from.layout.with_dtype(dtype.unwrap_or(from.layout.dtype())).or_raise()?;
    let (result, to) = match out {
        Some(_) if pinned => return Err(PyValueError::new_err("give out= or pinned=, not both")),
        Some(out) => (out.clone(), host_output(out)?.ok_or_else(|| not_an_array("out", out))?),
        None if pinned => {
            let values = memory::pinned(py, place, &layout)?;
            let memory = ndarray::import(&values)?;
            (values, memory)
        }
        None => ndarray::empty(py, &layout)?,
    };
    to.check_takes(&from.layout, dtype)?;
    if let Some(out) = out {
        to.check_apart(&from)?;
        to.wait_if_pinned(py, place, None)?;
        note_write(out)?;
    }

    let report = if from.is_dense() {
        ndarray::fetch(py, &*from.borrow(py)?, &to)?
    } else {
        let source = ndarray::on_host(py, from)?.into_source()?;
        let host = Place::host(py)?;
        ndarray::fetch(py, &py.detach(|| host.device.load(&source)).or_raise()?, &to)?
    };
    report::keep(py, place, report).map(|()| result)
}
