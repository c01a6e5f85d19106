//! A pipeline that is given its frames one at a time.

use std::fmt;
use std::time::Instant;

use super::{Running, Step};
use crate::{Error, ErrorKind, Report, Result, Source};

type StepFn<'s> = Box<dyn FnMut(Step<'_>) -> Result<()> + Send + 's>;

/// Takes frames for a [`Pipeline`](super::Pipeline). Dropping it cancels what is not yet done.
///
/// It may move to another thread, such as a camera's, and the step then runs there.
pub struct Frames<'s> {
    running: Held<'s>,
    step: StepFn<'s>,
    /// Frames in the chunk that is being filled.
    filled: usize,
    failure: Option<Error>,
    /// When the caller last got control back.
    returned: Instant,
}

enum Held<'s> {
    Owned(Box<Running>),
    /// It has borrowed ends, so it stays with the call that made it.
    Lent(&'s mut Running),
}

impl<'s> Frames<'s> {
    pub(super) fn owned(running: Running, step: StepFn<'s>) -> Self {
        Self::new(Held::Owned(Box::new(running)), step)
    }

    pub(super) fn lent(running: &'s mut Running, step: StepFn<'s>) -> Self {
        Self::new(Held::Lent(running), step)
    }

    fn new(running: Held<'s>, step: StepFn<'s>) -> Self {
        Self { running, step, filled: 0, failure: None, returned: Instant::now() }
    }

    /// Sends one frame to the device, converting it on the way, and runs the step if that fills a
    /// chunk. The frame is free to change as soon as this returns.
    ///
    /// A frame of the wrong shape is refused, and the pipeline goes on. Any other error ends it.
    pub fn push(&mut self, frame: impl Source) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.running.get().check_frame(self.filled, &frame.layout())?;
        self.guarded(|frames| {
            let running = frames.running.get();
            running.produced(frames.returned)?;
            running.push(frames.filled, &frame)?;
            frames.filled += 1;
            if Some(frames.filled) == running.records_left() { frames.flush() } else { Ok(()) }
        })
    }

    /// Runs the step on the frames that are left, and waits for its work and the outputs.
    pub fn finish(mut self) -> Result<Report> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.flush()?;
        self.running.get().finish()
    }

    fn flush(&mut self) -> Result<()> {
        match std::mem::take(&mut self.filled) {
            0 => Ok(()),
            count => self.running.get().step(count, &mut *self.step),
        }
    }

    /// Remembers a failure, a panic too, so that no later frame lands in a broken chunk.
    fn guarded(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        thread_local!(static PANICKED: Error = Error::new(ErrorKind::Callback, "the step panicked"));
        self.failure = Some(PANICKED.with(Error::clone));
        let result = work(self);
        (self.failure, self.returned) = (result.clone().err(), Instant::now());
        result
    }
}

impl Held<'_> {
    fn get(&mut self) -> &mut Running {
        match self {
            Self::Owned(running) => running,
            Self::Lent(running) => running,
        }
    }
}

impl fmt::Debug for Frames<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frames").field("filled", &self.filled).finish_non_exhaustive()
    }
}
