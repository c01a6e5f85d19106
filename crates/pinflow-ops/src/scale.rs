//! `x * mul + add`.
#![allow(unsafe_code)]

use pinflow::{DType, Device, Grid, Kernel, Result, Sink};

use crate::host;
use crate::passes::Passes;
use crate::program::{MAP, real_arg, real_for, size_arg, type_arg};

pub struct Scale {
    kernel: Kernel,
    dtype: DType,
    mul: f64,
    add: f64,
}

impl Scale {
    pub fn new(device: &Device, dtype: DType, mul: f64, add: f64) -> Result<Self> {
        let kernel = MAP.kernel(device, "scale", real_for(dtype), host::scale(dtype))?;
        Ok(Self { kernel, dtype, mul, add })
    }

    pub fn run(&self, passes: &mut Passes<'_>, sink: &dyn Sink) -> Result<()> {
        let real = real_for(self.dtype);
        passes.map_elements(sink, |queue, input, output| {
            queue.submit((input.read(), output.overwrite()), |stream, (x, y)| {
                let mul = real_arg(real, self.mul);
                let add = real_arg(real, self.add);
                let args = [x.into(), y.into(), size_arg(x.len()), type_arg(self.dtype), mul, add];
                // SAFETY: these are the kernel's parameters, and both arrays have that many elements.
                unsafe { stream.launch(&self.kernel, Grid::linear(x.len()), &args) }
            })
        })
    }
}
