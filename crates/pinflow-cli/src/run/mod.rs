//! `pinflow run`: streams files through the device.
//!
//! Options and files are checked first, then the output is started, and only then is a device
//! opened. So a mistake is reported at once, and before any work.

mod args;
mod order;
mod signature;

mod builtin;
mod host;
mod job;
mod window;

mod flatfield;
mod reduce;
mod scale;
mod user;

use std::path::{Path, PathBuf};

use pinflow::{Bytes, DType, Device, Error, ErrorKind, Layout, Order, Sink};
use pinflow_formats::{CreateOptions, Dataset};

pub use self::args::Args;
use self::args::Op;
use self::flatfield::{Calibration, Flatfield};
use self::job::{Job, Visits};
use self::reduce::Reduction;
use self::scale::Scale;
use self::user::KernelFile;
use crate::common::{Outcome, OutputFile, Result, Summary};

pub fn execute(args: &Args) -> Result<Outcome> {
    let op = args.op()?;
    let data = args.input.open(&args.inputs)?;
    let dtype = args.dtype(op, data.layout().dtype())?;
    let mut notices = data.notices().to_vec();
    notices.extend(saturation(data.layout().dtype(), dtype));
    if matches!(op, Op::Mean | Op::Max) && data.is_single_image() {
        notices.push("the input is a single image, so its records are its rows".into());
    }
    let visits = visits(args, &data, &mut notices)?;
    let task = Task::read(op, &data, visits.is_some(), dtype, &mut notices)?;
    let stored = data.layout().with_dtype(dtype)?;
    let input = match &visits {
        Some(visits) => stored.record().stacked(visits.count)?,
        None => stored,
    };
    check_budget(&input, args.device.device_memory)?;

    let layout = output_layout(op, input.clone())?;
    let inputs = [data.files(), args.order.as_slice(), &task.files()].concat();
    let options = CreateOptions::new().like(&data);
    let output = OutputFile::create(&options, &args.output, &layout, &inputs)?;
    args.trace.check(&inputs, output.sink().files())?;

    let device = match &task {
        Task::Kernel(file) => file.open_device(&args.device)?,
        _ => args.device.open()?,
    };
    let built = task.build(&device, dtype)?;
    let trace = args.trace.start(&device)?;
    let mut job = Job::new(&device, &data, visits, input)?;
    built.run(&mut job, output.sink())?;
    let report = job.finish()?;
    output.commit()?;
    trace.finish()?;

    let summary = Summary {
        device: &device,
        device_args: &args.device,
        report: &report,
        output: &args.output,
        layout: &layout,
        notices: &notices,
    };
    Ok(summary.print())
}

fn visits(args: &Args, data: &Dataset, notices: &mut Vec<String>) -> Result<Option<Visits>> {
    let (records, cache) = (data.layout().records(), args.cache.map_or(0, |cache| cache.0));
    if let Some(path) = &args.order {
        let indices = order::read(path, records, notices)?;
        return Ok(Some(Visits { count: indices.len(), order: Order::listed(indices), cache }));
    }
    if cache > 0 {
        notices.push("--cache is not used: only an --order visits a record twice".into());
    }
    Ok(args.shuffle.map(|seed| Visits { order: Order::shuffled(seed), count: records, cache: 0 }))
}

/// Says so if `to` is an integer type that cannot hold every value of `from`.
fn saturation(from: DType, to: DType) -> Option<String> {
    let range = |dtype: DType| {
        let bits = 8 * dtype.size() as u32;
        match dtype {
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => Some((0i128, (1i128 << bits) - 1)),
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
                Some((-1i128 << (bits - 1), (1i128 << (bits - 1)) - 1))
            }
            _ => None,
        }
    };
    let (least, most) = range(to)?;
    let fits = range(from).is_some_and(|(low, high)| least <= low && high <= most);
    (!fits).then(|| format!("--dtype {to} clips any {from} value outside {least} to {most}"))
}

fn cannot_read(path: &Path, error: std::io::Error) -> Error {
    Error::from(error).context(format_args!("cannot read {}", path.display()))
}

fn output_layout(op: Op<'_>, input: Layout) -> pinflow::Result<Layout> {
    match op {
        Op::Mean | Op::Max if input.records() == 0 => Err(Error::invalid(format!(
            "the input is {input}: with no records, it has no mean or maximum"
        ))),
        Op::Mean | Op::Max => Ok(input.record()),
        _ => Ok(input),
    }
}

fn check_budget(input: &Layout, budget: Option<Bytes>) -> pinflow::Result<()> {
    let (record, needed) = (input.record(), Bytes(input.record().bytes()));
    match budget {
        Some(budget) if budget < needed && !input.is_empty() => Err(Error::new(
            ErrorKind::OutOfMemory,
            format!(
                "a --device-memory budget of {budget} is too small for one record of {record} \
                 ({needed}). Raise the budget"
            ),
        )),
        _ => Ok(()),
    }
}

/// An operation whose files have been read.
enum Task<'a> {
    Copy,
    Scale { mul: f64, add: f64 },
    Flatfield { calibration: Box<Calibration>, log: bool },
    Mean,
    Max,
    Kernel(KernelFile<'a>),
}

impl<'a> Task<'a> {
    fn read(
        op: Op<'a>,
        data: &Dataset,
        ordered: bool,
        dtype: DType,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        Ok(match op {
            Op::Copy => Self::Copy,
            Op::Scale { mul, add } => Self::Scale { mul, add },
            Op::Flatfield { dark, flat, log } => {
                notices.extend(Flatfield::notice(dtype));
                let calibration =
                    Box::new(Calibration::open([dark, flat], data, ordered, notices)?);
                Self::Flatfield { calibration, log }
            }
            Op::Mean => Self::Mean,
            Op::Max => Self::Max,
            Op::Kernel(path) => Self::Kernel(KernelFile::read(path, dtype)?),
        })
    }

    fn files(&self) -> Vec<PathBuf> {
        match self {
            Self::Flatfield { calibration, .. } => {
                calibration.stacks.each_ref().map(Dataset::files).concat()
            }
            Self::Kernel(file) => vec![file.path.into()],
            _ => Vec::new(),
        }
    }

    fn build(self, device: &Device, dtype: DType) -> pinflow::Result<Box<dyn Operation>> {
        Ok(match self {
            Self::Copy => Box::new(Copy),
            Self::Scale { mul, add } => Box::new(Scale::new(device, dtype, mul, add)?),
            Self::Flatfield { calibration, log } => {
                Box::new(Flatfield::new(device, dtype, *calibration, log)?)
            }
            Self::Mean => Box::new(Reduction::mean(device, dtype)?),
            Self::Max => Box::new(Reduction::max(device, dtype)?),
            Self::Kernel(file) => Box::new(file.build(device)?),
        })
    }
}

/// An operation whose kernels have been built.
trait Operation {
    /// Makes the passes over the job's input that fill `sink`.
    fn run(&self, job: &mut Job<'_>, sink: &dyn Sink) -> pinflow::Result<()>;
}

struct Copy;

impl Operation for Copy {
    fn run(&self, job: &mut Job<'_>, sink: &dyn Sink) -> pinflow::Result<()> {
        job.map_elements(sink, |queue, input, output| queue.copy(input, output))
    }
}
