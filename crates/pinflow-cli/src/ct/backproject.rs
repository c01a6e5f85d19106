//! `pinflow backproject`: from filtered cone-beam views to a volume.

use std::path::PathBuf;

use pinflow::{Concat, Error, Source};
use pinflow_ct::rabbitct::{Reference, Scan};
use pinflow_ct::{Backprojector, Matrix, Volume, check_geometry, read_matrices};
use pinflow_formats::Format;
use serde_json::{Value, json};

use super::inspect::Inspected;
use super::preview::Preview;
use super::watch::Watched;
use crate::common::{
    ChunkArgs, DeviceArgs, Failure, InputArgs, Outcome, OutputFile, Progress, Result,
};
use crate::common::{Summary, TraceArgs, WriteArgs, check_writable, console, counted};

#[derive(clap::Args)]
pub struct Args {
    /// A RabbitCT file; or with --matrices, files or folders that form one stack of views
    #[arg(value_name = "SCAN", required = true)]
    inputs: Vec<PathBuf>,

    /// The voxels along each edge of the cube
    #[arg(long, value_name = "L")]
    size: usize,

    /// The file to write. Its extension picks the format
    #[arg(short, long, value_name = "VOLUME")]
    output: PathBuf,

    #[command(flatten)]
    writing: WriteArgs,

    #[command(flatten)]
    chunking: ChunkArgs,

    /// A 3x4 matrix for each view, row by row, as .npy or text
    #[arg(long, value_name = "FILE")]
    matrices: Option<PathBuf>,

    /// The edge of a voxel, in the matrices' unit [default: 256 / L]
    #[arg(long, value_name = "LENGTH", allow_hyphen_values = true)]
    voxel_size: Option<f64>,

    /// Interpolate in float32, instead of with the texture hardware's 8-bit weights
    #[arg(long)]
    exact: bool,

    /// Also draw the three central slices
    #[arg(long, value_name = "SLICE.png")]
    preview: Option<PathBuf>,

    /// The values that are black and white in the preview [default: around the median]
    #[arg(long, num_args = 2, value_names = ["BLACK", "WHITE"])]
    #[arg(requires = "preview", allow_negative_numbers = true, action = clap::ArgAction::Set)]
    window: Option<Vec<f32>>,

    /// A bare uint16 reference volume for a RabbitCT file [default: the one inside it, if any]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["matrices", "voxel_size"])]
    reference: Option<PathBuf>,

    #[command(flatten)]
    input: InputArgs,

    #[command(flatten)]
    device: DeviceArgs,

    #[command(flatten)]
    trace: TraceArgs,
}

struct Input {
    views: Box<dyn Source>,
    shape: [usize; 3],
    matrices: Vec<Matrix>,
    reference: Option<Reference>,
    files: Vec<PathBuf>,
    notices: Vec<String>,
}

pub fn execute(args: &Args) -> Result<Outcome> {
    let volume = match args.voxel_size {
        Some(voxel) => Volume::new([args.size; 3], voxel),
        None => Volume::rabbitct(args.size),
    };
    let volume = volume.map_err(Failure::usage)?;
    let window = args.check_preview()?;
    let Input { views, shape, matrices, reference, files, mut notices } = args.open()?;
    let geometry = args.matrices.as_ref().unwrap_or(&args.inputs[0]);
    check_geometry(&volume, &matrices, [shape[1], shape[2]])
        .map_err(|error| error.context(geometry.display()))?;
    let layout = volume.layout();
    let options = args.chunking.add_to(args.writing.options()).spacing(&[volume.voxel_size(); 3]);
    let options = options.origin(&volume.position([0; 3]));
    let output = OutputFile::create(options, &args.output, &layout, &files)?;
    if let Some(path) = &args.preview {
        check_writable("preview", path, &files, output.sink().files())?;
    }
    args.trace.check(&files, &[output.sink().files(), args.preview.as_slice()].concat())?;

    let device = args.device.open()?;
    let job = Backprojector::new(&device, volume).exact(args.exact);
    let outline = job.prepare(shape)?;
    let progress = Progress::new(4 * (outline.passes * views.layout().len() + layout.len()));
    let preview = args.preview.is_some().then(|| Preview::new(args.size));
    let sink = Inspected::new(output.sink(), preview, reference);
    let trace = args.trace.start(&device)?;
    let report =
        job.run(Watched::new(views, &progress, 4), &matrices, Watched::new(&sink, &progress, 4))?;
    drop(progress);
    let Inspected { preview, reference, not_finite, any_value, .. } = sink;
    output.commit()?;
    trace.finish(&args.writing)?;
    let drawn = preview.map(|preview| preview.encode(window)).transpose()?;
    if let (Some(path), Some((png, _))) = (&args.preview, &drawn) {
        args.writing.write(path, png)?;
    }

    if let count @ 1.. = not_finite.into_inner() {
        let voxels = counted(count, "voxel");
        notices.push(format!("{voxels} came out NaN or infinite. Do the views hold such values?"));
    }
    if !any_value.into_inner() {
        notices.push("every voxel came out zero. Are the views blank?".into());
    }
    let summary = Summary {
        device: &device,
        device_args: &args.device,
        report: &report,
        output: &args.output,
        layout: &layout,
        notices: &notices,
    };
    let mut outcome = summary.print();
    let json = &mut outcome.json;
    let updates = shape[0] as f64 * layout.len() as f64;
    let rate = updates / report.elapsed.as_secs_f64();
    row("speed", format!("{:.2} billion updates a second, from end to end", rate / 1e9));
    let method = if outline.textures { "texture" } else { "exact" };
    let passes =
        if outline.passes == 1 { "one pass".into() } else { format!("{} passes", outline.passes) };
    row("method", format!("{method} interpolation, {passes} over the views"));
    json["updates_per_second"] = rate.into();
    json["gups"] = (rate / 1e9).into();
    json["interpolation"] = method.into();
    json["passes"] = outline.passes.into();
    if let (Some(path), Some((_, [black, white]))) = (&args.preview, drawn) {
        row(
            "preview",
            format!("{}, from black at {black:.4} to white at {white:.4}", path.display()),
        );
        json["preview"] = json!({ "output": path.to_string_lossy(), "window": [black, white] });
    }
    json["errors"] = reference.as_ref().map_or(Value::Null, print_errors);
    Ok(outcome)
}

