//! Pipelines. Each call of the caller's step is one submission of the chunk's arrays.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use pinflow::{Array, DevicePtr, Error, ErrorKind, Frames, Layout, Pipeline, Source, Step};

use crate::arguments::{Versioned, create, list, nonzero, read_options, required, write_result};
use crate::device::pinflow_device;
use crate::guarded::{Guarded, Writer};
use crate::overlap;
use crate::queue::{pinflow_queue, wait_if_on_cpu};
use crate::report::pinflow_report;
use crate::status::{Failure, Result, call, destroy, pinflow_status, with_last_failure};
use crate::view::{decode, destinations, encode, sources};
use crate::view::{pinflow_dtype, pinflow_input, pinflow_output, pinflow_view, pinflow_view_mut};

/// One input's or output's part of a chunk, on the device, with no gaps.
#[repr(C)]
pub struct pinflow_device_ptr {
    /// The device pointer or `cl_mem`.
    pub native: *mut c_void,
    /// The number of elements.
    pub len: usize,
    /// The element type.
    pub dtype: pinflow_dtype,
}

/// One chunk, valid until the step returns. Later releases may add fields at the end.
#[repr(C)]
pub struct pinflow_step {
    /// The `cudaStream_t` or `cl_command_queue` to launch on.
    pub stream: *mut c_void,
    /// The same queue, for a submission of other arrays that the kernels use.
    pub queue: *const pinflow_queue,
    /// The inputs, which the step may change. Pushed frames come first, then what is pushed with them.
    pub inputs: *const pinflow_device_ptr,
    /// How many inputs there are.
    pub input_count: usize,
    /// The outputs, which the step overwrites. The results of pushed frames come first.
    pub outputs: *const pinflow_device_ptr,
    /// How many outputs there are.
    pub output_count: usize,
    /// The chunk's number, from zero.
    pub index: usize,
    /// The position of its first record.
    pub first: usize,
    /// How many records it has. The last chunk may have fewer than the others.
    pub records: usize,
}

/// Enqueues the work for one chunk, and returns 0, or anything else to end the pipeline. It runs on
/// the thread that called pinflow, once a chunk and in order. It must not throw or `longjmp`.
pub type pinflow_step_fn =
    Option<unsafe extern "C" fn(step: *const pinflow_step, user: *mut c_void) -> c_int>;

/// What goes with each pushed frame, or comes back for it, as the device holds it.
#[repr(C)]
pub struct pinflow_record {
    /// The element type.
    pub dtype: pinflow_dtype,
    /// The number of elements.
    pub len: usize,
}

impl pinflow_record {
    fn layout(&self) -> Result<Layout> {
        Ok(Layout::new(decode(self.dtype)?, &[self.len])?)
    }
}

/// A pipeline. All inputs and outputs have the same number of records. An output may be exactly the
/// memory of an input, to work in place. Any other overlap with an output is refused.
#[repr(C)]
pub struct pinflow_pipeline_options {
    /// Set it to `sizeof(pinflow_pipeline_options)`.
    pub struct_size: usize,
    /// The step.
    pub step: pinflow_step_fn,
    /// Passed on to the step.
    pub user: *mut c_void,
    /// What goes to the device.
    pub inputs: *const pinflow_input,
    /// How many inputs there are.
    pub input_count: usize,
    /// What comes back.
    pub outputs: *const pinflow_output,
    /// How many outputs there are.
    pub output_count: usize,
    /// The records in a chunk. By default one pushed frame, and otherwise some megabytes.
    pub chunk: usize,
    /// The step's queue. By default a new one, as from `pinflow_queue_create`.
    pub queue: *const pinflow_queue,
    /// What `pinflow_frames_push_with` gives with each frame, such as a projection's matrix.
    pub pushed: *const pinflow_record,
    /// How many of those there are.
    pub pushed_count: usize,
    /// Unless NULL, the result of each pushed frame, for `pinflow_frames_take`.
    pub result: *const pinflow_record,
}

// SAFETY: it holds only numbers and nullable pointers, of eight bytes each.
unsafe impl Versioned for pinflow_pipeline_options {
    const NAME: &str = "pinflow_pipeline_options";
    const FIRST_SIZE: usize = 72;
}

