//! A pipeline while it runs.
//!
//! Its channels wait for their transfers when dropped, so the sources and destinations need only
//! outlive it. One with borrowed ends stays in a frame of ours, where nobody can leak it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::sizing::{Needs, Sizing};
use super::step_clock::StepClock;
use super::{Pipeline, Step};
use crate::backend::omits;
use crate::memory::Mode;
use crate::report::trace::Activity;
use crate::report::{Direction, Job, Stage};
use crate::transfer::{Channel, Client, HostEnd, Pace, Request};
use crate::window::{Ahead, Window};
use crate::{Array, DType, Destination, Device, Error, ErrorKind, Layout, Queue};
use crate::{Report, Result, Route, Source};

/// Large enough that a step's fixed costs do not show, small enough to fill the pipeline quickly.
const CHUNK: usize = 32 << 20;
/// Where the step works in host memory, a chunk that stays in the CPU's cache is better.
const CHUNK_IN_PLACE: usize = 8 << 20;

pub(super) struct Input<'a>(pub Box<dyn Source + 'a>, pub DType);

pub(super) struct Output<'a>(pub Box<Destination<'a>>, pub DType);

/// One input or output.
struct Side {
    /// One record on the device.
    record: Layout,
    /// Absent for what is pushed or taken.
    link: Option<(Channel, HostEnd)>,
}

/// The arrays of one chunk: its inputs, then its outputs.
type Slot = Ahead<Vec<Array>>;

pub(super) struct PipelineState {
    sides: Vec<Side>,
    input_count: usize,
    /// One record of each input that is pushed, and of the output that is taken.
    pub pushed: Vec<Layout>,
    pub result: Option<Layout>,
    in_place: bool,
    window: Window<Vec<Array>>,
    /// Slots that the step has finished with, and the downloads that drain them.
    stepped_slots: Vec<Slot>,
    chunk: usize,
    total: Option<usize>,
    /// Chunks whose uploads have started, chunks that were stepped, and the records in those.
    started: usize,
    stepped: usize,
    records: usize,
    step_clock: StepClock,
    queue: Queue,
    /// Declared last, so that it is dropped after the channels.
    owner: Option<Pipeline<'static>>,
}

impl PipelineState {
    pub(super) fn owning(pipeline: Pipeline<'static>) -> Result<Self> {
        // SAFETY: the ends are boxed and borrow nothing, and the result keeps them.
        let mut state = unsafe { Self::new(&pipeline) }?;
        state.owner = Some(pipeline);
        Ok(state)
    }