fn row(name: &str, text: String) {
    console::say(format_args!("  {name:<12}{text}"));
}

fn print_errors(reference: &Reference) -> Value {
    let errors = reference.score();
    let mse = errors.mse();
    let psnr = errors.psnr();
    let max = errors.max();
    let histogram = errors.histogram();
    let rmse = mse.sqrt();
    row(
        "reference",
        format!("RMSE {rmse:.4} HU, MSE {mse:.4}, PSNR {psnr:.2} dB, largest error {max} HU"),
    );
    row("", format!("voxels that are off by 0, 1, ..., 9 and more HU: {histogram:?}"));
    json!({ "mse": mse, "rmse": rmse, "psnr": psnr, "max": max, "histogram": histogram })
}

impl Args {
    /// Gives the window, if there is one.
    fn check_preview(&self) -> Result<Option<[f32; 2]>> {
        if let Some(path) = &self.preview
            && !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("png"))
        {
            let message = format!("the preview is a PNG file: end {} in .png", path.display());
            return Err(Failure::usage(message));
        }
        match self.window.as_deref() {
            None => Ok(None),
            Some(&[black, white]) if (white - black).is_normal() => Ok(Some([black, white])),
            Some(_) => Err(Failure::usage("--window takes two different, finite numbers")),
        }
    }

    fn open(&self) -> Result<Input> {
        let first = &self.inputs[0];
        let is_stack = self.inputs.len() > 1
            || first.is_dir()
            || self.input.raw()?.is_some()
            || self.input.tensor.is_some()
            || self.input.part.is_given()
            || pinflow_formats::detect(first).is_ok_and(|format| format != Format::Raw);
        let mut input = match &self.matrices {
            None if is_stack => {
                let message = "only a RabbitCT file holds its own geometry. Give --matrices, with \
                               a 3x4 matrix for each view";
                return Err(Failure::usage(message));
            }
            None => self.open_rabbitct()?,
            Some(_) if is_stack => self.open_stack()?,
            // Where the name promises a format, that format's reader knows best what is wrong.
            Some(_) => self.open_rabbitct().or_else(|error| match Format::from_path(first) {
                Some(_) => self.open_stack(),
                None => Err(error),
            })?,
        };
        if let Some(path) = &self.matrices {
            input.matrices = read_matrices(path)?;
            input.files.push(path.clone());
            // A header may keep the matrices in a second file.
            let (file, _) = pinflow_formats::split_name(path);
            let is_stored = file.is_file() || file.is_dir();
            if let Some(Ok(array)) = is_stored.then(|| pinflow_formats::open(path)) {
                input.files.extend_from_slice(array.files());
            }
        }
        Ok(input)
    }

    fn open_rabbitct(&self) -> Result<Input> {
        let scan = Scan::open(&self.inputs[0])?;
        let reference = match (&self.reference, self.voxel_size) {
            (Some(path), _) => Some(scan.reference_in(path, self.size)?),
            (None, None) => scan.reference(self.size),
            (None, Some(_)) => None,
        };
        Ok(Input {
            shape: scan.shape(),
            matrices: scan.matrices().into(),
            reference,
            files: self.inputs.iter().chain(&self.reference).cloned().collect(),
            notices: scan.notices().into(),
            views: Box::new(scan),
        })
    }

    fn open_stack(&self) -> Result<Input> {
        let data = self.input.open(&self.inputs)?;
        let layout = data.layout();
        let files = data.files().into();
        let notices = data.notices().into();
        let (shape, views): (_, Box<dyn Source>) = match *layout.shape() {
            [views, height, width] => ([views, height, width], Box::new(data)),
            [height, width] => ([1, height, width], Box::new(Concat::stack([data])?)),
            _ => {
                let message = format!("the views are {layout}, but must be views x rows x columns");
                return Err(Error::invalid(message).into());
            }
        };
        Ok(Input { views, shape, matrices: Vec::new(), reference: None, files, notices })
    }
}
