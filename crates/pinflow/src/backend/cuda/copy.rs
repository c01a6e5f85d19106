//! Commands as driver calls.

use super::api::*;
use super::context::Entered;
use super::status::call;
use crate::Result;
use crate::backend::{Command, Place};

fn address(place: Place) -> CUdeviceptr {
    place.memory.0 + place.offset
}

/// # Safety
/// As for [`Backend::enqueue`](crate::backend::Backend::enqueue).
#[inline]
pub(super) unsafe fn enqueue(
    cuda: &Entered<'_>,
    stream: CUstream,
    command: Command,
    max_pitch: usize,
) -> Result<()> {
    // SAFETY: the caller vouches for the stream and for every range that the command names.
    unsafe {
        match command {
            Command::Upload { from, to, bytes } => call!(
                cuda,
                cuMemcpyHtoDAsync_v2(address(to), from.cast(), bytes, stream),
                "upload {bytes} bytes"
            ),
            Command::Download { from, to, bytes } => call!(
                cuda,
                cuMemcpyDtoHAsync_v2(to.cast(), address(from), bytes, stream),
                "download {bytes} bytes"
            ),
            Command::Copy { from, to, bytes } => call!(
                cuda,
                cuMemcpyDtoDAsync_v2(address(to), address(from), bytes, stream),
                "copy {bytes} bytes on the device"
            ),
            Command::Zero { to, bytes } => {
                call!(cuda, cuMemsetD8Async(address(to), 0, bytes, stream), "zero {bytes} bytes")
            }
            Command::CopyRows { from, from_pitch, to, to_pitch, bytes, rows } => {
                let (from, to) = (address(from), address(to));
                let copy = Memcpy2d {
                    srcMemoryType: CU_MEMORYTYPE_DEVICE,
                    srcDevice: from,
                    srcPitch: from_pitch,
                    dstMemoryType: CU_MEMORYTYPE_DEVICE,
                    dstDevice: to,
                    dstPitch: to_pitch,
                    WidthInBytes: bytes,
                    Height: rows,
                    ..Memcpy2d::default()
                };
                // The driver may also refuse a pitch that `cuMemAllocPitch` would not have chosen.
                if from_pitch.max(to_pitch) <= max_pitch {
                    let status = cuda.cuMemcpy2DAsync_v2(&copy, stream);
                    if status != CUDA_ERROR_INVALID_VALUE {
                        let action = format_args!("copy {rows} rows of {bytes} bytes");
                        return cuda.check(status, "cuMemcpy2DAsync", action);
                    }
                }
                (0..rows).try_for_each(|row| {
                    let (from, to) = (from + row * from_pitch, to + row * to_pitch);
                    call!(
                        cuda,
                        cuMemcpyDtoDAsync_v2(to, from, bytes, stream),
                        "copy row {row} of {rows}, each of {bytes} bytes"
                    )
                })
            }
        }
    }
}
