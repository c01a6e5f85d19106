//! A device's budgets, and opening it by name or on a caller's context.

use std::ffi::c_void;

use super::{Device, select};
use crate::backend::{cuda, opencl};
use crate::copy::{MAX_THREADS, default_threads};
use crate::platform::variable;
use crate::transfer::Options;
use crate::{DeviceInfo, Error, Result, WireChoice};

const DEFAULT_STAGING: usize = 64 << 20;

/// Opens a [`Device`] with your own budgets, or on your own context.
///
/// ```
/// let gpu = pinflow::Device::builder().memory(1 << 30).threads(4).best()?;
/// assert_eq!(gpu.usage().limit, gpu.info().memory.min(1 << 30));
/// # Ok::<(), pinflow::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    memory: Option<usize>,
    staging: Option<usize>,
    threads: Option<usize>,
    wire: Option<WireChoice>,
}

impl DeviceBuilder {
    /// The most device memory that pinflow may hold. By default, all that the device has.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.memory = Some(bytes);
        self
    }

    /// The most pinned memory for staging, both directions together: 64 MiB by default, and at
    /// least 32 KiB. Each half is allocated when it is first needed.
    pub fn staging(mut self, bytes: usize) -> Self {
        self.staging = Some(bytes);
        self
    }

    /// The most threads that a transfer keeps busy, the caller's included. A transfer uses fewer
    /// if those keep up with the link or the consumer. By default, [`default_threads`].
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Overrides the choice of [wire forms](crate::Wire), to measure or test them. By default, what
    /// `PINFLOW_WIRE` names, or [`WireChoice::Auto`].
    pub fn wire(mut self, choice: WireChoice) -> Self {
        self.wire = Some(choice);
        self
    }

    /// Like [`Device::best`].
    pub fn best(&self) -> Result<Device> {
        match variable("PINFLOW_DEVICE") {
            Some(name) => self.open(&name).map_err(|error| error.context("PINFLOW_DEVICE")),
            None => self.open("auto"),
        }
    }

    /// Like [`Device::open`].
    pub fn open(&self, name: &str) -> Result<Device> {
        select::open(name, |backend| Device::with_backend(backend, self))
    }

    /// Opens a device in the caller's CUDA context. pinflow never destroys it.
    ///
    /// Not needed for the primary context, which the CUDA runtime, PyTorch and [`Device::open`] share.
    ///
    /// # Safety
    /// `context` is a `CUcontext` that outlives the device and everything made from it.
    #[allow(unsafe_code)]
    pub unsafe fn borrow_cuda(&self, context: *mut c_void) -> Result<Device> {
        // SAFETY: the caller's promise is passed on.
        Device::with_backend(unsafe { cuda::borrow(context as usize) }?, self)
    }

    /// Opens a device in the caller's OpenCL context. pinflow never destroys it.
    ///
    /// # Safety
    /// `context` is a `cl_context` that outlives the device and everything made from it, and
    /// `device` is one of its `cl_device_id`s.
    #[allow(unsafe_code)]
    pub unsafe fn borrow_opencl(
        &self,
        context: *mut c_void,
        device: *mut c_void,
    ) -> Result<Device> {
        // SAFETY: the caller's promise is passed on.
        Device::with_backend(unsafe { opencl::borrow(context as usize, device as usize) }?, self)
    }

    pub(super) fn memory_budget(&self, info: &DeviceInfo) -> usize {
        self.memory.unwrap_or(usize::MAX).min(info.memory)
    }

    pub(super) fn options(&self) -> Result<Options> {
        let threads = self.threads.map_or_else(default_threads, Ok)?;
        if threads == 0 {
            return Err(Error::invalid("a device needs at least one thread"));
        }
        let named = || variable("PINFLOW_WIRE").map_or(Ok(WireChoice::Auto), |name| name.parse());
        Ok(Options {
            wire: self.wire.map_or_else(named, Ok).map_err(|e| e.context("PINFLOW_WIRE"))?,
            threads: threads.min(MAX_THREADS + 1),
            staging: self.staging.unwrap_or(DEFAULT_STAGING),
        })
    }
}
