//! Mapping and unmapping a buffer, without waiting.

use std::ptr::{NonNull, null, null_mut};

use super::api::*;
use super::context::Context;
use super::status::{call, create};
use crate::backend::{MapAccess, Place, RawMemory, RawQueue};
use crate::{Error, ErrorKind, Result};

/// Each is as in [`Mapping`](crate::backend::Mapping).
impl Context {
    pub unsafe fn map(
        &self,
        queue: RawQueue,
        place: Place,
        bytes: usize,
        access: MapAccess,
    ) -> Result<NonNull<u8>> {
        let (cl, blocking) = (self.live()?, 0);
        let flags = match access {
            MapAccess::Read => CL_MAP_READ,
            MapAccess::Write => CL_MAP_READ | CL_MAP_WRITE,
            MapAccess::Overwrite => CL_MAP_WRITE_INVALIDATE_REGION,
        };
        // SAFETY: the handles are live, and the range lies in the buffer.
        let host = unsafe {
            create!(
                cl,
                clEnqueueMapBuffer(
                    queue.0,
                    place.memory.0,
                    blocking,
                    flags,
                    place.offset,
                    bytes,
                    0,
                    null(),
                    null_mut()
                ),
                "map {bytes} bytes"
            )?
        };
        NonNull::new(host.cast()).ok_or_else(|| {
            Error::new(
                ErrorKind::Driver,
                format!("clEnqueueMapBuffer gave no address for {bytes} bytes"),
            )
        })
    }

    pub unsafe fn unmap(&self, queue: RawQueue, memory: RawMemory, ptr: NonNull<u8>) -> Result<()> {
        let (cl, host) = (self.live()?, ptr.as_ptr().cast());
        // SAFETY: the handles are live, and `ptr` is a mapping of the buffer.
        unsafe {
            call!(
                cl,
                clEnqueueUnmapMemObject(queue.0, memory.0, host, 0, null(), null_mut()),
                "unmap a buffer"
            )
        }
    }
}
