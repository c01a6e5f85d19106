//! Building and launching kernels.
//!
//! Releasing a program can wait for the device, so each source is built once and kept for the
//! device's life.

use std::collections::HashMap;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, PoisonError};

use super::api::*;
use super::context::Context;
use super::status::{call, create, read, read_bytes};
use crate::backend::launch::{Shape, c_text, check_count};
use crate::backend::table::text_in;
use crate::backend::{RawArg, RawKernel, RawQueue};
use crate::{Error, ErrorKind, Grid, KernelSource, Result};

pub(super) struct Programs {
    context: Arc<Context>,
    built: Mutex<HashMap<String, cl_program>>,
}

impl Programs {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, built: Mutex::default() }
    }

    pub fn kernel(&self, source: &KernelSource) -> Result<Kernel> {
        let (cl, name) = (self.context.live()?, &source.name);
        let Some(text) = source.opencl.as_deref() else {
            let message = format!("kernel `{name}` has no OpenCL C, which an OpenCL device needs");
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        let mut built = self.built.lock().unwrap_or_else(PoisonError::into_inner);
        let program = match built.get(text) {
            Some(&program) => program,
            None => *built.entry(text.to_owned()).or_insert(self.build(name, text)?),
        };
        let c_name = c_text("the kernel's name", name)?;
        // SAFETY: the program is built, and the name is terminated.
        let handle = unsafe {
            create!(cl, clCreateKernel(program, c_name.as_ptr()), "find kernel `{name}`")?
        };
        // SAFETY: the kernel is new, and released only here or by `Kernel`.
        unsafe {
            let limits = Limits::of(cl, handle).inspect_err(|_| _ = cl.clReleaseKernel(handle))?;
            Ok(Kernel {
                context: self.context.clone(),
                name: name.clone(),
                handle: Mutex::new(handle),
                limits,
            })
        }
    }

    fn build(&self, name: &str, text: &str) -> Result<cl_program> {
        let (cl, device) = (&*self.context, self.context.properties.device);
        let text = c_text(&format!("the source of kernel `{name}`"), text)?;
        let options = c"-cl-kernel-arg-info".as_ptr();
        // SAFETY: the strings are terminated, and with no callback the build ends before it
        // returns.
        unsafe {
            let program = create!(
                cl,
                clCreateProgramWithSource(cl.handle, 1, &mut text.as_ptr(), null()),
                "read kernel `{name}`"
            )?;
            let built = call!(
                cl,
                clBuildProgram(program, 1, &device, options, None, null_mut()),
                "build kernel `{name}`"
            );
            let Err(error) = built else { return Ok(program) };
            let log = read_bytes!(
                cl,
                clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG),
                "read the log"
            );
            cl.clReleaseProgram(program);
            Err(match (text_in(&log.unwrap_or_default()), error.driver_code()) {
                (log, Some(status)) if !log.is_empty() => Error::new(
                    ErrorKind::Compile,
                    format!("kernel `{name}` did not compile:\n{log}"),
                )
                .with_driver_code(status),
                _ => error,
            })
        }
    }
}

impl Drop for Programs {
    fn drop(&mut self) {
        for &program in self.built.get_mut().unwrap_or_else(PoisonError::into_inner).values() {
            // SAFETY: this gives up our one reference. Kernels hold their own.
            unsafe { self.context.clReleaseProgram(program) };
        }
    }
}

/// What a kernel accepts.
struct Limits {
    /// Each parameter's address space, where the driver tells.
    spaces: Vec<Option<cl_uint>>,
    /// A safe size for a block. NVIDIA understates it, so it does not bind a block that the caller
    /// chose.
    safe_block: usize,
    /// From `reqd_work_group_size`.
    required_block: Option<[usize; 3]>,
}

