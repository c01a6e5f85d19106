//! Commands as OpenCL calls.

use std::ptr::{null, null_mut};

use super::api::*;
use crate::backend::{Command, Place};
use crate::{Error, Result};

/// Enqueues `command`, and stores its event in `event` unless that is null. With `blocking`, an
/// upload or download returns once the host memory is free.
///
/// # Safety
/// As for [`Backend::enqueue`](crate::backend::Backend::enqueue).
#[inline]
pub(super) unsafe fn enqueue(
    cl: &Loader,
    queue: cl_command_queue,
    command: Command,
    blocking: bool,
    event: *mut cl_event,
) -> Result<()> {
    // Each command begins with its queue, and ends with what it waits for and its own event.
    macro_rules! command {
        ($function:ident($($arg:expr),* $(,)?), $($action:tt)+) => {
            call!(cl, $function(queue, $($arg,)* 0, null(), event), $($action)+)
        };
    }
    let blocking = cl_bool::from(blocking);
    // SAFETY: the caller vouches for the queue and for every range that the command names. The
    // driver copies a pattern, an origin or a region during the call.
    unsafe {
        match command {
            Command::Upload { from, to, bytes } => command!(
                clEnqueueWriteBuffer(to.memory.ptr(), blocking, to.offset, bytes, from.cast()),
                "upload {bytes} bytes"
            ),
            Command::Download { from, to, bytes } => command!(
                clEnqueueReadBuffer(from.memory.ptr(), blocking, from.offset, bytes, to.cast()),
                "download {bytes} bytes"
            ),
            Command::Copy { from, to, bytes } => {
                let source = from.memory.ptr();
                let target = to.memory.ptr();
                command!(
                    clEnqueueCopyBuffer(source, target, from.offset, to.offset, bytes),
                    "copy {bytes} bytes on the device"
                )
            }
            Command::Zero { to, bytes } => {
                // A driver may store one pattern at a time, so it gets the widest that fits.
                let zero = [0_u8; 16];
                let pattern = zero.as_ptr().cast();
                let width = 1 << (to.offset | bytes | zero.len()).trailing_zeros();
                command!(
                    clEnqueueFillBuffer(to.memory.ptr(), pattern, width, to.offset, bytes),
                    "zero {bytes} bytes"
                )
            }
            Command::CopyRows { from, from_pitch, to, to_pitch, bytes, rows } => {
                let origin = |place: Place, pitch| [place.offset % pitch, place.offset / pitch, 0];
                let at_once = command!(
                    clEnqueueCopyBufferRect(
                        from.memory.ptr(),
                        to.memory.ptr(),
                        origin(from, from_pitch).as_ptr(),
                        origin(to, to_pitch).as_ptr(),
                        [bytes, rows, 1].as_ptr(),
                        from_pitch,
                        0,
                        to_pitch,
                        0,
                    ),
                    "copy {rows} rows of {bytes} bytes"
                );
                // Drivers refuse two pitches in one buffer, and some count the gaps between rows as
                // part of the copy.
                match at_once.as_ref().map_err(Error::driver_code) {
                    Err(Some(CL_INVALID_VALUE | CL_MEM_COPY_OVERLAP)) => command
                        .rows()
                        .try_for_each(|row| enqueue(cl, queue, row, false, null_mut())),
                    _ => at_once,
                }
            }
        }
    }
}
