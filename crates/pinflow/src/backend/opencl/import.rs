//! Arm's `cl_arm_import_memory`, which gives host pages to a Mali.
//!
//! Old drivers do not say which kinds of memory they import, so the first import is preceded by a
//! trial that must show writes passing both ways. They also refuse copies and fills of imported
//! buffers, and a kernel then does those.

use std::ffi::c_void;
use std::ptr::null;
use std::sync::OnceLock;

use super::api::*;
use super::context::Context;
use super::kernel::{Kernel, Programs};
use super::status::check;
use super::tie::tie_host;
use crate::backend::{Command, HostMemory, Place, RawArg, RawKernel, RawMemory, RawQueue};
use crate::platform::PAGE;
use crate::{Bytes, Error, ErrorKind, Grid, KernelSource, Result};

/// `clImportMemoryARM_t` without its `Option`.
pub(super) type ImportMemory =
    unsafe extern "C" fn(cl_context, u64, *const isize, *mut c_void, usize, *mut cl_int) -> cl_mem;

/// The bytes that one thread of `MOVE` takes.
const RUN: usize = 16;

/// Copies rows, or with no source, zeroes them.
const MOVE: &str = "
kernel void move_rows(global const uchar *from, ulong from_first, ulong from_pitch,
                      global uchar *to, ulong to_first, ulong to_pitch, ulong bytes, ulong rows) {
    ulong runs = (bytes + 15) / 16, row = get_global_id(0) / runs, at = get_global_id(0) % runs * 16;
    if (row >= rows) return;
    ulong source = from_first + row * from_pitch + at;
    to += to_first + row * to_pitch + at;
    if (at + 16 <= bytes) vstore16(from ? vload16(0, from + source) : (uchar16)0, 0, to);
    else for (ulong i = 0; at + i < bytes; i++) to[i] = from ? from[source + i] : 0;
}";

pub(super) struct Import {
    function: ImportMemory,
    /// The kernel of a trial that passed, or why it did not.
    trial: OnceLock<Result<Kernel>>,
}

impl Import {
    /// Present unless the driver lacks the extension, or names its kinds and host memory is not one.
    pub fn find(cl: &Context) -> Option<Self> {
        let has = |kind: &str| cl.properties.has(&format!("cl_arm_import_memory{kind}"));
        let others = ["_dma_buf", "_protected", "_android_hardware_buffer"];
        if !has("_host") && (!has("") || others.into_iter().any(has)) {
            return None;
        }
        let address = cl.extension(c"clImportMemoryARM")?;
        // SAFETY: it is the function that the extension describes.
        let function =
            unsafe { std::mem::transmute::<*mut c_void, ImportMemory>(address.as_ptr()) };
        Some(Self { function, trial: OnceLock::new() })
    }

    /// A buffer that is the whole pages of `host`, and keeps them.
    pub fn buffer(&self, cl: &Context, programs: &Programs, host: &HostMemory) -> Result<usize> {
        self.trial.get_or_init(|| self.run_trial(cl, programs)).as_ref().map_err(Error::clone)?;
        self.import(cl, host)
    }

    /// Does by a kernel what the driver has refused with `refusal`, if an import can be the cause.
    ///
    /// # Safety
    /// As for [`Backend::enqueue`](crate::backend::Backend::enqueue).
    pub unsafe fn run_as_kernel(
        &self,
        queue: RawQueue,
        command: Command,
        refusal: Error,
    ) -> Result<()> {
        let (Some(Ok(kernel)), Some(CL_INVALID_OPERATION)) =
            (self.trial.get(), refusal.driver_code())
        else {
            return Err(refusal);
        };
        let nothing = RawMemory(0).at(0);
        let (from, to, bytes, rows) = match command {
            Command::Copy { from, to, bytes } => ((from, 0), (to, 0), bytes, 1),
            Command::Zero { to, bytes } => ((nothing, 0), (to, 0), bytes, 1),
            Command::CopyRows { from, from_pitch, to, to_pitch, bytes, rows } => {
                ((from, from_pitch), (to, to_pitch), bytes, rows)
            }
            _ => return Err(refusal),
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { move_rows(kernel, queue, [from, to], bytes, rows) }
    }

    fn import(&self, cl: &Context, host: &HostMemory) -> Result<usize> {
        let first = host.ptr().as_ptr().cast();
        let bytes = host.bytes.len();
        let mut status = CL_SUCCESS;
        // SAFETY: with no properties it imports host memory, which the new buffer then keeps.
        unsafe {
            let buffer =
                (self.function)(cl.ptr(), CL_MEM_READ_WRITE, null(), first, bytes, &mut status);
            check(status, "clImportMemoryARM", format_args!("import {}", Bytes(bytes)))?;
            tie_host(cl, Owned::new(buffer, cl.clReleaseMemObject), host)
        }
    }

    /// Has the kernel copy what the host writes into an imported page to its other half, twice.
    fn run_trial(&self, cl: &Context, programs: &Programs) -> Result<Kernel> {
        const HALF: usize = PAGE / 2;
        let kernel = programs.kernel(&KernelSource::new("move_rows").opencl(MOVE))?;
        let page = HostMemory::pages(PAGE)?;
        let queue = cl.create_queue(0)?;
        let memory = RawMemory(self.import(cl, &page)?);
        let halves = [(memory.at(0), 0), (memory.at(HALF), 0)];
        // SAFETY: the host touches the page only while the queue is idle, and the buffer keeps it.
        unsafe {
            let _buffer = Owned::new(memory.ptr(), cl.clReleaseMemObject);
            for value in [0x5a, 0xc3] {
                page.ptr().write_bytes(value, HALF);
                move_rows(&kernel, RawQueue(queue.ptr() as usize), halves, HALF, 1)?;
                call!(cl, clFinish(queue.ptr()), "try out an import")?;
                if page.bytes.as_ref()[HALF..] != [value; HALF] {
                    let message = "the driver accepts an import, but the host and kernels do not \
                                   see the same bytes";
                    return Err(Error::new(ErrorKind::Unsupported, message));
                }
            }
        }
        Ok(kernel)
    }
}

/// `sides` are the source and the destination, each with its pitch.
unsafe fn move_rows(
    kernel: &Kernel,
    queue: RawQueue,
    sides: [(Place, usize); 2],
    bytes: usize,
    rows: usize,
) -> Result<()> {
    let number = |value: usize| RawArg::Value(value.to_ne_bytes()[..].into());
    let sides = sides.into_iter().flat_map(|(Place { memory, offset }, pitch)| {
        [RawArg::Memory { memory, bytes, writable: true }, number(offset), number(pitch)]
    });
    let args: Vec<_> = sides.chain([number(bytes), number(rows)]).collect();
    // SAFETY: the arguments match, and the caller vouches for the ranges.
    unsafe { kernel.launch(queue, Grid::linear(bytes.div_ceil(RUN) * rows), &args) }
}
