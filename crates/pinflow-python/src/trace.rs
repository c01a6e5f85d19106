//! A device's recording. `pinflow.trace` adds the file and the ``with`` block.

use std::sync::Mutex;

use pinflow::Trace;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::place::Place;
use crate::sync::lock;

/// Records a device's work from when it is made.
#[pyclass(frozen, module = "pinflow._native")]
pub struct Recording {
    place: &'static Place,
    trace: Mutex<Option<Trace>>,
}

#[pymethods]
impl Recording {
    #[new]
    fn new(py: Python<'_>, device: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let place = Place::of(py, device, None)?;
        let trace = py.detach(|| place.device.trace()).or_raise()?;
        Ok(Self { place, trace: Mutex::new(Some(trace)) })
    }

    /// Ends the recording and gives it as JSON. Later calls give nothing.
    fn finish(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let (trace, mut json) = (lock(&self.trace).take(), Vec::new());
        py.detach(|| trace.map_or(Ok(()), |trace| trace.write(&mut json))).or_raise()?;
        self.place.warn(py).map(|()| json)
    }
}
