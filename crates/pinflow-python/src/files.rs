//! Files: `load`, and paths as sources.

use std::path::{Path, PathBuf};

use pinflow_formats::{Dataset, Format, Tensors};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::error::OrRaise;
use crate::framework::Framework;
use crate::place::{Place, warn};
use crate::{dtype, report, transfer};

/// The path, if `value` is a string or path-like.
pub fn path(value: &Bound<'_, PyAny>) -> PyResult<Option<PathBuf>> {
    let is_path = value.is_instance_of::<PyString>() || value.hasattr("__fspath__")?;
    is_path.then(|| value.extract()).transpose()
}

pub fn open(py: Python<'_>, path: &Path) -> PyResult<Dataset> {
    let dataset = py.detach(|| pinflow_formats::open(path)).or_raise()?;
    pass_on_notices(py, &dataset).map(|()| dataset)
}

fn pass_on_notices(py: Python<'_>, dataset: &Dataset) -> PyResult<()> {
    dataset.notices().iter().try_for_each(|notice| warn(py, notice))
}

/// Read a file, or a folder of them, straight to the device.
///
/// It takes .npy, TIFF, MRC and MetaImage. A safetensors file, index or folder gives a dict by
/// name, in which ``dtype`` converts only the tensors of its own kind: floats, or integers.
/// ``dtype``, ``device`` and ``framework`` are otherwise as for `upload`.
#[pyfunction]
#[pyo3(signature = (path, dtype=None, device=None, *, framework=None))]
pub fn load<'py>(
    py: Python<'py>,
    path: PathBuf,
    dtype: Option<&Bound<'py, PyAny>>,
    device: Option<&Bound<'py, PyAny>>,
    framework: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (dtype, place) = (dtype::parse_optional(dtype)?, Place::of(py, device)?);
    let framework = Framework::of(framework, place)?;
    if py.detach(|| pinflow_formats::detect(&path)).or_raise()? != Format::Safetensors {
        let (lender, report) = transfer::send(py, &open(py, &path)?, place, dtype)?;
        report::keep(py, place, report)?;
        return framework.wrap(py, lender, None);
    }
    let tensors = py.detach(|| Tensors::open(&path)).or_raise()?;
    let (loaded, mut total) = (PyDict::new(py), None);
    for (name, tensor) in tensors.iter() {
        pass_on_notices(py, tensor)?;
        // A model's indices and masks would not survive becoming half-precision floats.
        let dtype = dtype.filter(|&to| dtype::is_same_kind(tensor.layout().dtype(), to));
        let (lender, report) = transfer::send(py, tensor, place, dtype)?;
        total = Some(report::sum(total, report));
        loaded.set_item(name, framework.wrap(py, lender, None)?)?;
        py.check_signals()?;
    }
    total.map_or(Ok(()), |total| report::keep(py, place, total))?;
    Ok(loaded.into_any())
}
