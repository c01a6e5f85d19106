//! Shared arrays on OpenCL. Whatever lies beneath, kernels and commands get a `cl_mem`.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

use super::api::*;
use super::context::Context;
use super::copy;
use super::device::OpenClDevice;
use super::status::{call, create, read};
use crate::backend::{
    Alignment, Command, HostMemory, MapAccess, Mapping, Offer, Place, Placement, RawMemory,
    RawQueue, RawShared, Sharing,
};
use crate::platform::PAGE;
use crate::{Bytes, Error, ErrorKind, Result};

const INTEL: cl_uint = 0x8086;

/// Intel's rule for a buffer over host memory with no copy, which is the strictest known.
const HOST_PTR_RULE: Alignment = Alignment { start: PAGE, size: 64 };
/// An import pins whole pages, and fails if another has one of them.
const IMPORT_RULE: Alignment = Alignment { start: PAGE, size: PAGE };

/// What the device of `cl` has, best first.
pub(super) fn offers(cl: &Context, imports: bool) -> Vec<Offer> {
    let (device, info) = (cl.properties.device, &cl.properties.info);
    // SAFETY: the device is live. One of OpenCL 1.2 refuses the second question.
    let (vendor, svm) = unsafe {
        (
            read!(cl, clGetDeviceInfo(device, CL_DEVICE_VENDOR_ID) as cl_uint, "name a vendor"),
            read!(cl, clGetDeviceInfo(device, CL_DEVICE_SVM_CAPABILITIES) as u64, "ask after SVM"),
        )
    };
    // Across a bus, SVM migrates whole buffers behind our back, and a mirror does better.
    let svm = svm.ok().filter(|_| info.shares_memory).unwrap_or(0);
    let is_pocl_cpu = !info.is_gpu && info.driver.contains("Portable Computing Language");
    let mapped = |placement| Offer { coherent: false, ..Offer::ideal(placement) };
    let offers = [
        (svm & CL_DEVICE_SVM_FINE_GRAIN_BUFFER != 0).then_some(Offer::ideal(Placement::FineSvm)),
        (svm & CL_DEVICE_SVM_COARSE_GRAIN_BUFFER != 0).then_some(mapped(Placement::CoarseSvm)),
        imports
            .then_some(Offer { adopts: Some(IMPORT_RULE), ..Offer::ideal(Placement::ArmImport) }),
        // An equal address proves nothing: a Mali copies behind it.
        Some(Offer {
            zero_copy: info.shares_memory && (is_pocl_cpu || vendor.is_ok_and(|id| id == INTEL)),
            adopts: Some(HOST_PTR_RULE),
            ..mapped(Placement::UseHostPtr)
        }),
        Some(Offer {
            zero_copy: info.shares_memory,
            lasting_address: false,
            ..mapped(Placement::AllocHostPtr)
        }),
    ];
    offers.into_iter().flatten().collect()
}

impl Sharing for OpenClDevice {
    fn offers(&self) -> Vec<Offer> {
        self.offers.clone()
    }

    unsafe fn share(
        &self,
        placement: Placement,
        bytes: usize,
        adopted: Option<&HostMemory>,
    ) -> Result<Box<dyn RawShared>> {
        self.check_size(bytes)?;
        let (cl, context) = (self.context.live()?, self.context.clone());
        let size = adopted.map_or(bytes.next_multiple_of(PAGE), |_| bytes);
        let host = || adopted.cloned().map_or_else(|| HostMemory::pages(size), Ok);
        let (handle, start, svm) = match (placement, &self.import) {
            (Placement::AllocHostPtr, _) => (self.alloc_mappable(bytes)?.0, None, false),
            (Placement::FineSvm | Placement::CoarseSvm, _) => {
                let (handle, start) = svm_buffer(cl, bytes, placement == Placement::FineSvm)?;
                (handle, Some(start), true)
            }
            (Placement::ArmImport, Some(import)) => {
                let host = host()?;
                (import.buffer(cl, &self.programs, &host)?, Some(host.address()), false)
            }
            _ => {
                let host = host()?;
                // SAFETY: the buffer is new, and keeps the memory from here on.
                let handle = unsafe { keeping(cl, buffer_over(cl, host.address(), size)?, &host) }?;
                (handle, Some(host.address()), false)
            }
        };
        Ok(Box::new(Buffer { context, handle, bytes, start, svm }))
    }
}

