//! A CUDA context, and the only way into it.
//!
//! Driver calls run inside an [`Entered`]: the context is current, and the capture mode is relaxed,
//! so that another thread's graph capture neither forbids them nor is spoiled by them. Leaving
//! restores both. The first fatal error is kept, and is the answer to every later call.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use super::api::*;
use super::properties::Properties;
use super::status::call;
use crate::{Error, ErrorKind, Result};

pub(super) struct Context {
    driver: Arc<Driver>,
    pub handle: CUcontext,
    /// The device whose primary context this is, unless it is borrowed.
    retained: Option<CUdevice>,
    lost: OnceLock<Error>,
}

impl Context {
    /// The device's primary context, which the CUDA runtime and so most other libraries use too.
    pub fn primary(driver: Arc<Driver>, properties: &Properties) -> Result<Self> {
        let device = properties.device;
        let info = &properties.info;
        let mut handle = 0;
        // SAFETY: the driver writes one handle.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device), "open {info}")? };
        Ok(Self { driver, handle, retained: Some(device), lost: OnceLock::new() })
    }

    /// # Safety
    /// `handle` is a context that outlives the result.
    pub unsafe fn borrowed(driver: Arc<Driver>, handle: CUcontext) -> Self {
        Self { driver, handle, retained: None, lost: OnceLock::new() }
    }

    #[inline]
    pub fn enter(&self) -> Result<Entered<'_>> {
        match self.lost.get() {
            Some(error) => Err(error.clone()),
            None => self.enter_even_if_lost(),
        }
    }

    /// For teardown, which hands back whatever the driver still accepts.
    #[inline]
    pub fn enter_even_if_lost(&self) -> Result<Entered<'_>> {
        let mut cuda = self.relax_capture_mode();
        let mut current = 0;
        // SAFETY: the context is live, and the driver writes one handle.
        unsafe {
            call!(cuda, cuCtxGetCurrent(&mut current), "read the current CUDA context")?;
            if current != self.handle {
                call!(cuda, cuCtxPushCurrent_v2(self.handle), "enter the CUDA context")?;
                cuda.pushed = true;
            }
        }
        Ok(cuda)
    }

    /// The first half of entering, which leaves the thread's context as it is.
    #[inline]
    pub fn relax_capture_mode(&self) -> Entered<'_> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver reads and writes one mode.
        let status = unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&mut mode) };
        let changed = status == CUDA_SUCCESS && mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        Entered { context: self, pushed: false, mode: changed.then_some(mode), thread: PhantomData }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(device) = self.retained {
            // SAFETY: this balances the retain in `primary`.
            unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(device) };
        }
    }
}

/// The driver, on a thread that is inside the context.
pub(super) struct Entered<'a> {
    context: &'a Context,
    pushed: bool,
    /// The capture mode to restore.
    mode: Option<CUstreamCaptureMode>,
    thread: PhantomData<*const ()>,
}

impl Entered<'_> {
    /// [`Driver::check`], remembering an error that is fatal.
    #[inline]
    pub fn check(&self, status: CUresult, call: &str, action: fmt::Arguments<'_>) -> Result<()> {
        self.context.driver.check(status, call, action).inspect_err(|error| {
            if error.kind() == ErrorKind::DeviceLost {
                self.context.lost.get_or_init(|| error.clone());
            }
        })
    }
}

impl Deref for Entered<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.context.driver
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: both calls undo what `enter` did on this same thread.
        unsafe {
            if self.pushed {
                self.cuCtxPopCurrent_v2(&mut 0);
            }
            if let Some(mut mode) = self.mode {
                self.cuThreadExchangeStreamCaptureMode(&mut mode);
            }
        }
    }
}
