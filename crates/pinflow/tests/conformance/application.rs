//! The CUDA driver, as a program that hosts pinflow calls it.

use std::ffi::c_void;
use std::ptr::null_mut;

use libloading::Library;
use pinflow::{Api, Device};

pub type Handle = *mut c_void;

const NON_BLOCKING: u32 = 1;
pub const GLOBAL_CAPTURE: u32 = 0;

/// Calls a function of the driver, and gives its status.
macro_rules! cuda {
    ($driver:expr, $name:ident($($value:expr => $type:ty),*)) => {
        // SAFETY: the signature is that of cuda.h, and each caller passes live handles.
        unsafe {
            let symbol = concat!(stringify!($name), "\0").as_bytes();
            $driver.get::<unsafe extern "C" fn($($type),*) -> i32>(symbol).unwrap()($($value),*)
        }
    };
}

pub(crate) use cuda;

/// The driver, with the device's context current on this thread, and a stream of its own.
pub fn application(gpu: &Device) -> (Library, Handle) {
    assert_eq!(gpu.info().api, Api::Cuda, "this test needs PINFLOW_DEVICE=cuda");
    // SAFETY: the driver is loaded already, so no initialiser runs.
    let driver = unsafe { Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }) };
    let (driver, mut stream) = (driver.unwrap(), null_mut());
    assert_eq!(cuda!(driver, cuCtxSetCurrent(gpu.native_context() => Handle)), 0);
    assert_eq!(cuda!(driver, cuStreamCreate(&mut stream => *mut Handle, NON_BLOCKING => u32)), 0);
    (driver, stream)
}