    /// # Safety
    /// The result is dropped before the pipeline's ends are, and is their only user.
    pub(super) unsafe fn new(pipeline: &Pipeline<'_>) -> Result<Self> {
        let Pipeline { ref device, ref queue, ref inputs, ref outputs, chunk, route, .. } =
            *pipeline;
        device.driver().check()?;
        if let Some(route @ (Route::Registered | Route::Pageable)) = route {
            let message = format!(
                "a pipeline cannot be forced to take the {route} route: choose staged, direct or \
                 in-place. To register memory, use `Device::with_registered`"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let queue = queue.clone().map_or_else(|| device.queue(), Ok)?;
        device.check_owns(queue.device(), "queue")?;
        let input_count = pipeline.pushed.len() + inputs.len();
        let two_way = (pipeline.job.is_some() || input_count > 0) && !outputs.is_empty();
        if pipeline.result.is_some() && chunk != Some(1) && inputs.len() + outputs.len() > 0 {
            let message = "taking a result can cut a chunk short, which inputs and outputs that \
                           are given whole do not allow. Push them, or use chunks of one frame";
            return Err(Error::invalid(message));
        }
        let job = pipeline.job.clone().unwrap_or_else(|| Arc::new(Job::new()));

        let mut total = None;
        let mut side = |name: String, host: Layout, dtype: DType, end: HostEnd| {
            let expected = *total.get_or_insert(host.records());
            if host.records() != expected || host.len() != end.len() {
                let message =
                    format!("{name} is {host}, but those before it have {expected} records");
                return Err(Error::invalid(message));
            }
            let converts = match end.direction() {
                Direction::Up => host.dtype().check_conversion(dtype),
                Direction::Down => dtype.check_conversion(host.dtype()),
            };
            converts.map_err(|error| error.context(name))?;
            let mut client = Client::streaming(&job, end.hints);
            client.two_way = two_way;
            client.always_stage = route == Some(Route::Staged);
            let link = Some((Channel::open(device.engine(), client)?, end));
            Ok(Side { record: host.record().with_dtype(dtype)?, link })
        };
        let unlinked = |record: &Layout| Side { record: record.clone(), link: None };
        let mut sides: Vec<_> = pipeline.pushed.iter().map(unlinked).collect();
        for Input(source, dtype) in inputs {
            // SAFETY: the source outlives the channel, as the caller promises.
            let end = unsafe { HostEnd::source(&**source) };
            sides.push(side(format!("input {}", sides.len()), source.layout(), *dtype, end)?);
        }
        sides.extend(pipeline.result.iter().map(unlinked));
        for Output(to, dtype) in outputs {
            let index = sides.len() - input_count;
            // SAFETY: as for a source, and each chunk has records of its own.
            let end = unsafe { HostEnd::destination(to) };
            sides.push(side(format!("output {index}"), to.layout(), *dtype, end)?);
        }

        let in_place = device.fills_in_place(route);
        let Sizing { chunk, depth } = size(device, &sides, total, chunk, in_place)?;
        let slot = |_| {
            let array =
                |side: &Side| Array::allocate(device, side.record.stacked(chunk)?, in_place);
            sides.iter().map(array).collect::<Result<_>>().map(Slot::new)
        };
        Ok(Self {
            window: Window::new(device, job),
            stepped_slots: (0..depth).map(slot).collect::<Result<_>>()?,
            sides,
            input_count,
            pushed: pipeline.pushed.clone(),
            result: pipeline.result.clone(),
            in_place,
            chunk,
            total,
            started: 0,
            stepped: 0,
            records: 0,
            step_clock: StepClock::new(device.info().api),
            queue,
            owner: None,
        })
    }

    /// The records of the next chunk, if the inputs have one.
    pub(super) fn records_left(&self) -> Option<usize> {
        Some(self.chunk_at(self.stepped).len()).filter(|&records| records > 0)
    }

    fn chunk_at(&self, index: usize) -> Range<usize> {
        let total = self.total.unwrap_or(usize::MAX);
        let clamp = |index: usize| index.saturating_mul(self.chunk).min(total);
        clamp(index)..clamp(index + 1)
    }

    /// Starts the uploads of every chunk whose slot the step has finished with.
    fn prefetch(&mut self) -> Result<()> {
        for mut slot in std::mem::take(&mut self.stepped_slots) {
            let records = self.chunk_at(self.started);
            for side in (0..self.input_count).filter(|_| !records.is_empty()) {
                slot.item[side].set_layout(self.sides[side].record.stacked(records.len())?)?;
                self.transfer(&mut slot, side, &records)?;
            }
            self.window.items.push_back(slot);
            self.started += 1;
        }
        Ok(())
    }

    fn transfer(&mut self, slot: &mut Slot, side: usize, records: &Range<usize>) -> Result<()> {
        if let Side { record, link: Some((channel, end)) } = &mut self.sides[side] {
            let range = records.start * record.len()..records.end * record.len();
            slot.transfers
                .push(channel.start(Request { range, ..slot.item[side].request(*end, 0) })?);
        }
        Ok(())
    }

    /// Names the arrays that the next step gets from elsewhere, so that its time excludes their arrival.
    pub(super) fn expect(&self, inputs: &[Array]) -> Result<()> {
        let clock = &self.step_clock;
        let queue = self.queue.handle();
        inputs.iter().try_for_each(|array| clock.follow(queue, array.block(), Mode::Read))
    }

    /// Counts the time since `start`, in which the caller made a frame, as the source's.
    pub(super) fn produced(&self, start: Instant) -> Result<()> {
        let engine = self.queue.device().engine();
        engine.driver().check_process()?;
        self.window.job.add_busy_time(Stage::Source, start.elapsed());
        engine.tracer.on_host(engine.tracer.now().map(|_| start), Activity::Produce, 0);
        Ok(())
    }

    /// Copies `records` into the next chunk of `input`, from its record number `position` on.
    pub(super) fn push(
        &mut self,
        input: usize,
        position: usize,
        records: &dyn Source,
    ) -> Result<()> {
        self.prefetch()?;
        // SAFETY: `run` returns only once the records are no longer used.
        let end = unsafe { HostEnd::source(records) };
        let first = position * self.pushed[input].len();
        let request = self.window.items[0].item[input].request(end, first);
        self.queue.device().engine().run(request, &self.window.job, Pace::Frames)
    }

    /// Room for one chunk of results, if there are any.
    pub(super) fn allocate_results(&self) -> Result<Option<Array>> {
        let allocate = |record: &Layout| {
            Array::allocate(self.queue.device(), record.stacked(self.chunk)?, self.in_place)
        };
        self.result.as_ref().map(allocate).transpose()
    }

    /// Takes the last step's results out of their slot, and leaves `spare` there.
    pub(super) fn swap_results(&mut self, spare: Array) -> Array {
        let last = self.stepped_slots.len() - 1;
        std::mem::replace(&mut self.stepped_slots[last].item[self.input_count], spare)
    }

    /// Copies record `position` of `results` to `to`.
    pub(super) fn take(
        &self,
        results: &Array,
        position: usize,
        to: &Destination<'_>,
    ) -> Result<()> {
        // SAFETY: this is its only transfer, and `run` returns only once that has let go of it.
        let end = unsafe { HostEnd::destination(to) };
        let request = results.request(end, position * end.len());
        self.queue.device().engine().run(request, &self.window.job, Pace::Blocking)
    }

    /// Fails unless the next chunk has a record number `position`.
    pub(super) fn check_room(&self, position: usize) -> Result<()> {
        if position >= self.chunk_at(self.stepped).len() {
            let message =
                format!("the pipeline has room for only {} frames", self.records + position);
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        Ok(())
    }

    /// Runs `step` on the next chunk, which has `count` records, and starts its downloads.
    pub(super) fn step(
        &mut self,
        count: usize,
        step: &mut dyn FnMut(Step<'_>) -> Result<()>,
    ) -> Result<()> {
        self.queue.device().driver().check()?;
        self.prefetch()?;
        self.window.oldest()?;
        let Some(mut slot) = self.window.items.pop_front().map(|oldest| Slot::new(oldest.item))
        else {
            unreachable!("a pipeline has a slot until a step fails, which ends it");
        };
        let index = self.stepped;
        let records = self.records..self.records + count;
        let engine = self.queue.device().engine();
        self.sides[self.input_count..]
            .iter()
            .flat_map(|side| &side.link)
            .try_for_each(|l| l.0.check())?;

        let layouts = self.sides.iter().map(|side| side.record.stacked(count));
        let layouts = layouts.collect::<Result<Vec<_>>>()?;
        for (array, layout) in slot.item.iter_mut().zip(&layouts) {
            array.set_layout(layout.clone())?;
        }
        let stamp = |array: &Array| (array.block().memory(), array.block().writes());
        let before: Vec<_> = slot.item.iter().map(stamp).collect();
        let (inputs, outputs) = slot.item.split_at_mut(self.input_count);
        let clock = &mut self.step_clock;
        let queue = self.queue.handle();
        inputs.iter().try_for_each(|array| clock.follow(queue, array.block(), Mode::Read))?;
        outputs.iter().try_for_each(|array| clock.follow(queue, array.block(), Mode::Overwrite))?;
        let begun = clock.begin(queue)?;
        let called = engine.tracer.now();
        step(Step { queue: &self.queue, inputs, outputs, index, records: records.clone() })?;
        clock.end(&self.window.job, queue, begun)?;
        engine.tracer.on_host(called, Activity::Step, 0);

        for (side, (array, layout)) in slot.item.iter().zip(&layouts).enumerate() {
            self.queue.device().check_owns(array.device(), "array")?;
            if (array.len(), array.layout().dtype()) != (layout.len(), layout.dtype()) {
                return Err(Error::invalid(format!(
                    "the step replaced a {layout} chunk by {array:?}"
                )));
            }
            if side >= self.input_count && stamp(array) == before[side] && !array.is_empty() {
                let output = side - self.input_count;
                return Err(Error::invalid(format!("the step did not write output {output}")));
            }
        }
        for side in self.input_count..self.sides.len() {
            self.transfer(&mut slot, side, &records)?;
        }
        self.stepped_slots.push(slot);
        self.stepped += 1;
        self.records = records.end;
        Ok(())
    }

    /// Waits for the steps' work and the downloads.
    pub(super) fn finish(&mut self) -> Result<Report> {
        let device = self.queue.device();
        device.driver().check()?;
        for side in &self.sides[self.input_count..] {
            side.link.iter().try_for_each(|(channel, _)| channel.finish())?;
        }
        if !omits!(device.driver(), Steps) {
            self.step_clock.finish(device.engine(), &self.window.job)?;
        }
        Ok(device.report(&self.window.job, self.records))
    }
}

fn size(
    device: &Device,
    sides: &[Side],
    total: Option<usize>,
    chunk: Option<usize>,
    in_place: bool,
) -> Result<Sizing> {
    let records: Vec<_> = sides.iter().map(|side| side.record.bytes()).collect();
    let target = if in_place { CHUNK_IN_PLACE } else { CHUNK };
    let available = device.pool().available();
    let max_allocation = device.info().max_allocation;
    Needs { records: &records, total, chunk, target, available, max_allocation }.size()
}
