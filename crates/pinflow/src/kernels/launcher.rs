//! The one way from a kernel's source to a launch, for the library's kernels and for the user's.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::backend::{Driver, Grid, KernelSource, RawArg, RawKernel, RawQueue};
use crate::{Error, Result};

/// A kernel that was built for the device of `driver`.
pub(crate) struct Launcher {
    raw: Box<dyn RawKernel>,
    driver: Arc<Driver>,
    pub name: String,
}

impl Launcher {
    pub(crate) fn build(driver: &Arc<Driver>, source: &KernelSource) -> Result<Self> {
        let raw = driver.call(|backend| backend.build(source))?;
        Ok(Self { raw, driver: driver.clone(), name: source.name.clone() })
    }

    pub(crate) fn max_block(&self) -> usize {
        self.raw.max_block()
    }

    /// Enqueues one launch. An empty grid launches nothing.
    ///
    /// # Safety
    /// `queue` and the memory are this device's. The arguments match the kernel's parameters, and
    /// the caller orders and keeps that memory until the launch is over.
    pub(crate) unsafe fn launch(&self, queue: RawQueue, grid: Grid, args: &[RawArg]) -> Result<()> {
        if grid.block.is_some_and(|block| block.contains(&0)) {
            let message = format!("{}: a block needs threads on each axis", self.name);
            return Err(Error::invalid(message));
        }
        if grid.threads.contains(&0) {
            return Ok(());
        }
        // SAFETY: the caller's promise is passed on, and the grid is not empty.
        self.driver.call(|_| unsafe { self.raw.launch(queue, grid, args) })
    }
}