/// A pipeline that is given its frames one at a time.
pub struct pinflow_frames(Guarded<Option<Frames<'static>>>);

struct Callback {
    step: unsafe extern "C" fn(*const pinflow_step, *mut c_void) -> c_int,
    user: *mut c_void,
}

// SAFETY: the header says that a step runs on whichever thread calls pinflow.
unsafe impl Send for Callback {}

impl Callback {
    fn run(&self, step: Step<'_>) -> Result<(), Error> {
        let Step { queue, inputs, outputs, index, records, .. } = step;
        let inputs: Vec<_> = inputs.iter_mut().map(Array::write).collect();
        let outputs: Vec<_> = outputs.iter_mut().map(Array::overwrite).collect();
        queue.submit((inputs, outputs), |stream, (inputs, outputs)| {
            wait_if_on_cpu(queue)?;
            let inputs = describe(&inputs);
            let outputs = describe(&outputs);
            let queue = pinflow_queue { queue: queue.clone(), native: stream.native() };
            let chunk = pinflow_step {
                stream: queue.native,
                queue: &queue,
                inputs: inputs.as_ptr(),
                input_count: inputs.len(),
                outputs: outputs.as_ptr(),
                output_count: outputs.len(),
                index,
                first: records.start,
                records: records.len(),
            };
            // SAFETY: the caller vouches for its function, and `chunk` outlives the call.
            let (code, cause) = with_last_failure(|| unsafe { (self.step)(&chunk, self.user) });
            if code == 0 {
                return Ok(());
            }
            let cause = cause.map(|cause| format!(", after a call had failed: {cause}"));
            let message =
                format!("the step returned {code} for chunk {index}{}", cause.unwrap_or_default());
            Err(Error::new(ErrorKind::Callback, message))
        })
    }
}

fn describe(arrays: &[DevicePtr<'_>]) -> Vec<pinflow_device_ptr> {
    let describe = |array: &DevicePtr<'_>| pinflow_device_ptr {
        native: array.native(),
        len: array.len(),
        dtype: encode(array.layout().dtype()),
    };
    arrays.iter().map(describe).collect()
}

/// # Safety
/// The options are as documented, and the memory that they name outlives the pipeline's end.
unsafe fn build(
    device: Option<&pinflow_device>,
    options: *const pinflow_pipeline_options,
) -> Result<(Pipeline<'static>, Callback)> {
    let device = &required(device, "device")?.0;
    let mut pipeline = device.pipeline();
    // SAFETY: the caller's promise is passed on.
    unsafe {
        let options = read_options(options)?;
        let callback = Callback { step: required(options.step, "step")?, user: options.user };
        for (source, dtype) in sources(options.inputs, options.input_count)? {
            pipeline = pipeline.input_as(source, dtype);
        }
        for (destination, dtype) in destinations(options.outputs, options.output_count)? {
            pipeline = pipeline.output_as(destination, dtype);
        }
        check_overlap(&options)?;
        for record in list(options.pushed, options.pushed_count, "pushed")? {
            pipeline = pipeline.pushed(record.layout()?);
        }
        if let Some(record) = options.result.as_ref() {
            pipeline = pipeline.result(record.layout()?);
        }
        pipeline = match options.queue.as_ref() {
            Some(queue) => pipeline.queue(&queue.queue),
            None => pipeline.queue(&device.blocking_queue()?),
        };
        Ok((nonzero(options.chunk).into_iter().fold(pipeline, Pipeline::chunk), callback))
    }
}

/// # Safety
/// The inputs and outputs are as documented.
unsafe fn check_overlap(options: &pinflow_pipeline_options) -> Result<()> {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        let inputs = list(options.inputs, options.input_count, "inputs")?.iter();
        let inputs: Result<Vec<_>> = inputs.map(|input| input.view.footprints()).collect();
        let outputs = list(options.outputs, options.output_count, "outputs")?.iter();
        let outputs: Result<Vec<_>> = outputs.map(|output| output.view.footprints()).collect();
        overlap::check(&inputs?, &outputs?)
    }
}

fn finished() -> Failure {
    Failure::invalid("the pipeline has already been finished")
}

