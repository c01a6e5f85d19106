//! Pinned host memory, which OpenCL offers only through a buffer.
//!
//! No command ever names such a buffer: its address is the host side of reads and writes of other
//! buffers. The portable way to that address is to map the buffer, once, for life.
//!
//! NVIDIA's driver backs a buffer with as much device memory again when it is first mapped, and its
//! own host memory is slow to allocate. But it pins the pages that a buffer is made over. So there
//! the buffer lies over huge pages of ours, and is never mapped.

use std::mem::transmute;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use super::api::*;
use super::context::Context;
use super::status::{check, while_pinning};
use super::tie::tie_host;
use crate::Result;
use crate::backend::host::Extents;
use crate::backend::{HostMemory, RawPinned};
use crate::sync::lock;

const ALIGNMENT: usize = 64;

pub(super) struct PinnedBuffers {
    /// Carries only maps and unmaps, so that they wait for no other work.
    queue: Owned,
    context: Arc<Context>,
    create_nv: Option<CreateBufferNv>,
    mappings: Mutex<Extents<()>>,
}

impl PinnedBuffers {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let offered = context.properties.has("cl_nv_create_buffer");
        let address = offered.then(|| context.extension(c"clCreateBufferNV")).flatten();
        // SAFETY: it is the function that the extension describes.
        let create_nv = unsafe { transmute::<Option<_>, Option<CreateBufferNv>>(address) };
        Ok(Self { queue: context.create_queue(0)?, context, create_nv, mappings: Mutex::default() })
    }

    pub fn alloc(&self, bytes: usize, fault_in: fn(&mut [u8])) -> Result<RawPinned> {
        let pinned = match self.create_nv {
            Some(create) => HostMemory::pages(bytes).and_then(|mut pages| {
                // SAFETY: the pages are new, so nobody else has them.
                fault_in(unsafe { pages.bytes.as_mut() });
                self.pin(create, &pages)
            }),
            None => self.map_aligned(bytes),
        };
        pinned.map_err(|error| while_pinning(error, bytes))
    }

    fn pin(&self, create: CreateBufferNv, pages: &HostMemory) -> Result<RawPinned> {
        let cl = &self.context;
        let bytes = pages.bytes.len();
        let mut status = CL_SUCCESS;
        let flags = CL_MEM_READ_WRITE | CL_MEM_USE_HOST_PTR;
        let first = pages.address();
        // SAFETY: the context is live, and the new buffer keeps the pages from here on.
        let handle = unsafe {
            let new = create(cl.ptr(), flags, CL_MEM_PINNED_NV, bytes, first as _, &mut status);
            check(status, "clCreateBufferNV", format_args!("pin memory"))?;
            tie_host(cl, Owned::new(new, cl.clReleaseMemObject), pages)?
        };
        lock(&self.mappings).insert(first..first + bytes, ());
        Ok(RawPinned { ptr: pages.ptr(), handle })
    }

    fn map_aligned(&self, bytes: usize) -> Result<RawPinned> {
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
        let cl = &self.context;
        let queue = self.queue.ptr();
        let buffer = pinned.handle as cl_mem;
        let start = self.extent(pinned.ptr.addr().get()).map_or(0, |extent| extent.start);
        lock(&self.mappings).remove(start);
        // SAFETY: `start` is the buffer's one mapping. Waiting makes the memory really come back.
        unsafe {
            if self.create_nv.is_none() {
                let host = start as _;
                enqueue!(cl, clEnqueueUnmapMemObject(queue, buffer, host), "unmap pinned memory")?;
                call!(cl, clFinish(queue), "unmap pinned memory")?;
            }
            call!(cl, clReleaseMemObject(buffer), "free pinned host memory")
        }
    }

    pub fn extent(&self, address: usize) -> Option<Range<usize>> {
        lock(&self.mappings).holding(address).map(|(range, ())| range)
    }

    fn map_new(&self, bytes: usize) -> Result<RawPinned> {
        let cl = &self.context;
        let queue = self.queue.ptr();
        let flags = CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR;
        let access = CL_MAP_READ | CL_MAP_WRITE;
        // SAFETY: the context is live, no host memory is passed, and the new buffer holds `bytes`.
        unsafe {
            let new =
                create!(cl, clCreateBuffer(cl.ptr(), flags, bytes, null_mut()), "pin memory")?;
            let buffer = Owned::new(new, cl.clReleaseMemObject);
            let ptr = cl.map(queue, new, 0..bytes, access, CL_TRUE)?;
            lock(&self.mappings).insert(ptr.addr().get()..ptr.addr().get() + bytes, ());
            Ok(RawPinned { ptr, handle: buffer.keep() })
        }
    }
}
