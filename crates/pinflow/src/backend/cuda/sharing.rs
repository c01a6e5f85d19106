//! Shared arrays on CUDA: pinned memory that kernels reach, and managed memory.
//!
//! One device attribute decides how managed memory passes between the CPU and the GPU. With
//! concurrent managed access, prefetch hints move it. Without, the CPU faults on any managed memory
//! that a running kernel could reach, so the memory is attached to the host while the CPU uses it.

use std::ffi::{c_int, c_uint};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::api::*;
use super::context::{Context, Entered};
use super::device::{CudaDevice, alloc_host, register_host};
use super::pointer::Pointer;
use super::properties::Properties;
use super::status::call;
use crate::backend::{
    Alignment, HostMemory, MapAccess, Offer, Placement, RawMemory, RawQueue, RawShared, Sharing,
};
use crate::sync::abandon;
use crate::{Bytes, ErrorKind, Result};

/// The largest page size of CUDA's hosts. What a discard does to part of a page is not documented.
const LARGEST_PAGE: usize = 64 << 10;

impl Sharing for CudaDevice {
    fn offers(&self) -> Vec<Offer> {
        let properties = &self.properties;
        let info = &self.properties.info;
        let host = Offer {
            cached: properties.caches_pinned,
            pinned: true,
            adopts: info.can_register.then_some(Alignment::ANY),
            ..Offer::ideal(Placement::HostMemory)
        };
        let managed = Offer {
            zero_copy: info.shares_memory,
            coherent: properties.concurrent_managed,
            adopts: Some(Alignment::ANY),
            ..Offer::ideal(Placement::Managed)
        };
        let offers = [properties.maps_host.then_some(host), properties.managed.then_some(managed)];
        offers.into_iter().flatten().collect()
    }

    fn mappable(&self) -> Option<Placement> {
        let Properties { maps_host, caches_pinned, info, .. } = &self.properties;
        (info.shares_memory && *maps_host && *caches_pinned).then_some(Placement::HostMemory)
    }

    unsafe fn share(
        &self,
        placement: Placement,
        bytes: usize,
        adopted: Option<&HostMemory>,
    ) -> Result<Box<dyn RawShared>> {
        Ok(match placement {
            Placement::Managed => Box::new(Managed::new(self, bytes, adopted)?),
            _ => Box::new(MappedHost::new(&self.context, bytes, adopted)?),
        })
    }
}

/// Pinned memory with an address on the device.
struct MappedHost {
    context: Arc<Context>,
    host: HostMemory,
    memory: RawMemory,
    origin: Origin,
}

#[derive(Clone, Copy)]
enum Origin {
    Allocated,
    Registered,
    /// Someone else pinned it.
    Foreign,
}

impl MappedHost {
    fn new(context: &Arc<Context>, bytes: usize, adopted: Option<&HostMemory>) -> Result<Self> {
        let cuda = context.enter()?;
        let size = Bytes(bytes);
        let (host, origin) = match adopted {
            None => {
                let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
                let bytes = NonNull::slice_from_raw_parts(alloc_host(&cuda, bytes, flags)?, bytes);
                (HostMemory { bytes, owner: None }, Origin::Allocated)
            }
            Some(host) => (host.clone(), pin(&cuda, host)?),
        };
        let mut this = Self { context: context.clone(), host, memory: RawMemory(0), origin };
        let host = this.host.ptr().as_ptr().cast();
        // SAFETY: the memory is pinned, and no work has been given it.
        unsafe {
            let status = cuda.cuMemHostGetDevicePointer_v2(&mut this.memory.0, host, 0);
            let action = format_args!("map {size} of pinned host memory into the device");
            let mapped = cuda.check(status, "cuMemHostGetDevicePointer", action);
            if mapped.is_err() && this.free().is_err() {
                abandon(this.host.clone());
            }
            mapped.map(|()| this)
        }
    }
}

fn pin(cuda: &Entered<'_>, host: &HostMemory) -> Result<Origin> {
    let start = host.address();
    let bytes = host.bytes.len();
    if Pointer::query(cuda, start)?.pinned_extent().is_some_and(|pin| start + bytes <= pin.end) {
        return Ok(Origin::Foreign);
    }
    // SAFETY: the allocation keeps `host` until it has been unregistered.
    unsafe { register_host(cuda, host.ptr(), bytes, CU_MEMHOSTREGISTER_DEVICEMAP) }?;
    Ok(Origin::Registered)
}

impl RawShared for MappedHost {
    fn memory(&self) -> RawMemory {
        self.memory
    }

    fn address(&self) -> Option<NonNull<u8>> {
        Some(self.host.ptr())
    }

    unsafe fn free(&self) -> Result<()> {
        let cuda = self.context.enter()?;
        let host = self.host.ptr().as_ptr().cast();
        // SAFETY: the memory is idle, and goes back the way that it came.
        unsafe {
            match self.origin {
                Origin::Allocated => call!(cuda, cuMemFreeHost(host), "free shared memory"),
                Origin::Registered => call!(cuda, cuMemHostUnregister(host), "unpin shared memory"),
                Origin::Foreign => Ok(()),
            }
        }
    }
}

struct Managed {
    context: Arc<Context>,
    start: usize,
    ours: bool,
    ordinal: c_int,
    /// The device, if it has concurrent access and so takes hints.
    concurrent: Option<CUdevice>,
}

