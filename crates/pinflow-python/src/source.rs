//! `Source`: one source of a feed or a map, opened before any device is.

use std::path::PathBuf;

use pinflow::DType;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::Object;
use crate::chunking::Planes;
use crate::conversion::Conversion;
use crate::dtype;
use crate::error::OrRaise;
use crate::foreign::Foreign;
use crate::import::import;
use crate::input::Input;
use crate::recipient::Recipient;
use crate::shutdown::ActiveCall;

/// Data on the host, and the type to convert it to. It must outlive the jobs that read it.
#[pyclass(frozen, module = "pinflow._native")]
pub struct Source {
    pub input: Input,
    asked: Option<DType>,
    /// The only strong reference that pinflow has to an object which is read by slicing.
    #[pyo3(get)]
    store: Option<Py<PyAny>>,
}

impl Source {
    pub fn conversion(&self, py: Python<'_>, recipient: &Recipient) -> PyResult<Conversion> {
        recipient.conversion(py, self.input.layout().dtype(), self.asked)
    }
}

#[pymethods]
impl Source {
    #[new]
    fn new(value: &Object<'_>, dtype: Option<&Object<'_>>) -> PyResult<Self> {
        let _call = ActiveCall::begin()?;
        let mut input = Input::of(value)?;
        let layout = input.layout();
        if layout.shape().is_empty() {
            return Err(PyValueError::new_err("a source needs a first axis, but is a scalar"));
        }
        let asked = dtype::parse_optional(dtype)?;
        dtype::check_conversion(layout.dtype(), asked.unwrap_or(layout.dtype()))?;
        let store = match &mut input {
            Input::Sliced(sliced) => Some(sliced.release_store(value.py())?),
            _ => None,
        };
        Ok(Self { input, asked, store })
    }

    #[getter]
    pub fn records(&self) -> usize {
        self.input.layout().records()
    }

    #[getter]
    fn stored_type(&self) -> &'static str {
        self.input.layout().dtype().name()
    }

    #[getter]
    fn asked_type(&self) -> Option<&'static str> {
        self.asked.map(DType::name)
    }

    /// The files that the engine reads it from. Of a Zarr array, only the metadata is listed.
    #[getter]
    fn files(&self) -> &[PathBuf] {
        match &self.input {
            Input::File(dataset) => dataset.files(),
            _ => &[],
        }
    }

    /// Whether it reads the file at ``path``.
    fn reads(&self, path: PathBuf) -> bool {
        matches!(&self.input, Input::File(dataset) if dataset.reads(&path))
    }

    /// Fails if writing ``output`` in step with reading this would overwrite records too early.
    /// If both map the same file, ``shift`` translates the output's addresses to this source's.
    fn check_output(&self, output: &Object<'_>, shift: isize, axis: isize) -> PyResult<()> {
        let (Input::Memory(input), Some(output)) = (&self.input, import(output, None)?) else {
            return Ok(());
        };
        let address = output.address.wrapping_add_signed(shift);
        check_in_step(&input.array, &Foreign { address, ..output }, axis)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.store)
    }
}

/// A record is read before its result is written, so an output may be its input, but no shifted
/// or transposed view of it.
fn check_in_step(input: &Foreign, output: &Foreign, axis: isize) -> PyResult<()> {
    if !input.overlaps(output) {
        return Ok(());
    }
    let planes = Planes::new(input.layout.clone(), axis).or_raise()?;
    let pitch = input.strides[planes.axis];
    let output_pitch = output.strides[Planes::new(output.layout.clone(), axis).or_raise()?.axis];
    let same = (input.address, &input.strides) == (output.address, &output.strides);
    let ours = input.span();
    let theirs = output.span();
    let together = ours.end.max(theirs.end) - ours.start.min(theirs.start);
    let in_rows = together <= planes.count().saturating_mul(pitch.unsigned_abs());
    if same || (output_pitch == pitch && in_rows) {
        return Ok(());
    }
    Err(PyValueError::new_err("an output overlaps other records of an input. Copy one of them"))
}
