//! The controls of a simulated GPU that take or give public handles.

use crate::sim::{Sim, Stall};
use crate::{Device, DeviceBuilder, Queue, Result};

impl Sim {
    /// Opens a device on this GPU.
    pub fn device(&self) -> Result<Device> {
        self.device_with(&Device::builder())
    }

    /// Opens a device on this GPU, with the budgets of `builder`.
    pub fn device_with(&self, builder: &DeviceBuilder) -> Result<Device> {
        Device::with_backend(self.backend(), builder)
    }

    /// Holds back all later work in `queue`, as a kernel would that ran until the guard is dropped.
    ///
    /// # Panics
    /// If the queue is not one of this GPU's.
    pub fn stall(&self, queue: &Queue) -> Stall {
        let ours = std::ptr::eq(queue.device().info(), self.backend().info());
        assert!(ours, "{queue:?} is not a queue of {self:?}");
        self.stall_raw(queue.handle().raw())
    }
}
