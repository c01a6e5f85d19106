//! A pipeline that is given its frames one at a time.

use std::collections::VecDeque;
use std::fmt;
use std::ops::DerefMut;
use std::time::Instant;

use super::{PipelineState, Step};
use crate::memory::Mode;
use crate::{Array, Destination, Error, ErrorKind, Layout, Report, Result, Source, View};

/// Up to this size, what is pushed with the frames is collected and crosses once a chunk.
const LARGEST_COLLECTED: usize = 4096;

type StepFn<'s> = Box<dyn FnMut(Step<'_>) -> Result<()> + Send + 's>;

/// Takes frames for a [`Pipeline`](super::Pipeline). Dropping it cancels what is not yet done.
///
/// It may move to another thread, such as a camera's, and the step then runs there.
///
/// ```
/// use pinflow::{DType, Layout};
///
/// # let gpu = pinflow::Device::best()?;
/// let pair = Layout::new(DType::F32, &[2])?;
/// let pipeline = gpu.pipeline().pushed(pair.clone()).result(pair);
/// let mut frames = pipeline.start(Layout::new(DType::F32, &[100])?, |step| {
///     step.queue.copy(&step.inputs[1], &mut step.outputs[0])
/// })?;
/// frames.push_with([0.0f64; 100], &[&[1.0f64, 2.0]])?;
/// let mut result = [0.0f32; 2];
/// while frames.take(&mut result)? {
///     assert_eq!(result, [1.0, 2.0]);
/// }
/// frames.finish()?;
/// # Ok::<(), pinflow::Error>(())
/// ```
pub struct Frames<'s> {
    /// Owned, or lent by the call that made it if the pipeline borrows its inputs and outputs.
    state: Box<dyn DerefMut<Target = PipelineState> + Send + 's>,
    step: StepFn<'s>,
    /// Frames in the chunk that is being filled.
    filled: usize,
    /// For each pushed input, those records of that chunk that are still on the host.
    collected: Vec<Vec<u8>>,
    /// Chunks of results, oldest first, and the records that were taken of the first.
    results: VecDeque<Array>,
    taken: usize,
    /// What takes the place of the next chunk of results in its slot.
    spare: Option<Array>,
    failure: Option<Error>,
    /// When the caller last got control back.
    returned: Instant,
}

impl<'s> Frames<'s> {
    pub(super) fn new(
        state: impl DerefMut<Target = PipelineState> + Send + 's,
        step: StepFn<'s>,
    ) -> Self {
        Self {
            collected: vec![Vec::new(); state.pushed.len()],
            state: Box::new(state),
            step,
            filled: 0,
            results: VecDeque::new(),
            taken: 0,
            spare: None,
            failure: None,
            returned: Instant::now(),
        }
    }

    /// Sends one frame to the device, converting it on the way, and runs the step if that fills a
    /// chunk. The frame is free to change as soon as this returns.
    ///
    /// A frame of the wrong shape is refused, and the pipeline goes on. So is one whose result has
    /// no room beside those that are not yet taken. Any other error ends the pipeline.
    pub fn push(&mut self, frame: impl Source) -> Result<()> {
        self.push_with(frame, &[])
    }

