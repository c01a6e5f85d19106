//! `pinflow phantom`: writes a synthetic, RabbitCT-shaped scan.

use std::path::PathBuf;
use std::time::Instant;

use pinflow::Bytes;
use pinflow_ct::Phantom;
use pinflow_ct::rabbitct::Writer;
use pinflow_formats::Format;
use serde_json::json;

use super::watch::Watched;
use crate::common::{Failure, Outcome, OutputFile, Progress, Result, WriteArgs, console, counted};

#[derive(clap::Args)]
pub struct Args {
    /// The RabbitCT file to write, like scan.rctd
    #[arg(short, long, value_name = "SCAN")]
    output: PathBuf,

    #[command(flatten)]
    writing: WriteArgs,

    /// The number of views, over 198.4 degrees
    #[arg(long, value_name = "N", default_value_t = Phantom::FULL_SIZE[0])]
    views: usize,

    /// The columns of a view
    #[arg(long, value_name = "W", default_value_t = Phantom::FULL_SIZE[2])]
    width: usize,

    /// The rows of a view
    #[arg(long, value_name = "H", default_value_t = Phantom::FULL_SIZE[1])]
    height: usize,

    /// Add the analytic densities as reference volumes, up to this size: 128, 256, 512 or 1024
    #[arg(long, value_name = "L")]
    references: Option<usize>,
}

pub fn execute(args: &Args) -> Result<Outcome> {
    let Args { ref output, ref writing, views, width, height, references } = *args;
    let started = Instant::now();
    let name = output.display();
    if let Some(format) = Format::from_path(output).filter(|&format| format != Format::Raw) {
        let message = format!("{name} would be a RabbitCT file, not {format}. End it in .rctd");
        return Err(Failure::usage(message));
    }
    let phantom = Phantom::new([views, height, width]).map_err(Failure::usage)?;
    let writer = references.into_iter().try_fold(Writer::new(&phantom), Writer::references);
    let writer = writer.map_err(Failure::usage)?;
    let layout = writer.layout();
    let file = OutputFile::create(writing.options().headerless(), output, &layout, &[])?;
    writer.write(&Watched::new(file.sink(), &Progress::new(layout.bytes()), 1))?;
    file.commit()?;

    let count = counted(views, "view");
    let size = Bytes(layout.bytes());
    let elapsed = started.elapsed();
    console::say(format_args!(
        "Wrote {name}: a synthetic scan of a Shepp-Logan head, {count} of {width} x {height} \
         ({size}), in {elapsed:.1?}"
    ));
    let json = json!({
        "output": output.to_string_lossy(),
        "synthetic": true,
        "views": views,
        "width": width,
        "height": height,
        "bytes": layout.bytes(),
        "seconds": elapsed.as_secs_f64(),
    });
    Ok(Outcome { json, text: String::new() })
}
