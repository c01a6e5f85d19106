//! The passes of one run over its input, and the one report of them all.
//!
//! An operation that keeps something for each element of a record takes huge records in bands of
//! columns, a pass each. So memory is bounded whatever the size of the file or of its records.

use std::time::Instant;

use pinflow::{
    Array, DType, Device, Error, Layout, Order, Queue, Report, Result, Sink, Source, Step,
};

use super::window::{Band, Window};
use crate::common::Progress;

/// The most bytes of one record, in the type of its arithmetic, that a pass takes.
const BAND_BYTES: usize = 8 << 20;
/// The device memory that a byte of a chunk may need: state, calibration, and slots each way.
const ROOM_PER_BYTE: usize = 16;
/// A feed's batches, which are limited in records too because each has an index.
const BATCH_BYTES: usize = 8 << 20;
const BATCH_RECORDS: usize = 256 << 10;
const BATCHES_AHEAD: usize = 4;

/// An order other than that of the file.
pub struct Visits {
    pub order: Order,
    pub count: usize,
    /// The bytes that the device may keep for later visits.
    pub cache: usize,
}

pub struct Job<'a> {
    pub device: &'a Device,
    pub queue: Queue,
    /// The device memory that the cache leaves.
    pub room: usize,
    source: &'a dyn Source,
    visits: Option<Visits>,
    layout: Layout,
    progress: Progress,
    started: Instant,
    passes: Vec<Report>,
}

impl<'a> Job<'a> {
    /// A job whose input, converted and in the order of its `visits`, has `layout`.
    pub fn new(
        device: &'a Device,
        source: &'a dyn Source,
        visits: Option<Visits>,
        layout: Layout,
    ) -> Result<Self> {
        let (mut visits, budget) = (visits.filter(|_| !layout.is_empty()), device.usage().limit);
        let cache = visits.as_mut().map_or(0, |visits| {
            // The cache gives way to the chunks in flight.
            let kept = (layout.record().bytes().saturating_mul(4)).max(budget / 8).max(64 << 10);
            visits.cache = visits.cache.min(budget.saturating_sub(kept));
            visits.cache
        });
        let (queue, progress) = (device.queue()?, Progress::new(layout.bytes()));
        let (room, started, passes) = (budget - cache, Instant::now(), Vec::new());
        Ok(Self { device, queue, room, source, visits, layout, progress, started, passes })
    }

    /// The layout of the input as the device gets it.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Like [`map`](Self::map) over all the input, for a `step` that does not care where records end.
    pub fn map_elements(
        &mut self,
        sink: &dyn Sink,
        mut step: impl FnMut(&Queue, &Array, &mut Array) -> Result<()>,
    ) -> Result<()> {
        if self.visits.is_none() {
            return self.map(&Band::elements(&self.layout), sink, step);
        }
        let mut bands = self.bands(self.layout.record().len(), self.layout.dtype());
        bands.try_for_each(|band| self.map(&band, sink, &mut step))
    }

    /// The passes over records of `pitch` elements, for arithmetic in `real`. There is at least one.
    pub fn bands(&self, pitch: usize, real: DType) -> impl Iterator<Item = Band> + use<> {
        let hints = self.source.hints();
        // What is decoded as a whole is not cut, or each pass would decode it again.
        let granule =
            if hints.is_serial() { pitch } else { hints.granule() }.clamp(1, pitch.max(1));
        let passes = (pitch * real.size()).div_ceil(BAND_BYTES).max(1);
        let affordable = self.room / ROOM_PER_BYTE / real.size();
        let width = pitch.div_ceil(passes).next_multiple_of(granule).min(affordable).max(1);
        let rows = self.layout.len() / pitch.max(1);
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
        self.pass(band, Some(sink), &mut |chunk| {
            step(chunk.queue, &chunk.inputs[0], &mut chunk.outputs[0])
        })
    }

    /// Streams `band` into `step`.
    pub fn visit(&mut self, band: &Band, mut step: impl FnMut(&Array) -> Result<()>) -> Result<()> {
        self.pass(band, None, &mut |chunk| step(&chunk.inputs[0]))
    }

    fn pass(
        &mut self,
        band: &Band,
        sink: Option<&dyn Sink>,
        step: &mut dyn FnMut(Step<'_>) -> Result<()>,
    ) -> Result<()> {
        let (dtype, sink) = (self.layout.dtype(), sink.map(|s| Window::sink(s, band)).transpose()?);
        let mut pipeline = self.device.pipeline().queue(&self.queue);
        if let Some(sink) = &sink {
            pipeline = pipeline.output(sink);
        }
        let step = |chunk: Step<'_>| {
            let bytes = chunk.inputs[0].layout().bytes();
            step(chunk).and_then(|()| self.progress.advance(bytes))
        };
        let report = match &self.visits {
            None => pipeline.input_as(Window::source(self.source, band)?, dtype).run(step),
            Some(Visits { order, cache, .. }) => {
                let stored = band.with_rows(self.source.layout().records());
                let batch =
                    BATCH_BYTES.min(self.room / ROOM_PER_BYTE) / (band.width() * dtype.size());
                // Each band caches as many records as whole ones would fit.
                let share = *cache as u128 * band.width() as u128 / band.pitch as u128;
                self.device
                    .feed_as(Window::source(self.source, &stored)?, dtype)
                    .order(order.clone())
                    .batch_size(batch.clamp(1, BATCH_RECORDS))
                    .prefetch(BATCHES_AHEAD)
                    .cache(share as usize)
                    .run(|mut feed| pipeline.run_fed(&mut feed, step))
            }
        };
        self.passes.push(report?);
        Ok(())
    }

    /// Writes `result`, which is the columns of `band` of one record, to `sink`.
    pub fn write(&mut self, result: &Array, band: &Band, sink: &dyn Sink) -> Result<()> {
        self.passes.push(result.download(&Window::sink(sink, &band.with_rows(1))?)?);
        Ok(())
    }

    /// The totals of all passes, in which a record that is taken in bands counts once.
    pub fn finish(self) -> Result<Report> {
        let cache_hits = self.passes.iter().map(|pass| pass.cache_hits).max().unwrap_or(0);
        let total = self.passes.into_iter().reduce(|total, pass| total + pass);
        let mut report = total.ok_or_else(|| Error::invalid("the job made no pass"))?;
        (report.records, report.cache_hits) = (self.layout.records(), cache_hits);
        report.elapsed = self.started.elapsed();
        Ok(report)
    }
}
