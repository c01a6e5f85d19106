//! A device's recording and its file. `pinflow.trace` adds the ``with`` block.

use std::path::PathBuf;
use std::sync::Mutex;

use pinflow::Trace;
use pinflow_formats::CreateOptions;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::place::Place;
use crate::sync::lock;

/// Records a device's work from when it is made.
#[pyclass(frozen, module = "pinflow._native")]
pub struct Recording {
    place: &'static Place,
    /// Absolute, since the block may change the working directory.
    path: PathBuf,
    trace: Mutex<Option<Trace>>,
}

#[pymethods]
impl Recording {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, device: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let place = Place::of(py, device, None)?;
        let path = std::path::absolute(path)?;
        let start = || CreateOptions::new().check(&path).and_then(|()| place.device.trace());
        let trace = py.detach(start).or_raise()?;
        Ok(Self { place, path, trace: Mutex::new(Some(trace)) })
    }

    /// Ends the recording and writes the file. Later calls do nothing.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let Some(trace) = lock(&self.trace).take() else { return Ok(()) };
        let write = || {
            let mut json = Vec::new();
            trace.write(&mut json)?;
            CreateOptions::new().write(&self.path, &json)
        };
        py.detach(write).or_raise()?;
        self.place.warn(py)
    }
}
