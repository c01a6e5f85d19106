//! The options of `pinflow run`. Another operation's option is refused, never ignored.

use std::path::{Path, PathBuf};

use pinflow::{Bytes, DType};

use crate::common::{ChunkArgs, DeviceArgs, Failure, InputArgs, Result, TraceArgs, WriteArgs};

#[derive(clap::Args)]
#[command(after_help = "A record is a slice along the first axis, such as one image of a stack.")]
#[command(override_usage = "pinflow run <INPUT>... --output <OUTPUT> [OPTIONS]")]
pub struct Args {
    /// Files or folders, which form one data set. FILE::NAME is one array of a file
    #[arg(value_name = "INPUT", required_unless_present_any = ["dark", "flat"])]
    pub inputs: Vec<PathBuf>,

    /// The file to write: .npy, .h5, .zarr, .tif, .mha, .mhd, .safetensors or .raw. FILE::NAME is an
    /// array within a file, and s_%04d.tif a file for each record
    #[arg(short, long)]
    pub output: PathBuf,

    #[command(flatten)]
    pub writing: WriteArgs,

    #[command(flatten)]
    pub chunking: ChunkArgs,

    /// A built-in operation [default: copy]
    #[arg(long, ignore_case = true, conflicts_with = "kernel")]
    op: Vec<OpName>,

    /// A .cl or .cu file with process(const T *in, T *out, u64 count, u64 record_len)
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,

    /// Convert to u8, i8, u16, i16, u32, i32, u64, i64, f16, bf16, f32 or f64 on the way in
    /// [default: f32; copy keeps the type]
    #[arg(long, value_name = "TYPE")]
    pub dtype: Option<DType>,

    /// For scale: the factor [default: 1]
    #[arg(long, value_name = "A", allow_hyphen_values = true)]
    mul: Option<f64>,

    /// For scale: the offset [default: 0]
    #[arg(long, value_name = "B", allow_hyphen_values = true)]
    add: Option<f64>,

    /// For flatfield: files or folders of records taken in the dark, which are averaged
    /// [default: those that an NXtomo stack marks]
    #[arg(long, value_name = "FILE", num_args = 1..)]
    dark: Vec<PathBuf>,

    /// For flatfield: files or folders of records taken without the object, which are averaged
    #[arg(long, value_name = "FILE", num_args = 1..)]
    flat: Vec<PathBuf>,

    /// For flatfield: take -ln of the result
    #[arg(long)]
    log: bool,

    /// Visit the records that this text or .npy file lists, counted from 0
    #[arg(long, value_name = "FILE", help_heading = "Order", conflicts_with = "shuffle")]
    pub order: Option<PathBuf>,

    /// Visit every record once, in the random order that this number picks
    #[arg(long, value_name = "SEED", help_heading = "Order", allow_hyphen_values = true)]
    pub shuffle: Option<u64>,

    /// Keep this much on the device for records that the order visits again
    #[arg(long, value_name = "SIZE", help_heading = "Order", allow_hyphen_values = true)]
    pub cache: Option<Bytes>,

    #[command(flatten)]
    pub input: InputArgs,

    #[command(flatten)]
    pub device: DeviceArgs,

    #[command(flatten)]
    pub trace: TraceArgs,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
enum OpName {
    /// Through the device and back
    Copy,
    /// x * A + B
    Scale,
    /// (x - dark) / (flat - dark)
    Flatfield,
    /// The mean of all records
    Mean,
    /// The maximum of all records
    Max,
}

/// An operation with its options.
#[derive(Clone, Copy)]
pub enum Op<'a> {
    Copy,
    Scale { mul: f64, add: f64 },
    Flatfield { dark: &'a [PathBuf], flat: &'a [PathBuf], log: bool },
    Mean,
    Max,
    Kernel(&'a Path),
}

impl Args {
    pub fn op(&self) -> Result<Op<'_>> {
        if self.inputs.is_empty() {
            return Err(Failure::usage(
                "there is no INPUT: --dark and --flat take every file that follows them, so name \
                 the inputs first",
            ));
        }
        let op = self.op.first().copied();
        if self.op.len() > 1 {
            let remedy = "Run them one after the other, or write a --kernel";
            return Err(Failure::usage(format_args!("a run takes only one --op. {remedy}")));
        }
        let options = [
            ("--mul", self.mul.is_some(), OpName::Scale, "scale"),
            ("--add", self.add.is_some(), OpName::Scale, "scale"),
            ("--dark", !self.dark.is_empty(), OpName::Flatfield, "flatfield"),
            ("--flat", !self.flat.is_empty(), OpName::Flatfield, "flatfield"),
            ("--log", self.log, OpName::Flatfield, "flatfield"),
        ];
        for (option, given, owner, name) in options {
            if given && op != Some(owner) {
                return Err(Failure::usage(format_args!("{option} needs --op {name}")));
            }
        }
        Ok(match op.unwrap_or(OpName::Copy) {
            OpName::Copy => self.kernel.as_deref().map_or(Op::Copy, Op::Kernel),
            OpName::Scale => {
                Op::Scale { mul: self.mul.unwrap_or(1.0), add: self.add.unwrap_or(0.0) }
            }
            OpName::Flatfield => {
                Op::Flatfield { dark: &self.dark, flat: &self.flat, log: self.log }
            }
            OpName::Mean => Op::Mean,
            OpName::Max => Op::Max,
        })
    }

    /// The type of the elements on the device and in the output, for input of type `stored`.
    pub fn dtype(&self, op: Op<'_>, stored: DType) -> Result<DType> {
        let dtype = self.dtype.unwrap_or(if matches!(op, Op::Copy) { stored } else { DType::F32 });
        stored.check_conversion(dtype)?;
        if !dtype.is_arithmetic() && !matches!(op, Op::Copy | Op::Kernel(_)) {
            let why = "only --op copy and --kernel take them";
            return Err(Failure::usage(format_args!("{dtype} elements have no arithmetic: {why}")));
        }
        Ok(dtype)
    }
}
