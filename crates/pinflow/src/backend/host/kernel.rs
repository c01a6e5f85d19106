//! Kernels written as Rust closures, as the devices that live in RAM run them.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use crate::backend::kernel::HostKernel;
use crate::backend::{Api, HostArgs, KernelSource, RawArg};
use crate::{Error, ErrorKind, Result};

/// A kernel's host form, with its name.
#[derive(Clone)]
pub(in crate::backend) struct Closure {
    pub name: Arc<str>,
    body: HostKernel,
}

impl Closure {
    pub fn of(source: &KernelSource, api: Api) -> Result<Self> {
        let body = source.host.clone().ok_or_else(|| {
            let message = format!(
                "kernel `{}` needs a GPU: the `{api}` device runs only Rust closures. Install a \
                 CUDA or OpenCL driver (PoCL runs OpenCL on a CPU) and choose its device; `pinflow \
                 devices` lists them",
                source.name
            );
            Error::new(ErrorKind::Unsupported, message)
        })?;
        Ok(Self { name: source.name.as_str().into(), body })
    }

    /// Runs one launch. An error is of kind `DeviceLost`.
    ///
    /// # Safety
    /// As for [`HostArgs::new`], until the call returns.
    pub unsafe fn run(&self, args: &[RawArg]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        let args = unsafe { HostArgs::new(args) };
        match panic::catch_unwind(AssertUnwindSafe(|| (self.body)(&args))) {
            Ok(result) => result.map_err(|e| e.context(format!("kernel `{}` failed", self.name))),
            Err(panic) => Err(Error::panicked(&format!("kernel `{}`", self.name), &*panic)),
        }
        .map_err(|error| error.with_kind(ErrorKind::DeviceLost))
    }
}
