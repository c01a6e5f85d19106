//! Finds the devices of all platforms, and what each can do, without a context.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::api::*;
use crate::backend::table::text_in;
use crate::backend::unavailable;
use crate::{Api, DeviceInfo, Error, ErrorKind, Result};

#[derive(Clone)]
pub(super) struct Properties {
    /// The `cl_platform_id` and the `cl_device_id`.
    pub platform: usize,
    pub device: usize,
    pub info: DeviceInfo,
    pub max_block: usize,
    pub is_oclgrind: bool,
    pub is_nvidia: bool,
    extensions: String,
}

impl Properties {
    /// Every usable device, GPUs first, and at least one. A broken platform does not hide the
    /// others.
    pub fn list(cl: &Loader) -> Result<Vec<Self>> {
        // SAFETY: each call writes at most `len` handles, and a count.
        let platforms = handles(|len, to, count| unsafe {
            call!(cl, clGetPlatformIDs(len, to, count), "find an OpenCL platform")
        });
        let mut usable = Vec::new();
        let mut problem = None;
        for platform in platforms.map_err(|error| error.with_kind(ErrorKind::Unavailable))? {
            // SAFETY: as above, and the platform is the loader's.
            let devices = handles(|len, to, count| unsafe {
                let all = CL_DEVICE_TYPE_ALL;
                call!(cl, clGetDeviceIDs(platform, all, len, to, count), "list devices")
            });
            for device in devices.unwrap_or_default() {
                // SAFETY: the device is the loader's.
                match unsafe { Self::query(cl, device) } {
                    Ok(properties) => usable.push(properties),
                    Err(error) => problem = Some(error.to_string()),
                }
            }
        }
        if usable.is_empty() {
            let problem = problem.as_deref().unwrap_or("no installed platform has one");
            return Err(unavailable(format!(
                "there is no usable OpenCL device: {problem}. Install the GPU's OpenCL driver, or PoCL for the CPU."
            )));
        }
        usable.sort_by_key(|properties| !properties.info.is_gpu);
        for (index, properties) in usable.iter_mut().enumerate() {
            properties.info.index = index;
        }
        Ok(usable)
    }

    /// Describes `device`, all but its index.
    ///
    /// # Safety
    /// `device` is live.
    pub unsafe fn query(cl: &Loader, device: cl_device_id) -> Result<Self> {
        macro_rules! property {
            ($($which:tt)+) => {
                // SAFETY: the device is live, and the driver is told how much it may write.
                unsafe { read!(cl, clGetDeviceInfo(device), $($which)+) }
            };
        }
        let text = |which| property!(which).map(|bytes| text_in(&bytes));
        let name = text(CL_DEVICE_NAME)?;
        let version = text(CL_DEVICE_VERSION)?;
        let Some((major, minor)) = parse_version(&version).filter(|&version| version >= (1, 2))
        else {
            let message = format!("{name} offers {version}, but pinflow needs OpenCL 1.2");
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        if property!(CL_DEVICE_AVAILABLE as cl_bool)? == 0 {
            return Err(unavailable(format!("{name} is marked as not available")));
        }
        let platform = property!(CL_DEVICE_PLATFORM as cl_platform_id)?;
        // SAFETY: the platform is the device's.
        let vendor = text_in(&unsafe { read!(cl, clGetPlatformInfo(platform), CL_PLATFORM_NAME) }?);
        let is_oclgrind = vendor == "Oclgrind";
        let is_nvidia = vendor.starts_with("NVIDIA");
        let kinds = property!(CL_DEVICE_TYPE as cl_bitfield)?;
        let unified = property!(CL_DEVICE_HOST_UNIFIED_MEMORY as cl_bool);
        let info = DeviceInfo {
            api: Api::OpenCl,
            index: 0,
            name,
            driver: format!("OpenCL {major}.{minor}, {vendor} {}", text(CL_DRIVER_VERSION)?),
            // Oclgrind, an interpreter, claims to be every kind of device.
            is_gpu: kinds & CL_DEVICE_TYPE_GPU != 0 && !is_oclgrind,
            memory: property!(CL_DEVICE_GLOBAL_MEM_SIZE as usize)?,
            max_allocation: property!(CL_DEVICE_MAX_MEM_ALLOC_SIZE as usize)?,
            shares_memory: unified.map_or(kinds == CL_DEVICE_TYPE_CPU, |unified| unified != 0),
            can_register: false,
            pci_address: None,
        };
        let max_block = property!(CL_DEVICE_MAX_WORK_GROUP_SIZE as usize)?;
        let mut properties = Self {
            platform: platform as usize,
            device: device as usize,
            info,
            max_block,
            is_oclgrind,
            is_nvidia,
            extensions: text(CL_DEVICE_EXTENSIONS)?,
        };
        if properties.has("cl_khr_pci_bus_info") {
            let address = property!(CL_DEVICE_PCI_BUS_INFO_KHR as [cl_uint; 4]).ok();
            properties.info.pci_address = address.map(|[domain, bus, slot, function]| {
                format!("{domain:04x}:{bus:02x}:{slot:02x}.{function:x}")
            });
        }
        Ok(properties)
    }

    pub fn has(&self, extension: &str) -> bool {
        self.extensions.split_whitespace().any(|name| name == extension)
    }
}

/// Asks `list` how many handles there are, and then for them.
fn handles(
    list: impl Fn(cl_uint, *mut *mut c_void, *mut cl_uint) -> Result<()>,
) -> Result<Vec<*mut c_void>> {
    let mut count = 0;
    list(0, null_mut(), &mut count)?;
    let mut handles = vec![null_mut(); count as usize];
    if count > 0 {
        list(count, handles.as_mut_ptr(), null_mut())?;
    }
    Ok(handles)
}

/// The numbers in `OpenCL 3.0 CUDA`.
fn parse_version(text: &str) -> Option<(u32, u32)> {
    let (major, minor) = text.split_whitespace().nth(1)?.split_once('.')?;
    Some((major.parse().ok()?, minor.split('.').next()?.parse().ok()?))
}
