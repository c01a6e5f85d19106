//! Fill, upload, the caller's step, download and drain, all at once and in bounded memory.
//!
//! Each input and output has a few device slots that chunks pass through in turn. A slot is an
//! ordinary [`Array`], so the fences that guard any array also guard its reuse: an upload waits for
//! the step that last read the slot, and a step for the download that last drained it.
#![allow(unsafe_code)]

mod fed;
mod frames;
mod sizing;
mod state;
mod step_clock;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use frames::Frames;
use state::{Input, Output, PipelineState};

use crate::report::Job;
use crate::{Array, DType, Destination, Device, Error, Layout, Queue};
use crate::{Report, Result, Route, Source};

/// Streams any amount of data through a step that runs on the device.
///
/// Inputs and outputs are cut along their first axis into chunks of whole records. The step is
/// called on the caller's thread, once a chunk and in order, and only enqueues work. Arrays that it
/// captures stay on the device between chunks.
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// let input: Vec<u16> = (0..=60_000).collect();
/// let mut output = vec![0.0f32; input.len()];
/// let report = gpu
///     .pipeline()
///     .input_as(&input, pinflow::DType::F32)
///     .output(&mut output)
///     .chunk(25_000)
///     .run(|step| step.queue.copy(&step.inputs[0], &mut step.outputs[0]))?;
/// assert_eq!((output[60_000], report.records), (60_000.0, 60_001));
/// # Ok::<(), pinflow::Error>(())
/// ```
#[must_use = "a pipeline does nothing until it is run"]
pub struct Pipeline<'a> {
    device: Device,
    queue: Option<Queue>,
    inputs: Vec<Input<'a>>,
    outputs: Vec<Output<'a>>,
    /// One record of each input that is pushed, and of the output that is taken. They come first.
    pushed: Vec<Layout>,
    result: Option<Layout>,
    chunk: Option<usize>,
    route: Option<Route>,
    /// The counters of the feed that drives it, if one does.
    job: Option<Arc<Job>>,
}

/// One chunk, as the step sees it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Step<'s> {
    /// The queue to submit the step's work to.
    pub queue: &'s Queue,
    /// The chunk of each input, in the order they were added. The step may change them.
    pub inputs: &'s mut [Array],
    /// The chunk of each output, for the step to overwrite.
    pub outputs: &'s mut [Array],
    /// The chunk's number, from zero.
    pub index: usize,
    /// The records that it holds. The last chunk may have fewer than the others.
    pub records: Range<usize>,
}

impl Device {
    /// A pipeline with no inputs or outputs yet.
    pub fn pipeline<'a>(&self) -> Pipeline<'a> {
        Pipeline {
            device: self.clone(),
            queue: None,
            inputs: Vec::new(),
            outputs: Vec::new(),
            pushed: Vec::new(),
            result: None,
            chunk: None,
            route: None,
            job: None,
        }
    }
}

impl<'a> Pipeline<'a> {
    /// Adds an input. All inputs and outputs have the same number of records.
    pub fn input(self, source: impl Source + 'a) -> Self {
        let dtype = source.layout().dtype();
        self.input_as(source, dtype)
    }

    /// Adds an input that is converted to `dtype` on the way in.
    pub fn input_as(mut self, source: impl Source + 'a, dtype: DType) -> Self {
        self.inputs.push(Input(Box::new(source), dtype));
        self
    }

    /// Adds an output: a slice, a [`ViewMut`](crate::ViewMut) or a [`Sink`](crate::Sink).
    pub fn output(self, to: impl Into<Destination<'a>>) -> Self {
        let to = to.into();
        let dtype = to.layout().dtype();
        self.output_as(to, dtype)
    }

    /// Adds an output that the step writes as `dtype`, and that is converted on the way out.
    pub fn output_as(mut self, to: impl Into<Destination<'a>>, dtype: DType) -> Self {
        self.outputs.push(Output(Box::new(to.into()), dtype));
        self
    }

    /// Adds an input of which [`Frames::push_with`] gives one `record` with each frame, such as a
    /// projection's matrix. The step gets the frames, then these inputs, then any others.
    pub fn pushed(mut self, record: Layout) -> Self {
        self.pushed.push(record);
        self
    }

