//! A job that is given its views one at a time.
//!
//! A refused push adds neither its view nor its matrix, so the two lists stay in step.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use pinflow::{DType, Destination, Error, ErrorKind, Frames, Layout, Report, Result, Source, View};

use crate::coverage::refuse_astra_vectors;
use crate::geometry::{Centred, centre};
use crate::pass::Pass;
use crate::{Backprojector, Matrix};

/// A backprojection that takes its views as they arrive. Dropping it cancels it.
pub struct Session {
    backprojector: Backprojector,
    shape: [usize; 3],
    /// Absent once it has been finished.
    running: Option<Running>,
}

struct Running {
    frames: Frames<'static>,
    /// Shared with the pipeline's step.
    state: Arc<Mutex<State>>,
    /// The views, if there will be further passes over them.
    kept: Option<Vec<f32>>,
    /// The matrices as they were pushed. Only the whole scan shows whether they are ASTRA's vectors.
    given_matrices: Vec<Matrix>,
    started: Instant,
}

struct State {
    pass: Pass,
    matrices: Vec<Centred>,
}

impl Backprojector {
    /// Starts a job of up to `[views, rows, columns]`.
    ///
    /// If that takes several [passes](crate::Outline::passes), it keeps a copy of the views in host
    /// memory.
    pub fn start(&self, shape: [usize; 3]) -> Result<Session> {
        let started = Instant::now();
        let pass = self.begin(shape)?;
        let kept = (pass.slices.end < self.volume.size()[2]).then(|| reserve(shape)).transpose()?;
        let pipeline = self.device.pipeline().queue(&pass.queue).chunk(pass.plan.chunk);
        let state = Arc::new(Mutex::new(State { pass, matrices: Vec::new() }));
        let shared = state.clone();
        let frames = pipeline.start(Layout::new(DType::F32, &shape[1..])?, move |step| {
            let State { pass, matrices } = &mut *lock(&shared);
            pass.take(&step.inputs[0], &matrices[step.records])
        })?;
        let running = Some(Running { frames, state, kept, given_matrices: Vec::new(), started });
        Ok(Session { backprojector: self.clone(), shape, running })
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn finished() -> Error {
    Error::invalid("the backprojection has already been finished")
}

fn reserve(shape: [usize; 3]) -> Result<Vec<f32>> {
    let mut views = Vec::new();
    let layout = Layout::new(DType::F32, &shape)?;
    views.try_reserve_exact(layout.len()).map(|()| views).map_err(|_| {
        Error::new(ErrorKind::OutOfMemory, format!("no host memory to keep views of {layout}"))
    })
}

impl Session {
    /// Takes the next view, flat or of shape `[rows, columns]`, and of any real type.
    ///
    /// The view is free to change as soon as this returns, and the device is not waited for unless
    /// it is many views behind. A view or matrix that is refused leaves the job as it was.
    pub fn push(&mut self, matrix: &Matrix, view: impl Source) -> Result<()> {
        let Running { frames, state, kept, given_matrices, .. } =
            self.running.as_mut().ok_or_else(finished)?;
        let [views, height, width] = self.shape;
        let index = lock(state).matrices.len();
        let given = view.layout();
        given.dtype().check_conversion(DType::F32)?;
        if given.shape() != [height, width] && given.shape() != [height * width] {
            let message = format!("view {index} is {given}, not {height} rows of {width}");
            return Err(Error::invalid(message));
        }
        if index == views {
            let message = format!("the backprojection was started for only {views} views");
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        let centred = centre(matrix, index, &self.backprojector.volume, [height, width])?;
        let mut keep_matrix = || {
            lock(state).matrices.push(centred);
            given_matrices.push(*matrix);
        };
        let Some(kept) = kept else {
            keep_matrix();
            return frames.push(view);
        };
        kept.resize((index + 1) * given.len(), 0.0);
        let copy = &mut kept[index * given.len()..];
        pinflow::read_into(&view, 0, copy)?;
        keep_matrix();
        frames.push(&*copy)
    }

    /// Finishes the volume into `out`, which is as for [`Backprojector::run`].
    ///
    /// An `out` of the wrong shape or type is refused, and leaves the job as it was.
    pub fn finish<'a>(&mut self, out: impl Into<Destination<'a>>) -> Result<Report> {
        let backprojector = &self.backprojector;
        let [_, height, width] = self.shape;
        let out = out.into();
        backprojector.records_in_slice(&out)?;
        let Running { frames, state, kept, given_matrices, started } =
            self.running.take().ok_or_else(finished)?;
        refuse_astra_vectors(&given_matrices)?;
        let report = frames.finish()?;
        let state = Arc::into_inner(state).expect("the step was dropped with its pipeline");
        let State { pass, matrices } = state.into_inner().unwrap_or_else(PoisonError::into_inner);
        let kept = kept.unwrap_or_default();
        backprojector.download_volume(pass, out, (started, report), |pass| {
            let shape = [matrices.len(), height, width];
            let views = View::new(&kept[..shape.iter().product()]).shaped(&shape)?;
            backprojector.upload_views(pass, &views, &matrices)
        })
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("shape", &self.shape).finish_non_exhaustive()
    }
}
