//! `pinflow bench`: every route beside the link and the driver's own calls, on verified data.
//!
//! A group measures the link, L, just before its own rows, because shared machines drift. The
//! baselines are plain driver calls that pass through no code of pinflow's.

mod busy;
mod ct;
pub mod data;
mod feed;
mod files;
mod memory;
pub mod native;
mod pending;
mod pipeline;
mod rows;
mod shared;
mod sizes;
pub mod timing;
mod transfers;

use std::path::PathBuf;

use clap::ValueEnum;
use pinflow::{Api, Bytes, Device, Pinned};
use pinflow_ct::rabbitct::Scan;
use serde_json::json;

use crate::common::{DeviceArgs, Failure, Outcome, Result, console};
use native::Native;
use rows::{Reference, Rows};
use timing::{Timer, Timing};

const SMALLEST: usize = 16 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The size of each job [default: 1GiB on a GPU, else 128MiB]. It needs 7 times that in RAM
    #[arg(long, value_name = "SIZE")]
    size: Option<Bytes>,

    /// Run only these groups
    #[arg(long, value_name = "GROUP", value_delimiter = ',', action = clap::ArgAction::Set)]
    only: Vec<Group>,

    /// Timed runs of each job, of which the median is shown
    #[arg(long, value_name = "N", default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,

    /// A RabbitCT file, such as `pinflow phantom` writes. It adds the group `ct`
    #[arg(long, value_name = "FILE")]
    scan: Option<PathBuf>,

    /// The edge of the `ct` group's volume. Half and twice this edge are timed too
    #[arg(long, value_name = "L", default_value_t = 512, requires = "scan")]
    #[arg(value_parser = clap::value_parser!(u16).range(2..))]
    volume: u16,

    /// Be the other process of the `busy` group
    #[arg(long, hide = true)]
    spin: bool,

    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Group {
    /// Whole arrays, up and down
    Transfers,
    /// Pageable copies from 4 KiB to 64 MiB
    Sizes,
    /// Up, through the device and down, overlapped
    Pipeline,
    /// Batches in random order, with and without a cache
    Feed,
    /// A feed's automatic route, beside staging and registering
    Routes,
    /// A shared array that the device overwrites and the CPU reads
    Shared,
    /// Files to the device
    Files,
    /// Pageable copies with few threads
    Threads,
    /// Pageable uploads while another process keeps every core busy
    Busy,
    /// A hundred thousand background uploads at once
    Pending,
    /// Backprojection of the --scan
    Ct,
}

/// What the groups share.
struct Bench {
    gpu: Device,
    native: Native,
    /// The `f32` elements of one job.
    len: usize,
    timer: Timer,
    /// Room for one job each, for the link's own copies and for checking results.
    pinned: [Pinned<f32>; 2],
    rows: Rows,
}

/// The link's rate: plain pinned copies up, down, and both at once.
#[derive(Clone, Copy)]
struct Link {
    up: Reference,
    down: Reference,
    both: Reference,
}

