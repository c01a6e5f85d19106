//! Commands as OpenCL calls.

use std::ptr::{null, null_mut};

use super::api::*;
use super::context::Context;
use super::status::call;
use crate::Result;
use crate::backend::{Command, Place};

/// Enqueues `command`. With `blocking`, an upload or download returns once the host memory is free.
///
/// # Safety
/// As for [`Backend::enqueue`](crate::backend::Backend::enqueue).
#[inline]
pub(super) unsafe fn enqueue(
    cl: &Context,
    queue: cl_command_queue,
    command: Command,
    blocking: bool,
) -> Result<()> {
    // SAFETY: the caller's promise is passed on.
    unsafe { enqueue_with_event(cl, queue, command, blocking, null_mut()) }
}

/// Like [`enqueue`], and stores the command's event in `event` unless that is null.
#[inline]
pub(super) unsafe fn enqueue_with_event(
    cl: &Context,
    queue: cl_command_queue,
    command: Command,
    blocking: bool,
    event: *mut cl_event,
) -> Result<()> {
    let (blocking, after) = (cl_bool::from(blocking), null());
    // SAFETY: the caller vouches for the queue and for every range that the command names. The
    // driver copies a pattern, an origin or a region during the call.
    unsafe {
        match command {
            Command::Upload { from, to, bytes } => call!(
                cl,
                clEnqueueWriteBuffer(
                    queue,
                    to.memory.0,
                    blocking,
                    to.offset,
                    bytes,
                    from.cast(),
                    0,
                    after,
                    event
                ),
                "upload {bytes} bytes"
            ),
            Command::Download { from, to, bytes } => call!(
                cl,
                clEnqueueReadBuffer(
                    queue,
                    from.memory.0,
                    blocking,
                    from.offset,
                    bytes,
                    to.cast(),
                    0,
                    after,
                    event
                ),
                "download {bytes} bytes"
            ),
            Command::Copy { from, to, bytes } => call!(
                cl,
                clEnqueueCopyBuffer(
                    queue,
                    from.memory.0,
                    to.memory.0,
                    from.offset,
                    to.offset,
                    bytes,
                    0,
                    after,
                    event
                ),
                "copy {bytes} bytes on the device"
            ),
            Command::Zero { to, bytes } => {
                // A driver may store one pattern at a time, so it gets the widest that fits.
                let zero = [0_u8; 16];
                let (pattern, width) =
                    (zero.as_ptr().cast(), 1 << (to.offset | bytes | zero.len()).trailing_zeros());
                call!(
                    cl,
                    clEnqueueFillBuffer(
                        queue,
                        to.memory.0,
                        pattern,
                        width,
                        to.offset,
                        bytes,
                        0,
                        after,
                        event
                    ),
                    "zero {bytes} bytes"
                )
            }
            Command::CopyRows { from, from_pitch, to, to_pitch, bytes, rows } => {
                let origin = |place: Place, pitch| [place.offset % pitch, place.offset / pitch, 0];
                let status = cl.clEnqueueCopyBufferRect(
                    queue,
                    from.memory.0,
                    to.memory.0,
                    origin(from, from_pitch).as_ptr(),
                    origin(to, to_pitch).as_ptr(),
                    [bytes, rows, 1].as_ptr(),
                    from_pitch,
                    0,
                    to_pitch,
                    0,
                    0,
                    after,
                    event,
                );
                // Drivers refuse two pitches in one buffer, and some count the gaps between rows as
                // part of the copy.
                if !matches!(status, CL_INVALID_VALUE | CL_MEM_COPY_OVERLAP) {
                    let action = format_args!("copy {rows} rows of {bytes} bytes");
                    return cl.check(status, "clEnqueueCopyBufferRect", action);
                }
                (0..rows).try_for_each(|row| {
                    let from = Place { offset: from.offset + row * from_pitch, ..from };
                    let to = Place { offset: to.offset + row * to_pitch, ..to };
                    enqueue(cl, queue, Command::Copy { from, to, bytes }, false)
                })
            }
        }
    }
}
