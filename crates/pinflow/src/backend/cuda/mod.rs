//! The CUDA backend, over the driver API.
//!
//! The driver is loaded at first use, so building needs no toolkit, and a machine without one gets
//! an ordinary error. pinflow is a guest in the process: it shares the primary context, and leaves
//! each thread's current context and capture mode as it found them.

mod api;
mod context;
mod copy;
mod device;
mod events;
mod images;
mod kernel;
mod nvrtc;
mod pointer;
mod properties;
mod ptx;
mod sharing;
#[cfg(test)]
pub(crate) mod stand_in;
mod status;
#[cfg(test)]
mod tests;
mod toolkit;

use std::sync::{Arc, OnceLock};

use self::api::Driver;
use self::context::Context;
use self::device::CudaDevice;
use self::properties::Properties;
use self::status::call;
use super::table::{Library, Lookup};
use super::{Backend, unavailable};
use crate::{DeviceInfo, Error, ErrorKind, Result};

const NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

/// Every CUDA device, of which there is at least one. Creates no context.
pub(crate) fn discover() -> Result<Vec<DeviceInfo>> {
    discover_with(&*system_driver()?)
}

/// Opens device `index` in its primary context.
pub(crate) fn open(index: usize) -> Result<Arc<dyn Backend>> {
    open_with(system_driver()?, index)
}

/// Works in a caller's context, and never destroys it.
///
/// # Safety
/// `context` is a `CUcontext` that outlives the backend and its kernels.
pub(crate) unsafe fn borrow(context: usize) -> Result<Arc<dyn Backend>> {
    // SAFETY: the caller's promise is passed on.
    unsafe { borrow_with(system_driver()?, context) }
}

fn system_driver() -> Result<Arc<Driver>> {
    static DRIVER: OnceLock<Result<Arc<Driver>>> = OnceLock::new();
    let load = || {
        let library = Library::open_any(NAMES)
            .map_err(|why| unavailable(format!("no NVIDIA driver is installed ({why})")))?;
        // SAFETY: this is the driver, and the table follows `cuda.h`.
        unsafe { start(&|name| library.symbol(name)) }
    };
    DRIVER.get_or_init(load).clone()
}

/// Binds and initialises a driver.
///
/// # Safety
/// What `lookup` finds behaves as `cuda.h` says.
unsafe fn start(lookup: Lookup<'_>) -> Result<Arc<Driver>> {
    // SAFETY: the caller's promise is passed on.
    let driver = unsafe { Driver::bind(lookup) }.map_err(|missing| {
        unavailable(format!(
            "the NVIDIA driver lacks {missing}: update it to one for CUDA 10.2 or later"
        ))
    })?;
    // SAFETY: `cuInit` may be called at any time.
    unsafe { call!(driver, cuInit(0), "start CUDA") }
        .map_err(|error| error.with_kind(ErrorKind::Unavailable))?;
    Ok(Arc::new(driver))
}

fn discover_with(driver: &Driver) -> Result<Vec<DeviceInfo>> {
    (0..Properties::count(driver)?)
        .map(|index| Ok(Properties::query(driver, index)?.info))
        .collect()
}

fn open_with(driver: Arc<Driver>, index: usize) -> Result<Arc<dyn Backend>> {
    let last = Properties::count(&driver)? - 1;
    if index > last {
        return Err(unavailable(format!(
            "there is no cuda:{index}: the last CUDA device is cuda:{last}"
        )));
    }
    let properties = Properties::query(&driver, index)?;
    Ok(Arc::new(CudaDevice::new(Context::primary(driver, &properties)?, properties)))
}

/// # Safety
/// As for [`borrow`].
unsafe fn borrow_with(driver: Arc<Driver>, handle: usize) -> Result<Arc<dyn Backend>> {
    if handle == 0 {
        return Err(Error::invalid("the CUDA context to borrow is null"));
    }
    let mut device = 0;
    // SAFETY: the caller keeps the context alive, and the driver writes one handle.
    let context = unsafe {
        let context = Context::borrowed(driver.clone(), handle);
        let cuda = context.enter()?;
        call!(cuda, cuCtxGetDevice(&mut device), "find the device of context {handle:#x}")?;
        drop(cuda);
        context
    };
    for index in 0..Properties::count(&driver)? {
        let properties = Properties::query(&driver, index)?;
        if properties.device == device {
            return Ok(Arc::new(CudaDevice::new(context, properties)));
        }
    }
    Err(unavailable(format!("context {handle:#x} is on a device that the driver does not list")))
}
