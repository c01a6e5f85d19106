//! Arrays in files, of which only the headers have been read. `pinflow.open` wraps them.

use std::path::PathBuf;
use std::sync::Arc;

use pinflow::{ErrorKind, Source};
use pinflow_formats::{Contents, Index};
use pyo3::exceptions::{PyKeyError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PySlice, PyTuple};

use crate::Object;
use crate::dtype;
use crate::error::{OrRaise, warn};
use crate::shutdown::ActiveCall;
use crate::signals::SignalCheck;

/// Options that let Ctrl-C cancel the opening of a file on this thread.
pub fn interruptible() -> pinflow_formats::OpenOptions {
    let signal_check = SignalCheck::new();
    pinflow_formats::OpenOptions::new().cancel_check(move || signal_check.check())
}

/// Turns a file's notices, such as those about parts that are not read, into warnings.
pub fn warn_of(py: Python<'_>, notices: &[String]) -> PyResult<()> {
    notices.iter().try_for_each(|notice| warn(py, notice))
}

#[pyclass(frozen, module = "pinflow._native")]
pub struct Dataset(pub Arc<pinflow_formats::Dataset>);

#[pymethods]
impl Dataset {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.layout().shape())
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> Object<'py> {
        dtype::to_python(py, self.0.layout().dtype())
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.0.layout().bytes()
    }

    #[getter]
    fn chunks(&self) -> Option<Vec<usize>> {
        self.0.chunk_shape()
    }

    #[getter]
    fn spacing(&self) -> Option<&[f64]> {
        self.0.spacing()
    }

    fn reads(&self, path: PathBuf) -> bool {
        self.0.reads(path)
    }

    fn select(&self, key: Vec<Object<'_>>) -> PyResult<Self> {
        let indices = key.iter().map(index).collect::<PyResult<Vec<_>>>()?;
        self.0.select(&indices).or_raise().map(Arc::new).map(Self)
    }

    fn transpose(&self, axes: Vec<isize>) -> PyResult<Self> {
        self.0.transpose(&axes).or_raise().map(Arc::new).map(Self)
    }
}

fn index(key: &Object<'_>) -> PyResult<Index> {
    let py = key.py();
    if key.is_none() {
        return Ok(Index::NewAxis);
    } else if key.is(py.Ellipsis()) {
        return Ok(Index::Ellipsis);
    } else if key.is_instance_of::<PySlice>() {
        let part = |name| {
            let value = key.getattr(name)?;
            (!value.is_none()).then(|| saturated(&value)).transpose()
        };
        let step = part("step")?.unwrap_or(1);
        return Ok(Index::Slice { start: part("start")?, stop: part("stop")?, step });
    }
    match saturated(key) {
        Ok(at) if !key.is_instance_of::<PyBool>() => Ok(Index::At(at)),
        _ => Err(PyTypeError::new_err(format!(
            "a file's array takes integers, slices, ... and None as indices, not {}. For a list of \
             records, give a Feed that order",
            key.get_type()
        ))),
    }
}

/// A Python integer, clamped to the range of `isize`.
fn saturated(value: &Object<'_>) -> PyResult<isize> {
    let number = value.py().import("operator")?.call_method1("index", (value,))?;
    number.extract().or_else(|_| Ok(if number.lt(0)? { -isize::MAX } else { isize::MAX }))
}

/// A file's arrays by name.
#[pyclass(frozen, module = "pinflow._native")]
pub struct Datasets(pinflow_formats::Tensors);

#[pymethods]
impl Datasets {
    fn names(&self) -> Vec<&str> {
        self.0.iter().map(|(name, _)| name).collect()
    }

    fn get(&self, py: Python<'_>, name: &str) -> PyResult<Dataset> {
        let found = self.0.get(name).map_err(|error| PyKeyError::new_err(error.to_string()))?;
        warn_of(py, found.notices())?;
        found.select(&[]).or_raise().map(Arc::new).map(Dataset)
    }
}

/// A `Dataset` for one array or the one of that ``name``, and otherwise `Datasets`.
#[pyfunction]
pub fn open<'py>(
    py: Python<'py>,
    paths: Vec<PathBuf>,
    name: Option<&str>,
) -> PyResult<Object<'py>> {
    let _call = ActiveCall::begin()?;
    let options = name.into_iter().fold(interruptible(), |options, name| options.tensor(name));
    match py.detach(|| options.open_contents(&paths)).or_raise()? {
        Contents::Array(dataset) => {
            warn_of(py, dataset.notices())?;
            Bound::new(py, Dataset(Arc::new(dataset))).map(Bound::into_any)
        }
        Contents::Tensors(tensors) => {
            warn_of(py, tensors.notices())?;
            Bound::new(py, Datasets(tensors)).map(Bound::into_any)
        }
    }
}

/// Opens the file of an h5py or Zarr object. `None` if it uses a feature that pinflow cannot read.
#[pyfunction]
pub fn open_if_supported(
    py: Python<'_>,
    path: PathBuf,
    name: Option<&str>,
) -> PyResult<Option<Dataset>> {
    let _call = ActiveCall::begin()?;
    let options = name.into_iter().fold(interruptible(), |options, name| options.tensor(name));
    match py.detach(|| options.open(path)) {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
        opened => opened.or_raise().map(|dataset| Some(Dataset(Arc::new(dataset)))),
    }
}
