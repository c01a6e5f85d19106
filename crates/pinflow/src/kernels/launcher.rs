//! The one way from a kernel's source to a launch, for the library's kernels and for the user's.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::decode::value;
use crate::backend::{
    Api, Driver, Grid, KernelSource, Place, RawArg, RawKernel, RawMemory, RawQueue,
};
use crate::{Error, Result};

/// Bytes of device memory that a kernel uses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub place: Place,
    pub bytes: usize,
}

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

    /// Two arguments: memory, and the `u64` offset in it, which is zero unless the device is
    /// OpenCL's. So a kernel's Rust form gets exactly these bytes, and `sim` checks only them.
    pub(crate) fn span(&self, span: Span, writable: bool) -> [RawArg; 2] {
        let Place { memory, offset } = span.place;
        let at = if self.driver.info().api == Api::OpenCl { offset } else { 0 };
        let memory = RawMemory(memory.0 + (offset - at));
        [RawArg::Memory { memory, bytes: at + span.bytes, writable }, value(at as u64)]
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
