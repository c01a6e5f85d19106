//! The arrays that `pinflow.pack` gives.

use std::sync::Arc;

use pinflow::Source;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::OrRaise;
use crate::import::in_memory;
use crate::shutdown::ActiveCall;
use crate::{array, dtype, ndarray};

/// One worker's part of an array that is restored.
const PIECE: usize = 1 << 20;
const PAGE: usize = 4 << 10;

/// An array that `pack` has made: a source for `upload`, `Feed` and `map`, which cannot change.
#[pyclass(frozen, module = "pinflow")]
pub struct Packed(pub Arc<pinflow::Packed>);

#[pymethods]
impl Packed {
    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.layout().shape())
    }

    /// The type of the elements, as for an `Array`.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        dtype::to_python(py, self.0.layout().dtype())
    }

    /// The bytes that it takes as packed.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.bytes()
    }

    /// Whether it is page-locked. Past the budget of `set_pinned_budget` it is not, and is staged.
    #[getter]
    fn is_pinned(&self) -> bool {
        self.0.is_pinned()
    }

    /// Writes its bytes into a dense array. Pages that hold them already are not written, so those
    /// of a mapped file stay the file's.
    fn _restore(&self, out: &Bound<'_, PyAny>) -> PyResult<()> {
        let _call = ActiveCall::begin()?;
        let memory = in_memory(out)?.array;
        let layout = self.0.layout();
        memory.check_writable()?;
        if !memory.is_dense() || memory.layout.bytes() != layout.bytes() {
            return Err(PyValueError::new_err(format!("{layout} does not fit {}", memory.layout)));
        }
        // SAFETY: `memory` keeps these bytes, and says that they may be written.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(memory.address as *mut u8, layout.bytes()) };
        let restore = |(index, piece): (usize, &mut [u8])| {
            let mut values = vec![0; piece.len()];
            let first = index * PIECE / layout.dtype().size();
            pinflow::read_bytes_into(&self.0, first, &mut values, layout.dtype())?;
            let pages = piece.chunks_mut(PAGE).zip(values.chunks(PAGE));
            pages.filter(|(old, new)| old != new).for_each(|(old, new)| old.copy_from_slice(new));
            Ok(())
        };
        out.py()
            .detach(|| pinflow::parallel_for(bytes.chunks_mut(PIECE).enumerate(), restore))
            .or_raise()
    }

    fn __len__(&self) -> PyResult<usize> {
        array::first_axis(&self.0.layout())
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(false) {
            return Err(PyValueError::new_err("a packed array has to be copied to be read"));
        }
        let (values, _) = ndarray::empty(py, &self.0.layout())?;
        self._restore(&values)?;
        py.import("numpy")?.call_method1("asarray", (values, dtype))
    }

    fn __repr__(&self) -> String {
        format!("<pinflow.Packed: {} in {}>", self.0.layout(), pinflow::Bytes(self.0.bytes()))
    }
}