/// # Safety
/// The memory stays allocated for as long as the driver has the buffer.
unsafe fn buffer_over(cl: &Context, start: usize, bytes: usize) -> Result<cl_mem> {
    let flags = CL_MEM_READ_WRITE | CL_MEM_USE_HOST_PTR;
    // SAFETY: the caller's promise is passed on.
    unsafe {
        create!(
            cl,
            clCreateBuffer(cl.handle, flags, bytes, start as *mut c_void),
            "make a buffer of {} of host memory",
            Bytes(bytes)
        )
    }
}

/// A buffer whose storage is new shared virtual memory, and the address of that.
fn svm_buffer(cl: &Context, bytes: usize, fine: bool) -> Result<(cl_mem, usize)> {
    let flags = CL_MEM_READ_WRITE | if fine { CL_MEM_SVM_FINE_GRAIN_BUFFER } else { 0 };
    // SAFETY: the context is live. The memory is freed only after its buffer.
    unsafe {
        let Some(start) = cl.clSVMAlloc(cl.handle, flags, bytes, 0).filter(|p| !p.is_null()) else {
            let message = format!("clSVMAlloc gave no address for {}", Bytes(bytes));
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        };
        let handle = buffer_over(cl, start as usize, bytes);
        Ok((handle.inspect_err(|_| _ = cl.clSVMFree(cl.handle, start))?, start as usize))
    }
}

/// Gives `buffer` a share in `host`, which a driver may touch until some time after the release.
/// After an error, the buffer has been released.
///
/// # Safety
/// `buffer` is new, and ours alone.
pub(super) unsafe fn keeping(cl: &Context, buffer: cl_mem, host: &HostMemory) -> Result<cl_mem> {
    unsafe extern "system" fn let_go(_: cl_mem, share: *mut c_void) {
        // SAFETY: this is the box from below, and the driver calls once.
        drop(unsafe { Box::from_raw(share.cast::<HostMemory>()) });
    }
    let share = Box::into_raw(Box::new(host.clone())).cast();
    // SAFETY: the buffer is live, and no command has named it.
    unsafe {
        let kept = call!(
            cl,
            clSetMemObjectDestructorCallback(buffer, Some(let_go), share),
            "tie host memory to its buffer"
        );
        if kept.is_err() {
            cl.clReleaseMemObject(buffer);
            let_go(buffer, share);
        }
        kept.map(|()| buffer)
    }
}

struct Buffer {
    context: Arc<Context>,
    handle: cl_mem,
    bytes: usize,
    /// The host memory beneath it, if we know it.
    start: Option<usize>,
    svm: bool,
}

impl Buffer {
    fn at(&self, offset: usize) -> Place {
        Place { memory: self.memory(), offset }
    }

    unsafe fn migrate(&self, queue: RawQueue, flags: cl_bitfield) -> Result<()> {
        let cl = self.context.live()?;
        // SAFETY: the handles are live, and the buffer is not mapped.
        unsafe {
            call!(
                cl,
                clEnqueueMigrateMemObjects(queue.0, 1, &self.handle, flags, 0, null(), null_mut()),
                "move a buffer to the device"
            )
        }
    }
}

impl RawShared for Buffer {
    fn memory(&self) -> RawMemory {
        RawMemory(self.handle)
    }

    fn address(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.start? as *mut u8)
    }

    unsafe fn map(
        &self,
        queue: RawQueue,
        range: Range<usize>,
        access: MapAccess,
    ) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.context.map(queue, self.at(range.start), range.len(), access) }
    }

    unsafe fn unmap(&self, queue: RawQueue, ptr: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.context.unmap(queue, self.memory(), ptr) }
    }

    unsafe fn prefetch(&self, queue: RawQueue, _: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.migrate(queue, 0) }
    }

    unsafe fn forgo(&self, queue: RawQueue, range: Range<usize>) -> Result<()> {
        if range.len() < self.bytes {
            return Ok(());
        }
        // SAFETY: the caller's promise is passed on. The fill, which runs at the device's own
        // speed, leaves nothing undefined for an overwrite that misses some bytes.
        unsafe {
            self.migrate(queue, CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED)?;
            let fill = Command::Zero { to: self.at(0), bytes: self.bytes };
            copy::enqueue(&self.context, queue.0, fill, false)
        }
    }

    unsafe fn free(&self) -> Result<()> {
        let cl = &*self.context;
        // SAFETY: this gives up our one reference, and then the idle memory beneath.
        unsafe {
            call!(cl, clReleaseMemObject(self.handle), "free shared memory")?;
            if let Some(start) = self.start.filter(|_| self.svm) {
                cl.clSVMFree(cl.handle, start as *mut c_void);
            }
        }
        Ok(())
    }
}
