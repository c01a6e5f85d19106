//! What Python calls a source, as one of the engine's.

use pinflow::Source;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::files;
use crate::foreign::{Foreign, Memory};
use crate::framework::glue;
use crate::import::{from_numpy, import};
use crate::sliced::Sliced;

/// Data on the host.
pub enum Input {
    Memory(Memory),
    Sliced(Sliced),
    File(pinflow_formats::Dataset),
}

impl Input {
    /// An array, paths, an object with `shape`, `dtype` and slicing, or a list of numbers.
    pub fn of(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Some(paths) = files::paths(value)? {
            return files::open(value.py(), &paths).map(Self::File);
        }
        import(value, None)?
            .map_or_else(|| Self::without_memory(value), |a| host(a).map(Self::Memory))
    }

    /// For a value that [`import`] has no array for.
    pub fn without_memory(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        Sliced::of(value)?.map_or_else(|| copied(value).map(Self::Memory), |s| Ok(Self::Sliced(s)))
    }

    /// `in_order` says that every record will be read, from first to last.
    pub fn into_source(self, in_order: bool) -> Box<dyn Source> {
        match self {
            Self::Memory(memory) => Box::new(memory),
            Self::Sliced(sliced) => Box::new(sliced.into_source(in_order)),
            Self::File(dataset) => Box::new(dataset),
        }
    }
}

/// The elements of `value` in host memory.
pub fn in_memory(value: &Bound<'_, PyAny>) -> PyResult<Memory> {
    import(value, None)?.map_or_else(|| copied(value), host)
}

fn copied(value: &Bound<'_, PyAny>) -> PyResult<Memory> {
    from_numpy(&glue(value.py())?.call_method1("as_numbers", (value,))?)?.into_source()
}

fn host(array: Foreign) -> PyResult<Memory> {
    match &array.on {
        None => array.into_source(),
        Some((place, _)) => Err(PyTypeError::new_err(format!(
            "a source lies on the host, but this {} array is on {}",
            array.layout,
            place.name()
        ))),
    }
}