pub fn execute(args: &Args) -> Result<Outcome> {
    if args.spin {
        busy::spin();
    }
    let scan = args.scan.as_ref().map(Scan::open).transpose()?;
    if scan.is_none() && args.only.contains(&Group::Ct) {
        return Err(Failure::usage("the group ct needs a --scan. `pinflow phantom` writes one"));
    }
    let gpu = args.device.open()?;
    let info = gpu.info().clone();
    if info.api == Api::Sim {
        return Err(Failure::usage("a simulated device has no speed to measure"));
    }
    let default = if info.is_gpu { 1 << 30 } else { 128 << 20 };
    let room = [gpu.usage().limit / 4, info.max_allocation, pinflow::pinned_usage().limit / 3];
    let size = args.size.map_or(room.into_iter().fold(default, usize::min), |size| size.0);
    if size < SMALLEST {
        let message = format!("the benchmark needs a --size, and budgets, for {}", Bytes(SMALLEST));
        return Err(Failure::usage(message));
    }
    let size = size / SMALLEST * SMALLEST;
    console::say(format!("{info}, {} a job, median of {} runs", Bytes(size), args.runs));

    let len = size / size_of::<f32>();
    let mut bench = Bench {
        native: Native::new(&gpu)?,
        len,
        timer: Timer::new(&gpu, args.runs.into()),
        pinned: [gpu.pinned(len)?, gpu.pinned(len)?],
        gpu,
        rows: Rows::new(info.is_gpu && !info.shares_memory),
    };
    let groups = Group::value_variants().iter();
    let groups = groups.filter(|group| args.only.is_empty() || args.only.contains(group));
    for group in groups.filter(|&&group| group != Group::Ct || scan.is_some()) {
        let name = group.to_possible_value().map(|value| value.get_name().to_owned());
        bench.rows.begin(name.unwrap_or_default())?;
        let link = bench.link()?;
        match group {
            Group::Transfers => transfers::run(&mut bench, link),
            Group::Sizes => sizes::run(&mut bench, link),
            Group::Pipeline => pipeline::run(&mut bench, link),
            Group::Feed => feed::run(&mut bench, link),
            Group::Routes => feed::routes(&mut bench, link),
            Group::Shared => shared::run(&mut bench, link),
            Group::Files => files::run(&mut bench, link),
            Group::Threads => transfers::with_few_threads(&mut bench, link),
            Group::Busy => busy::run(&mut bench, link),
            Group::Pending => pending::run(&mut bench),
            Group::Ct => {
                scan.iter().try_for_each(|scan| ct::run(&mut bench, link, scan, args.volume.into()))
            }
        }?;
    }
    bench.gpu.notices().iter().for_each(console::note);
    let json = json!({
        "device": info.id(),
        "name": info.name,
        "driver": info.driver,
        "cpus": cores(),
        "bytes": size,
        "runs": args.runs,
        "rows": bench.rows.json(),
    });
    Ok(Outcome { json, text: String::new() })
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Bench {
    fn bytes(&self) -> usize {
        self.len * size_of::<f32>()
    }

    fn link(&mut self) -> Result<Link> {
        let bytes = self.bytes();
        let mut a = self.gpu.buffer::<f32>(self.len)?;
        let mut b = self.gpu.buffer::<f32>(self.len)?;
        let [from, to] = &mut self.pinned;
        data::fill(from, data::value);
        let a = self.native.bind(&mut a)?;
        let b = self.native.bind(&mut b)?;
        let up = self.timer.time(bytes, || a.upload(0, from))?;
        let down = self.timer.time(bytes, || a.download(to))?;
        data::check("the link", to, data::value)?;
        b.upload(0, from)?;
        let both = self.timer.time(2 * bytes, || a.upload_while_downloading(from, &b, to))?;
        Ok(Link {
            up: self.rows.reference("L up", "Link, up", up)?,
            down: self.rows.reference("L down", "Link, down", down)?,
            both: self.rows.reference("L both", "Link, both ways at once", both)?,
        })
    }

    /// Fails unless the array holds `expected`, by the driver's own download.
    fn check(
        &mut self,
        job: &str,
        array: &mut pinflow::Array,
        expected: impl Fn(usize) -> f32 + Sync,
    ) -> Result<()> {
        let arrived = &mut self.pinned[1][..array.len()];
        self.native.bind(array)?.download(arrived)?;
        Ok(data::check(job, arrived, expected)?)
    }

    /// Times uploads of `source` into zeroed memory, checks what arrived, and adds the row.
    fn upload(
        &mut self,
        job: &str,
        source: impl pinflow::Source,
        expected: impl Fn(usize) -> f32 + Sync,
        beside: Reference,
    ) -> Result<Timing> {
        let mut buffer = self.gpu.zeros::<f32>(source.layout().len())?;
        let bytes = buffer.layout().bytes();
        let timing =
            self.timer.time(bytes, || buffer.upload(&source).and_then(|_| buffer.wait()))?;
        self.check(job, &mut buffer, expected)?;
        self.rows.add(job, timing, beside)?;
        Ok(timing)
    }
}
