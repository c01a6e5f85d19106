//! What a device is and can do.

use std::fmt;

/// The driver interface behind a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Api {
    /// NVIDIA's CUDA driver.
    Cuda,
    /// OpenCL 1.2 or later.
    OpenCl,
    /// The CPU: queues are threads, and kernels are Rust closures.
    Host,
    /// The simulated GPU, for tests.
    Sim,
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::OpenCl => "opencl",
            Self::Host => "host",
            Self::Sim => "sim",
        })
    }
}

/// A device's name and capabilities.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The driver interface.
    pub api: Api,
    /// Its number among the devices of that interface.
    pub index: usize,
    /// The product name.
    pub name: String,
    /// The driver and its version, in words.
    pub driver: String,
    /// Whether the driver calls it a GPU.
    pub is_gpu: bool,
    /// Its memory in bytes.
    pub memory: usize,
    /// The largest single allocation in bytes.
    pub max_allocation: usize,
    /// Whether it shares physical memory with the host, as a Jetson, a Mali or the CPU does.
    pub shares_memory: bool,
    /// Whether existing host memory can be page-locked in place.
    pub can_register: bool,
    /// Its PCI address, such as `0000:3b:00.0`, where the driver tells.
    pub pci_address: Option<String>,
}

impl DeviceInfo {
    /// The name that opens this device: `cuda:0`, `opencl:1` or `host`.
    pub fn id(&self) -> String {
        match self.api {
            Api::Cuda | Api::OpenCl => format!("{}:{}", self.api, self.index),
            Api::Host | Api::Sim => self.api.to_string(),
        }
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.id(), self.name)
    }
}
