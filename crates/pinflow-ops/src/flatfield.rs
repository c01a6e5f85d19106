//! `(x - dark) / (flat - dark)`, and perhaps its negative logarithm.
#![allow(unsafe_code)]

use pinflow::{Array, DType, Device, Error, Gather, Grid, Kernel, Layout, Result, Sink, Source};

use crate::band::{Band, Banded};
use crate::host;
use crate::passes::Passes;
use crate::program::{MAP, real_for, size_arg, type_arg};
use crate::reduce::Reduction;

pub struct Flatfield<'a> {
    kernel: Kernel,
    /// Averages the darks and the flats, if either is a stack.
    mean: Option<Reduction>,
    dark: &'a dyn Source,
    flat: &'a dyn Source,
    dtype: DType,
    /// The input as blocks x frames x columns. The frames of a block share their darks and flats.
    shape: [usize; 3],
    log: bool,
}

impl<'a> Flatfield<'a> {
    /// For an `input` whose frames lie along `axis`. The darks and flats are known to fit.
    pub fn new(
        device: &Device,
        input: &Layout,
        axis: usize,
        dark: &'a dyn Source,
        flat: &'a dyn Source,
        log: bool,
    ) -> Result<Self> {
        let record = frame_of(input, axis)?;
        let blocks = input.shape()[..axis].iter().product();
        let frames = input.shape().get(axis).copied().unwrap_or(1);
        let shape = [blocks, frames, record.shape()[axis..].iter().product()];
        let dtype = record.dtype();
        let real = real_for(dtype);
        let kernel = MAP.kernel(device, "flatfield", real, host::flatfield(dtype))?;
        let any_stack = dark.layout().len().max(flat.layout().len()) > record.len();
        let mean = any_stack.then(|| Reduction::mean(device, real)).transpose()?;
        Ok(Self { kernel, mean, dark, flat, dtype, shape, log })
    }

    pub fn run(&self, passes: &mut Passes<'_>, sink: &dyn Sink) -> Result<()> {
        let real = real_for(self.dtype);
        let [blocks, frames, pitch] = self.shape;
        let at_once = (passes.widest(real) / pitch.max(1)).max(1);
        for first in (0..blocks.max(1)).step_by(at_once) {
            let count = at_once.min(blocks - first);
            for band in passes.bands_of(pitch, real) {
                let band = Band { skipped: first * frames, rows: count * frames, ..band };
                // Several blocks are taken at once only with all their columns.
                let start = first * pitch + band.columns.start;
                let columns = start..start + count * band.width();
                let shared = Band { skipped: 0, rows: 1, columns, pitch: blocks * pitch };
                let dark = self.average(passes, self.dark, &shared)?;
                let flat = self.average(passes, self.flat, &shared)?;
                self.correct(passes, &band, &dark, &flat, sink)?;
            }
        }
        Ok(())
    }

    fn correct(
        &self,
        passes: &mut Passes<'_>,
        band: &Band,
        dark: &Array,
        flat: &Array,
        sink: &dyn Sink,
    ) -> Result<()> {
        let mut rows_done = 0;
        passes.map(band, sink, |queue, input, output| {
            let first = rows_done;
            rows_done += input.layout().records();
            let uses = (input.read(), output.overwrite(), dark.read(), flat.read());
            queue.submit(uses, |stream, (x, y, dark, flat)| {
                let args = [
                    x.into(),
                    y.into(),
                    size_arg(x.len()),
                    type_arg(self.dtype),
                    dark.into(),
                    flat.into(),
                    size_arg(band.width()),
                    u32::from(self.log).into(),
                    size_arg(first),
                    size_arg(self.shape[1]),
                ];
                // SAFETY: these are the kernel's parameters. `x` and `y` are equally long, and
                // `dark` and `flat` have a row for each block of the band.
                unsafe { stream.launch(&self.kernel, Grid::linear(x.len()), &args) }
            })
        })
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

/// The layout of one frame of `input`: all axes but `axis`.
pub fn frame_of(input: &Layout, axis: usize) -> Result<Layout> {
    let mut shape = input.shape().to_vec();
    match axis {
        0 => return Ok(input.record()),
        _ if axis < shape.len() => shape.remove(axis),
        _ => return Err(Error::invalid(format!("the input is {input}, and has no axis {axis}"))),
    };
    Layout::new(input.dtype(), &shape)
}

/// A stack of darks or flats whose frames have their rows in the order of `visits`.
pub fn reordered<'a>(
    stack: &'a dyn Source,
    frame: &Layout,
    visits: &[usize],
) -> Result<impl Source + use<'a>> {
    let pitch = frame.record().len();
    let frames = stack.layout().len() / frame.len().max(1);
    let rows = Band { skipped: 0, rows: frames * frame.records(), columns: 0..pitch, pitch };
    let of_frame = |at: usize| visits.iter().map(move |row| at * frame.records() + row);
    Gather::new(Banded::source(stack, &rows)?, Vec::from_iter((0..frames).flat_map(of_frame)))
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
