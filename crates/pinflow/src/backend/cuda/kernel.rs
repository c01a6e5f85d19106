//! Loading and launching kernels.
//!
//! Unloading a module waits for the whole context, so each source is loaded once, and stays until
//! the device and all its kernels are gone.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use smallvec::SmallVec;

use super::api::*;
use super::context::Context;
use super::nvrtc::Compiler;
use super::properties::Properties;
use super::ptx::parameter_sizes;
use super::status::call;
use crate::backend::launch::{Shape, c_text, check_count};
use crate::backend::table::text_in;
use crate::backend::{RawArg, RawKernel, RawQueue};
use crate::sync::lock;
use crate::{Error, ErrorKind, Grid, KernelSource, Result};

/// The most blocks along each axis, on every GPU since 2012.
const MAX_BLOCKS: [usize; 3] = [i32::MAX as usize, 65_535, 65_535];
const LOG_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Language {
    Ptx,
    CudaC,
}

struct Module {
    handle: CUmodule,
    ptx: String,
}

pub(super) struct Modules {
    context: Arc<Context>,
    architecture: c_int,
    cuda_major: c_int,
    compiler: OnceLock<Result<Compiler>>,
    loaded: Mutex<HashMap<(Language, String), Arc<Module>>>,
}

impl Modules {
    pub fn new(context: Arc<Context>, properties: &Properties) -> Self {
        let Properties { architecture, cuda_major, .. } = *properties;
        Self {
            context,
            architecture,
            cuda_major,
            compiler: OnceLock::new(),
            loaded: Mutex::default(),
        }
    }

    pub fn kernel(self: &Arc<Self>, source: &KernelSource) -> Result<Kernel> {
        let name = &source.name;
        let module = self.best_module(source)?;
        let c_name = c_text("the kernel's name", name)?;
        let cuda = self.context.enter()?;
        let mut function = 0;
        let mut max_block = 0;
        // SAFETY: the module is loaded, the name is terminated, and each call writes one value.
        unsafe {
            let status = cuda.cuModuleGetFunction(&mut function, module.handle, c_name.as_ptr());
            if status == CUDA_ERROR_NOT_FOUND {
                let message = format!(
                    "the source has no kernel called `{name}`. In CUDA C, declare it as \
                     `extern \"C\" __global__ void {name}(...)`, which keeps its name."
                );
                return Err(Error::new(ErrorKind::Compile, message).with_driver_code(status));
            }
            cuda.check(status, "cuModuleGetFunction", format_args!("load kernel `{name}`"))?;
            let which = CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
            call!(cuda, cuFuncGetAttribute(&mut max_block, which, function), "inspect `{name}`")?;
        }
        let parameter_sizes = parameter_sizes(&module.ptx, name);
        let max_block = usize::try_from(max_block).unwrap_or(0);
        Ok(Kernel {
            modules: self.clone(),
            name: name.clone(),
            function,
            max_block,
            parameter_sizes,
        })
    }

    fn best_module(&self, source: &KernelSource) -> Result<Arc<Module>> {
        let name = &source.name;
        let compiled =
            || source.cuda.as_deref().map(|text| self.module(name, Language::CudaC, text));
        let Some(ptx) = &source.ptx else {
            return compiled().unwrap_or_else(|| {
                let message = format!(
                    "kernel `{name}` has neither CUDA C nor PTX, which a CUDA device needs"
                );
                Err(Error::new(ErrorKind::Unsupported, message))
            });
        };
        // PTX that is too new for this driver or GPU may still compile from its source.
        self.module(name, Language::Ptx, ptx).or_else(|error| match error.kind() {
            ErrorKind::Compile => compiled().and_then(Result::ok).ok_or(error),
            _ => Err(error),
        })
    }

