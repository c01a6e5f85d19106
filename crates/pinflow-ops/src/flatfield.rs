//! `(x - dark) / (flat - dark)`, and perhaps its negative logarithm.
#![allow(unsafe_code)]

use pinflow::{Array, DType, Device, Error, Grid, Kernel, Layout, Result, Sink, Source};

use crate::band::{Band, Banded};
use crate::host;
use crate::passes::Passes;
use crate::program::{MAP, real_for, size_arg, type_arg};
use crate::reduce::Reduction;

pub struct Flatfield<'a> {
    kernel: Kernel,
    /// For stacks.
    mean: Option<Reduction>,
    dark: &'a dyn Source,
    flat: &'a dyn Source,
    dtype: DType,
    log: bool,
}

impl<'a> Flatfield<'a> {
    /// For an input whose records are like `record`.
    pub fn new(
        device: &Device,
        record: &Layout,
        dark: &'a dyn Source,
        flat: &'a dyn Source,
        log: bool,
    ) -> Result<Self> {
        check_calibration(&dark.layout(), record).map_err(|error| error.context("the dark"))?;
        check_calibration(&flat.layout(), record).map_err(|error| error.context("the flat"))?;
        let dtype = record.dtype();
        let real = real_for(dtype);
        let kernel = MAP.kernel(device, "flatfield", real, host::flatfield(dtype))?;
        let any_stack = dark.layout().len().max(flat.layout().len()) > record.len();
        let mean = any_stack.then(|| Reduction::mean(device, real)).transpose()?;
        Ok(Self { kernel, mean, dark, flat, dtype, log })
    }

    pub fn run(&self, passes: &mut Passes<'_>, sink: &dyn Sink) -> Result<()> {
        for band in passes.bands(real_for(self.dtype)) {
            let dark = self.average(passes, self.dark, &band)?;
            let flat = self.average(passes, self.flat, &band)?;
            passes.map(&band, sink, |queue, input, output| {
                let uses = (input.read(), output.overwrite(), dark.read(), flat.read());
                queue.submit(uses, |stream, (x, y, dark, flat)| {
                    let args = [
                        x.into(),
                        y.into(),
                        size_arg(x.len()),
                        type_arg(self.dtype),
                        dark.into(),
                        flat.into(),
                        size_arg(dark.len()),
                        u32::from(self.log).into(),
                    ];
                    // SAFETY: these are the kernel's parameters. `x` and `y` are equally long, and
                    // so are `dark` and `flat`.
                    unsafe { stream.launch(&self.kernel, Grid::linear(x.len()), &args) }
                })
            })?;
        }
        Ok(())
    }

    /// The mean over the records of `stack`, for the columns of `band`.
    fn average(&self, passes: &Passes<'_>, stack: &dyn Source, band: &Band) -> Result<Array> {
        let band = band.with_rows(stack.layout().len() / band.pitch.max(1));
        let records = Banded::source(stack, &band)?;
        let real = real_for(self.dtype);
        let device = passes.queue.device();
        let Some(mean) = self.mean.as_ref().filter(|_| band.rows > 1) else {
            return device.load_as(records, real);
        };
        let mut state = mean.start(&passes.queue, &band, passes.room)?;
        device.pipeline().queue(&passes.queue).input_as(records, real).run(|chunk| {
            state.add(&chunk.inputs[0])?;
            (passes.progress)(0)
        })?;
        state.finish()
    }
}

/// Fails unless a dark or flat of layout `stack` suits an input whose records are like `record`.
pub fn check_calibration(stack: &Layout, record: &Layout) -> Result<()> {
    stack.dtype().check_conversion(DType::F32)?;
    let is_stack = stack.records() > 0 && stack.record().shape() == record.shape();
    if is_stack || stack.shape() == record.shape() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "it is {stack}, but must have the shape of one record of the input ({record}), or be a \
         stack of those"
    )))
}
