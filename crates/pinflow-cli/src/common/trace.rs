//! The `--trace` option.

use std::path::{Path, PathBuf};

use pinflow::{Device, Trace};

use super::{Result, WriteArgs, check_writable, console};

#[derive(clap::Args, Clone, Debug)]
pub struct TraceArgs {
    /// Write a timeline of the job, to open at ui.perfetto.dev
    #[arg(long, value_name = "FILE.json", help_heading = "Device")]
    trace: Option<PathBuf>,
}

/// A job's trace, if one was asked for.
#[must_use = "the file appears only when `finish` is called"]
pub struct TraceFile<'a>(Option<(Trace, &'a Path)>);

impl TraceArgs {
    /// Fails if the file cannot be written, or would replace one of the job's own.
    pub fn check(&self, inputs: &[PathBuf], outputs: &[PathBuf]) -> Result<()> {
        self.trace.iter().try_for_each(|path| check_writable("trace", path, inputs, outputs))
    }

    pub fn start(&self, device: &Device) -> Result<TraceFile<'_>> {
        let start = |path| device.trace().map(|trace| (trace, path));
        Ok(TraceFile(self.trace.as_deref().map(start).transpose()?))
    }
}

impl TraceFile<'_> {
    pub fn finish(self, writing: &WriteArgs) -> Result<()> {
        let Some((trace, path)) = self.0 else { return Ok(()) };
        let mut text = Vec::new();
        trace.write(&mut text)?;
        writing.write(path, &text)?;
        console::say(format_args!("Wrote {}, to open at ui.perfetto.dev", path.display()));
        Ok(())
    }
}