impl Managed {
    fn new(device: &CudaDevice, bytes: usize, adopted: Option<&HostMemory>) -> Result<Self> {
        let cuda = device.context.enter()?;
        let properties = &device.properties;
        let mut start = adopted.map_or(0, HostMemory::address);
        if adopted.is_some() {
            Pointer::query(&cuda, start)?.check_managed(bytes, !properties.concurrent_managed)?;
        } else {
            // SAFETY: the driver writes one pointer.
            let status = unsafe { cuda.cuMemAllocManaged(&mut start, bytes, CU_MEM_ATTACH_GLOBAL) };
            let size = Bytes(bytes);
            cuda.check(
                status,
                "cuMemAllocManaged",
                format_args!("allocate {size} of managed memory"),
            )?;
        }
        let concurrent = properties.concurrent_managed.then_some(properties.device);
        let ours = adopted.is_none();
        let ordinal = properties.info.index as c_int;
        Ok(Self { context: device.context.clone(), start, ours, ordinal, concurrent })
    }

    unsafe fn attach(&self, RawQueue(stream): RawQueue, to: c_uint) -> Result<()> {
        let cuda = self.context.enter()?;
        // SAFETY: the stream is live, and `start` begins an allocation. A length of 0 means all.
        unsafe { call!(cuda, cuStreamAttachMemAsync(stream, self.start, 0, to), "attach memory") }
    }

    /// Moves the pages of `range` to `device`, which may be the CPU. With `discard`, whole pages
    /// arrive without their contents. Only a lost device is an error.
    unsafe fn hint(
        &self,
        RawQueue(stream): RawQueue,
        range: Range<usize>,
        device: CUdevice,
        discard: bool,
    ) -> Result<()> {
        let cuda = self.context.enter()?;
        let mut to = match device {
            CU_DEVICE_CPU => MemLocation { kind: CU_MEM_LOCATION_TYPE_HOST, id: 0 },
            _ => MemLocation { kind: CU_MEM_LOCATION_TYPE_DEVICE, id: self.ordinal },
        };
        let all = self.start + range.start..self.start + range.end;
        let mut first = all.start.next_multiple_of(LARGEST_PAGE);
        let mut whole = (all.end / LARGEST_PAGE * LARGEST_PAGE).saturating_sub(first);
        // `None` is the status of a function that the driver lacks.
        let succeeded = |status: Option<CUresult>, call| {
            let Some(status) = status else { return Ok(false) };
            match cuda.check(status, call, format_args!("move managed memory")) {
                Err(error) if error.kind() == ErrorKind::DeviceLost => Err(error),
                outcome => Ok(outcome.is_ok()),
            }
        };
        let mut rest = [all.clone(), 0..0];
        if discard && whole > 0 {
            // SAFETY: each list has one entry, and nothing needs the contents of those pages.
            let status = unsafe {
                cuda.cuMemDiscardAndPrefetchBatchAsync(
                    &mut first, &mut whole, 1, &mut to, &mut 0, 1, 0, stream,
                )
            };
            if succeeded(status, "cuMemDiscardAndPrefetchBatchAsync")? {
                rest = [all.start..first, first + whole..all.end];
            }
        }
        for part in rest.into_iter().filter(|part| !part.is_empty()) {
            // SAFETY: the stream is live, and a prefetch changes no contents.
            let status = unsafe {
                let new = cuda.cuMemPrefetchAsync_v2(part.start, part.len(), to, 0, stream);
                new.or_else(|| cuda.cuMemPrefetchAsync(part.start, part.len(), device, stream))
            };
            succeeded(status, "cuMemPrefetchAsync")?;
        }
        Ok(())
    }
}

impl RawShared for Managed {
    fn memory(&self) -> RawMemory {
        RawMemory(self.start)
    }

    fn address(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.start as *mut u8)
    }

    unsafe fn map(
        &self,
        queue: RawQueue,
        range: Range<usize>,
        access: MapAccess,
    ) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise is passed on, and the allocation's address is not null.
        unsafe {
            match self.concurrent {
                Some(_) => {
                    self.hint(queue, range.clone(), CU_DEVICE_CPU, access == MapAccess::Overwrite)
                }
                None => self.attach(queue, CU_MEM_ATTACH_HOST),
            }?;
            Ok(NonNull::new_unchecked((self.start + range.start) as *mut u8))
        }
    }

    unsafe fn unmap(&self, queue: RawQueue, _: NonNull<u8>) -> Result<()> {
        match self.concurrent {
            Some(_) => Ok(()),
            // SAFETY: the caller's promise is passed on.
            None => unsafe { self.attach(queue, CU_MEM_ATTACH_GLOBAL) },
        }
    }

    unsafe fn prefetch(&self, queue: RawQueue, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.concurrent.map_or(Ok(()), |device| unsafe { self.hint(queue, range, device, false) })
    }

    unsafe fn discard(&self, queue: RawQueue, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.concurrent.map_or(Ok(()), |device| unsafe { self.hint(queue, range, device, true) })
    }

    unsafe fn free(&self) -> Result<()> {
        if !self.ours {
            return Ok(());
        }
        let cuda = self.context.enter()?;
        // SAFETY: the memory is ours, and idle.
        unsafe { call!(cuda, cuMemFree_v2(self.start), "free managed memory") }
    }
}
