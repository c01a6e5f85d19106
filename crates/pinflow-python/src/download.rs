//! `download`.

use pinflow::{DType, Layout};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::Object;
use crate::conversion::Conversion;
use crate::error::OrRaise;
use crate::foreign::Foreign;
use crate::framework::Framework;
use crate::import::{host_output, import, import_dense, not_an_array, note_write};
use crate::place::Place;
use crate::shutdown::ActiveCall;
use crate::{dtype, memory, ndarray, report};

/// Copy an array from a device, and give it as a NumPy array.
///
/// ``x`` is an array of pinflow, PyTorch, CuPy or JAX, or has DLPack or the CUDA array interface.
/// The call waits for the work that is queued on it in its library's current stream, or in
/// ``stream``.
///
/// ``out`` is a NumPy array or CPU tensor of the same shape, with any strides and type, to write
/// into and return. With ``pinned``, the result lies in page-locked memory that is reused once it
/// is dropped, which is the quickest way to a new array. ``dtype`` converts on the way.
/// ``framework="torch"`` gives a CPU tensor, also of a type that NumPy lacks.
#[pyfunction]
#[pyo3(signature = (x, out=None, pinned=false, *, dtype=None, stream=None, framework=None))]
pub fn download<'py>(
    x: &Object<'py>,
    out: Option<&Object<'py>>,
    pinned: bool,
    dtype: Option<&Object<'py>>,
    stream: Option<&Object<'py>>,
    framework: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let _call = ActiveCall::begin()?;
    Request::of(x, out, pinned, dtype, stream, framework)?.run(x.py())
}

/// A download whose arguments have been checked.
pub struct Request {
    pub from: Foreign,
    pub to: Foreign,
    /// The object that is returned. It owns the memory of `to`.
    pub result: Py<PyAny>,
    conversion: Conversion,
    is_given: bool,
}

impl Request {
    pub fn of<'py>(
        x: &Object<'py>,
        out: Option<&Object<'py>>,
        pinned: bool,
        dtype: Option<&Object<'py>>,
        stream: Option<&Object<'py>>,
        framework: Option<&Object<'py>>,
    ) -> PyResult<Self> {
        let py = x.py();
        let dtype = dtype::parse_optional(dtype)?;
        let from = import_dense(x, stream)?.ok_or_else(|| not_an_array("x", x))?;
        let (result, to) = match out {
            Some(_) if pinned || framework.is_some() => {
                let other = if pinned { "pinned" } else { "framework" };
                return Err(PyValueError::new_err(format!("give out= or {other}=, not both")));
            }
            Some(out) => (out.clone(), host_output(out)?.ok_or_else(|| not_an_array("out", out))?),
            None => {
                let layout = from.layout.with_dtype(dtype.unwrap_or(from.layout.dtype()));
                let pinned_for = pinned.then(|| from.place(py)).transpose()?;
                let framework = framework.map(Framework::named).transpose()?;
                new_on_host(py, &layout.or_raise()?, pinned_for, framework)?
            }
        };
        to.check_takes(&from.layout, dtype)?;
        if let Some(out) = out {
            to.check_apart(&from)?;
            note_write(out)?;
        }
        let conversion = Conversion::for_given(&result, from.layout.dtype(), to.layout.dtype())?;
        Ok(Self { from, to, result: result.unbind(), conversion, is_given: out.is_some() })
    }

    /// Whether the engine can download the array as it lies. Any other is first copied to the host.
    pub fn is_direct(&self) -> bool {
        self.from.is_dense() && !self.conversion.has_rule()
    }

    pub fn run(self, py: Python<'_>) -> PyResult<Object<'_>> {
        let is_direct = self.is_direct();
        let Self { from, to, result, conversion, is_given } = self;
        let place = from.place(py)?;
        if is_given {
            to.wait_if_pinned(py, place, None)?;
        }
        let report = if is_direct {
            ndarray::download(py, &*from.borrow(py)?, &to)?
        } else {
            let source = conversion.apply(ndarray::on_host(py, from)?.into_source()?);
            let host = Place::host(py)?;
            ndarray::download(py, &py.detach(|| host.device.load(&source)).or_raise()?, &to)?
        };
        report::keep(py, place, report).map(|()| result.into_bound(py))
    }
}

fn new_on_host<'py>(
    py: Python<'py>,
    layout: &Layout,
    pinned_for: Option<&'static Place>,
    framework: Option<&'static Framework>,
) -> PyResult<(Object<'py>, Foreign)> {
    let pinned = |place, layout| memory::pinned(py, place, layout);
    let Some(framework) = framework.filter(|framework| framework.name != "numpy") else {
        let Some(place) = pinned_for else { return ndarray::empty(py, layout) };
        let values = pinned(place, layout)?;
        return ndarray::import(&values).map(|memory| (values, memory));
    };
    let bytes = Layout::new(DType::U8, &[layout.bytes()]).or_raise()?;
    let bytes = pinned_for.map(|place| pinned(place, &bytes)).transpose()?;
    let arguments = (layout.shape(), layout.dtype().name(), bytes);
    let values = framework.call(intern!(py, "on_host"), arguments)?;
    let memory = import(&values, None)?.ok_or_else(|| not_an_array("the result", &values))?;
    if pinned_for.is_none() {
        // SAFETY: the array is new and dense, and nobody else has it yet.
        unsafe { ndarray::fault_in(py, &memory) };
    }
    Ok((values, memory))
}
