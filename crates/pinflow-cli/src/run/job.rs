//! The passes of one run over its input, and the one report of them all.
//!
//! An operation that keeps something for each element of a record takes huge records in bands of
//! columns, a pass each. So memory is bounded whatever the size of the file or of its records.

use std::time::Instant;

use pinflow::{Array, DType, Device, Error, Layout, Queue, Report, Result, Sink, Source};

use super::window::{Band, Window};
use crate::common::Progress;

/// The most bytes of one record, in the type of its arithmetic, that a pass takes.
const BAND_BYTES: usize = 8 << 20;

pub struct Job<'a> {
    pub device: &'a Device,
    pub queue: Queue,
    /// The type of the elements on the device.
    pub dtype: DType,
    source: &'a dyn Source,
    progress: Progress,
    started: Instant,
    passes: Vec<Report>,
}

impl<'a> Job<'a> {
    pub fn new(device: &'a Device, source: &'a dyn Source, dtype: DType) -> Result<Self> {
        let progress = Progress::new(source.layout().with_dtype(dtype)?.bytes());
        let (queue, started) = (device.queue()?, Instant::now());
        Ok(Self { device, queue, dtype, source, progress, started, passes: Vec::new() })
    }

    /// The layout of the input, in the order of the visits.
    pub fn layout(&self) -> Layout {
        self.source.layout()
    }

    /// The pass for an operation that does not care where records end.
    pub fn elements(&self) -> Band {
        Band::elements(&self.layout())
    }

    /// The passes over records of `pitch` elements, for arithmetic in `real`. There is at least one.
    pub fn bands(&self, pitch: usize, real: DType) -> impl Iterator<Item = Band> + use<> {
        /// Covers the state, the calibration, and two slots each way.
        const DEVICE_BYTES_PER_BYTE: usize = 16;
        let hints = self.source.hints();
        // What is decoded as a whole is not cut, or each pass would decode it again.
        let granule =
            if hints.is_serial() { pitch } else { hints.granule() }.clamp(1, pitch.max(1));
        let passes = (pitch * real.size()).div_ceil(BAND_BYTES).max(1);
        let affordable = self.device.usage().limit / DEVICE_BYTES_PER_BYTE / real.size();
        let width = pitch.div_ceil(passes).next_multiple_of(granule).min(affordable).max(1);
        let rows = self.layout().len() / pitch.max(1);
        let band =
            move |first: usize| Band { rows, columns: first..pitch.min(first + width), pitch };
        (0..pitch.max(1)).step_by(width).map(band)
    }

    /// Streams `band` through `step`, from its first array into its second, and on to `sink`.
    pub fn map(
        &mut self,
        band: &Band,
        sink: &dyn Sink,
        mut step: impl FnMut(&Queue, &Array, &mut Array) -> Result<()>,
    ) -> Result<()> {
        let (source, sink) = (Window::source(self.source, band)?, Window::sink(sink, band)?);
        let pipeline = self.device.pipeline().queue(&self.queue);
        let report = pipeline.input_as(source, self.dtype).output(&sink).run(|chunk| {
            step(chunk.queue, &chunk.inputs[0], &mut chunk.outputs[0])?;
            self.progress.advance(chunk.inputs[0].layout().bytes())
        })?;
        self.passes.push(report);
        Ok(())
    }

    /// Streams `band` into `step`.
    pub fn visit(&mut self, band: &Band, mut step: impl FnMut(&Array) -> Result<()>) -> Result<()> {
        let source = Window::source(self.source, band)?;
        let pipeline = self.device.pipeline().queue(&self.queue);
        let report = pipeline.input_as(source, self.dtype).run(|chunk| {
            step(&chunk.inputs[0])?;
            self.progress.advance(chunk.inputs[0].layout().bytes())
        })?;
        self.passes.push(report);
        Ok(())
    }

    /// Writes `result`, which is the columns of `band` of one record, to `sink`.
    pub fn write(&mut self, result: &Array, band: &Band, sink: &dyn Sink) -> Result<()> {
        self.passes.push(result.download(&Window::sink(sink, &band.with_rows(1))?)?);
        Ok(())
    }

    /// The totals of all passes, with the route and the bottleneck of the one that moved most.
    pub fn finish(self) -> Result<Report> {
        let moved = |pass: &&Report| pass.bytes_uploaded + pass.bytes_downloaded;
        let largest = self.passes.iter().rev().max_by_key(moved);
        let mut report = largest.cloned().ok_or_else(|| Error::invalid("the job made no pass"))?;
        let total = |field: fn(&Report) -> usize| self.passes.iter().map(field).sum();
        report.bytes_read = total(|pass| pass.bytes_read);
        report.bytes_uploaded = total(|pass| pass.bytes_uploaded);
        report.bytes_downloaded = total(|pass| pass.bytes_downloaded);
        report.peak_pinned_bytes = pinflow::pinned_usage().peak;
        report.peak_device_bytes = self.device.usage().peak;
        report.records = self.layout().records();
        report.elapsed = self.started.elapsed();
        Ok(report)
    }
}
