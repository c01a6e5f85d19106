//! The files of `--dark` and `--flat`.

use std::path::Path;

use pinflow::{DType, Error, Result};
use pinflow_formats::{Dataset, Format, OpenOptions};

use crate::common::counted;

/// The dark and the flat, each one frame or a stack, known to fit the input.
pub struct Calibration {
    pub stacks: [Dataset; 2],
    /// Whether the whole input is one frame.
    pub whole: bool,
}

impl Calibration {
    /// A single image is one frame, unless its rows are `ordered` as records.
    pub fn open(
        paths: [&Path; 2],
        data: &Dataset,
        ordered: bool,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        let (input, record) = (data.layout(), data.layout().record());
        let stacks = [open(paths[0], data, notices)?, open(paths[1], data, notices)?];
        let like_input = stacks.iter().any(|stack| stack.layout().shape() == input.shape());
        let whole = data.is_single_image() && !ordered;
        let may_be_image = data.is_single_image() || input.shape().len() == 2;
        if may_be_image && !whole && like_input && input.records() > 1 {
            notices.push(format!(
                "the input is {input}, so each row is a record, and the rows of the dark and flat \
                 are averaged. If it is one image, give it a first axis of length 1"
            ));
        }
        let frame = if whole { input } else { record };
        for ((option, path), stack) in ["--dark", "--flat"].iter().zip(paths).zip(&stacks) {
            let layout = stack.layout();
            let named = |error: Error| error.context(format_args!("{option} {}", path.display()));
            layout.dtype().check_conversion(DType::F32).map_err(named)?;
            let is_stack = layout.records() > 0 && layout.record().shape() == frame.shape();
            if layout.shape() != frame.shape() && !is_stack {
                return Err(named(Error::invalid(format!(
                    "it is {layout}, but must have the shape of one record of the input \
                     ({frame}), or be a stack of those"
                ))));
            }
            notices.extend_from_slice(stack.notices());
        }
        Ok(Self { stacks, whole })
    }
}

/// A headerless file goes with headerless input, and holds records like that input's.
fn open(path: &Path, data: &Dataset, notices: &mut Vec<String>) -> Result<Dataset> {
    let headerless = pinflow_formats::detect(path).is_ok_and(|format| format == Format::Raw);
    if !headerless || data.format() != Format::Raw || !path.is_file() {
        return pinflow_formats::open(path);
    }
    let record = data.layout().record();
    let frames = (path.metadata()?.len() as usize / record.bytes().max(1)).max(1);
    let read_as = format!("{} of {record}", counted(frames, "record"));
    notices.push(format!("{} has no header, and is read as {read_as}", path.display()));
    OpenOptions::new().raw(record.stacked(frames)?, 0).open(path)
}
