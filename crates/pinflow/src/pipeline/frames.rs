//! A pipeline that is given its frames one at a time.

use std::fmt;
use std::time::Instant;

use super::{PipelineState, Step};
use crate::{Error, ErrorKind, Report, Result, Source};

type StepFn<'s> = Box<dyn FnMut(Step<'_>) -> Result<()> + Send + 's>;

/// Takes frames for a [`Pipeline`](super::Pipeline). Dropping it cancels what is not yet done.
///
/// It may move to another thread, such as a camera's, and the step then runs there.
pub struct Frames<'s> {
    state: Held<'s>,
    step: StepFn<'s>,
    /// Frames in the chunk that is being filled.
    filled: usize,
    failure: Option<Error>,
    /// When the caller last got control back.
    returned: Instant,
}

enum Held<'s> {
    Owned(Box<PipelineState>),
    /// It has borrowed ends, so it stays with the call that made it.
    Lent(&'s mut PipelineState),
}

impl<'s> Frames<'s> {
    pub(super) fn owned(state: PipelineState, step: StepFn<'s>) -> Self {
        Self::new(Held::Owned(Box::new(state)), step)
    }

    pub(super) fn lent(state: &'s mut PipelineState, step: StepFn<'s>) -> Self {
        Self::new(Held::Lent(state), step)
    }

    fn new(state: Held<'s>, step: StepFn<'s>) -> Self {
        Self { state, step, filled: 0, failure: None, returned: Instant::now() }
    }

    /// Sends one frame to the device, converting it on the way, and runs the step if that fills a
    /// chunk. The frame is free to change as soon as this returns.
    ///
    /// A frame of the wrong shape is refused, and the pipeline goes on. Any other error ends it.
    pub fn push(&mut self, frame: impl Source) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.state.get().check_frame(self.filled, &frame.layout())?;
        self.guarded(|frames| {
            let state = frames.state.get();
            state.produced(frames.returned)?;
            state.push(frames.filled, &frame)?;
            frames.filled += 1;
            if Some(frames.filled) == state.records_left() { frames.flush() } else { Ok(()) }
        })
    }

    /// Runs the step on the frames that are left, and waits for its work and the outputs.
    pub fn finish(mut self) -> Result<Report> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.flush()?;
        self.state.get().finish()
    }

    fn flush(&mut self) -> Result<()> {
        match std::mem::take(&mut self.filled) {
            0 => Ok(()),
            count => self.state.get().step(count, &mut *self.step),
        }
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

impl Held<'_> {
    fn get(&mut self) -> &mut PipelineState {
        match self {
            Self::Owned(state) => state,
            Self::Lent(state) => state,
        }
    }
}

impl fmt::Debug for Frames<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frames").field("filled", &self.filled).finish_non_exhaustive()
    }
}
