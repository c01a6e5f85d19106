//! Pinned host memory, which OpenCL offers only as the mapping of a buffer.
//!
//! Each buffer is mapped once, for life, and no command ever names it: its address is the host side
//! of reads and writes of other buffers.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{NonNull, null, null_mut};
use std::sync::{Arc, PoisonError, RwLock};

use super::api::*;
use super::context::Context;
use super::status::{call, while_pinning};
use crate::backend::RawPinned;
use crate::{Bytes, Error, ErrorKind, Result};

const ALIGNMENT: usize = 64;

pub(super) struct PinnedBuffers {
    context: Arc<Context>,
    /// Carries only maps and unmaps, so that they wait for no other work.
    queue: cl_command_queue,
    /// NVIDIA backs a standard host buffer with as much device memory again. This does not.
    create_nv: Option<CreateBufferNv>,
    /// The end of each mapping, by its start.
    mappings: RwLock<BTreeMap<usize, usize>>,
}

impl PinnedBuffers {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let (properties, mut create_nv) = (&context.properties, None);
        if properties.has("cl_nv_create_buffer") {
            let name = c"clCreateBufferNV".as_ptr();
            // SAFETY: the result is null, or the function that the extension describes.
            create_nv = unsafe {
                let address =
                    context.clGetExtensionFunctionAddressForPlatform(properties.platform, name);
                std::mem::transmute::<*mut c_void, Option<CreateBufferNv>>(address)
            };
        }
        Ok(Self {
            queue: context.create_queue(0)?,
            context,
            create_nv,
            mappings: RwLock::default(),
        })
    }

    pub fn alloc(&self, bytes: usize) -> Result<RawPinned> {
        let exact = self.map_new(bytes)?;
        if exact.ptr.addr().get().is_multiple_of(ALIGNMENT) {
            return Ok(exact);
        }
        // SAFETY: nothing has used the first buffer, and the second has room for the padding.
        unsafe {
            self.free(exact)?;
            let padded = self.map_new(bytes + ALIGNMENT)?;
            let padding = padded.ptr.addr().get().wrapping_neg() % ALIGNMENT;
            Ok(RawPinned { ptr: padded.ptr.add(padding), ..padded })
        }
    }

    /// # Safety
    /// `pinned` came from `alloc`, and no queued work uses it.
    pub unsafe fn free(&self, pinned: RawPinned) -> Result<()> {
        let cl = self.context.live()?;
        let start = self.extent(pinned.ptr.addr().get()).map_or(0, |extent| extent.start);
        self.mappings.write().unwrap_or_else(PoisonError::into_inner).remove(&start);
        // SAFETY: `start` is the buffer's one mapping. Waiting makes the memory really come back.
        unsafe {
            call!(
                cl,
                clEnqueueUnmapMemObject(
                    self.queue,
                    pinned.handle,
                    start as *mut _,
                    0,
                    null(),
                    null_mut()
                ),
                "unmap pinned host memory"
            )?;
            call!(cl, clFinish(self.queue), "unmap pinned host memory")?;
            call!(cl, clReleaseMemObject(pinned.handle), "free pinned host memory")
        }
    }

    pub fn extent(&self, address: usize) -> Option<Range<usize>> {
        let mappings = self.mappings.read().unwrap_or_else(PoisonError::into_inner);
        let (&start, &end) = mappings.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }

    fn map_new(&self, bytes: usize) -> Result<RawPinned> {
        let (cl, size, mut status) = (self.context.live()?, Bytes(bytes), CL_SUCCESS);
        let fail = |status, call| {
            cl.remember(while_pinning(
                status,
                call,
                format_args!("allocate {size} of pinned host memory"),
            ))
        };
        let (flags, host) = (CL_MEM_READ_WRITE, null_mut());
        // SAFETY: the context is live, and no host memory is passed.
        let (call, handle) = unsafe {
            match self.create_nv {
                Some(create) => (
                    "clCreateBufferNV",
                    create(cl.handle, flags, CL_MEM_LOCATION_HOST_NV, bytes, host, &mut status),
                ),
                None => (
                    "clCreateBuffer",
                    cl.clCreateBuffer(
                        cl.handle,
                        flags | CL_MEM_ALLOC_HOST_PTR,
                        bytes,
                        host,
                        &mut status,
                    ),
                ),
            }
        };
        if status != CL_SUCCESS {
            return Err(fail(status, call));
        }
        let (blocking, access) = (1, CL_MAP_READ | CL_MAP_WRITE);
        // SAFETY: the buffer is new, and holds `bytes`.
        let host = unsafe {
            cl.clEnqueueMapBuffer(
                self.queue,
                handle,
                blocking,
                access,
                0,
                bytes,
                0,
                null(),
                null_mut(),
                &mut status,
            )
        };
        let Some(ptr) = NonNull::new(host.cast::<u8>()).filter(|_| status == CL_SUCCESS) else {
            // SAFETY: nothing else knows the buffer.
            unsafe { cl.clReleaseMemObject(handle) };
            return Err(match status {
                CL_SUCCESS => Error::new(
                    ErrorKind::OutOfMemory,
                    format!("the driver gave no address for {size} of pinned host memory"),
                ),
                _ => fail(status, "clEnqueueMapBuffer"),
            });
        };
        let start = ptr.as_ptr() as usize;
        self.mappings.write().unwrap_or_else(PoisonError::into_inner).insert(start, start + bytes);
        Ok(RawPinned { ptr, handle })
    }
}

impl Drop for PinnedBuffers {
    fn drop(&mut self) {
        // SAFETY: the queue is ours.
        unsafe { self.context.clReleaseCommandQueue(self.queue) };
    }
}
