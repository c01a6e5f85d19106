//! Building the kernels of `kernels/` for a device, and the types that their arithmetic is done in.

use pinflow::{Api, Arg, DType, Device, Error, ErrorKind, HostArgs, Kernel, KernelSource, Result};

const ELEMENTS: &str = include_str!("../kernels/elements.h");

/// One source file, and its PTX for `f32` and for `f64` arithmetic.
pub struct Program {
    source: &'static str,
    ptx: [&'static str; 2],
}

pub const MAP: Program = Program {
    source: include_str!("../kernels/map.cu"),
    ptx: [include_str!("../kernels/map.ptx"), include_str!("../kernels/map_wide.ptx")],
};

pub const REDUCE: Program = Program {
    source: include_str!("../kernels/reduce.cu"),
    ptx: [include_str!("../kernels/reduce.ptx"), include_str!("../kernels/reduce_wide.ptx")],
};

/// A kernel's form for `host` and `sim`. It takes the same arguments.
pub type HostKernel = fn(&HostArgs<'_>) -> Result<()>;

impl Program {
    /// The kernel called `name`, with arithmetic in `real`.
    pub fn kernel(
        &self,
        device: &Device,
        name: &str,
        real: DType,
        host: HostKernel,
    ) -> Result<Kernel> {
        let wide = real == DType::F64;
        let define = if wide { "#define WIDE\n" } else { "" };
        // Oclgrind's interpreter miscomputes or rejects what the optimiser makes of these kernels.
        let interpreted = device.info().name.contains("Oclgrind");
        let pragma = if interpreted { "#pragma clang optimize off\n" } else { "" };
        let code = [pragma, define, ELEMENTS, self.source].concat();
        let source =
            pinflow::portable_kernel(name, &code).ptx(self.ptx[usize::from(wide)]).host(host);
        if wide && !has_double_precision(device)? {
            let message = format!(
                "this operation on this element type computes in float64, which {} lacks. Convert to \
                 float32 (--dtype f32), or use another device",
                device.info()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        device.kernel(&source)
    }
}

fn has_double_precision(device: &Device) -> Result<bool> {
    // NVIDIA's compiler fails on a kernel with neither parameters nor a body.
    const PROBE: &str = "kernel void always(global int *x) { *x = 0; }
        #ifdef cl_khr_fp64
        #pragma OPENCL EXTENSION cl_khr_fp64 : enable
        kernel void has_double(global double *x) { *x = 0; }
        #endif";
    if device.info().api != Api::OpenCl {
        return Ok(true);
    }
    let find = |name| device.kernel(&KernelSource::new(name).opencl(PROBE));
    find("always").map(|_| find("has_double").is_ok())
}

/// The narrower of `f32` and `f64` that holds every value of `dtype`, or else `f64`.
pub fn real_for(dtype: DType) -> DType {
    if dtype.size() <= 2 || dtype == DType::F32 { DType::F32 } else { DType::F64 }
}

/// `value` as an argument of type `real`.
pub fn real_arg<'s>(real: DType, value: f64) -> Arg<'s> {
    if real == DType::F64 { value.into() } else { (value as f32).into() }
}

/// The argument that names `dtype` to the kernels: its kind plus its size, as in `elements.h`.
pub fn type_arg<'s>(dtype: DType) -> Arg<'s> {
    let kind = match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 0x10,
        DType::F16 | DType::F32 | DType::F64 => 0x20,
        DType::BF16 => 0x30,
        _ => 0x00,
    };
    (kind + dtype.size() as u32).into()
}

pub fn size_arg<'s>(size: usize) -> Arg<'s> {
    (size as u64).into()
}
