//! Naming and listing devices.

use pinflow::{Api, Device};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::recipient::Recipient;

/// Open a device, and give its full name, such as ``"cuda:0"``. By default, the one that the
/// other functions use for ``framework``.
#[pyfunction]
#[pyo3(signature = (device=None, *, framework=None))]
pub fn device_name(
    py: Python<'_>,
    device: Option<&Bound<'_, PyAny>>,
    framework: Option<&Bound<'_, PyAny>>,
) -> PyResult<String> {
    Ok(Recipient::of(py, device, framework)?.place.name())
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