    fn module(&self, name: &str, language: Language, text: &str) -> Result<Arc<Module>> {
        let key = (language, text.to_owned());
        let mut loaded = lock(&self.loaded);
        if let Some(module) = loaded.get(&key) {
            return Ok(module.clone());
        }
        let source = c_text(&format!("the source of kernel `{name}`"), text)?;
        let (image, ptx) = match language {
            Language::Ptx => (source.into_bytes_with_nul(), text.to_owned()),
            Language::CudaC => {
                let compiler = self
                    .compiler
                    .get_or_init(|| Compiler::find(self.cuda_major, self.architecture));
                let compiler = compiler.as_ref().map_err(Error::clone)?;
                let code = compiler.compile(name, &source, self.architecture)?;
                (code.image, code.ptx)
            }
        };
        let module = Arc::new(Module { handle: self.load(name, &image)?, ptx });
        loaded.insert(key, module.clone());
        Ok(module)
    }

    /// Loads terminated PTX, or NVRTC's machine code.
    fn load(&self, name: &str, image: &[u8]) -> Result<CUmodule> {
        let cuda = self.context.enter()?;
        let mut module = 0;
        let mut log = vec![0_u8; LOG_BYTES];
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), std::ptr::without_provenance_mut(LOG_BYTES)];
        let image = image.as_ptr().cast();
        let options = options.as_mut_ptr();
        let values = values.as_mut_ptr();
        // SAFETY: the image is whole, and the log has the stated length.
        let status = unsafe { cuda.cuModuleLoadDataEx(&mut module, image, 2, options, values) };
        let loaded = cuda.check(
            status,
            "cuModuleLoadDataEx",
            format_args!("load the code of kernel `{name}`"),
        );
        loaded.map(|()| module).map_err(|error| match (text_in(&log), error.driver_code()) {
            (log, Some(status)) if !log.is_empty() => {
                Error::new(error.kind(), format!("{error}\n{log}")).with_driver_code(status)
            }
            _ => error,
        })
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        let Ok(cuda) = self.context.enter_even_if_lost() else { return };
        for module in lock(&self.loaded).values() {
            // SAFETY: no kernel is left to launch, and the driver waits for those that run.
            unsafe { cuda.cuModuleUnload(module.handle) };
        }
    }
}

pub(super) struct Kernel {
    modules: Arc<Modules>,
    name: String,
    function: CUfunction,
    max_block: usize,
    parameter_sizes: Option<Vec<Option<usize>>>,
}

impl Kernel {
    /// Compares `args` with the declared parameters. The driver does not, and would read past them.
    fn check(&self, args: &[RawArg]) -> Result<()> {
        let (Some(sizes), name) = (&self.parameter_sizes, &self.name) else { return Ok(()) };
        check_count(name, sizes.len(), args)?;
        for (index, (value, size)) in args.iter().map(RawArg::bytes).zip(sizes).enumerate() {
            if let Some(size) = size.filter(|&size| size != value.len()) {
                return Err(Error::invalid(format!(
                    "argument {index} of kernel `{name}` takes {size} bytes, but was given {}",
                    value.len()
                )));
            }
        }
        Ok(())
    }
}

impl RawKernel for Kernel {
    fn max_block(&self) -> usize {
        self.max_block
    }

    unsafe fn launch(&self, queue: RawQueue, grid: Grid, args: &[RawArg]) -> Result<()> {
        let name = &self.name;
        self.check(args)?;
        let Shape { blocks, block } = Shape::of(grid, name, self.max_block)?;
        if blocks.iter().zip(MAX_BLOCKS).any(|(&blocks, max)| blocks > max) {
            return Err(Error::invalid(format!(
                "kernel `{name}` would need {blocks:?} blocks, but CUDA allows {MAX_BLOCKS:?}"
            )));
        }
        let mut pointers: SmallVec<[*mut c_void; 16]> =
            args.iter().map(|arg| arg.bytes().as_ptr().cast_mut().cast()).collect();
        let [nx, ny, nz] = blocks.map(|n| n as c_uint);
        let [x, y, z] = block.map(|n| n as c_uint);
        let args = pointers.as_mut_ptr();
        let cuda = self.modules.context.enter()?;
        // SAFETY: the arguments match the parameters, and the driver copies them during the call.
        let status = unsafe {
            cuda.cuLaunchKernel(self.function, nx, ny, nz, x, y, z, 0, queue.0, args, null_mut())
        };
        let action =
            format_args!("launch kernel `{name}` as {blocks:?} blocks of {block:?} threads");
        cuda.check(status, "cuLaunchKernel", action)
    }
}
