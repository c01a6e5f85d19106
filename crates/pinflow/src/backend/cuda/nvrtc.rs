//! Compiles CUDA C with NVRTC, which is looked for only when a kernel first needs it.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::ptr::null;

use super::toolkit;
use crate::backend::launch::c_text;
use crate::backend::table::{Library, constants, functions, text_in, types};
use crate::{Error, ErrorKind, Result};

const NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll", "nvrtc64_112_0.dll"]
} else {
    &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2", "libnvrtc.so.10.2", "libnvrtc.so"]
};

types! {
    nvrtcResult = c_int;
    nvrtcProgram = usize;
}

constants! {
    nvrtcResult {
        NVRTC_SUCCESS = 0,
        NVRTC_ERROR_COMPILATION = 6,
    }
}

functions! {
    /// NVRTC's functions.
    struct Nvrtc: extern "C";
    required {
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> nvrtcResult;
        fn nvrtcGetErrorString(status: nvrtcResult) -> *const c_char;
        fn nvrtcCreateProgram(
            program: *mut nvrtcProgram, source: *const c_char, name: *const c_char,
            header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char,
        ) -> nvrtcResult;
        fn nvrtcDestroyProgram(program: *mut nvrtcProgram) -> nvrtcResult;
        fn nvrtcCompileProgram(
            program: nvrtcProgram, count: c_int, options: *const *const c_char,
        ) -> nvrtcResult;
        fn nvrtcGetProgramLogSize(program: nvrtcProgram, bytes: *mut usize) -> nvrtcResult;
        fn nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char) -> nvrtcResult;
        fn nvrtcGetPTXSize(program: nvrtcProgram, bytes: *mut usize) -> nvrtcResult;
        fn nvrtcGetPTX(program: nvrtcProgram, ptx: *mut c_char) -> nvrtcResult;
    }
    optional {
        fn nvrtcGetCUBINSize(program: nvrtcProgram, bytes: *mut usize) -> nvrtcResult;
        fn nvrtcGetCUBIN(program: nvrtcProgram, cubin: *mut c_char) -> nvrtcResult;
        fn nvrtcGetNumSupportedArchs(count: *mut c_int) -> nvrtcResult;
        fn nvrtcGetSupportedArchs(architectures: *mut c_int) -> nvrtcResult;
    }
}

pub(super) struct Compiler {
    nvrtc: Nvrtc,
    includes: Vec<PathBuf>,
}

pub(super) struct Code {
    /// What to load: machine code, or else terminated PTX.
    pub image: Vec<u8>,
    pub ptx: String,
}

impl Compiler {
    /// The first NVRTC whose code a driver for CUDA `cuda_major` can run on a GPU of `architecture`.
    pub fn find(cuda_major: c_int, architecture: c_int) -> Result<Self> {
        Self::find_in(NAMES, &toolkit::roots(), cuda_major, architecture)
    }

