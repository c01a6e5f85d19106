//! Building and launching kernels.
//!
//! Releasing a program can wait for the device, so each source is built once and kept for the
//! device's life.

use std::collections::HashMap;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

use super::api::*;
use super::context::Context;
use super::status::check;
use crate::backend::launch::{Shape, c_text, check_count};
use crate::backend::table::text_in;
use crate::backend::{RawArg, RawKernel, RawQueue};
use crate::sync::lock;
use crate::{Error, ErrorKind, Grid, KernelSource, Result};

pub(super) struct Programs {
    built: Mutex<HashMap<String, Owned>>,
    context: Arc<Context>,
}

impl Programs {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, built: Mutex::default() }
    }

    pub fn kernel(&self, source: &KernelSource) -> Result<Kernel> {
        let cl = &self.context;
        let name = &source.name;
        let Some(text) = source.opencl.as_deref() else {
            let message = format!("kernel `{name}` has no OpenCL C, which an OpenCL device needs");
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        let mut built = lock(&self.built);
        let program = match built.get(text) {
            Some(program) => program.ptr(),
            None => built.entry(text.to_owned()).or_insert(self.build(name, text)?).ptr(),
        };
        let c_name = c_text("the kernel's name", name)?;
        let device = cl.device();
        // SAFETY: the program is built for this device, the name is terminated, and the kernel is new.
        unsafe {
            let raw =
                create!(cl, clCreateKernel(program, c_name.as_ptr()), "find kernel `{name}`")?;
            let handle = Mutex::new(Owned::new(raw, cl.clReleaseKernel));
            let count = read!(cl, clGetKernelInfo(raw), CL_KERNEL_NUM_ARGS as cl_uint)?;
            let which = CL_KERNEL_ARG_ADDRESS_QUALIFIER;
            let space = |index| read!(cl, clGetKernelArgInfo(raw, index), which as cl_uint);
            let which = CL_KERNEL_WORK_GROUP_SIZE;
            let safe_block = read!(cl, clGetKernelWorkGroupInfo(raw, device), which as usize)?;
            let which = CL_KERNEL_COMPILE_WORK_GROUP_SIZE;
            let required = read!(cl, clGetKernelWorkGroupInfo(raw, device), which as [usize; 3]);
            Ok(Kernel {
                handle,
                context: cl.clone(),
                name: name.clone(),
                spaces: (0..count).map(|index| space(index).ok()).collect(),
                safe_block,
                required_block: required.ok().filter(|block| block[0] > 0),
            })
        }
    }

    fn build(&self, name: &str, text: &str) -> Result<Owned> {
        let cl = &self.context;
        let device = self.context.device();
        let text = c_text(&format!("the source of kernel `{name}`"), text)?;
        let texts = &mut text.as_ptr();
        let options = c"-cl-kernel-arg-info".as_ptr();
        // SAFETY: the strings are terminated, and with no callback the build ends before it
        // returns.
        unsafe {
            let raw = create!(
                cl,
                clCreateProgramWithSource(cl.ptr(), 1, texts, null()),
                "read `{name}`"
            )?;
            let program = Owned::new(raw, cl.clReleaseProgram);
            let status = raw!(cl, clBuildProgram(raw, 1, &device, options, None, null_mut()));
            let built = check(status, "clBuildProgram", format_args!("build kernel `{name}`"));
            let Err(error) = built else { return Ok(program) };
            let log = read!(cl, clGetProgramBuildInfo(raw, device), CL_PROGRAM_BUILD_LOG);
            Err(match (text_in(&log.unwrap_or_default()), error.driver_code()) {
                (log, Some(status)) if !log.is_empty() => {
                    let message = format!("kernel `{name}` did not compile:\n{log}");
                    Error::new(ErrorKind::Compile, message).with_driver_code(status)
                }
                _ => error,
            })
        }
    }
}

pub(super) struct Kernel {
    /// Holds the arguments from setting them until the launch is enqueued.
    handle: Mutex<Owned>,
    context: Arc<Context>,
    name: String,
    /// Each parameter's address space, where the driver tells.
    spaces: Vec<Option<cl_uint>>,
    /// The largest block that the driver vouches for. NVIDIA understates it, so a block that the
    /// caller chose may be larger.
    safe_block: usize,
    /// From `reqd_work_group_size`.
    required_block: Option<[usize; 3]>,
}

impl Kernel {
    /// Tells values from arrays. The driver would dereference an eight-byte value as a `cl_mem`.
    fn check(&self, args: &[RawArg]) -> Result<()> {
        let name = &self.name;
        check_count(name, self.spaces.len(), args)?;
        for (index, (arg, space)) in args.iter().zip(&self.spaces).enumerate() {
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
        self.safe_block
    }

    unsafe fn launch(&self, queue: RawQueue, grid: Grid, args: &[RawArg]) -> Result<()> {
        let cl = &self.context;
        let name = &self.name;
        self.check(args)?;
        let grid = Grid { block: grid.block.or(self.required_block), ..grid };
        let max_block =
            if grid.block.is_some() { cl.properties.max_block } else { self.safe_block };
        let Shape { blocks, block } = Shape::of(grid, name, max_block)?;
        let threads = [0, 1, 2].map(|axis| blocks[axis].saturating_mul(block[axis]));
        let product = |all: isize, &side: &usize| all.checked_mul(side.try_into().ok()?);
        if threads.iter().try_fold(1, product).is_none() {
            let message = format!("kernel `{name}` cannot have {:?} threads", grid.threads);
            return Err(Error::invalid(message));
        }
        let axes = threads.iter().rposition(|&side| side > 1).unwrap_or(0) as cl_uint + 1;

        let held = lock(&self.handle);
        let kernel = held.ptr();
        let all = threads.as_ptr();
        let each = block.as_ptr();
        // SAFETY: the lock is held, and the driver copies each value during its call. The arguments
        // match the parameters, and both sizes have every axis.
        unsafe {
            for (index, value) in (0..).zip(args.iter().map(RawArg::bytes)) {
                let len = value.len();
                call!(
                    cl,
                    clSetKernelArg(kernel, index, len, value.as_ptr().cast()),
                    "pass {len} bytes as argument {index} of kernel `{name}`"
                )?;
            }
            enqueue!(
                cl,
                clEnqueueNDRangeKernel(queue.ptr(), kernel, axes, null(), all, each),
                "launch kernel `{name}` as {blocks:?} blocks of {block:?} threads"
            )
        }
    }
}
