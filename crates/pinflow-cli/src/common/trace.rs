//! The `--trace` option.

use std::path::{Path, PathBuf};

use pinflow::{DType, Device, Layout, Trace};
use pinflow_formats::CreateOptions;

use super::{Failure, OutputFile, Result, console};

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
        let Some(path) = &self.trace else { return Ok(()) };
        drop(create(path, 0, inputs)?);
        let place = |path: &Path| {
            let path = path.canonicalize().or_else(|_| std::path::absolute(path)).ok()?;
            Some((path.parent()?.canonicalize().ok()?, path.file_name()?.to_owned()))
        };
        match outputs.iter().any(|output| place(output) == place(path)) {
            true => Err(Failure::usage(format_args!(
                "the trace {} is also an output. Choose another name",
                path.display()
            ))),
            false => Ok(()),
        }
    }

    pub fn start(&self, device: &Device) -> Result<TraceFile<'_>> {
        let start = |path| device.trace().map(|trace| (trace, path));
        Ok(TraceFile(self.trace.as_deref().map(start).transpose()?))
    }
}

impl TraceFile<'_> {
    pub fn finish(self) -> Result<()> {
        let Some((trace, path)) = self.0 else { return Ok(()) };
        let mut text = Vec::new();
        trace.write(&mut text)?;
        let file = create(path, text.len(), &[])?;
        pinflow::write_from(file.sink(), 0, &text)?;
        file.commit()?;
        console::say(format_args!("Wrote {}, to open at ui.perfetto.dev", path.display()));
        Ok(())
    }
}

fn create(path: &Path, bytes: usize, inputs: &[PathBuf]) -> Result<OutputFile> {
    let (options, layout) = (CreateOptions::new().headerless(), Layout::new(DType::U8, &[bytes])?);
    OutputFile::create(&options, path, &layout, inputs)
}
