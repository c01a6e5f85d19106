//! One reference to an OpenCL context, with the device that pinflow uses in it.

use std::ffi::{CStr, c_void};
use std::ops::{Deref, Range};
use std::ptr::{NonNull, null, null_mut};

use super::api::*;
use super::properties::Properties;
use super::turns;
use crate::{Bytes, Error, ErrorKind, Result};

pub(super) struct Context {
    loader: &'static Loader,
    handle: Owned,
    pub properties: Properties,
}

impl Context {
    pub fn new(loader: &'static Loader, properties: Properties) -> Result<Self> {
        turns::require_if(properties.is_oclgrind);
        let device = properties.device as cl_device_id;
        let info = &properties.info;
        let options = [CL_CONTEXT_PLATFORM, properties.platform as cl_context_properties, 0];
        // SAFETY: the options are terminated, and there is one device.
        let handle = unsafe {
            let options = options.as_ptr();
            let new = create!(
                loader,
                clCreateContext(options, 1, &device, None, null_mut()),
                "open {info}"
            );
            Owned::new(new?, loader.clReleaseContext)
        };
        Ok(Self { loader, handle, properties })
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
        turns::require_if(properties.is_oclgrind);
        // SAFETY: the context is live.
        unsafe {
            let devices = read!(loader, clGetContextInfo(handle), CL_CONTEXT_DEVICES)?;
            if !bytemuck::pod_collect_to_vec::<u8, usize>(&devices).contains(&properties.device) {
                let message = format!("context {handle:p} was not made for {}", properties.info);
                return Err(Error::invalid(message));
            }
            call!(loader, clRetainContext(handle), "retain context {handle:p}")?;
            Ok(Self { loader, handle: Owned::new(handle, loader.clReleaseContext), properties })
        }
    }

    pub fn ptr(&self) -> cl_context {
        self.handle.ptr()
    }

    pub fn device(&self) -> cl_device_id {
        self.properties.device as _
    }

    pub fn create_queue(&self, options: cl_bitfield) -> Result<Owned> {
        let context = self.ptr();
        let device = self.device();
        // SAFETY: the device is in the context, and the queue is new.
        unsafe {
            create!(self, clCreateCommandQueue(context, device, options), "create a queue")
                .map(|queue| Owned::new(queue, self.clReleaseCommandQueue))
        }
    }

    /// A function of one of the platform's extensions.
    pub fn extension(&self, name: &CStr) -> Option<NonNull<c_void>> {
        let platform = self.properties.platform as cl_platform_id;
        // SAFETY: the platform is live, and the name is terminated.
        NonNull::new(unsafe {
            raw!(self, clGetExtensionFunctionAddressForPlatform(platform, name.as_ptr()))
        })
    }

    /// Enqueues a mapping of `range`, and may `wait` for it.
    ///
    /// # Safety
    /// The handles are live, and the range lies in the buffer.
    pub unsafe fn map(
        &self,
        queue: cl_command_queue,
        buffer: cl_mem,
        range: Range<usize>,
        flags: cl_bitfield,
        wait: cl_bool,
    ) -> Result<NonNull<u8>> {
        let at = range.start;
        let bytes = range.len();
        // SAFETY: the caller's promise is passed on.
        let host = unsafe {
            create!(
                self,
                clEnqueueMapBuffer(queue, buffer, wait, flags, at, bytes, 0, null(), null_mut()),
                "map {}",
                Bytes(bytes)
            )?
        };
        NonNull::new(host.cast()).ok_or_else(|| {
            let message = format!("clEnqueueMapBuffer gave no address for {}", Bytes(bytes));
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }
}

impl Deref for Context {
    type Target = Loader;

    fn deref(&self) -> &Loader {
        self.loader
    }
}
