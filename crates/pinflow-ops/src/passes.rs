//! The passes of one job over its input, and the one report of them all.
//!
//! An operation that keeps something for each element of a record takes huge records in bands of
//! columns, a pass each. So memory is bounded whatever the size of the input or of its records.

use std::time::Instant;

use pinflow::{
    Array, DType, Device, Error, Layout, Order, Queue, Report, Result, Sink, Source, Step,
};

use crate::band::{Band, Banded};

/// The most bytes of one record, in the type of its arithmetic, that a pass takes.
const BAND_BYTES: usize = 8 << 20;
/// The device memory that a byte of a chunk may need: state, calibration, and slots each way.
const ROOM_PER_BYTE: usize = 16;
/// A feed's batches, which are limited in records too because each has an index.
const BATCH_BYTES: usize = 8 << 20;
const BATCH_RECORDS: usize = 256 << 10;
const BATCHES_AHEAD: usize = 4;

pub type ProgressFn<'a> = dyn Fn(usize) -> Result<()> + 'a;

/// An order other than that of the source.
pub struct Visits {
    pub order: Order,
    /// The bytes that the device may keep for later visits.
    pub cache: usize,
}

pub struct Passes<'a> {
    pub queue: Queue,
    /// The device memory that the cache leaves.
    pub room: usize,
    pub progress: &'a ProgressFn<'a>,
    source: &'a dyn Source,
    visits: Option<Visits>,
    layout: &'a Layout,
    started: Instant,
    reports: Vec<Report>,
}

impl<'a> Passes<'a> {
    /// For an input that has `layout`, once it is converted and in the order of its `visits`.
    pub fn new(
        device: &Device,
        source: &'a dyn Source,
        visits: Option<Visits>,
        layout: &'a Layout,
        progress: &'a ProgressFn<'a>,
    ) -> Result<Self> {
        let mut visits = visits.filter(|_| !layout.is_empty());
        let budget = device.usage().limit;
        let cache = visits.as_mut().map_or(0, |visits| {
            // The cache shrinks to leave room for the chunks in flight.
            let kept = (layout.record().bytes().saturating_mul(4)).max(budget / 8).max(64 << 10);
            visits.cache = visits.cache.min(budget.saturating_sub(kept));
            visits.cache
        });
        Ok(Self {
            queue: device.queue()?,
            room: budget - cache,
            progress,
            source,
            visits,
            layout,
            started: Instant::now(),
            reports: Vec::new(),
        })
    }

    /// Like [`map`](Self::map) over all the input, for a `step` that does not care where records end.
    pub fn map_elements(
        &mut self,
        sink: &dyn Sink,
        mut step: impl FnMut(&Queue, &Array, &mut Array) -> Result<()>,
    ) -> Result<()> {
        if self.visits.is_none() {
            return self.map(&Band::elements(self.layout), sink, step);
        }
        self.bands(self.layout.dtype()).try_for_each(|band| self.map(&band, sink, &mut step))
    }

    /// The band of each pass, for arithmetic in `real`. There is at least one.
    pub fn bands(&self, real: DType) -> impl Iterator<Item = Band> + use<> {
        self.bands_of(self.layout.record().len(), real)
    }

    /// Like [`bands`](Self::bands), for rows of `pitch` elements that need not be records.
    pub fn bands_of(&self, pitch: usize, real: DType) -> impl Iterator<Item = Band> + use<> {
        let hints = self.source.hints();
        // What is decoded as a whole is not cut, or each pass would decode it again.
        let granule =
            if hints.is_serial() { pitch } else { hints.granule() }.clamp(1, pitch.max(1));
        let passes = (pitch * real.size()).div_ceil(BAND_BYTES).max(1);
        let width = pitch.div_ceil(passes).next_multiple_of(granule).min(self.affordable(real));
        let rows = self.layout.len() / pitch.max(1);
        let band = move |first: usize| Band {
            skipped: 0,
            rows,
            columns: first..pitch.min(first + width),
            pitch,
        };
        (0..pitch.max(1)).step_by(width.max(1)).map(band)
    }

    /// The most elements of `real` that an operation keeps on the device for one pass.
    pub fn widest(&self, real: DType) -> usize {
        self.affordable(real).min(BAND_BYTES / real.size())
    }

    fn affordable(&self, real: DType) -> usize {
        (self.room / ROOM_PER_BYTE / real.size()).max(1)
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
        let device = self.queue.device();
        let dtype = self.layout.dtype();
        let sink = sink.map(|sink| Banded::sink(sink, band)).transpose()?;
        let mut pipeline = device.pipeline().queue(&self.queue);
        if let Some(sink) = &sink {
            pipeline = pipeline.output_as(sink, dtype);
        }
        let step = |chunk: Step<'_>| {
            let bytes = chunk.inputs[0].layout().bytes();
            step(chunk).and_then(|()| (self.progress)(bytes))
        };
        let report = match &self.visits {
            None => pipeline.input_as(Banded::source(self.source, band)?, dtype).run(step),
            Some(Visits { order, cache }) => {
                let stored = band.with_rows(self.source.layout().records());
                let batch =
                    BATCH_BYTES.min(self.room / ROOM_PER_BYTE) / (band.width() * dtype.size());
                // Each band caches as many records as whole ones would fit.
                let share = *cache as u128 * band.width() as u128 / band.pitch as u128;
                device
                    .feed_as(Banded::source(self.source, &stored)?, dtype)
                    .order(order.clone())
                    .batch_size(batch.clamp(1, BATCH_RECORDS))
                    .prefetch(BATCHES_AHEAD)
                    .cache(share as usize)
                    .run(|mut feed| pipeline.run_fed(&mut feed, step))
            }
        };
        self.reports.push(report?);
        Ok(())
    }

    /// Writes `result`, which is the columns of `band` of one record, to `sink`.
    pub fn write(&mut self, result: &Array, band: &Band, sink: &dyn Sink) -> Result<()> {
        self.reports.push(result.download(&Banded::sink(sink, &band.with_rows(1))?)?);
        Ok(())
    }

    /// The totals of all passes, in which a record that is taken in bands counts once.
    pub fn finish(self) -> Result<Report> {
        let cache_hits = self.reports.iter().map(|pass| pass.cache_hits).max().unwrap_or(0);
        let total = self.reports.into_iter().reduce(|total, pass| total + pass);
        let mut report = total.ok_or_else(|| Error::invalid("the job made no pass"))?;
        report.records = self.layout.records();
        report.cache_hits = cache_hits;
        report.elapsed = self.started.elapsed();
        Ok(report)
    }
}
