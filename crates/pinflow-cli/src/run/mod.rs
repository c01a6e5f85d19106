//! `pinflow run`: streams files through the device.
//!
//! Options and files are checked first, then the output is started, and only then is a device
//! opened. So a mistake is reported at once, and before any work.

mod args;
mod calibration;
mod kernel;
mod order;
mod signature;
mod task;

use std::path::Path;

use pinflow::{Bytes, DType, Error, ErrorKind, Layout};
use pinflow_ops::Job;

pub use self::args::Args;
use self::args::Op;
use self::task::Task;
use crate::common::{Outcome, OutputFile, Progress, Result, Summary};

pub fn execute(args: &Args) -> Result<Outcome> {
    let op = args.op()?;
    let whole = args.input.open_whole(&args.inputs)?;
    let selected = match (args.input.part.select(&whole)?, op) {
        (selected, Op::Flatfield { .. }) => calibration::projections(selected)?,
        (selected, _) => selected,
    };
    let data = args.input.part.transpose(&selected)?;
    let dtype = args.dtype(op, data.layout().dtype())?;
    let mut notices = data.notices().to_vec();
    notices.extend(narrowing_notice(data.layout().dtype(), dtype));
    if args.dtype.is_none() && dtype != data.layout().dtype() && data.layout().dtype().size() >= 4 {
        let stored = data.layout().dtype();
        notices.push(format!(
            "the default type {dtype} rounds {stored} values. Is --dtype f64 needed?"
        ));
    }
    if matches!(op, Op::Mean | Op::Max) && data.is_single_image() {
        notices.push("the input is a single image, so its records are its rows".into());
    }
    let stored = data.layout().with_dtype(dtype)?;
    let read = |path| order::read(path, stored.records(), &mut notices);
    let listed = args.order.as_deref().map(read).transpose()?;
    let cache = args.cache.map_or(0, |cache| cache.0);
    if cache > 0 && listed.is_none() {
        notices.push("--cache is not used: only an --order visits a record twice".into());
    }
    let visits = listed.as_ref().map(Vec::len).or(args.shuffle.map(|_| stored.records()));
    let task = Task::read(op, &whole, &args.input.part, visits.is_some(), dtype, &mut notices)?;
    let input = match visits {
        Some(count) => stored.record().stacked(count)?,
        None => stored,
    };
    check_budget(&input, args.device.device_memory)?;

    let layout = task.output_layout(&input)?;
    let order_files = args.order.as_deref().map_or(Ok(Vec::new()), order::files)?;
    let inputs = [data.files(), &order_files, &task.files()].concat();
    let options = args.chunking.add_to(args.writing.options()).like(&data);
    let output = OutputFile::create(options, &args.output, &layout, &inputs)?;
    args.trace.check(&inputs, output.sink().files())?;

    let device = task.open_device(&args.device)?;
    let trace = args.trace.start(&device)?;
    let progress = Progress::new(input.bytes());
    let job = Job::new(&device, task.records(&data)?).dtype(dtype);
    let job = job.progress(move |bytes| progress.advance(bytes));
    let job = match (listed, args.shuffle) {
        (Some(indices), _) => job.visit(indices).cache(cache),
        (None, Some(seed)) => job.shuffle(seed),
        (None, None) => job,
    };
    let mut report = task.run(job, &device, output.sink())?;
    report.records = input.records();
    output.commit()?;
    trace.finish(&args.writing)?;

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

/// Says so if `to` is an integer type that cannot hold every value of `from`.
fn narrowing_notice(from: DType, to: DType) -> Option<String> {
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

fn check_budget(input: &Layout, budget: Option<Bytes>) -> pinflow::Result<()> {
    let record = input.record();
    let needed = Bytes(input.record().bytes());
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
