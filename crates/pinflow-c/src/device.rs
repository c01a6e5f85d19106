//! Opening a device, or borrowing the caller's context as one.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

use pinflow::{Device, DeviceBuilder};

use crate::arguments::{Versioned, create, nonzero, read_options, required, text, write_result};
use crate::status::{Result, call, destroy, pinflow_status};

/// One GPU, or the CPU, with its copy queues and memory pools. Open each device once: an array or
/// a queue works only with the opening that made it. The device closes when this handle and
/// everything made from it have been destroyed.
pub struct pinflow_device(pub(crate) Device);

/// A device's budgets.
#[repr(C)]
pub struct pinflow_device_options {
    /// Set it to `sizeof(pinflow_device_options)`.
    pub struct_size: usize,
    /// The most bytes of device memory that pinflow may hold. By default, all.
    pub memory: usize,
    /// The most bytes of pinned memory for staging. By default, 64 MiB.
    pub staging: usize,
    /// The most threads that a transfer keeps busy. By default, the process's share of the cores.
    pub threads: usize,
}

// SAFETY: it holds only numbers of eight bytes.
unsafe impl Versioned for pinflow_device_options {
    const NAME: &str = "pinflow_device_options";
    const FIRST_SIZE: usize = 32;
}

/// What a device is, and what it has done.
#[repr(C)]
pub struct pinflow_device_info {
    /// Set it to `sizeof(pinflow_device_info)`.
    pub struct_size: usize,
    /// The name that opens it: "cuda:0", "opencl:1" or "host".
    pub id: [c_char; 32],
    /// The product name.
    pub name: [c_char; 256],
    /// Warnings, one a line: that pinning failed, or that memory was leaked.
    pub notices: [c_char; 1024],
    /// Whether it shares physical memory with the host.
    pub shares_memory: bool,
    /// Its `CUcontext` or `cl_context`.
    pub native_context: *mut c_void,
    /// Its memory in bytes.
    pub memory: usize,
    /// The bytes of device memory that pinflow holds.
    pub memory_used: usize,
    /// The bytes delivered to device memory since it was opened.
    pub bytes_uploaded: usize,
    /// The bytes taken from device memory since it was opened.
    pub bytes_downloaded: usize,
}

// SAFETY: zero suits each field, and the last has eight bytes.
unsafe impl Versioned for pinflow_device_info {
    const NAME: &str = "pinflow_device_info";
    const FIRST_SIZE: usize = 1368;
}

/// # Safety
/// As for [`read_options`].
unsafe fn builder(options: *const pinflow_device_options) -> Result<DeviceBuilder> {
    // SAFETY: the caller's promise is passed on.
    let options = unsafe { read_options(options) }?;
    let builder =
        nonzero(options.memory).into_iter().fold(Device::builder(), DeviceBuilder::memory);
    let builder = nonzero(options.staging).into_iter().fold(builder, DeviceBuilder::staging);
    Ok(nonzero(options.threads).into_iter().fold(builder, DeviceBuilder::threads))
}

/// Opens the device called `name`: "auto", "cuda[:N]", "opencl[:N]" or "host". NULL takes the name
/// from `PINFLOW_DEVICE`, or else is "auto". `options` may be NULL.
///
/// A CUDA device works in the primary context, as the CUDA runtime does, so the runtime's streams,
/// events and pointers can be borrowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_device_open(
    name: *const c_char,
    options: *const pinflow_device_options,
    out: Option<&mut MaybeUninit<*mut pinflow_device>>,
) -> pinflow_status {
    // SAFETY: the caller vouches for the options and the string.
    create(out, || unsafe {
        let builder = builder(options)?;
        Ok(pinflow_device(match name.is_null() {
            true => builder.best()?,
            false => builder.open(&CStr::from_ptr(name).to_string_lossy())?,
        }))
    })
}

/// Works in your `CUcontext`, which outlives the device's closing. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_device_borrow_cuda(
    context: *mut c_void,
    options: *const pinflow_device_options,
    out: Option<&mut MaybeUninit<*mut pinflow_device>>,
) -> pinflow_status {
    create(out, || {
        required(std::ptr::NonNull::new(context), "context")?;
        // SAFETY: the caller vouches for the options and the context.
        Ok(pinflow_device(unsafe { builder(options)?.borrow_cuda(context) }?))
    })
}

/// Works on one `cl_device_id` of your `cl_context`, which it retains. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_device_borrow_opencl(
    context: *mut c_void,
    device_id: *mut c_void,
    options: *const pinflow_device_options,
    out: Option<&mut MaybeUninit<*mut pinflow_device>>,
) -> pinflow_status {
    // SAFETY: the caller vouches for the options and the handles.
    create(out, || unsafe {
        Ok(pinflow_device(builder(options)?.borrow_opencl(context, device_id)?))
    })
}

/// Makes another handle to the same opening.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_device_clone(
    device: Option<&pinflow_device>,
    out: Option<&mut MaybeUninit<*mut pinflow_device>>,
) -> pinflow_status {
    create(out, || Ok(pinflow_device(required(device, "device")?.0.clone())))
}

/// Describes the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_device_get_info(
    device: Option<&pinflow_device>,
    info: *mut pinflow_device_info,
) -> pinflow_status {
    let describe = || {
        required(std::ptr::NonNull::new(info), "info")?;
        let device = &required(device, "device")?.0;
        let facts = device.info();
        let traffic = device.traffic();
        Ok(pinflow_device_info {
            struct_size: 0,
            id: text(&facts.id()),
            name: text(&facts.name),
            notices: text(&device.notices().join("\n")),
            shares_memory: facts.shares_memory,
            native_context: device.native_context(),
            memory: facts.memory,
            memory_used: device.usage().used,
            bytes_uploaded: traffic.bytes_uploaded,
            bytes_downloaded: traffic.bytes_downloaded,
        })
    };
    // SAFETY: the caller vouches for the struct.
    call(|| unsafe { write_result(info, describe) })
}

/// Frees the device and pinned memory that is kept for reuse. On CUDA this waits for the whole GPU.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_device_trim(device: Option<&pinflow_device>) -> pinflow_status {
    call(|| required(device, "device").map(|device| device.0.trim()))
}

/// Destroys the handle. Closing the device waits for the work that still uses its memory.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_device_destroy(device: Option<Box<pinflow_device>>) {
    destroy(device);
}

/// Limits the bytes that pinflow pins in this process. The default is a quarter of its memory.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_set_pinned_budget(bytes: usize) -> pinflow_status {
    call(|| {
        pinflow::set_pinned_budget(bytes);
        Ok(())
    })
}