impl Limits {
    unsafe fn of(cl: &Context, kernel: cl_kernel) -> Result<Self> {
        let device = cl.properties.device;
        // SAFETY: the caller's kernel is live, and was built for this device.
        unsafe {
            let count = read!(
                cl,
                clGetKernelInfo(kernel, CL_KERNEL_NUM_ARGS) as cl_uint,
                "inspect a kernel"
            )?;
            let which = CL_KERNEL_ARG_ADDRESS_QUALIFIER;
            let space = |index| {
                read!(cl, clGetKernelArgInfo(kernel, index, which) as cl_uint, "inspect a kernel")
                    .ok()
            };
            let which = CL_KERNEL_WORK_GROUP_SIZE;
            let safe_block = read!(
                cl,
                clGetKernelWorkGroupInfo(kernel, device, which) as usize,
                "inspect a kernel"
            )?;
            let which = CL_KERNEL_COMPILE_WORK_GROUP_SIZE;
            let required = read!(
                cl,
                clGetKernelWorkGroupInfo(kernel, device, which) as [usize; 3],
                "inspect a kernel"
            );
            let required_block = required.ok().filter(|block| block[0] > 0);
            Ok(Self { spaces: (0..count).map(space).collect(), safe_block, required_block })
        }
    }
}

pub(super) struct Kernel {
    context: Arc<Context>,
    name: String,
    /// Holds the arguments from setting them until the launch is enqueued.
    handle: Mutex<cl_kernel>,
    limits: Limits,
}

impl Kernel {
    /// The driver would follow an eight-byte value as if it were a buffer's handle.
    fn check(&self, args: &[RawArg]) -> Result<()> {
        let name = &self.name;
        check_count(name, self.limits.spaces.len(), args)?;
        for (index, (arg, space)) in args.iter().zip(&self.limits.spaces).enumerate() {
            let is_array = matches!(arg, RawArg::Memory { .. });
            let problem = match *space {
                Some(CL_KERNEL_ARG_ADDRESS_GLOBAL | CL_KERNEL_ARG_ADDRESS_CONSTANT)
                    if !is_array =>
                {
                    "takes an array, but was given a value"
                }
                Some(CL_KERNEL_ARG_ADDRESS_PRIVATE) if is_array => {
                    "takes a value, but was given an array"
                }
                _ => continue,
            };
            return Err(Error::invalid(format!("argument {index} of kernel `{name}` {problem}")));
        }
        Ok(())
    }
}

impl RawKernel for Kernel {
    fn max_block(&self) -> usize {
        self.limits.safe_block
    }

    unsafe fn launch(&self, queue: RawQueue, grid: Grid, args: &[RawArg]) -> Result<()> {
        let (cl, name) = (self.context.live()?, &self.name);
        self.check(args)?;
        let grid = Grid { block: grid.block.or(self.limits.required_block), ..grid };
        let max_block =
            if grid.block.is_some() { cl.properties.max_block } else { self.limits.safe_block };
        let Shape { blocks, block } = Shape::of(grid, name, max_block)?;
        let threads = [0, 1, 2].map(|axis| blocks[axis].saturating_mul(block[axis]));
        if threads
            .iter()
            .try_fold(1_isize, |all, &side| all.checked_mul(side.try_into().ok()?))
            .is_none()
        {
            return Err(Error::invalid(format!(
                "kernel `{name}` cannot have {:?} threads",
                grid.threads
            )));
        }
        let axes = threads.iter().rposition(|&side| side > 1).unwrap_or(0) as cl_uint + 1;

        let kernel = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        for (index, arg) in (0..).zip(args) {
            let value = match arg {
                RawArg::Memory { memory, .. } => bytemuck::bytes_of(&memory.0),
                RawArg::Value(bytes) => bytes.as_slice(),
            };
            let (len, value) = (value.len(), value.as_ptr().cast());
            // SAFETY: the lock is held, and the driver copies the value during the call.
            unsafe {
                call!(
                    cl,
                    clSetKernelArg(*kernel, index, len, value),
                    "pass {len} bytes as argument {index} of kernel `{name}`"
                )?;
            }
        }
        // SAFETY: the arguments are set and match the parameters, and both sizes have every axis.
        unsafe {
            call!(
                cl,
                clEnqueueNDRangeKernel(
                    queue.0,
                    *kernel,
                    axes,
                    null(),
                    threads.as_ptr(),
                    block.as_ptr(),
                    0,
                    null(),
                    null_mut()
                ),
                "launch kernel `{name}` as {blocks:?} blocks of {block:?} threads"
            )
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        let kernel = *self.handle.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: this gives up our one reference. Queued launches hold their own.
        unsafe { self.context.clReleaseKernel(kernel) };
    }
}
