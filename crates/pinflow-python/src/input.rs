//! Turns the Python values that are given as data into the engine's sources.

use std::path::PathBuf;
use std::sync::Arc;

use pinflow::{Layout, Report, Source};
use pinflow_formats::Dataset;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};

use crate::Object;
use crate::conversion::Conversion;
use crate::dataset::{self, interruptible};
use crate::error::OrRaise;
use crate::foreign::{Borrowed, Foreign, HostSource};
use crate::import::{self, import, import_dense};
use crate::ndarray;
use crate::packed::Packed;
use crate::place::Place;
use crate::signals::SignalCheck;
use crate::sliced::{AccessPattern, Sliced};
use crate::stream::Stream;

/// The path, if `value` is a string or path-like.
pub fn path(value: &Object<'_>) -> PyResult<Option<PathBuf>> {
    let is_path = value.is_instance_of::<PyString>() || value.hasattr("__fspath__")?;
    is_path.then(|| value.extract()).transpose()
}

/// The paths, if `value` is one or a list of them.
pub fn paths(value: &Object<'_>) -> PyResult<Option<Vec<PathBuf>>> {
    match value.cast::<PyList>() {
        Ok(list) if !list.is_empty() => list.iter().map(|item| path(&item)).collect(),
        _ => Ok(path(value)?.map(|path| vec![path])),
    }
}

/// Data on the host.
#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "a box would slow each small upload")]
pub enum Input {
    Memory(HostSource),
    Sliced(Sliced),
    File(Arc<Dataset>),
    Packed(Arc<pinflow::Packed>),
}

impl Input {
    /// An array, paths, an object with `shape`, `dtype` and slicing, or a list of numbers.
    pub fn of(value: &Object<'_>) -> PyResult<Self> {
        if let Some(paths) = paths(value)? {
            let py = value.py();
            return Self::file(py, py.detach(|| interruptible().open_all(&paths)).or_raise()?);
        }
        match import(value, None)? {
            Some(array) => import::host_source(array).map(Self::Memory),
            None => Self::without_memory(value),
        }
    }

    pub fn file(py: Python<'_>, dataset: Dataset) -> PyResult<Self> {
        dataset::warn_of(py, dataset.notices())?;
        Ok(Self::File(Arc::new(dataset)))
    }

    fn without_memory(value: &Object<'_>) -> PyResult<Self> {
        if let Ok(packed) = value.cast::<Packed>() {
            return Ok(Self::Packed(packed.get().0.clone()));
        }
        let objects = value.py().import("pinflow._objects")?;
        if let Ok(found) = objects.call_method1("dataset_of", (value,))?.cast::<dataset::Dataset>()
        {
            return Ok(Self::File(found.get().0.clone()));
        }
        match Sliced::of(value)? {
            Some(sliced) => Ok(Self::Sliced(sliced)),
            None => import::as_numbers(value).map(Self::Memory),
        }
    }

    pub fn layout(&self) -> Layout {
        match self {
            Self::Memory(memory) => memory.layout(),
            Self::Sliced(sliced) => sliced.layout().clone(),
            Self::File(dataset) => dataset.layout(),
            Self::Packed(packed) => packed.layout(),
        }
    }

    /// Returns once no queued copy can still be filling it.
    pub fn wait_until_filled(
        &self,
        py: Python<'_>,
        place: &Place,
        named: Option<&Stream>,
    ) -> PyResult<()> {
        match self {
            Self::Memory(memory) => memory.array.wait_if_pinned(py, place, named),
            _ => Ok(()),
        }
    }

    pub fn into_source(self, conversion: Conversion, pattern: AccessPattern) -> Box<dyn Source> {
        match self {
            Self::Memory(memory) => conversion.apply(memory),
            Self::Sliced(sliced) => conversion.apply(sliced.into_source(pattern)),
            Self::File(dataset) => conversion.apply(dataset),
            Self::Packed(packed) => conversion.apply(packed),
        }
    }
}

/// Data on the host or on a device.
pub enum Origin {
    Host(Input),
    Device(Foreign),
}

/// How far [`Origin::write_to`] has come when it returns.
#[allow(clippy::large_enum_variant, reason = "it is returned and matched at once")]
pub enum Written {
    /// The data was on the host, and has all been read.
    FromHost(Report),
    /// A copy of this array is queued in its own stream.
    OnDevice(Borrowed),
}

impl Origin {
    /// Work that writes `value` may be queued in `stream`, or in its library's current stream.
    pub fn of(value: &Object<'_>, stream: Option<&Object<'_>>) -> PyResult<Self> {
        if stream.is_some()
            && let Some(array) = import(value, stream)?
        {
            array.wait_for_stream(value.py())?;
        }
        match import_dense(value, None)? {
            Some(array) if array.on.is_some() => Ok(Self::Device(array)),
            Some(array) => Ok(Self::Host(Input::Memory(array.into_source()?))),
            None if path(value)?.is_some() => {
                Err(PyTypeError::new_err("upload takes an array. For a file, use load"))
            }
            None => Input::without_memory(value).map(Self::Host),
        }
    }

    pub fn layout(&self) -> Layout {
        match self {
            Self::Host(input) => input.layout(),
            Self::Device(array) => array.layout.clone(),
        }
    }

    pub fn memory(&self) -> Option<&Foreign> {
        match self {
            Self::Host(Input::Memory(memory)) => Some(&memory.array),
            Self::Host(_) => None,
            Self::Device(array) => Some(array),
        }
    }

    /// Like [`Input::wait_until_filled`]. An array on a device is read in its own stream.
    pub fn wait_until_filled(
        &self,
        py: Python<'_>,
        place: &Place,
        named: Option<&Stream>,
    ) -> PyResult<()> {
        self.memory().map_or(Ok(()), |memory| memory.wait_if_pinned(py, place, named))
    }

    /// Overwrites `to`, an array of `place` with as many elements.
    pub fn write_to(
        self,
        py: Python<'_>,
        place: &Place,
        to: &mut pinflow::Array,
        conversion: Conversion,
    ) -> PyResult<Written> {
        let input = match self {
            Self::Host(input) => input,
            Self::Device(from) => {
                let is_plain = from.is_dense() && from.layout.dtype() == conversion.dtype;
                if let Some((_, stream)) = from.on.as_ref().filter(|on| on.0 == place && is_plain) {
                    let borrowed = from.borrow_unordered(py)?;
                    stream.queue.copy(&borrowed, to).or_raise()?;
                    return Ok(Written::OnDevice(borrowed));
                }
                Input::Memory(ndarray::on_host(py, from)?.into_source()?)
            }
        };
        let source = input.into_source(conversion, AccessPattern::InOrder);
        py.detach(|| to.upload(SignalCheck::new().over(&source))).or_raise().map(Written::FromHost)
    }
}
