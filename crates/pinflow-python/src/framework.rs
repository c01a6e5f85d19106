//! Handing arrays to PyTorch, CuPy, JAX and NumPy, none of which is imported before it is asked for.
//!
//! What is particular to each lives in `pinflow._frameworks`. PyTorch's hooks are called from here,
//! because Python glue would cost more than a small upload does.

use std::sync::Arc;

use pinflow::Api;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};

use crate::array::{self, Array};
use crate::dlpack::Form;
use crate::loan::{Consumer, Lender};
use crate::place::Place;
use crate::stream::Stream;

/// A module, if the program has imported it.
pub fn loaded_module<'py>(name: &Bound<'py, PyString>) -> Option<Bound<'py, PyAny>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let found = MODULES.import(name.py(), "sys", "modules").ok()?.get_item(name).ok()?;
    found.filter(|module| !module.is_none())
}

pub fn glue(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "pinflow._frameworks"))
}

#[derive(FromPyObject)]
pub struct Torch {
    pub to_capsule: Py<PyAny>,
    from_capsule: Py<PyAny>,
    current_stream: Py<PyAny>,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static HOOKS: PyOnceLock<Torch> = PyOnceLock::new();
        HOOKS.get_or_try_init(py, || glue(py)?.call_method0("torch_hooks")?.extract())
    }

    pub fn is_tensor(value: &Bound<'_, PyAny>) -> PyResult<bool> {
        let py = value.py();
        let Some(torch) = loaded_module(intern!(py, "torch")) else { return Ok(false) };
        torch.getattr_opt(intern!(py, "Tensor"))?.map_or(Ok(false), |t| value.is_instance(&t))
    }

    pub fn current_stream(&self, py: Python<'_>, place: &Place) -> PyResult<Stream> {
        let handle = self.current_stream.call1(py, (place.device.info().index,))?;
        Stream::lasting(place, handle.extract(py)?)
    }
}

/// Whose arrays the user wants.
pub enum Framework {
    Pinflow,
    Torch(&'static Torch),
    /// A function from our array to the framework's.
    Other(Py<PyAny>),
}

impl Framework {
    pub fn of(name: Option<&Bound<'_, PyAny>>, place: &Place) -> PyResult<Self> {
        let Some(name) = name else { return Ok(Self::Pinflow) };
        let py = name.py();
        let framework = match name.extract::<&str>() {
            Ok("torch") => Self::Torch(Torch::get(py)?),
            _ => Self::Other(glue(py)?.call_method1("converter", (name, place.name()))?.unbind()),
        };
        array::check_exportable(place).map(|()| framework)
    }

    /// The framework's array over the lender's memory, for use in its current stream and `stream`.
    pub fn wrap<'py>(
        &self,
        py: Python<'py>,
        lender: Arc<Lender>,
        stream: Option<Stream>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Some(stream) = stream {
            lender.lend(py, Consumer::Stream(stream))?.extend();
        }
        if let Self::Torch(torch) = self {
            let consumer = match lender.place.api() {
                Api::Host => Consumer::Cpu,
                _ => Consumer::Stream(torch.current_stream(py, lender.place)?),
            };
            let capsule = array::capsule(py, &lender, consumer, Form::Legacy)?;
            return torch.from_capsule.bind(py).call1((capsule,));
        }
        let ours = Bound::new(py, Array { lender })?.into_any();
        match self {
            Self::Other(convert) => convert.bind(py).call1((ours,)),
            _ => Ok(ours),
        }
    }
}