/// Runs the step on every chunk, with uploads, kernels and downloads overlapped, in bounded
/// memory. It returns when the outputs are complete. `report` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_pipeline_run(
    device: Option<&pinflow_device>,
    options: *const pinflow_pipeline_options,
    report: *mut pinflow_report,
) -> pinflow_status {
    // SAFETY: the caller vouches for the report, and for the memory during the call.
    call(|| unsafe {
        let (pipeline, callback) = build(device, options)?;
        write_result(report, || Ok(pipeline.run(|step| callback.run(step))?.into()))
    })
}

/// Starts a pipeline whose first input is pushed: frames of `len` elements, which are `dtype` on
/// the device. The pipeline uses the memory of any other inputs and outputs until it is finished
/// or destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_pipeline_start(
    device: Option<&pinflow_device>,
    options: *const pinflow_pipeline_options,
    dtype: pinflow_dtype,
    len: usize,
    out: Option<&mut MaybeUninit<*mut pinflow_frames>>,
) -> pinflow_status {
    create(out, || {
        // SAFETY: the caller keeps the memory until it has finished or destroyed the result.
        let (pipeline, callback) = unsafe { build(device, options) }?;
        let frame = pinflow_record { dtype, len }.layout()?;
        let frames = pipeline.start(frame, move |step| callback.run(step))?;
        Ok(pinflow_frames(Guarded::new("pipeline", Some(frames))))
    })
}

/// Sends one frame, converting it on the way, and runs the step if that fills a chunk. The frame's
/// memory is free to change when the call returns.
///
/// A frame of the wrong size is refused, and the pipeline goes on. A failed step ends it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_frames_push(
    frames: *mut pinflow_frames,
    frame: Option<&pinflow_view>,
) -> pinflow_status {
    // SAFETY: the terms are the same.
    unsafe { pinflow_frames_push_with(frames, frame, std::ptr::null(), 0) }
}

/// Like `pinflow_frames_push`, with one view for each of the options' `pushed`. If one of them is
/// refused, all are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_frames_push_with(
    frames: *mut pinflow_frames,
    frame: Option<&pinflow_view>,
    others: *const pinflow_view,
    count: usize,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let frames = unsafe { frames.as_ref() };
    call(|| {
        let mut frames = required(frames, "frames")?.0.write(Writer::Call)?;
        // SAFETY: the caller vouches for the memory during the call.
        let (frame, others) = unsafe {
            let others = list(others, count, "others")?.iter().map(|other| other.source());
            (required(frame, "frame")?.source()?, others.collect::<Result<Vec<_>>>()?)
        };
        let others: Vec<&dyn Source> = others.iter().map(|other| &**other).collect();
        Ok(frames.as_mut().ok_or_else(finished)?.push_with(frame, &others)?)
    })
}

/// Copies the oldest result that is not yet taken to `to`, converting it, and sets `taken`.
///
/// With `wait`, it runs the step if that frame's chunk is not full, and waits for the step's work.
/// `taken` is then false only if every result has been taken. Without, it is also false while the
/// result is not ready. Results stay in device memory until they are taken.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_frames_take(
    frames: *mut pinflow_frames,
    to: Option<&pinflow_view_mut>,
    wait: bool,
    taken: Option<&mut MaybeUninit<bool>>,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let frames = unsafe { frames.as_ref() };
    call(|| {
        let taken = required(taken, "taken")?.write(false);
        let mut frames = required(frames, "frames")?.0.write(Writer::Call)?;
        let frames = frames.as_mut().ok_or_else(finished)?;
        // SAFETY: the caller vouches for the memory during the call.
        let to = unsafe { required(to, "to")?.destination() }?;
        *taken = if wait { frames.take(to) } else { frames.try_take(to) }?;
        Ok(())
    })
}

/// Runs the step on the frames that are left, and waits for its work and the outputs. It fails
/// if a result was not taken. The handle must still be destroyed. `report` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_frames_finish(
    frames: *mut pinflow_frames,
    report: *mut pinflow_report,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let frames = unsafe { frames.as_ref() };
    call(|| {
        let mut frames = required(frames, "frames")?.0.write(Writer::Call)?;
        // SAFETY: the caller vouches for the report.
        unsafe { write_result(report, || Ok(frames.take().ok_or_else(finished)?.finish()?.into())) }
    })
}

/// Cancels what is not yet done, and returns once your memory is no longer used.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_frames_destroy(frames: Option<Box<pinflow_frames>>) {
    destroy(frames);
}
