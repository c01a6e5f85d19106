//! Device memory, and the transfers that block.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use pinflow::{Api, Array, Destination, ErrorKind, Layout, Region, Report, Source, Step};

use crate::arguments::{create, required, write_result};
use crate::device::pinflow_device;
use crate::guarded::{Guarded, Writer};
use crate::queue::pinflow_queue;
use crate::report::pinflow_report;
use crate::status::{Failure, PINFLOW_OUT_OF_RANGE, Result, call, destroy, pinflow_status};
use crate::view::{decode, pinflow_dtype, pinflow_view, pinflow_view_mut};

/// Device memory. It remembers its last writer and its readers, so a use on any queue waits for
/// exactly those. `pinflow_submission_begin` gives its native pointer.
pub struct pinflow_array(pub(crate) Guarded<Array>);

impl pinflow_array {
    pub(crate) fn new(array: Array) -> Self {
        Self(Guarded::new("array", array))
    }
}

/// Makes an array of `len` elements of unspecified value, to be overwritten.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_array_create(
    device: Option<&pinflow_device>,
    dtype: pinflow_dtype,
    len: usize,
    out: Option<&mut MaybeUninit<*mut pinflow_array>>,
) -> pinflow_status {
    create(out, || {
        let device = &required(device, "device")?.0;
        Ok(pinflow_array::new(device.array(Layout::new(decode(dtype)?, &[len])?)?))
    })
}

/// Wraps your CUDA device pointer or `cl_mem`, which outlives the result.
///
/// On CUDA its first use waits for the work that a `cudaMemcpy` would wait for now: that of the
/// default stream and of every blocking stream. To wait for a non-blocking stream or an OpenCL
/// queue, make the first use a submission that writes the array on that queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_array_borrow(
    device: Option<&pinflow_device>,
    native: *mut c_void,
    dtype: pinflow_dtype,
    len: usize,
    out: Option<&mut MaybeUninit<*mut pinflow_array>>,
) -> pinflow_status {
    create(out, || {
        let device = &required(device, "device")?.0;
        let dtype = decode(dtype)?;
        // SAFETY: the caller vouches for the memory.
        let mut array = unsafe { device.borrow_array(native, Layout::new(dtype, &[len])?) }?;
        follow_default_stream(&mut array)?;
        Ok(pinflow_array::new(array))
    })
}

/// Makes the array's uses wait for the work that is in CUDA's default stream now.
fn follow_default_stream(array: &mut Array) -> Result<()> {
    if array.device().info().api != Api::Cuda {
        return Ok(());
    }
    // SAFETY: the default stream lives as long as its context.
    match unsafe { array.device().borrow_queue(std::ptr::null_mut()) } {
        Ok(queue) => Ok(queue.submit(array.write(), |_, _| Ok(()))?),
        // A blocking stream is capturing a graph, which any use of the default stream would end.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Replaces the contents by those of `from`, which has as many elements, converting them to the
/// array's type. That memory is free to change when the call returns. `report` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_array_upload(
    array: *mut pinflow_array,
    from: Option<&pinflow_view>,
    report: *mut pinflow_report,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let array = unsafe { array.as_ref() };
    // SAFETY: the caller vouches for the report, and for the memory during the call.
    call(|| unsafe {
        let mut array = required(array, "array")?.0.write(Writer::Call)?;
        let from = required(from, "from")?.source()?;
        write_result(report, || Ok(array.upload(from)?.into()))
    })
}

/// Like `pinflow_array_upload`, to a part of the array that starts at element `first`.
///
/// Unless `pitch` is zero, the rows of `from` (its last axis) start that many elements apart in
/// the array, and the gaps are left untouched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_array_upload_at(
    array: *mut pinflow_array,
    first: usize,
    pitch: usize,
    from: Option<&pinflow_view>,
    report: *mut pinflow_report,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let array = unsafe { array.as_ref() };
    // SAFETY: the caller vouches for the report, and for the memory during the call.
    call(|| unsafe {
        let mut array = required(array, "array")?.0.write(Writer::Call)?;
        let from = required(from, "from")?.source()?;
        write_result(report, || Ok(upload_at(&mut array, first, pitch, from)?.into()))
    })
}

/// Copies the contents, once their last write is done, to `to`, which has as many elements,
/// converting them to its type. They are there when the call returns. `report` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_array_download(
    array: Option<&pinflow_array>,
    to: Option<&pinflow_view_mut>,
    report: *mut pinflow_report,
) -> pinflow_status {
    // SAFETY: the caller vouches for the report, and for the memory during the call.
    call(|| unsafe {
        let array = required(array, "array")?.0.read()?;
        let to = required(to, "to")?.destination()?;
        write_result(report, || Ok(array.download(to)?.into()))
    })
}

