//! Turns OpenCL's status codes into errors that say what to do.

use std::fmt;

use super::api::*;
use crate::backend::table::name_of;
use crate::{Error, ErrorKind};

/// What NVIDIA's driver returns after a kernel's illegal access.
const NVIDIA_FAULT: cl_int = -9999;

const LOST: &str = "Queued work failed, most often because a kernel went out of bounds, and the \
                    device cannot be trusted any more. Oclgrind finds such kernels.";

/// Calls a function that returns a status. The text completes "could not ...", and is formatted
/// only on failure.
macro_rules! call {
    ($cl:expr, $function:ident($($arg:expr),* $(,)?), $($action:tt)+) => {
        $cl.check($cl.$function($($arg),*), stringify!($function), format_args!($($action)+))
    };
}

/// [`call`], for a function that returns an object and stores its status through a last argument.
macro_rules! create {
    ($cl:expr, $function:ident($($arg:expr),* $(,)?), $($action:tt)+) => {{
        let mut status = CL_SUCCESS;
        let object = $cl.$function($($arg,)* &mut status);
        $cl.check(status, stringify!($function), format_args!($($action)+)).map(|()| object)
    }};
}

/// Reads a property of fixed size with one of the `clGet...Info` functions.
macro_rules! read {
    ($cl:expr, $function:ident($($arg:expr),*) as $type:ty, $($action:tt)+) => {{
        let mut value = <$type>::default();
        let (len, to) = (size_of::<$type>(), (&raw mut value).cast());
        $crate::backend::opencl::status::call!($cl, $function($($arg,)* len, to, std::ptr::null_mut()), $($action)+)
            .map(|()| value)
    }};
}

/// Reads a property of any length, as bytes, with one of the `clGet...Info` functions.
macro_rules! read_bytes {
    ($cl:expr, $function:ident($($arg:expr),*), $($action:tt)+) => {{
        use std::ptr::null_mut;
        use $crate::backend::opencl::status::call;
        let mut len = 0;
        call!($cl, $function($($arg,)* 0, null_mut(), &mut len), $($action)+).and_then(|()| {
            let mut bytes = vec![0_u8; len];
            call!($cl, $function($($arg,)* len, bytes.as_mut_ptr().cast(), null_mut()), $($action)+)?;
            Ok(bytes)
        })
    }};
}

pub(super) use {call, create, read, read_bytes};

impl Loader {
    #[inline]
    pub fn check(
        &self,
        status: cl_int,
        call: &str,
        action: fmt::Arguments<'_>,
    ) -> crate::Result<()> {
        if status == CL_SUCCESS {
            Ok(())
        } else {
            Err(error(status, call, action, diagnose(status, call)))
        }
    }
}

/// The error for a command that was accepted and then failed, after which the specification
/// promises nothing about its context.
pub(super) fn failed_command(status: cl_int) -> Error {
    error(status, "its event", format_args!("finish queued work"), (ErrorKind::DeviceLost, LOST))
}

/// `error`, told as a failure to get pinned host memory if it is for want of room.
pub(super) fn while_pinning(status: cl_int, call: &str, action: fmt::Arguments<'_>) -> Error {
    let diagnosis = match diagnose(status, call) {
        (kind, _) if kind == ErrorKind::OutOfMemory || status == CL_MAP_FAILURE => (
            ErrorKind::OutOfMemory,
            "The driver has no more pinned host memory to give: free some, or lower the pinned budget.",
        ),
        other => other,
    };
    error(status, call, action, diagnosis)
}

#[cold]
fn error(
    status: cl_int,
    call: &str,
    action: fmt::Arguments<'_>,
    (kind, remedy): (ErrorKind, &str),
) -> Error {
    let name = name_of(STATUSES, status).unwrap_or("an unknown status");
    let message = format!("could not {action}: {call} returned {status} ({name}). {remedy}");
    Error::new(kind, message.trim_end()).with_driver_code(status)
}

fn diagnose(status: cl_int, call: &str) -> (ErrorKind, &'static str) {
    use ErrorKind::*;
    match status {
        _ if matches!(call, "clFinish" | "clWaitForEvents") => (DeviceLost, LOST),
        NVIDIA_FAULT | CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST => (DeviceLost, LOST),
        CL_OUT_OF_RESOURCES if call == "clEnqueueNDRangeKernel" => {
            (Driver, "Use smaller blocks, or free some device memory.")
        }
        // Drivers allocate a buffer at its first use, so any command may be the one to find no
        // room.
        CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_RESOURCES => {
            (OutOfMemory, "Device memory is full: free some, or work in smaller pieces.")
        }
        CL_INVALID_BUFFER_SIZE => (
            OutOfMemory,
            "That is more than the device allows in one buffer: work in smaller pieces.",
        ),
        CL_OUT_OF_HOST_MEMORY => (OutOfMemory, "Host memory is full: free some."),
        CL_DEVICE_NOT_FOUND | CL_DEVICE_NOT_AVAILABLE | CL_PLATFORM_NOT_FOUND_KHR => {
            (Unavailable, "Install the device's OpenCL driver. `clinfo` lists what is there.")
        }
        CL_COMPILER_NOT_AVAILABLE => (Unsupported, "This driver cannot compile OpenCL C."),
        CL_BUILD_PROGRAM_FAILURE => (Compile, ""),
        CL_INVALID_KERNEL_NAME => {
            (Compile, "The source must have a `__kernel void` function of that name.")
        }
        CL_INVALID_ARG_SIZE | CL_INVALID_ARG_VALUE => {
            (InvalidInput, "Pass the type that the kernel declares.")
        }
        CL_INVALID_WORK_GROUP_SIZE | CL_INVALID_WORK_ITEM_SIZE | CL_INVALID_GLOBAL_WORK_SIZE => {
            (InvalidInput, "The kernel or the device does not take that grid: try smaller blocks.")
        }
        CL_INVALID_CONTEXT | CL_INVALID_COMMAND_QUEUE | CL_INVALID_MEM_OBJECT => {
            (Driver, "Was a borrowed handle released, or made in another context?")
        }
        _ => (Driver, ""),
    }
}
