//! Files: `load`, and paths as sources.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;

use pinflow::DType;
use pinflow_formats::{Contents, Dataset, OpenOptions, Tensors};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString};

use crate::error::OrRaise;
use crate::framework::Framework;
use crate::loan::Lender;
use crate::place::{Place, lock, warn};
use crate::signals::Watch;
use crate::{dtype, report, transfer};

/// The path, if `value` is a string or path-like.
pub fn path(value: &Bound<'_, PyAny>) -> PyResult<Option<PathBuf>> {
    let is_path = value.is_instance_of::<PyString>() || value.hasattr("__fspath__")?;
    is_path.then(|| value.extract()).transpose()
}

/// The paths, if `value` is one or a list of them.
pub fn paths(value: &Bound<'_, PyAny>) -> PyResult<Option<Vec<PathBuf>>> {
    match value.cast::<PyList>() {
        Ok(list) if !list.is_empty() => list.iter().map(|item| path(&item)).collect(),
        _ => Ok(path(value)?.map(|path| vec![path])),
    }
}

pub fn open(py: Python<'_>, paths: &[PathBuf]) -> PyResult<Dataset> {
    let dataset = py.detach(|| interruptible().open_all(paths)).or_raise()?;
    pass_on(py, dataset.notices()).map(|()| dataset)
}

/// Options with which Ctrl-C ends an open on this thread.
fn interruptible() -> OpenOptions {
    let watch = Watch::new();
    OpenOptions::new().cancel_check(move || watch.check())
}

fn pass_on(py: Python<'_>, notices: &[String]) -> PyResult<()> {
    notices.iter().try_for_each(|notice| warn(py, notice))
}

/// Read a file straight to the device. A folder or a list of files is joined into one array.
///
/// It takes .npy, TIFF, MRC and MetaImage. A safetensors file, index, folder or list of shards
/// gives a dict by name, in which ``dtype`` converts only floats: indices, masks, quantised weights
/// and their scales stay.
/// ``dtype``, ``device`` and ``framework`` are otherwise as for `upload`.
#[pyfunction]
#[pyo3(signature = (path, dtype=None, device=None, *, framework=None))]
pub fn load<'py>(
    path: &Bound<'py, PyAny>,
    dtype: Option<&Bound<'py, PyAny>>,
    device: Option<&Bound<'py, PyAny>>,
    framework: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = path.py();
    let paths = paths(path)?.ok_or_else(|| {
        PyTypeError::new_err(format!(
            "load takes a path or a list of paths, not {}",
            path.get_type()
        ))
    })?;
    let (dtype, place) = (dtype::parse_optional(dtype)?, Place::of(py, device)?);
    let framework = Framework::of(framework, place)?;
    let tensors = match py.detach(|| interruptible().open_contents(&paths)).or_raise()? {
        Contents::Tensors(tensors) => tensors,
        Contents::Array(dataset) => {
            pass_on(py, dataset.notices())?;
            let (lender, report) = transfer::send(py, &dataset, place, dtype)?;
            report::keep(py, place, report)?;
            return framework.wrap(py, lender, None);
        }
    };
    let loaded = PyDict::new(py);
    for (name, array) in load_tensors(py, &tensors, place, dtype)? {
        loaded.set_item(name, framework.wrap(py, Lender::new(place, array), None)?)?;
    }
    Ok(loaded.into_any())
}

fn load_tensors(
    py: Python<'_>,
    tensors: &Tensors,
    place: &'static Place,
    floats: Option<DType>,
) -> PyResult<Vec<(String, pinflow::Array)>> {
    let (start, watch, total) = (Instant::now(), Watch::new(), Mutex::new(None));
    pass_on(py, tensors.notices())?;
    tensors.iter().try_for_each(|(_, tensor)| pass_on(py, tensor.notices()))?;
    floats.map_or(Ok(()), |to| dtype::check_conversion(DType::F32, to))?;
    let load = |tensor: &Dataset, dtype| {
        let (array, report) = transfer::load(watch.over(tensor), place, dtype)?;
        let mut total = lock(&total);
        *total = Some(report::sum(total.take(), report));
        Ok(array)
    };
    let arrays = py.detach(|| tensors.load_with(floats, load)).or_raise()?;
    if let Ok(Some(mut total)) = total.into_inner() {
        total.elapsed = start.elapsed();
        report::keep(py, place, total)?;
    }
    Ok(arrays)
}
