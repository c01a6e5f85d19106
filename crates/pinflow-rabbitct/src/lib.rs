//! pinflow's backprojection as a module for the RabbitCT benchmark's runner.
//!
//! The runner times only its calls for single views. So the last of those waits for the device and
//! downloads the volume, and the untimed finish has no work left.
//!
//! `PINFLOW_DEVICE` picks the device, and `PINFLOW_EXACT=1` interpolates in float32. A function that
//! fails says why on stderr.
#![allow(unsafe_code, non_snake_case)]

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;
use std::sync::{Mutex, PoisonError};

use pinflow::{Device, Error, Result};
use pinflow_ct::{Backprojector, Matrix, Session, Volume};

/// The runner's `RabbitCtGlobalData`, as far as this module reads it.
#[derive(Debug)]
#[repr(C)]
pub struct GlobalData {
    edge: u32,
    width: u32,
    height: u32,
    matrix: *const [f64; 12],
    image: *const f32,
    voxel: f32,
    origin: f32,
    volume: *mut f32,
    _buffer_count: u32,
    _buffers: *mut *mut f32,
    views: u32,
}

struct Job {
    /// Absent once the job has ended, well or badly.
    session: Option<Session>,
    delivered: bool,
    view_len: usize,
    volume_len: usize,
    views_left: u32,
    /// The volume, if the runner brings none.
    own_volume: Vec<f32>,
}

static JOB: Mutex<Option<Job>> = Mutex::new(None);

impl Job {
    fn load(data: &GlobalData) -> Result<Self> {
        let volume = Volume::new([data.edge as usize; 3], data.voxel.into())?;
        let volume = volume.with_origin([data.origin.into(); 3])?;
        let exact = std::env::var("PINFLOW_EXACT").is_ok_and(|on| !matches!(on.trim(), "" | "0"));
        let backprojector = Backprojector::new(&Device::best()?, volume).exact(exact);
        let shape = [data.views, data.height, data.width].map(|count| count as usize);
        Ok(Self {
            session: Some(backprojector.start(shape)?),
            delivered: false,
            view_len: shape[1] * shape[2],
            volume_len: volume.layout().len(),
            views_left: data.views,
            own_volume: Vec::new(),
        })
    }

    /// # Safety
    /// The matrix, the image and the volume of `data` are null, or of the sizes that were loaded.
    unsafe fn push(&mut self, data: &mut GlobalData) -> Result<()> {
        let Some(session) = &mut self.session else {
            return Err(Error::invalid("the backprojection has ended, and takes no more views"));
        };
        if data.matrix.is_null() || data.image.is_null() {
            return Err(Error::invalid("A_n or I_n is null"));
        }
        // SAFETY: the caller vouches for both, and neither is used after the push.
        let (matrix, image) = unsafe {
            (data.matrix.read_unaligned(), slice::from_raw_parts(data.image, self.view_len))
        };
        session.push(&Matrix::from_column_major(matrix), image)?;
        self.views_left -= 1;
        // SAFETY: the caller's promise is passed on.
        if self.views_left == 0 { unsafe { self.finish(data) } } else { Ok(()) }
    }

    /// # Safety
    /// As for [`push`](Self::push).
    unsafe fn finish(&mut self, data: &mut GlobalData) -> Result<()> {
        let Some(mut session) = self.session.take() else {
            let failed = || Error::invalid("there is no volume, because of the earlier error");
            return self.delivered.then_some(()).ok_or_else(failed);
        };
        if data.volume.is_null() {
            self.own_volume.try_reserve_exact(self.volume_len).map_err(Error::callback)?;
            self.own_volume.resize(self.volume_len, 0.0);
            data.volume = self.own_volume.as_mut_ptr();
        }
        // SAFETY: the volume has that many floats, and the runner does not touch it during a call.
        session.finish(unsafe { slice::from_raw_parts_mut(data.volume, self.volume_len) })?;
        self.delivered = true;
        Ok(())
    }
}

/// Runs one of the five functions, and turns an error or a panic into `false`.
fn run_guarded(
    data: Option<&mut GlobalData>,
    work: impl FnOnce(&mut Option<Job>, &mut GlobalData) -> Result<()>,
) -> bool {
    let run = AssertUnwindSafe(|| {
        let data = data.ok_or_else(|| Error::invalid("the runner's data is null"))?;
        work(&mut JOB.lock().unwrap_or_else(PoisonError::into_inner), data)
    });
    let report = |error| drop(writeln!(std::io::stderr(), "pinflow: {error}"));
    catch_unwind(run).is_ok_and(|result| result.map_err(report).is_ok())
}

fn loaded(job: &mut Option<Job>) -> Result<&mut Job> {
    job.as_mut().ok_or_else(|| Error::invalid("RCTLoadAlgorithm has not succeeded"))
}

fn unload(job: &mut Option<Job>, data: &mut GlobalData) {
    if job.take().is_some_and(|job| job.own_volume.as_ptr() == data.volume) {
        data.volume = std::ptr::null_mut();
    }
}

/// Does nothing: the matrices are taken with their views.
#[unsafe(no_mangle)]
pub extern "C" fn RCTPrepareAlgorithm(data: Option<&mut GlobalData>) -> bool {
    run_guarded(data, |_, _| Ok(()))
}

/// Opens the device, compiles the kernel and allocates device memory.
#[unsafe(no_mangle)]
pub extern "C" fn RCTLoadAlgorithm(data: Option<&mut GlobalData>) -> bool {
    run_guarded(data, |job, data| {
        unload(job, data);
        Job::load(data).map(|new| *job = Some(new))
    })
}

/// Takes the current view, whose buffer is free on return. The last one finishes the volume.
///
/// # Safety
/// `A_n`, `I_n` and `f_L` are null, or point to arrays of the sizes that were loaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn RCTAlgorithmBackprojection(data: Option<&mut GlobalData>) -> bool {
    run_guarded(data, |job, data| {
        let job = loaded(job)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { job.push(data) }.inspect_err(|_| job.session = None)
    })
}

/// Leaves the volume at `f_L`, even if fewer views came than were announced.
///
/// # Safety
/// As for [`RCTAlgorithmBackprojection`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn RCTFinishAlgorithm(data: Option<&mut GlobalData>) -> bool {
    // SAFETY: the caller's promise is passed on.
    run_guarded(data, |job, data| unsafe { loaded(job)?.finish(data) })
}

/// Closes the device, and frees the volume if the runner brought none.
#[unsafe(no_mangle)]
pub extern "C" fn RCTUnloadAlgorithm(data: Option<&mut GlobalData>) -> bool {
    run_guarded(data, |job, data| {
        unload(job, data);
        Ok(())
    })
}
