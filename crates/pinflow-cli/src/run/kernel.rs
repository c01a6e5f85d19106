//! `--kernel`: the user's own `process`, from a `.cl` or `.cu` file.
#![allow(unsafe_code)]

use std::io::Read;
use std::path::Path;

use pinflow::{Api, Array, DType, Device, Error, ErrorKind, Grid, Kernel, KernelSource, Queue};

use super::signature::{self, Tokens};
use crate::common::{DeviceArgs, Failure, Result};

const SIGNATURE: &str = "process(const T *in, T *out, u64 count, u64 record_len)";
const MOST_SOURCE_BYTES: u64 = 64 << 20;

/// A kernel file whose declarations fit the element type, as far as can be told.
pub struct KernelFile<'a> {
    pub path: &'a Path,
    api: Api,
    source: String,
}

impl<'a> KernelFile<'a> {
    pub fn read(path: &'a Path, dtype: DType) -> Result<Self> {
        let name = path.display();
        let api = match path.extension().map(|e| e.to_ascii_lowercase()) {
            Some(extension) if extension == "cl" => Api::OpenCl,
            Some(extension) if extension == "cu" => Api::Cuda,
            _ => {
                let must = "must end in .cl for OpenCL C, or in .cu for CUDA C";
                return Err(Failure::usage(format_args!("--kernel {name} {must}")));
            }
        };
        let mut bytes = Vec::new();
        let read = pinflow_formats::open_text(path)
            .and_then(|f| f.take(MOST_SOURCE_BYTES).read_to_end(&mut bytes));
        if read.map_err(|error| super::cannot_read(path, error))? as u64 == MOST_SOURCE_BYTES {
            return Err(Error::invalid(format!("{name} is too large for a kernel's source")).into());
        }
        let text = String::from_utf8_lossy(&bytes);
        let tokens = Tokens::of(&text);
        check(&tokens, dtype).map_err(|error| error.context(&name))?;

        let mut source = String::new();
        if api == Api::OpenCl && dtype == DType::F64 {
            source += "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n";
        }
        for (alias, dtype) in [("T", dtype), ("u64", DType::U64)] {
            if tokens.leaves_open(alias) {
                let c_name = signature::c_name(dtype, api == Api::Cuda);
                source += &format!("typedef {c_name} {alias};\n");
            }
        }
        // The compiler's log then names the user's file and lines.
        let label = name.to_string().replace(|c: char| c.is_control() || "\"\\?".contains(c), "_");
        source += &format!("#line 1 \"{label}\"\n{text}\n");
        Ok(Self { path, api, source })
    }

    /// The device that the user named, or else the best one that can run this file.
    pub fn open_device(&self, args: &DeviceArgs) -> Result<Device> {
        let name = self.path.display();
        let api = self.api;
        let (needs, install) = match api {
            Api::Cuda => (
                "a CUDA device",
                "It takes an NVIDIA GPU and its driver. A .cl kernel runs on any OpenCL device",
            ),
            _ => (
                "an OpenCL device",
                "Install the GPU's OpenCL driver, or PoCL (pocl-opencl-icd) to run it on the CPU",
            ),
        };
        let refuse = |why: String| {
            let message =
                format!("{name} needs {needs}, {why}. `pinflow devices` lists the devices");
            Err(Error::new(ErrorKind::Unavailable, message).into())
        };
        let named = args.named().map(|_| args.open()).transpose()?;
        if let Some(device) = named.as_ref().filter(|device| device.info().api == api) {
            return Ok(device.clone());
        }
        let found = Device::list(api).unwrap_or_default();
        let best = found.iter().find(|info| info.is_gpu).or(found.first()).map(|info| info.id());
        match (named.map(|device| device.info().id()), best) {
            (None, Some(best)) => args.open_named(Some(&best)),
            (None, None) => refuse(format!("and there is none. {install}")),
            (Some(id), Some(best)) => refuse(format!("not {id}: use --device {best}")),
            (Some(id), None) => refuse(format!("not {id}, and there is none. {install}")),
        }
    }

    pub fn build(&self, device: &Device) -> pinflow::Result<UserKernel> {
        let source = KernelSource::new("process");
        let text = self.source.clone();
        let source = if self.api == Api::Cuda { source.cuda(text) } else { source.opencl(text) };
        device.kernel(&source).map(UserKernel).map_err(|error| error.context(self.path.display()))
    }
}

fn check(tokens: &Tokens<'_>, dtype: DType) -> pinflow::Result<()> {
    if !tokens.mentions("process") && !tokens.mentions("include") {
        return Err(Error::invalid(format!("it has no kernel {SIGNATURE}")));
    }
    let parameters = tokens.parameters().unwrap_or_default();
    let mut declared = parameters.iter().take(2).filter_map(|parameter| tokens.pointee(parameter));
    match declared.find(|&declared| !signature::accepts(declared, dtype)) {
        Some(declared) => Err(Error::invalid(format!(
            "`process` declares {declared} elements, but gets {dtype} for both `in` and `out`. Use \
             --dtype {declared}, or declare them as T, which stands for the --dtype"
        ))),
        None => Ok(()),
    }
}

pub struct UserKernel(Kernel);

impl UserKernel {
    /// Enqueues the kernel for one chunk of whole records.
    pub fn launch(&self, queue: &Queue, input: &Array, output: &mut Array) -> pinflow::Result<()> {
        let count = input.len() as u64;
        let record_len = input.layout().record().len() as u64;
        queue.submit((input.read(), output.overwrite()), |stream, (x, y)| {
            // What the kernel leaves unwritten must not hold an earlier chunk.
            stream.zero(y)?;
            let args = [x.into(), y.into(), count.into(), record_len.into()];
            // SAFETY: the user asks for this code to run, and vouches for it as for any program.
            unsafe { stream.launch(&self.0, Grid::linear(x.len()), &args) }
                .map_err(|error| error.context(format_args!("cannot launch {SIGNATURE}")))
        })
    }
}
