//! `pinflow run`: streams files through the device.

use std::path::PathBuf;

use pinflow::DType;
use pinflow_formats::CreateOptions;

use crate::common::{DeviceArgs, InputArgs, Outcome, OutputFile, Progress, Result, Summary};

#[derive(clap::Args)]
pub struct Args {
    /// Files or folders, which form one data set
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,

    /// The file to write. Its extension picks the format
    #[arg(short, long)]
    output: PathBuf,

    /// The operation
    #[arg(long, value_parser = ["copy"])]
    op: Option<String>,

    /// Convert to this element type on the way in
    #[arg(long, value_name = "TYPE")]
    dtype: Option<DType>,

    #[command(flatten)]
    input: InputArgs,

    #[command(flatten)]
    device: DeviceArgs,
}

pub fn execute(args: &Args) -> Result<Outcome> {
    let data = args.input.open(&args.inputs)?;
    let layout = data.layout().with_dtype(args.dtype.unwrap_or(data.layout().dtype()))?;
    let options = CreateOptions::new().like(&data);
    let output = OutputFile::create(&options, &args.output, &layout, data.files())?;
    let device = args.device.open()?;
    let progress = Progress::new(layout.bytes());
    let pipeline = device.pipeline().input_as(&data, layout.dtype()).output(output.sink());
    let report = pipeline.run(|step| {
        step.queue.copy(&step.inputs[0], &mut step.outputs[0])?;
        progress.advance(step.inputs[0].layout().bytes())
    })?;
    drop(progress);
    output.commit()?;
    let summary = Summary {
        device: &device,
        device_args: &args.device,
        report: &report,
        output: &args.output,
        layout: &layout,
        notices: data.notices(),
    };
    Ok(summary.print())
}