    /// Tries `names` on the library path, then each of `roots`.
    pub fn find_in(
        names: &[&str],
        roots: &[PathBuf],
        cuda_major: c_int,
        architecture: c_int,
    ) -> Result<Self> {
        let by_name = names.iter().map(|name| (PathBuf::from(name), None));
        let by_path = roots.iter().flat_map(|root| {
            toolkit::compilers(root).into_iter().map(move |path| (path, Some(root)))
        });
        let mut problem = "it was not found".to_owned();
        for (path, root) in by_name.chain(by_path) {
            match load(&path) {
                Some((nvrtc, major)) if major <= cuda_major => {
                    if root.is_some() {
                        toolkit::builtins(&path).iter().for_each(|path| _ = Library::open(path));
                    }
                    let includes = toolkit::includes(root.into_iter().chain(roots));
                    let compiler = Self { nvrtc, includes };
                    let oldest = compiler.architectures().into_iter().min();
                    if oldest.is_none_or(|oldest| oldest <= architecture) {
                        return Ok(compiler);
                    }
                    problem =
                        format!("{} has dropped this GPU's sm_{architecture}", path.display());
                }
                Some((_, major)) => {
                    let path = path.display();
                    problem = format!("{path} is for CUDA {major}, which this driver cannot run");
                }
                None => {}
            }
        }
        // CUDA 13 begins with Turing, and CUDA 12 with Maxwell.
        let cuda_major = match architecture {
            ..50 => cuda_major.min(11),
            50..75 => cuda_major.min(12),
            _ => cuda_major,
        };
        let install = |wheel: &str| format!(" run `pip install {wheel}` in an active environment,");
        let wheel = match cuda_major {
            // A Jetson Nano's has no wheel, and its driver runs nothing newer.
            ..=10 => String::new(),
            11 | 12 => install(&format!("nvidia-cuda-nvrtc-cu{cuda_major}")),
            _ => install("nvidia-cuda-nvrtc"),
        };
        let message = format!(
            "compiling CUDA C needs NVRTC, but {problem}. Set CUDA_HOME to a CUDA {cuda_major} \
             toolkit,{wheel} or give the kernel as PTX."
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// Compiles for a GPU of `architecture`. Machine code is preferred, because a driver refuses
    /// the PTX of any toolkit that is newer than itself.
    pub fn compile(&self, name: &str, source: &CStr, architecture: c_int) -> Result<Code> {
        let known = self.architectures();
        let target = match known.iter().copied().filter(|&known| known <= architecture).max() {
            Some(nearest) if nearest == architecture => format!("sm_{nearest}"),
            nearest => format!("compute_{}", nearest.unwrap_or(architecture)),
        };
        let includes =
            self.includes.iter().map(|folder| format!("--include-path={}", folder.display()));
        let options = includes.chain([format!("--gpu-architecture={target}")]);
        let options: Vec<_> = options.filter_map(|option| CString::new(option).ok()).collect();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let file = c_text("the kernel's name", &format!("{name}.cu"))?;

        let nvrtc = &self.nvrtc;
        let mut program = 0;
        // SAFETY: all strings are terminated and outlive the program, which is destroyed once. Each
        // pair of calls gives the size of an output, and then the output.
        let (status, log, ptx, cubin) = unsafe {
            let [source, file] = [source, &file].map(CStr::as_ptr);
            let status = nvrtc.nvrtcCreateProgram(&mut program, source, file, 0, null(), null());
            if status != NVRTC_SUCCESS {
                return Err(self.failure(name, status, ""));
            }
            let status =
                nvrtc.nvrtcCompileProgram(program, options.len() as c_int, options.as_ptr());
            let log = output(
                |n| Some(nvrtc.nvrtcGetProgramLogSize(program, n)),
                |to| Some(nvrtc.nvrtcGetProgramLog(program, to)),
            );
            let ptx = output(
                |n| Some(nvrtc.nvrtcGetPTXSize(program, n)),
                |to| Some(nvrtc.nvrtcGetPTX(program, to)),
            );
            let cubin = output(
                |n| nvrtc.nvrtcGetCUBINSize(program, n),
                |to| nvrtc.nvrtcGetCUBIN(program, to),
            );
            nvrtc.nvrtcDestroyProgram(&mut program);
            (status, log, ptx, cubin)
        };
        let text = text_in(ptx.as_deref().unwrap_or_default());
        match cubin.or(ptx) {
            Some(image) if status == NVRTC_SUCCESS => Ok(Code { image, ptx: text }),
            _ => Err(self.failure(name, status, &text_in(&log.unwrap_or_default()))),
        }
    }

    fn failure(&self, name: &str, status: nvrtcResult, log: &str) -> Error {
        // SAFETY: every status has a static, terminated name.
        let known = unsafe { CStr::from_ptr(self.nvrtc.nvrtcGetErrorString(status)) };
        let cause = match status {
            NVRTC_ERROR_COMPILATION => String::new(),
            _ => format!(" NVRTC returned {status} ({})", known.to_string_lossy()),
        };
        let message = format!("kernel `{name}` did not compile:{cause}\n{log}");
        Error::new(ErrorKind::Compile, message.trim_end())
    }

    /// What this NVRTC can compile for. Before CUDA 11.2 it does not say.
    fn architectures(&self) -> Vec<c_int> {
        let mut count = 0;
        // SAFETY: the second call writes as many integers as the first one counted.
        unsafe {
            self.nvrtc.nvrtcGetNumSupportedArchs(&mut count);
            let mut known = vec![0; usize::try_from(count).unwrap_or(0)];
            let listed = count > 0
                && self.nvrtc.nvrtcGetSupportedArchs(known.as_mut_ptr()) == Some(NVRTC_SUCCESS);
            if listed { known } else { Vec::new() }
        }
    }
}

/// The NVRTC at `path`, and its major version.
fn load(path: &Path) -> Option<(Nvrtc, c_int)> {
    let library = Library::open(path).ok()?;
    let mut major = 0;
    // SAFETY: the table follows `nvrtc.h`, and the call writes two integers.
    unsafe {
        let nvrtc = Nvrtc::bind(&|name| library.symbol(name)).ok()?;
        (nvrtc.nvrtcVersion(&mut major, &mut 0) == NVRTC_SUCCESS).then_some((nvrtc, major))
    }
}

/// One of a program's outputs, unless it has none.
fn output(
    size: impl FnOnce(&mut usize) -> Option<nvrtcResult>,
    read: impl FnOnce(*mut c_char) -> Option<nvrtcResult>,
) -> Option<Vec<u8>> {
    let mut len = 0;
    if size(&mut len)? != NVRTC_SUCCESS || len == 0 {
        return None;
    }
    let mut bytes = vec![0_u8; len];
    (read(bytes.as_mut_ptr().cast())? == NVRTC_SUCCESS).then_some(bytes)
}
