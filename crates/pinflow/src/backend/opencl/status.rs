//! Calls OpenCL, and turns its status codes into errors that say what to do.

use std::fmt;

use super::api::*;
use crate::{Bytes, Error, ErrorKind, Result};

/// What NVIDIA's driver returns after a kernel's illegal access.
const NVIDIA_FAULT: cl_int = -9999;

const LOST: &str = "Queued work failed, most often because a kernel went out of bounds, and the \
                    device cannot be trusted any more. Oclgrind finds such kernels.";

/// Calls a function of the [`Loader`], in its turn, and gives what it returns.
macro_rules! raw {
    ($cl:expr, $function:ident($($arg:expr),* $(,)?)) => {{
        let _turn = $crate::backend::opencl::turns::take();
        $cl.$function.expect("the function was bound")($($arg),*)
    }};
}

/// Calls a function that returns a status. The text completes "could not ...", and is formatted
/// only on failure.
macro_rules! call {
    ($cl:expr, $function:ident $args:tt, $($action:tt)+) => {
        $crate::backend::opencl::status::check(
            raw!($cl, $function $args), stringify!($function), format_args!($($action)+))
    };
}

/// [`call`], for a command that waits for no event and gives none.
macro_rules! enqueue {
    ($cl:expr, $function:ident($($arg:expr),* $(,)?), $($action:tt)+) => {
        call!($cl, $function($($arg,)* 0, std::ptr::null(), std::ptr::null_mut()), $($action)+)
    };
}

/// [`call`], for a function that returns an object and stores its status through a last argument.
macro_rules! create {
    ($cl:expr, $function:ident($($arg:expr),* $(,)?), $($action:tt)+) => {{
        let mut status = CL_SUCCESS;
        let object = raw!($cl, $function($($arg,)* &mut status));
        $crate::backend::opencl::status::check(status, stringify!($function), format_args!($($action)+))
            .map(|()| object)
    }};
}

/// Reads a property with one of the `clGet...Info` functions: as a type of fixed size, or as bytes.
macro_rules! read {
    ($cl:expr, $function:ident($($arg:expr),*), $which:ident as $type:ty) => {{
        let mut value = <$type>::default();
        let len = size_of::<$type>();
        let to = (&raw mut value).cast();
        call!($cl, $function($($arg,)* $which, len, to, std::ptr::null_mut()), "read {}", stringify!($which))
            .map(|()| value)
    }};
    ($cl:expr, $function:ident($($arg:expr),*), $which:ident) => {{
        let get = |len, to, size| {
            call!($cl, $function($($arg,)* $which, len, to, size), "read {}", stringify!($which))
        };
        let mut len = 0;
        get(0, std::ptr::null_mut(), &raw mut len).and_then(|()| {
            let mut bytes = vec![0_u8; len];
            get(len, bytes.as_mut_ptr().cast(), std::ptr::null_mut()).map(|()| bytes)
        })
    }};
}

#[inline]
pub(super) fn check(status: cl_int, call: &str, action: fmt::Arguments<'_>) -> Result<()> {
    match status {
        CL_SUCCESS => Ok(()),
        _ => Err(error(status, call, action, diagnose(status, call))),
    }
}

/// The error for a command that was accepted and then failed, after which the specification
/// promises nothing about its context.
pub(super) fn failed_command(status: cl_int) -> Error {
    error(status, "its event", format_args!("finish queued work"), (ErrorKind::DeviceLost, LOST))
}

/// `failure`, told as a failure to get pinned host memory if it is for want of room.
pub(super) fn while_pinning(failure: Error, bytes: usize) -> Error {
    const FULL: &str =
        "The driver has no more pinned host memory to give: free some, or lower the pinned budget.";
    match failure.driver_code() {
        Some(status) if failure.kind() == ErrorKind::OutOfMemory || status == CL_MAP_FAILURE => {
            let action = format_args!("allocate {} of pinned host memory", Bytes(bytes));
            error(status, "the driver", action, (ErrorKind::OutOfMemory, FULL))
        }
        None if failure.kind() == ErrorKind::OutOfMemory => failure.context("pinned host memory"),
        _ => failure,
    }
}

#[cold]
fn error(
    status: cl_int,
    call: &str,
    action: fmt::Arguments<'_>,
    (kind, remedy): (ErrorKind, &str),
) -> Error {
    let name = name_of(status);
    let message = format!("could not {action}: {call} returned {status} ({name}). {remedy}");
    Error::new(kind, message.trim_end()).with_driver_code(status)
}

fn name_of(status: cl_int) -> &'static str {
    macro_rules! among {
        ($($name:ident)*) => {
            match status {
                $($name => stringify!($name),)*
                _ => "an unknown status",
            }
        };
    }
    among! {
        CL_DEVICE_NOT_FOUND CL_DEVICE_NOT_AVAILABLE CL_COMPILER_NOT_AVAILABLE
        CL_MEM_OBJECT_ALLOCATION_FAILURE CL_OUT_OF_RESOURCES CL_OUT_OF_HOST_MEMORY
        CL_PROFILING_INFO_NOT_AVAILABLE CL_MEM_COPY_OVERLAP CL_BUILD_PROGRAM_FAILURE CL_MAP_FAILURE
        CL_MISALIGNED_SUB_BUFFER_OFFSET CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST
        CL_INVALID_VALUE CL_INVALID_PLATFORM CL_INVALID_DEVICE CL_INVALID_CONTEXT
        CL_INVALID_QUEUE_PROPERTIES CL_INVALID_COMMAND_QUEUE CL_INVALID_HOST_PTR
        CL_INVALID_MEM_OBJECT CL_INVALID_BUILD_OPTIONS CL_INVALID_PROGRAM_EXECUTABLE
        CL_INVALID_KERNEL_NAME CL_INVALID_ARG_VALUE CL_INVALID_ARG_SIZE CL_INVALID_KERNEL_ARGS
        CL_INVALID_WORK_GROUP_SIZE CL_INVALID_WORK_ITEM_SIZE CL_INVALID_EVENT_WAIT_LIST
        CL_INVALID_EVENT CL_INVALID_OPERATION CL_INVALID_BUFFER_SIZE CL_INVALID_GLOBAL_WORK_SIZE
        CL_PLATFORM_NOT_FOUND_KHR
    }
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
