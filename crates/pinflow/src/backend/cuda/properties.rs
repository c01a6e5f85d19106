//! What the driver tells about a device without a context.

use std::ffi::c_int;

use super::api::*;
use super::status::call;
use crate::backend::table::text_in;
use crate::backend::{Stack, unavailable};
use crate::{Api, DeviceInfo, Result};

/// The first compute capability (Xavier) at which a Jetson's CPU caches pinned memory.
const FIRST_COHERENT_JETSON: c_int = 72;

pub(super) struct Properties {
    pub device: CUdevice,
    pub info: DeviceInfo,
    /// The compute capability without its dot: 90 for `sm_90`.
    pub architecture: c_int,
    /// The newest major version of CUDA that the driver runs.
    pub cuda_major: c_int,
    pub max_pitch: usize,
    /// The limits of layered textures.
    pub largest_stack: Stack,
    pub registers_read_only: bool,
    /// Whether kernels can work in pinned memory.
    pub maps_host: bool,
    pub caches_pinned: bool,
    pub managed: bool,
    /// Whether the CPU may touch managed memory while kernels run.
    pub concurrent_managed: bool,
}

impl Properties {
    /// How many devices there are, which is at least one.
    pub fn count(driver: &Driver) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the driver writes one integer.
        unsafe { call!(driver, cuDeviceGetCount(&mut count), "count the CUDA devices")? };
        match usize::try_from(count) {
            Ok(count @ 1..) => Ok(count),
            _ => Err(unavailable(
                "the CUDA driver sees no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
            )),
        }
    }

    /// Describes device `index`, which is below [`Self::count`].
    pub fn query(driver: &Driver, index: usize) -> Result<Self> {
        let mut device = 0;
        let mut version = 0;
        let mut memory = 0;
        let mut name = [0_u8; 256];
        let mut pci = [0_u8; 32];
        // SAFETY: each call writes one value, or at most the given length of text.
        let has_pci = unsafe {
            call!(driver, cuDeviceGet(&mut device, index as c_int), "find cuda:{index}")?;
            call!(driver, cuDriverGetVersion(&mut version), "read the driver's version")?;
            call!(driver, cuDeviceTotalMem_v2(&mut memory, device), "size cuda:{index}")?;
            let text = name.as_mut_ptr().cast();
            call!(driver, cuDeviceGetName(text, name.len() as c_int, device), "name cuda:{index}")?;
            driver.cuDeviceGetPCIBusId(pci.as_mut_ptr().cast(), pci.len() as c_int, device)
        } == CUDA_SUCCESS;

        // A driver refuses attributes that are newer than itself, and lacks those features.
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the driver writes one integer.
            let status = unsafe { driver.cuDeviceGetAttribute(&mut value, which, device) };
            if status == CUDA_SUCCESS { value } else { 0 }
        };
        let size = |which| usize::try_from(attribute(which)).unwrap_or(0);
        let integrated = attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0;
        let architecture = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
        Ok(Self {
            device,
            architecture,
            cuda_major: version / 1000,
            max_pitch: size(CU_DEVICE_ATTRIBUTE_MAX_PITCH),
            largest_stack: Stack {
                count: size(CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_LAYERS),
                height: size(CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_HEIGHT),
                width: size(CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_WIDTH),
            },
            registers_read_only: attribute(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)
                != 0,
            maps_host: attribute(CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY) != 0,
            caches_pinned: !integrated || architecture >= FIRST_COHERENT_JETSON,
            managed: attribute(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY) != 0,
            concurrent_managed: attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) != 0,
            info: DeviceInfo {
                api: Api::Cuda,
                index,
                name: text_in(&name),
                driver: format!("CUDA {}.{}", version / 1000, version % 1000 / 10),
                is_gpu: true,
                memory,
                max_allocation: memory,
                shares_memory: integrated,
                can_register: attribute(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED) != 0,
                pci_address: has_pci.then(|| text_in(&pci).to_lowercase()),
            },
        })
    }
}