/// Like `pinflow_array_download`, from a part of the array as in `pinflow_array_upload_at`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_array_download_at(
    array: Option<&pinflow_array>,
    first: usize,
    pitch: usize,
    to: Option<&pinflow_view_mut>,
    report: *mut pinflow_report,
) -> pinflow_status {
    // SAFETY: the caller vouches for the report, and for the memory during the call.
    call(|| unsafe {
        let array = required(array, "array")?.0.read()?;
        let to = required(to, "to")?.destination()?;
        write_result(report, || Ok(download_at(&array, first, pitch, to)?.into()))
    })
}

/// Replaces the contents by those of `from`, which has the same type and length. The copy runs on
/// the device, in `queue`, and the call does not wait for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_array_copy_from(
    array: *mut pinflow_array,
    queue: Option<&pinflow_queue>,
    from: Option<&pinflow_array>,
) -> pinflow_status {
    // SAFETY: the handle is null or live.
    let array = unsafe { array.as_ref() };
    call(|| {
        let from = required(from, "from")?.0.read()?;
        let mut array = required(array, "array")?.0.write(Writer::Call)?;
        Ok(required(queue, "queue")?.queue.copy(&from, &mut array)?)
    })
}

/// Waits for every transfer and kernel that uses the array. Only timing needs it.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_array_wait(array: Option<&pinflow_array>) -> pinflow_status {
    call(|| Ok(required(array, "array")?.0.read()?.wait()?))
}

/// Destroys the handle, even while work on the array is queued. For a borrowed array it waits for
/// that work, so the memory may be freed next.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_array_destroy(array: Option<Box<pinflow_array>>) {
    destroy(array);
}

/// Rows with gaps between them in an array. They pass through a pipeline's dense chunks, so the
/// link moves large pieces, and no second copy of the whole exists.
struct Rows {
    first: usize,
    pitch: usize,
    width: usize,
    per_record: usize,
}

impl Rows {
    /// Where `host` lies in `array`, or `None` if that is one run.
    fn new(array: &Array, first: usize, pitch: usize, host: &Layout) -> Result<Option<Self>> {
        let width = host.shape().last().copied().unwrap_or(1);
        if pitch == 0 || pitch == width || host.is_empty() {
            return Ok(None);
        }
        if pitch < width {
            let message = format!("rows of {width} elements overlap at a pitch of {pitch}");
            return Err(Failure::invalid(message));
        }
        let rows = host.len() / width;
        let end = pitch.saturating_mul(rows - 1).saturating_add(first).saturating_add(width);
        if end > array.len() {
            let message = format!(
                "{rows} rows of {width} elements from position {first}, at a pitch of {pitch}, run \
                 past the end of a {} array. A pitch counts elements, not bytes",
                array.layout()
            );
            return Err(Failure::new(PINFLOW_OUT_OF_RANGE, message));
        }
        Ok((rows > 1).then_some(Self { first, pitch, width, per_record: rows / host.records() }))
    }

    /// The array's element at which the step's chunk starts, and the rows of that chunk.
    fn of(&self, step: &Step<'_>) -> (usize, usize) {
        let start = self.first + step.records.start * self.per_record * self.pitch;
        (start, step.records.len() * self.per_record)
    }
}

fn upload_at(array: &mut Array, first: usize, pitch: usize, from: impl Source) -> Result<Report> {
    let Some(rows) = Rows::new(array, first, pitch, &from.layout())? else {
        return Ok(array.upload_at(first, from)?);
    };
    let pipeline = array.device().pipeline().input_as(from, array.layout().dtype());
    Ok(pipeline.run(|step| {
        let (start, count) = rows.of(&step);
        let region = Region::new(rows.width).to(start).rows(count, rows.width, pitch);
        let uses = (step.inputs[0].read(), array.write());
        step.queue.submit(uses, |stream, (from, to)| stream.copy(from, to, region))
    })?)
}

fn download_at(array: &Array, first: usize, pitch: usize, to: Destination<'_>) -> Result<Report> {
    let Some(rows) = Rows::new(array, first, pitch, &to.layout())? else {
        return Ok(array.download_at(first, to)?);
    };
    let pipeline = array.device().pipeline().output_as(to, array.layout().dtype());
    Ok(pipeline.run(|step| {
        let (start, count) = rows.of(&step);
        let region = Region::new(rows.width).from(start).rows(count, pitch, rows.width);
        let uses = (array.read(), step.outputs[0].overwrite());
        step.queue.submit(uses, |stream, (from, to)| stream.copy(from, to, region))
    })?)
}
