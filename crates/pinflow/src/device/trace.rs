//! The public handle to a device's recording.

use std::io::Write;

use super::Device;
use crate::{Error, Result};

/// Records a timeline of one device, until it is written or dropped.
///
/// Uploads, kernels and downloads are timed by the device. Reading, filling and draining are timed
/// on the threads that do them. A trace keeps its first 500,000 spans.
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("trace.json");
/// let trace = gpu.trace()?;
/// gpu.upload(&vec![1.0f32; 1 << 20])?.to_vec()?;
/// trace.write(std::fs::File::create(path)?)?;   // open it at ui.perfetto.dev
/// # Ok::<(), pinflow::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a trace discards it"]
pub struct Trace {
    /// `None` once the recording has ended.
    device: Option<Device>,
}

impl Device {
    /// Starts to record all work on this device, from any thread. Fails if a trace is running.
    pub fn trace(&self) -> Result<Trace> {
        self.driver().check()?;
        self.engine().start_trace()?;
        Ok(Trace { device: Some(self.clone()) })
    }
}

impl Trace {
    /// Ends the recording, and writes it as JSON that Perfetto opens, even if the device is lost.
    ///
    /// It waits up to two seconds for work that is still running. If any span is left out, the
    /// file and [`Device::notices`] say so.
    pub fn write(mut self, to: impl Write) -> Result<()> {
        let Some(device) = self.device.take() else { return Ok(()) };
        device.driver().check_process()?;
        let Some(timeline) = device.engine().tracer.stop(true) else { return Ok(()) };
        if let count @ 1.. = timeline.left_out {
            device.driver().notice("trace", || {
                format!(
                    "the trace leaves out {count} of its spans: it was full, their work had not \
                     ended, or their queue keeps no time"
                )
            });
        }
        let written = timeline.write(&device.info().to_string(), to);
        written.map_err(|error| Error::from(error).context("cannot write the trace"))
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        if let Some(device) = self.device.as_ref().filter(|device| !device.driver().is_forked()) {
            device.engine().tracer.stop(false);
        }
    }
}
