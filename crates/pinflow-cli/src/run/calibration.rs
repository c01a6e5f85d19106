//! The files of `--dark` and `--flat`: any number of each, every one a frame or a stack of frames.

use std::path::{Path, PathBuf};

use pinflow::{Concat, DType, Error, Layout, Result, Source};
use pinflow_formats::{Dataset, Format, OpenOptions};
use pinflow_ops::check_calibration;

use crate::common::counted;

/// All frames of one flag, along the first axis.
type Frames = Concat<Box<dyn Source>>;

/// The darks and the flats, known to fit the input.
pub struct Calibration {
    pub dark: Frames,
    pub flat: Frames,
    pub files: Vec<PathBuf>,
    /// Whether the whole input is one frame.
    pub whole: bool,
}

impl Calibration {
    /// A single image is one frame, unless its rows are `ordered` as records.
    pub fn open(
        darks: &[PathBuf],
        flats: &[PathBuf],
        data: &Dataset,
        ordered: bool,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        let input = data.layout();
        let whole = data.is_single_image() && !ordered;
        let frame = if whole { input.clone() } else { input.record() };
        let reader = Reader { data, frame };
        let darks = reader.open("--dark", darks)?;
        let flats = reader.open("--flat", flats)?;
        let parts = || darks.iter().chain(&flats);

        let like_input = parts().any(|part| part.layout().shape() == input.shape());
        let may_be_image = data.is_single_image() || input.shape().len() == 2;
        if may_be_image && !whole && like_input && input.records() > 1 {
            notices.push(format!(
                "the input is {input}, so each row is a record, and the rows of the dark and flat \
                 are averaged. If it is one image, give it a first axis of length 1"
            ));
        }
        for part in parts() {
            notices.extend_from_slice(part.notices());
            notices.extend(how_read(part));
        }
        Ok(Self {
            files: parts().flat_map(Dataset::files).cloned().collect(),
            dark: reader.join(darks)?,
            flat: reader.join(flats)?,
            whole,
        })
    }
}

struct Reader<'a> {
    data: &'a Dataset,
    frame: Layout,
}

impl Reader<'_> {
    /// Data sets that are each a frame or a stack of frames.
    fn open(&self, flag: &str, paths: &[PathBuf]) -> Result<Vec<Dataset>> {
        // One data set keeps few files open, however many it has. Those that differ in their type
        // or their number of axes do not join, and are taken one by one.
        let headerless = paths.iter().filter(|path| self.is_headerless(path)).count();
        if paths.len() > 1
            && [0, paths.len()].contains(&headerless)
            && let Ok(all) = self.options(headerless > 0).open_all(paths)
            && check_calibration(&all.layout(), &self.frame).is_ok()
            && all.layout().shape() != self.frame.shape()
        {
            return Ok(vec![all]);
        }
        let mut parts = Vec::new();
        for path in paths {
            self.check_has_a_type(flag, path)?;
            let part = self.options(self.is_headerless(path)).open(path)?;
            match check_calibration(&part.layout(), &self.frame) {
                Ok(()) => parts.push(part),
                // Arrays are joined along their first axis, which may be one of the frame's own.
                Err(_) if path.is_dir() && part.format() == Format::Npy => {
                    parts.extend(self.open(flag, part.files())?);
                }
                Err(error) => return Err(error.context(format_args!("{flag} {}", path.display()))),
            }
        }
        Ok(parts)
    }

    /// Headerless files go with headerless input. They are .raw or .bin, or end as the input does.
    fn is_headerless(&self, path: &Path) -> bool {
        let by_name = |file: &Path| {
            Format::from_path(file) == Some(Format::Raw)
                || file.extension() == self.data.files()[0].extension()
        };
        self.data.format() == Format::Raw
            && match (pinflow_formats::detect(path), path.read_dir()) {
                (Ok(format), _) => format == Format::Raw,
                (Err(_), Ok(folder)) => folder.flatten().any(|entry| by_name(&entry.path())),
                (Err(_), Err(_)) => by_name(path),
            }
    }

    /// Darks are often averaged into floats, so an input's header says nothing about their type.
    fn check_has_a_type(&self, flag: &str, path: &Path) -> Result<()> {
        let is_raw = || pinflow_formats::detect(path).is_ok_and(|format| format == Format::Raw);
        if self.data.format() == Format::Raw || !is_raw() {
            return Ok(());
        }
        let shape = Vec::from_iter(self.frame.shape().iter().map(usize::to_string)).join("x");
        Err(Error::invalid(format!(
            "{flag} {path} has no header, and the input has one. Give it a header first, as with \
             `pinflow run {path} --raw-shape 1x{shape} --raw-dtype {dtype} -o frames.npy`",
            path = path.display(),
            dtype = self.frame.dtype()
        )))
    }

    fn options(&self, headerless: bool) -> OpenOptions {
        let options = OpenOptions::new();
        if headerless { options.raw_records(self.frame.clone()) } else { options }
    }

    fn join(&self, parts: Vec<Dataset>) -> Result<Frames> {
        let first = parts[0].layout().dtype();
        let alike = parts.iter().all(|part| part.layout().dtype() == first);
        let stack = |part: Dataset| -> Result<Box<dyn Source>> {
            let is_frame = part.layout().shape() == self.frame.shape();
            Ok(if is_frame { Box::new(Concat::stack([part])?) } else { Box::new(part) })
        };
        let stacks = parts.into_iter().map(stack).collect::<Result<Vec<_>>>()?;
        Concat::new_as(stacks, if alike { first } else { DType::F64 })
    }
}

/// What headerless files were taken to hold.
fn how_read(part: &Dataset) -> Option<String> {
    let first = part.files()[0].display();
    let subject = match part.files().len() - 1 {
        0 => format!("{first} has no header, and is"),
        others => format!("{first} and {} have no header, and are", counted(others, "other file")),
    };
    let layout = part.layout();
    let records = counted(layout.records(), "record");
    (part.format() == Format::Raw)
        .then(|| format!("{subject} read as {records} of {}", layout.record()))
}
