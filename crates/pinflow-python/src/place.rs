//! The devices of this process. Each is opened on first use, and stays open until exit.
//!
//! The list is locked only by a thread that holds the GIL, so a forked child finds it unlocked.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pinflow::{Api, Device};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyInt, PyString};

use crate::error::OrRaise;
use crate::loan::Limbo;

/// An open device.
pub struct Place {
    pub device: Device,
    pub limbo: Limbo,
    notices_given: AtomicUsize,
}

/// What was asked for: a name, and the launcher's `LOCAL_RANK` if that bears on it.
type Request = (String, Option<usize>);

static OPEN: Mutex<Vec<(Request, &'static Place)>> = Mutex::new(Vec::new());

/// Locks state that is whole between statements, so that a panic elsewhere cannot spoil it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Place {
    /// The device for a `device=` argument.
    pub fn of(py: Python<'_>, device: Option<&Bound<'_, PyAny>>) -> PyResult<&'static Self> {
        let name = match device {
            None => variable("PINFLOW_DEVICE").unwrap_or_else(|| "auto".into()),
            Some(name) if name.is_instance_of::<PyString>() => name.extract()?,
            Some(index) if index.is_instance_of::<PyInt>() && !index.is_instance_of::<PyBool>() => {
                format!("cuda:{index}")
            }
            Some(device) if device.get_type().module()? == "torch" => device.to_string(),
            Some(other) => {
                return Err(PyTypeError::new_err(format!(
                    "device should be a name such as \"cuda:0\" or \"host\", not {}",
                    other.repr()?
                )));
            }
        };
        Self::named(py, name)
    }

    pub fn cuda(py: Python<'_>, index: usize) -> PyResult<&'static Self> {
        Self::named(py, format!("cuda:{index}"))
    }

    pub fn host(py: Python<'_>) -> PyResult<&'static Self> {
        Self::named(py, "host".into())
    }

    fn named(py: Python<'_>, name: String) -> PyResult<&'static Self> {
        let unnumbered = ["auto", "cuda"].iter().any(|n| name.trim().eq_ignore_ascii_case(n));
        let request = (name, if unnumbered { local_rank()? } else { None });
        let known = lock(&OPEN).iter().find(|(seen, _)| *seen == request).map(|entry| entry.1);
        let place = match known {
            Some(place) => place,
            None => Self::adopt(py.detach(|| open(&request)).or_raise()?, request),
        };
        place.device.check().or_raise().map(|()| place)
    }

    /// Several names lead to one device, and arrays work only with the opening that made them.
    fn adopt(device: Device, request: Request) -> &'static Self {
        let mut open = lock(&OPEN);
        let twin = open.iter().map(|entry| entry.1).find(|p| p.name() == device.info().id());
        let place = twin.unwrap_or_else(|| {
            let notices_given = AtomicUsize::new(0);
            Box::leak(Box::new(Self { device, limbo: Limbo::default(), notices_given }))
        });
        open.push((request, place));
        place
    }

    pub fn name(&self) -> String {
        self.device.info().id()
    }

    pub fn api(&self) -> Api {
        self.device.info().api
    }

    /// Turns the device's new notices into warnings.
    pub fn warn(&self, py: Python<'_>) -> PyResult<()> {
        let notices = self.device.notices();
        let given = self.notices_given.fetch_max(notices.len(), Relaxed);
        notices.iter().skip(given).try_for_each(|notice| warn(py, notice))
    }
}

impl PartialEq for Place {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

pub fn warn(py: Python<'_>, text: &str) -> PyResult<()> {
    let category = py.get_type::<pyo3::exceptions::PyRuntimeWarning>();
    py.import("warnings")?.call_method1("warn", (text, category)).map(drop)
}

fn open((name, local_rank): &Request) -> pinflow::Result<Device> {
    // A scheduler may show each process only its own GPU, whatever its rank.
    let gpu = local_rank.and_then(|rank| rank.checked_rem(Device::list(Api::Cuda).ok()?.len()));
    gpu.map_or_else(|| Device::open(name), |index| Device::open(&format!("cuda:{index}")))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn local_rank() -> PyResult<Option<usize>> {
    let Some(text) = variable("LOCAL_RANK") else { return Ok(None) };
    // Some launchers say -1 for a job of one process.
    let rank = text.trim().parse::<isize>().map_err(|_| {
        PyValueError::new_err(format!("LOCAL_RANK is {text:?}, but should be a whole number"))
    })?;
    Ok(rank.try_into().ok())
}

/// Open a device, and give its full name, such as ``"cuda:0"``. By default, the one that the
/// other functions use.
#[pyfunction]
#[pyo3(signature = (device=None))]
pub fn device_name(py: Python<'_>, device: Option<&Bound<'_, PyAny>>) -> PyResult<String> {
    Ok(Place::of(py, device)?.name())
}

/// The devices of this machine: a dict from each name that ``device=`` takes to the product.
#[pyfunction]
pub fn devices(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let found = py.detach(|| [Api::Cuda, Api::OpenCl, Api::Host].map(Device::list));
    let devices = PyDict::new(py);
    for info in found.into_iter().flatten().flatten() {
        devices.set_item(info.id(), info.name)?;
    }
    Ok(devices)
}

/// Free the device memory and pinned memory that pinflow keeps for reuse.
///
/// On CUDA it waits until the GPU is idle.
#[pyfunction]
pub fn trim(py: Python<'_>) -> PyResult<()> {
    let places: Vec<_> = lock(&OPEN).iter().map(|entry| entry.1).collect();
    let trim = |place: &Place| place.limbo.empty(&place.device).map(|()| place.device.trim());
    py.detach(|| places.into_iter().try_for_each(trim)).or_raise()
}
