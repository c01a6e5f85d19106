//! The OpenCL backend, for version 1.2 and later.
//!
//! The loader is opened at first use, so a machine without one gets an ordinary error. Devices are
//! numbered once a process, across all platforms, GPUs first.

#[macro_use]
mod status;

mod api;
mod context;
mod copy;
mod device;
mod images;
mod import;
#[cfg(test)]
mod import_tests;
mod kernel;
mod pinned;
mod properties;
mod sharing;
#[cfg(test)]
mod tests;
mod tie;
mod turns;

use std::sync::{Arc, OnceLock};

use self::api::*;
use self::context::Context;
use self::device::OpenClDevice;
use self::properties::Properties;
use super::table::Library;
use super::{Backend, unavailable};
use crate::{DeviceInfo, Error, Result};

const NAMES: &[&str] = if cfg!(windows) {
    &["OpenCL.dll"]
} else if cfg!(target_vendor = "apple") {
    &["/System/Library/Frameworks/OpenCL.framework/OpenCL"]
} else {
    // Some boards ship Arm's driver with no loader in front of it.
    &["libOpenCL.so.1", "libOpenCL.so", "libmali.so", "libGLES_mali.so"]
};

/// Every OpenCL device, of which there is at least one. Creates no context.
pub(crate) fn discover() -> Result<Vec<DeviceInfo>> {
    Ok(system()?.devices.iter().map(|properties| properties.info.clone()).collect())
}

/// Opens device `index` in a context of its own.
pub(crate) fn open(index: usize) -> Result<Arc<dyn Backend>> {
    let System { loader, devices } = system()?;
    let Some(properties) = devices.get(index) else {
        let last = devices.len() - 1;
        return Err(unavailable(format!(
            "there is no opencl:{index}: the last OpenCL device is opencl:{last}"
        )));
    };
    Ok(Arc::new(OpenClDevice::new(Context::new(loader, properties.clone())?)?))
}

/// Works in a caller's context, holding a reference of its own.
///
/// # Safety
/// `context` is a live `cl_context`, and `device` a live `cl_device_id`.
pub(crate) unsafe fn borrow(context: usize, device: usize) -> Result<Arc<dyn Backend>> {
    if context == 0 || device == 0 {
        return Err(Error::invalid("the OpenCL context or device to borrow is null"));
    }
    let System { loader, devices } = system()?;
    // SAFETY: the device is live, and so are those that it is a part of.
    let parent = |&device: &usize| unsafe {
        let parent = read!(loader, clGetDeviceInfo(device as _), CL_DEVICE_PARENT_DEVICE as usize);
        parent.ok().filter(|&parent| parent != 0)
    };
    // SAFETY: the device is live.
    let mut properties = unsafe { Properties::query(loader, device as _)? };
    // A sub-device goes by the number of the whole device.
    properties.info.index = std::iter::successors(Some(device), parent)
        .find_map(|device| devices.iter().position(|listed| listed.device == device))
        .ok_or_else(|| unavailable(format!("no OpenCL platform lists {}", properties.info.name)))?;
    // SAFETY: the context is live.
    Ok(Arc::new(OpenClDevice::new(unsafe { Context::retain(loader, context as _, properties)? })?))
}

struct System {
    loader: Loader,
    devices: Vec<Properties>,
}

fn system() -> Result<&'static System> {
    static SYSTEM: OnceLock<Result<System>> = OnceLock::new();
    SYSTEM.get_or_init(|| load(NAMES)).as_ref().map_err(Error::clone)
}

fn load(names: &[&str]) -> Result<System> {
    let library = Library::open_any(names)
        .map_err(|why| unavailable(format!("OpenCL is not installed ({why})")))?;
    // SAFETY: this is an OpenCL library, and the table follows `cl.h`.
    let loader = unsafe { Loader::bind(&|name| library.symbol(name)) }.map_err(|missing| {
        unavailable(format!("the OpenCL library lacks {missing}: update it to OpenCL 1.2 or later"))
    })?;
    Ok(System { devices: Properties::list(&loader)?, loader })
}
