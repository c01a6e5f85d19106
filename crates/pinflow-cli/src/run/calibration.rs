//! The darks and flats: any number of files of each, every one a frame or a stack of frames, or else
//! those that an NXtomo stack marks. They have the frames of the input as it is stored, and follow
//! `--select` and `--transpose`.

use std::path::{Path, PathBuf};

use pinflow::{Concat, DType, Error, Layout, Result};
use pinflow_formats::{Dataset, Format, OpenOptions};
use pinflow_ops::check_calibration;

use crate::common::{self, Failure, Frames, PartArgs, counted};

/// The values of NXtomo's `image_key`.
const PROJECTION: u8 = 0;
const FLAT: u8 = 1;
const DARK: u8 = 2;

/// The darks and the flats, known to fit the input. Each has its frames along the first axis.
pub struct Calibration {
    pub dark: Concat<Dataset>,
    pub flat: Concat<Dataset>,
    pub files: Vec<PathBuf>,
    /// The axis of the input's part that counts its frames. `None` if that part is one frame.
    pub axis: Option<usize>,
}

impl Calibration {
    /// Opens the darks and flats for the `part` of `data`. A single image is one frame, unless its
    /// rows are `ordered` as records.
    pub fn open(
        darks: &[PathBuf],
        flats: &[PathBuf],
        data: &Dataset,
        part: &PartArgs,
        ordered: bool,
        notices: &mut Vec<String>,
    ) -> common::Result<Self> {
        let input = data.layout();
        let whole = data.is_single_image() && !ordered;
        let frames = part.frames(data, whole);
        if ordered && frames.axis.is_none() && !input.shape().is_empty() {
            return Err(Failure::usage(
                "--select leaves one frame, which has no order of frames: select it as a range, \
                 like 5:6",
            ));
        }
        if data.image_key().is_some() && frames.come_after_a_new_axis() {
            return Err(Failure::usage(
                "--select puts a new axis before the frames that image_key marks: add it after \
                 them, and move it with --transpose",
            ));
        }
        let frame = if whole { input.clone() } else { input.record() };
        let reader = Reader { data, frame };
        let darks = reader.find("--dark", darks, DARK, notices)?;
        let flats = reader.find("--flat", flats, FLAT, notices)?;
        let parts = || darks.iter().chain(&flats);

        let may_be_image = data.is_single_image() || input.shape().len() == 2;
        let all_like_input = parts().all(|part| part.layout().shape() == input.shape());
        if may_be_image && !whole && all_like_input && input.records() > 1 {
            return Err(Error::invalid(format!(
                "the input, the dark and the flat all have the shape of {input}, so the input could be one image \
                 or a record in each row. For one image, add an axis first, as with `pinflow run \
                 INPUT --select None -o frame.npy`. For rows, average the dark and the flat first, \
                 with --op mean"
            ))
            .into());
        }
        Ok(Self {
            files: parts().flat_map(Dataset::files).cloned().collect(),
            dark: reader.join(&darks, &frames)?,
            flat: reader.join(&flats, &frames)?,
            axis: frames.axis,
        })
    }
}

/// The records of `data` that are to be corrected: of an NXtomo stack, only the projections.
pub fn projections(data: Dataset) -> Result<Dataset> {
    match marked(&data, PROJECTION) {
        Some(records) if records.is_empty() => Err(Error::invalid(format!(
            "image_key marks none of the {} of {} as a projection",
            counted(data.layout().records(), "frame"),
            data.files()[0].display()
        ))),
        Some(records) => data.take(&records),
        None => Ok(data),
    }
}

fn marked(data: &Dataset, key: u8) -> Option<Vec<usize>> {
    let keys = data.image_key()?;
    Some((0..keys.len()).filter(|&record| keys[record] == key).collect())
}

struct Reader<'a> {
    data: &'a Dataset,
    frame: Layout,
}

impl Reader<'_> {
    /// The frames in the files of `flag`, or else those of the input that have the `key`.
    fn find(
        &self,
        flag: &str,
        paths: &[PathBuf],
        key: u8,
        notices: &mut Vec<String>,
    ) -> common::Result<Vec<Dataset>> {
        let what = flag.trim_start_matches('-');
        let by_key = |stack: &Dataset, notices: &mut Vec<String>| -> common::Result<Dataset> {
            let Some(records) = marked(stack, key) else { return Ok(stack.clone()) };
            let file = stack.files()[0].display();
            if records.is_empty() {
                let message = format!("image_key marks no {what} in {file}: give {flag} FILE");
                return Err(Error::invalid(message).into());
            }
            notices.push(format!("image_key marks {} in {file}", counted(records.len(), what)));
            Ok(stack.take(&records)?)
        };
        if paths.is_empty() && self.data.image_key().is_none() {
            let unused = self.data.notices().iter().find(|notice| notice.contains("image_key"));
            let cause = unused.map_or(String::new(), |notice| format!("{notice}, so "));
            let message = format!("{cause}--op flatfield needs --dark FILE and --flat FILE");
            return Err(Failure::usage(message));
        } else if paths.is_empty() {
            return Ok(vec![by_key(self.data, notices)?]);
        }
        let mut parts = Vec::new();
        for part in self.open(flag, paths)? {
            notices.extend_from_slice(part.notices());
            notices.extend(how_read(&part));
            parts.push(by_key(&part, notices)?);
        }
        Ok(parts)
    }

    /// Data sets that are each a frame or a stack of frames.
    fn open(&self, flag: &str, paths: &[PathBuf]) -> Result<Vec<Dataset>> {
        // One data set keeps few files open, however many it has. Those that differ in their type
        // or their number of axes do not join, and are taken one by one. So are NXtomo stacks,
        // of which only some frames count.
        let headerless = paths.iter().filter(|path| self.is_headerless(path)).count();
        if paths.len() > 1
            && [0, paths.len()].contains(&headerless)
            && let Ok(all) = self.options(headerless > 0).open_all(paths)
            && all.image_key().is_none()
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

    fn join(&self, parts: &[Dataset], frames: &Frames) -> Result<Concat<Dataset>> {
        let first = parts[0].layout().dtype();
        let alike = parts.iter().all(|part| part.layout().dtype() == first);
        let stack =
            |part: &Dataset| frames.part_of(part, part.layout().shape() == self.frame.shape());
        let stacks = parts.iter().map(stack).collect::<Result<Vec<_>>>()?;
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
