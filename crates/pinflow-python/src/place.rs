//! The devices of this process. Each is opened on first use, and stays open until exit.
//!
//! The list is locked only by a thread that holds the GIL, so a forked child finds it unlocked.

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use pinflow::{Api, Device};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PyString};

use crate::error::{OrRaise, warn};
use crate::framework::{self, Framework};
use crate::shutdown;
use crate::sync::lock;

/// An open device, with the number of its notices that have been given as warnings.
pub struct Place {
    pub device: Device,
    notices_given: AtomicUsize,
}

/// The key under which an open device is found: the name that was asked for, `LOCAL_RANK` and the
/// framework's name. The last two are set only for `auto` and `cuda`, whose meaning they decide on a
/// machine with at most one GPU.
type Request = (String, Option<usize>, Option<&'static str>);

static OPEN: Mutex<Vec<(Request, &'static Place)>> = Mutex::new(Vec::new());

impl Place {
    /// The device for a `device=` argument, whose arrays are to go to `framework`.
    pub fn of(
        py: Python<'_>,
        device: Option<&Bound<'_, PyAny>>,
        framework: Option<&'static Framework>,
    ) -> PyResult<&'static Self> {
        let name = match device {
            None => variable("PINFLOW_DEVICE").unwrap_or_else(|| "auto".into()),
            Some(name) if name.is_instance_of::<PyString>() => name.extract()?,
            Some(index) if index.is_instance_of::<PyInt>() && !index.is_instance_of::<PyBool>() => {
                format!("cuda:{index}")
            }
            Some(other) => framework::all(py)?.call_method1("device_name", (other,))?.extract()?,
        };
        match ["auto", "cuda"].into_iter().find(|open| name.trim().eq_ignore_ascii_case(open)) {
            Some(unnumbered) => Self::chosen(py, unnumbered, framework),
            None => Self::named(py, name),
        }
    }

    pub fn cuda(py: Python<'_>, index: usize) -> PyResult<&'static Self> {
        Self::named(py, format!("cuda:{index}"))
    }

    pub fn host(py: Python<'_>) -> PyResult<&'static Self> {
        Self::named(py, "host".into())
    }

    /// Every device that has been opened.
    pub fn all() -> Vec<&'static Self> {
        let mut places = Vec::new();
        for &(_, place) in lock(&OPEN).iter() {
            if !places.contains(&place) {
                places.push(place);
            }
        }
        places
    }

    fn chosen(
        py: Python<'_>,
        name: &str,
        framework: Option<&'static Framework>,
    ) -> PyResult<&'static Self> {
        static GPUS: OnceLock<usize> = OnceLock::new();
        let count = || *GPUS.get_or_init(|| Device::list(Api::Cuda).map_or(0, |gpus| gpus.len()));
        let gpus = GPUS.get().copied().unwrap_or_else(|| py.detach(count));
        let local_rank = local_rank()?;
        let choose = || {
            let arguments = (name, framework.map(|it| &it.library), gpus, local_rank);
            framework::all(py)?.call_method1("choose_device", arguments)?.extract::<String>()
        };
        if gpus > 1 {
            return Self::named(py, choose()?);
        }
        Self::find_or_open(py, (name.into(), local_rank, framework.map(|it| &*it.name)), choose)
    }

    fn named(py: Python<'_>, name: String) -> PyResult<&'static Self> {
        Self::find_or_open(py, (name.clone(), None, None), || Ok(name))
    }

    fn find_or_open(
        py: Python<'_>,
        request: Request,
        name: impl FnOnce() -> PyResult<String>,
    ) -> PyResult<&'static Self> {
        let known = lock(&OPEN).iter().find(|(seen, _)| *seen == request).map(|entry| entry.1);
        let place = match known {
            Some(place) => place,
            None => {
                let name = name()?;
                Self::adopt(py.detach(|| Device::open(&name)).or_raise()?, request)
            }
        };
        place.device.check().or_raise().map(|()| place)
    }

    /// Keeps one `Place` for each device, whichever name opened it. An array works only with the
    /// `Device` handle that made it.
    fn adopt(device: Device, request: Request) -> &'static Self {
        let mut open = lock(&OPEN);
        let twin = open.iter().map(|entry| entry.1).find(|p| p.name() == device.info().id());
        let place = twin.unwrap_or_else(|| Box::leak(Box::new(Self::new(device))));
        open.push((request, place));
        place
    }

    fn new(device: Device) -> Self {
        let place = Self { device, notices_given: AtomicUsize::new(0) };
        if let Some(gpu) = place.gpu() {
            // SAFETY: a framework's new array is memory of this GPU that nothing else uses. The
            // only lock of ours that an allocation is made under is a feed's, which no thread
            // waits for with the GIL.
            unsafe { place.device.set_fallback_allocator(move |bytes| borrow_memory(bytes, gpu)) };
        }
        place
    }

    pub fn name(&self) -> String {
        self.device.info().id()
    }

    pub fn api(&self) -> Api {
        self.device.info().api
    }

    /// Its number, if it is a CUDA device.
    pub fn gpu(&self) -> Option<usize> {
        (self.api() == Api::Cuda).then(|| self.device.info().index)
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

/// Memory from a framework's cache or pool, where the driver has none left.
fn borrow_memory(bytes: usize, gpu: usize) -> Option<(*mut c_void, Py<PyAny>)> {
    shutdown::attach(|py| {
        let lent = framework::all(py).ok()?.call_method1("borrow_memory", (bytes, gpu)).ok()?;
        let (owner, address): (Py<PyAny>, usize) = lent.extract().ok()?;
        Some((address as _, owner))
    })?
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