    /// Like [`push`](Self::push), with a record for each of the pipeline's other
    /// [pushed inputs](super::Pipeline::pushed). If one is refused, all are.
    pub fn push_with(&mut self, frame: impl Source, others: &[&dyn Source]) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let state = &mut **self.state;
        if others.len() + 1 != state.pushed.len() {
            let wanted = state.pushed.len() - 1;
            let message = format!("each frame needs {wanted} other records, not {}", others.len());
            return Err(Error::invalid(message));
        }
        check_record("the frame", &frame.layout(), &state.pushed[0])?;
        for (input, other) in (1..).zip(others) {
            check_record(format_args!("input {input}"), &other.layout(), &state.pushed[input])?;
        }
        state.check_room(self.filled)?;
        if self.spare.is_none() {
            let context = "making room for a result, beside those that are not yet taken";
            self.spare = state.allocate_results().map_err(|error| error.context(context))?;
        }
        self.guarded(|frames| {
            let state = &mut **frames.state;
            state.produced(frames.returned)?;
            for (input, other) in (1..).zip(others) {
                let record = &state.pushed[input];
                if record.bytes() > LARGEST_COLLECTED {
                    state.push(input, frames.filled, other)?;
                    continue;
                }
                let bytes = &mut frames.collected[input];
                let start = bytes.len();
                bytes.resize(start + record.bytes(), 0);
                crate::read_bytes_into(other, 0, &mut bytes[start..], record.dtype())?;
            }
            state.push(0, frames.filled, &frame)?;
            frames.filled += 1;
            if Some(frames.filled) == state.records_left() { frames.flush() } else { Ok(()) }
        })
    }

    /// Waits for the oldest [result](super::Pipeline::result) that is not yet taken, and copies it
    /// to `to`, converting it. Gives `false` if every frame's result has been taken.
    ///
    /// If that frame's chunk is not full, the step runs on the frames that it has.
    pub fn take<'a>(&mut self, to: impl Into<Destination<'a>>) -> Result<bool> {
        self.take_result(to.into(), true)
    }

    /// Like [`take`](Self::take), but gives `false` instead of waiting for the step's work.
    pub fn try_take<'a>(&mut self, to: impl Into<Destination<'a>>) -> Result<bool> {
        self.take_result(to.into(), false)
    }

    fn take_result(&mut self, to: Destination<'_>, waits: bool) -> Result<bool> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let Some(record) = &self.state.result else {
            return Err(Error::invalid("the pipeline was started without a result"));
        };
        check_record("the destination", &to.layout(), record)?;
        if waits && self.results.is_empty() {
            self.guarded(Self::flush)?;
        }
        let Some(oldest) = self.results.front() else { return Ok(false) };
        oldest.device().driver().check()?;
        let writes = oldest.block().dependencies(Mode::Read);
        if !waits && !writes.iter().all(|write| write.fence.poll().unwrap_or(true)) {
            return Ok(false);
        }
        self.guarded(|frames| frames.state.take(&frames.results[0], frames.taken, &to))?;
        self.taken += 1;
        if self.taken == self.results[0].layout().records() {
            self.results.pop_front();
            self.taken = 0;
        }
        Ok(true)
    }

    /// Runs the step on the frames that are left, and waits for its work and the outputs.
    ///
    /// It is an error if a result has not been taken.
    pub fn finish(mut self) -> Result<Report> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.flush()?;
        let report = self.state.finish()?;
        let results: usize = self.results.iter().map(|chunk| chunk.layout().records()).sum();
        match results - self.taken {
            0 => Ok(report),
            left => Err(Error::invalid(format!(
                "{left} results were not taken: take until none is left, and then finish"
            ))),
        }
    }

    fn flush(&mut self) -> Result<()> {
        let count = std::mem::take(&mut self.filled);
        if count == 0 {
            return Ok(());
        }
        let state = &mut **self.state;
        for (input, bytes) in self.collected.iter_mut().enumerate().filter(|c| !c.1.is_empty()) {
            state.push(input, 0, &View::from_bytes(bytes, state.pushed[input].stacked(count)?)?)?;
            bytes.clear();
        }
        state.step(count, &mut *self.step)?;
        if let Some(spare) = self.spare.take() {
            let mut results = state.swap_results(spare);
            // The step may have put an array of another shape in their place.
            state
                .result
                .iter()
                .try_for_each(|record| results.set_layout(record.stacked(count)?))?;
            self.results.push_back(results);
        }
        Ok(())
    }

    /// Remembers a failure, a panic too, so that no later frame lands in a broken chunk.
    fn guarded(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        thread_local!(static PANICKED: Error = Error::new(ErrorKind::Callback, "the step panicked"));
        self.failure = Some(PANICKED.with(Error::clone));
        let result = work(self);
        self.failure = result.clone().err();
        self.returned = Instant::now();
        result
    }
}

/// Fails unless `given` converts to and from `record`, and has its shape or is flat.
fn check_record(name: impl fmt::Display, given: &Layout, record: &Layout) -> Result<()> {
    given.dtype().check_conversion(record.dtype())?;
    let flat = given.shape().len() == 1 || record.shape().len() <= 1;
    if given.len() == record.len() && (flat || given.shape() == record.shape()) {
        return Ok(());
    }
    Err(Error::invalid(format!("{name} is {given}, but the pipeline takes {record}")))
}

impl fmt::Debug for Frames<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frames").field("filled", &self.filled).finish_non_exhaustive()
    }
}
