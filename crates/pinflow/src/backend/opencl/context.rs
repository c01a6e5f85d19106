//! One reference to an OpenCL context, with the device that pinflow uses in it.
//!
//! The first fatal error is kept, and is the answer to every later request for work.

use std::fmt;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::OnceLock;

use super::api::*;
use super::properties::Properties;
use super::status::{call, create, read_bytes};
use super::turns;
use crate::{Error, ErrorKind, Result};

pub(super) struct Context {
    loader: &'static Loader,
    pub handle: cl_context,
    pub properties: Properties,
    lost: OnceLock<Error>,
}

impl Context {
    pub fn new(loader: &'static Loader, properties: Properties) -> Result<Self> {
        if properties.is_oclgrind {
            turns::require();
        }
        let Properties { platform, device, ref info, .. } = properties;
        let options = [CL_CONTEXT_PLATFORM, platform as cl_context_properties, 0];
        // SAFETY: the options are terminated, and there is one device.
        let handle = unsafe {
            create!(
                loader,
                clCreateContext(options.as_ptr(), 1, &device, None, null_mut()),
                "open {info}"
            )?
        };
        Ok(Self { loader, handle, properties, lost: OnceLock::new() })
    }

    /// Takes a reference of our own to a caller's context.
    ///
    /// # Safety
    /// `handle` is live.
    pub unsafe fn retain(
        loader: &'static Loader,
        handle: cl_context,
        properties: Properties,
    ) -> Result<Self> {
        if properties.is_oclgrind {
            turns::require();
        }
        // SAFETY: the context is live.
        let devices = unsafe {
            read_bytes!(
                loader,
                clGetContextInfo(handle, CL_CONTEXT_DEVICES),
                "inspect context {handle:#x}"
            )?
        };
        if !bytemuck::pod_collect_to_vec::<u8, cl_device_id>(&devices).contains(&properties.device)
        {
            return Err(Error::invalid(format!(
                "context {handle:#x} was not made for {}",
                properties.info
            )));
        }
        // SAFETY: the context is live.
        unsafe { call!(loader, clRetainContext(handle), "retain context {handle:#x}")? };
        Ok(Self { loader, handle, properties, lost: OnceLock::new() })
    }

    /// The context, unless the device is lost.
    #[inline]
    pub fn live(&self) -> Result<&Self> {
        self.lost.get().map_or(Ok(self), |error| Err(error.clone()))
    }

    /// [`Loader::check`], remembering an error that is fatal.
    #[inline]
    pub fn check(&self, status: cl_int, call: &str, action: fmt::Arguments<'_>) -> Result<()> {
        self.loader.check(status, call, action).map_err(|error| self.remember(error))
    }

    pub fn remember(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::DeviceLost {
            self.lost.get_or_init(|| error.clone());
        }
        error
    }

    pub fn create_queue(&self, options: cl_bitfield) -> Result<cl_command_queue> {
        let device = self.properties.device;
        // SAFETY: the device is in the context.
        unsafe {
            create!(self, clCreateCommandQueue(self.handle, device, options), "create a queue")
        }
    }
}

impl Deref for Context {
    type Target = Loader;

    fn deref(&self) -> &Loader {
        self.loader
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this gives up only our own reference.
        unsafe { self.clReleaseContext(self.handle) };
    }
}
