//! The options that say how input files are read.

use std::path::Path;
use std::str::FromStr;

use pinflow::{Bytes, DType, Error, Layout};
use pinflow_ct::rabbitct::Scan;
use pinflow_formats::{Dataset, OpenOptions};

use super::{Failure, PartArgs, Result};

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Input")]
pub struct InputArgs {
    /// The shape of each headerless input, like 100x960x1248
    #[arg(long, value_name = "SHAPE", requires = "raw_dtype")]
    raw_shape: Option<Shape>,

    /// The element type of headerless input, which is little-endian
    #[arg(long, value_name = "TYPE", requires = "raw_shape")]
    raw_dtype: Option<DType>,

    /// The bytes to skip at the start of each headerless input
    #[arg(long, value_name = "BYTES", requires = "raw_shape", allow_hyphen_values = true)]
    raw_offset: Option<Bytes>,

    /// The array to read from each input, as with FILE::NAME
    #[arg(long, value_name = "NAME", conflicts_with = "raw_shape")]
    pub tensor: Option<String>,

    #[command(flatten)]
    pub part: PartArgs,
}

impl InputArgs {
    /// The layout of each input, if they are headerless.
    pub fn raw(&self) -> Result<Option<Layout>> {
        let raw = self.raw_dtype.zip(self.raw_shape.as_ref());
        raw.map(|(dtype, shape)| Layout::new(dtype, &shape.0)).transpose().map_err(Failure::usage)
    }

    /// Opens files and folders as one data set, and takes the part that is asked for.
    pub fn open(&self, paths: &[impl AsRef<Path>]) -> Result<Dataset> {
        Ok(self.part.apply(&self.open_whole(paths)?)?)
    }

    pub fn open_whole(&self, paths: &[impl AsRef<Path>]) -> Result<Dataset> {
        self.options()?.open_all(paths).map_err(|error| match paths {
            [path] if self.raw_shape.is_none() => {
                rabbitct_advice(path.as_ref()).unwrap_or(error).into()
            }
            _ => error.into(),
        })
    }

    pub fn options(&self) -> Result<OpenOptions> {
        let mut options = OpenOptions::new();
        if let Some(layout) = self.raw()? {
            options = options.raw(layout, self.raw_offset.map_or(0, |offset| offset.0));
        }
        if let Some(name) = &self.tensor {
            options = options.tensor(name);
        }
        Ok(options)
    }
}

/// An error that names the right command, if `path` is a RabbitCT file.
fn rabbitct_advice(path: &Path) -> Option<Error> {
    let [views, height, width] = path.is_file().then(|| Scan::open(path))?.ok()?.shape();
    Some(Error::invalid(format!(
        "{} is a RabbitCT scan of {views} views of {width} x {height}, which only `pinflow \
         backproject` reads",
        path.display()
    )))
}

/// Axis lengths, written as `2x3`, or as NumPy and `pinflow info` print them.
#[derive(Clone, Debug)]
pub(super) struct Shape(pub Vec<usize>);

impl FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        numbers(text).map(Self).ok_or("write whole numbers, slowest axis first, like 100x960x1248")
    }
}

/// Numbers between commas or multiplication signs, perhaps in brackets.
pub(super) fn numbers<T: FromStr>(text: &str) -> Option<Vec<T>> {
    let bare = text.trim().trim_start_matches(['(', '[']).trim_end_matches([')', ']', ',']);
    bare.split(['x', 'X', '×', '*', ',']).map(|number| number.trim().parse().ok()).collect()
}
