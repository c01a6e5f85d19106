//! A timeline of a device's work.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use pinflow::Trace;
use pinflow_formats::CreateOptions;

use crate::arguments::{create, required};
use crate::device::pinflow_device;
use crate::guarded::{Guarded, Writer};
use crate::status::{Failure, call, destroy, pinflow_status};

/// A recording of a device's transfers and submissions, from any thread.
pub struct pinflow_trace(Guarded<Option<Trace>>);

/// Starts to record. A device has one trace at a time.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_trace_start(
    device: Option<&pinflow_device>,
    out: Option<&mut MaybeUninit<*mut pinflow_trace>>,
) -> pinflow_status {
    create(out, || {
        let trace = required(device, "device")?.0.trace()?;
        Ok(pinflow_trace(Guarded::new("trace", Some(trace))))
    })
}

/// Ends the recording, and writes it to `path` as JSON that ui.perfetto.dev opens.
/// If the file cannot be made, the recording goes on. The handle must still be destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinflow_trace_write(
    trace: Option<&pinflow_trace>,
    path: *const c_char,
) -> pinflow_status {
    call(|| {
        let mut trace = required(trace, "trace")?.0.write(Writer::Call)?;
        // SAFETY: the caller vouches for the string.
        let path = unsafe { crate::arguments::path(path) }?;
        let options = CreateOptions::new();
        options.check(path)?;
        let recording = trace.take().ok_or_else(|| Failure::invalid("the trace has ended"))?;
        let mut json = Vec::new();
        recording.write(&mut json)?;
        Ok(options.write(path, &json)?)
    })
}

/// Destroys the handle, and discards a recording that has not been written.
#[unsafe(no_mangle)]
pub extern "C" fn pinflow_trace_destroy(trace: Option<Box<pinflow_trace>>) {
    destroy(trace);
}
