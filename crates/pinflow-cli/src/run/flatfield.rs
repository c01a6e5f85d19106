//! `--op flatfield`: `(x - dark) / (flat - dark)`, and perhaps its negative logarithm.
#![allow(unsafe_code)]

use std::path::Path;

use pinflow::{Array, DType, Device, Error, Grid, Kernel, Result, Sink};
use pinflow_formats::{Dataset, Format, OpenOptions};

use super::Operation;
use super::builtin::{MAP, real_for, size_arg, type_arg};
use super::host;
use super::job::Job;
use super::reduce::Reduction;
use super::window::{Band, Window};
use crate::common::{counted, interrupt};

/// The dark and the flat, each one frame or a stack, known to fit the input.
pub struct Calibration {
    pub stacks: [Dataset; 2],
    /// The elements in a frame.
    pitch: usize,
}

impl Calibration {
    /// A single image is one frame, unless its rows are `ordered` as records.
    pub fn open(
        paths: [&Path; 2],
        data: &Dataset,
        ordered: bool,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        let (input, record) = (data.layout(), data.layout().record());
        let stacks = [open(paths[0], data, notices)?, open(paths[1], data, notices)?];
        let like_input = stacks.iter().any(|stack| stack.layout().shape() == input.shape());
        let whole = data.is_single_image() && !ordered;
        let may_be_image = data.is_single_image() || input.shape().len() == 2;
        if may_be_image && !whole && like_input && input.records() > 1 {
            notices.push(format!(
                "the input is {input}, so each row is a record, and the rows of the dark and flat \
                 are averaged. If it is one image, give it a first axis of length 1"
            ));
        }
        let frame = if whole { input } else { record };
        for ((option, path), stack) in ["--dark", "--flat"].iter().zip(paths).zip(&stacks) {
            let layout = stack.layout();
            let named = |error: Error| error.context(format_args!("{option} {}", path.display()));
            layout.dtype().check_conversion(DType::F32).map_err(named)?;
            let is_stack = layout.records() > 0 && layout.record().shape() == frame.shape();
            if layout.shape() != frame.shape() && !is_stack {
                return Err(named(Error::invalid(format!(
                    "it is {layout}, but must have the shape of one record of the input \
                     ({frame}), or be a stack of those"
                ))));
            }
            notices.extend_from_slice(stack.notices());
        }
        Ok(Self { stacks, pitch: frame.len() })
    }
}

/// A headerless file goes with headerless input, and holds records like that input's.
fn open(path: &Path, data: &Dataset, notices: &mut Vec<String>) -> Result<Dataset> {
    let headerless = pinflow_formats::detect(path).is_ok_and(|format| format == Format::Raw);
    if !headerless || data.format() != Format::Raw || !path.is_file() {
        return pinflow_formats::open(path);
    }
    let record = data.layout().record();
    let frames = (path.metadata()?.len() as usize / record.bytes().max(1)).max(1);
    let read_as = format!("{} of {record}", counted(frames, "record"));
    notices.push(format!("{} has no header, and is read as {read_as}", path.display()));
    OpenOptions::new().raw(record.stacked(frames)?, 0).open(path)
}

pub struct Flatfield {
    kernel: Kernel,
    /// For stacks.
    mean: Option<Reduction>,
    calibration: Calibration,
    dtype: DType,
    log: bool,
}

impl Flatfield {
    pub fn new(device: &Device, dtype: DType, calibration: Calibration, log: bool) -> Result<Self> {
        let real = real_for(dtype);
        let kernel = MAP.kernel(device, "flatfield", real, host::flatfield(dtype))?;
        let any_stack = calibration.stacks.iter().any(|s| s.layout().len() > calibration.pitch);
        let mean = any_stack.then(|| Reduction::mean(device, real)).transpose()?;
        Ok(Self { kernel, mean, calibration, dtype, log })
    }

    pub fn notice(dtype: DType) -> Option<String> {
        (!dtype.is_float()).then(|| {
            format!("the corrected values are near 1, and --dtype {dtype} cuts off their fractions")
        })
    }

    /// The mean over the frames of `stack`, for the columns of `band`.
    fn average(&self, job: &Job<'_>, stack: &Dataset, band: &Band) -> Result<Array> {
        let band = band.with_rows(stack.layout().len() / band.pitch.max(1));
        let (frames, real) = (Window::source(stack, &band)?, real_for(self.dtype));
        let Some(mean) = self.mean.as_ref().filter(|_| band.rows > 1) else {
            return job.device.load_as(frames, real);
        };
        let mut state = mean.start(&job.queue, &band, job.room)?;
        let pipeline = job.device.pipeline().queue(&job.queue).input_as(frames, real);
        pipeline.run(|chunk| state.add(&chunk.inputs[0]).and_then(|()| interrupt::check()))?;
        state.finish()
    }
}

impl Operation for Flatfield {
    fn run(&self, job: &mut Job<'_>, sink: &dyn Sink) -> Result<()> {
        let Calibration { stacks: [darks, flats], pitch } = &self.calibration;
        for band in job.bands(*pitch, real_for(self.dtype)) {
            let (dark, flat) = (self.average(job, darks, &band)?, self.average(job, flats, &band)?);
            job.map(&band, sink, |queue, input, output| {
                let uses = (input.read(), output.overwrite(), dark.read(), flat.read());
                queue.submit(uses, |stream, (x, y, dark, flat)| {
                    let (count, dtype) = (size_arg(x.len()), type_arg(self.dtype));
                    let (columns, log) = (size_arg(dark.len()), u32::from(self.log).into());
                    let args =
                        [x.into(), y.into(), count, dtype, dark.into(), flat.into(), columns, log];
                    // SAFETY: these are the kernel's parameters. `x` and `y` have `count` elements,
                    // and `dark` and `flat` have `columns`.
                    unsafe { stream.launch(&self.kernel, Grid::linear(x.len()), &args) }
                })
            })?;
        }
        Ok(())
    }
}