    /// Gives each pushed frame a result of layout `record`, for [`Frames::take`]. The results are
    /// the step's first output.
    pub fn result(mut self, record: Layout) -> Self {
        self.result = Some(record);
        self
    }

    /// Sets the records in a chunk. By default a chunk is one pushed frame, and otherwise some
    /// megabytes, or less if the device's memory budget asks for it.
    pub fn chunk(mut self, records: usize) -> Self {
        self.chunk = Some(records);
        self
    }

    /// Gives the step this queue instead of a new one.
    pub fn queue(mut self, queue: &Queue) -> Self {
        self.queue = Some(queue.clone());
        self
    }

    /// Forces a route, as [a feed's](crate::FeedBuilder::route) does. Where it cannot be taken the
    /// data is staged. A pipeline reads its memory once, so it refuses [`Route::Registered`].
    pub fn route(mut self, route: Route) -> Self {
        self.route = Some(route);
        self
    }

    /// Runs `step` on every chunk, and returns when its work is done and the outputs are complete.
    pub fn run(self, mut step: impl FnMut(Step<'_>) -> Result<()>) -> Result<Report> {
        self.check_pulled()?;
        if self.inputs.is_empty() && self.outputs.is_empty() {
            return Err(Error::invalid("a pipeline needs an input or an output"));
        }
        // SAFETY: `state` is a local, dropped before `self`.
        let mut state = unsafe { PipelineState::new(&self) }?;
        while let Some(records) = state.records_left() {
            state.step(records, &mut step)?;
        }
        state.finish()
    }

    /// Runs `step` on frames that `produce` pushes one at a time, each a record of layout `frame`.
    ///
    /// The frames are the step's first input. Pushing fewer frames than the other inputs and the
    /// outputs have records leaves the rest of those untouched.
    pub fn run_pushed(
        self,
        frame: Layout,
        step: impl FnMut(Step<'_>) -> Result<()> + Send,
        produce: impl FnOnce(&mut Frames<'_>) -> Result<()>,
    ) -> Result<Report> {
        let pipeline = self.with_frames(frame);
        // SAFETY: `state` is a local, dropped before `pipeline`. `produce` can only borrow it.
        let mut state = unsafe { PipelineState::new(&pipeline) }?;
        let mut frames = Frames::new(&mut state, Box::new(step));
        produce(&mut frames)?;
        frames.finish()
    }

    fn with_frames(mut self, frame: Layout) -> Self {
        self.pushed.insert(0, frame);
        self.chunk.get_or_insert(1);
        self
    }

    fn check_pulled(&self) -> Result<()> {
        if self.pushed.is_empty() && self.result.is_none() {
            return Ok(());
        }
        Err(Error::invalid("pushed inputs and results need a pipeline that is started for frames"))
    }
}

impl Pipeline<'static> {
    /// Like [`run_pushed`](Self::run_pushed), for frames that arrive over many calls.
    ///
    /// The result can be stored, so the pipeline cannot borrow its inputs and outputs. The step
    /// can: it runs only inside [`Frames::push`] and [`Frames::finish`].
    ///
    /// ```
    /// use pinflow::{DType, Layout};
    ///
    /// # let gpu = pinflow::Device::best()?;
    /// let mut latest = gpu.buffer::<f32>(4)?;
    /// let mut frames = gpu.pipeline().start(Layout::new(DType::F32, &[4])?, |step| {
    ///     step.queue.copy(&step.inputs[0], &mut latest)
    /// })?;
    /// frames.push([1.0f64; 4])?;
    /// std::thread::scope(|camera| camera.spawn(|| frames.push([2.0f64; 4])).join().unwrap())?;
    /// assert_eq!(frames.finish()?.records, 2);
    /// assert_eq!(latest.to_vec()?, [2.0; 4]);
    /// # Ok::<(), pinflow::Error>(())
    /// ```
    pub fn start<'s>(
        self,
        frame: Layout,
        step: impl FnMut(Step<'_>) -> Result<()> + Send + 's,
    ) -> Result<Frames<'s>> {
        let state = PipelineState::owning(self.with_frames(frame))?;
        Ok(Frames::new(Box::new(state), Box::new(step)))
    }
}

impl fmt::Debug for Pipeline<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pipeline({} in, {} out)", self.inputs.len(), self.outputs.len())
    }
}
