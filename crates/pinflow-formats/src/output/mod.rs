//! Writing an array to a file that appears whole or not at all.
//!
//! Every format that is written is a frame of known size around one run of little-endian elements.
//! The frame is written first, so the workers can then write their ranges in any order.

mod coverage;
mod staged;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use pinflow::{ByteOrder, DType, Drain, Encoding, Error, ErrorKind, Layout, Result, Sink};

use self::coverage::Coverage;
use self::staged::Staged;
use crate::cache::lock;
use crate::dataset::Geometry;
use crate::format::extension;
use crate::payload::byte_offset;
use crate::{Dataset, Format, metaimage, npy, tiff};

/// Starts a file of `layout`, in the format that its extension names: `.npy`, `.tif`, `.tiff`,
/// `.mha`, `.mhd`, or the headerless `.raw` and `.bin`.
pub fn create(path: impl AsRef<Path>, layout: &Layout) -> Result<Output> {
    CreateOptions::new().create(path, layout)
}

/// Creates files that say how their image lies in space. Formats with no place for that omit it.
///
/// ```
/// use pinflow_formats::CreateOptions;
///
/// # let folder = tempfile::tempdir()?;
/// # std::env::set_current_dir(&folder)?;
/// let layout = pinflow::Layout::new(pinflow::DType::U8, &[2, 3])?;
/// let output = CreateOptions::new().spacing(&[0.5, 2.0]).create("image.mha", &layout)?;
/// pinflow::write_from(&output, 0, &[7u8; 6])?;
/// output.commit()?;
/// assert_eq!(pinflow_formats::open("image.mha")?.spacing(), Some(&[0.5, 2.0][..]));
/// # Ok::<(), pinflow::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CreateOptions {
    like: Option<(Layout, Geometry)>,
    spacing: Option<Vec<f64>>,
    origin: Option<Vec<f64>>,
    headerless: bool,
}

impl CreateOptions {
    /// Options for a plain array.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the spacing, origin, orientation and colour axis of `input`.
    ///
    /// They apply if the output is any number of the input's records, or one alone.
    pub fn like(self, input: &Dataset) -> Self {
        Self { like: Some((input.layout(), input.geometry.clone())), ..self }
    }

    /// Sets the distance between neighbours along x (the last axis of the shape), y, z and so on.
    pub fn spacing(self, spacing: &[f64]) -> Self {
        Self { spacing: Some(spacing.into()), ..self }
    }

    /// Sets the position of the first element, in the order of [`CreateOptions::spacing`].
    pub fn origin(self, origin: &[f64]) -> Self {
        Self { origin: Some(origin.into()), ..self }
    }

    /// Writes the bare elements, whatever the extension: for a format that the caller encodes.
    pub fn headerless(self) -> Self {
        Self { headerless: true, ..self }
    }

    /// Like [`create`]. An earlier file of that name is not touched before [`Output::commit`].
    pub fn create(&self, path: impl AsRef<Path>, layout: &Layout) -> Result<Output> {
        let (path, geometry) = (path.as_ref(), self.geometry(layout));
        let refuse = |why: String| {
            Error::new(ErrorKind::Unsupported, format!("cannot write {}: {why}", path.display()))
        };
        let after = |header: &[u8], path: &Path, format| {
            let data = Staged::create(path, header.len() + layout.bytes())?;
            data.write(0, header).map(|()| Output::new(format, layout, data, header.len()))
        };
        match &*extension(path) {
            _ if self.headerless => after(&[], path, Format::Raw),
            "raw" | "bin" => after(&[], path, Format::Raw),
            "npy" => after(&npy::header::write(layout).map_err(refuse)?, path, Format::Npy),
            "mha" => {
                let text = metaimage::write::header(layout, &geometry, None).map_err(refuse)?;
                after(text.as_bytes(), path, Format::MetaImage)
            }
            "mhd" => {
                let data = path.with_extension("raw");
                let name = data.file_name().and_then(|name| name.to_str());
                let name =
                    name.ok_or_else(|| refuse("its name is not UTF-8: write .mha".into()))?;
                let text =
                    metaimage::write::header(layout, &geometry, Some(name)).map_err(refuse)?;
                let header = Staged::create(path, text.len())?;
                header.write(0, text.as_bytes())?;
                let mut output = after(&[], &data, Format::MetaImage)?;
                output.files.insert(0, path.to_owned());
                Ok(Output { header: Some(header), ..output })
            }
            "tif" | "tiff" => {
                let frame = tiff::write::Frame::new(layout, geometry.channels).map_err(refuse)?;
                let data = Staged::create(path, frame.len())?;
                frame.write(|offset, bytes| data.write(offset, bytes))?;
                Ok(Output::new(Format::Tiff, layout, data, frame.offset))
            }
            // A device such as /dev/null needs no extension, and a folder gets its own message.
            _ if path.exists() && !path.is_file() => after(&[], path, Format::Raw),
            _ => Err(refuse(
                "the extension picks the format, and must be .npy, .tif, .tiff, .mha, .mhd, .raw \
                 or .bin"
                    .into(),
            )),
        }
    }

    fn geometry(&self, layout: &Layout) -> Geometry {
        let applies = |(input, _): &&(Layout, Geometry)| {
            [layout.shape(), layout.record().shape()].contains(&input.record().shape())
        };
        let kept = self.like.as_ref().filter(applies);
        let kept = kept.map(|(_, kept)| kept.fitted(layout.shape().len())).unwrap_or_default();
        Geometry {
            spacing: self.spacing.clone().or(kept.spacing),
            origin: self.origin.clone().or(kept.origin),
            ..kept
        }
    }
}

/// Why `format` will not do for `dtype`, and what will.
pub(crate) fn cannot_hold(format: &str, dtype: DType) -> String {
    let remedy = match dtype {
        DType::C64 | DType::C128 => "write .npy",
        _ if dtype.is_convertible() => "convert them (--dtype f32), or write their bytes to .raw",
        _ => "write their bytes to .raw",
    };
    format!("{format} cannot hold {dtype} elements: {remedy}")
}

/// A file that is being written. It is a [`Sink`]: any range can be written, from many threads.
///
/// [`Output::commit`] gives the file its name. If it is dropped instead, nothing is left behind.
#[must_use = "the file appears only when `commit` is called"]
pub struct Output {
    format: Format,
    layout: Layout,
    files: Vec<PathBuf>,
    data: Staged,
    /// Of the first element in `data`.
    offset: usize,
    /// A header that is a file of its own.
    header: Option<Staged>,
    written: Mutex<Coverage>,
}

impl Output {
    fn new(format: Format, layout: &Layout, data: Staged, offset: usize) -> Self {
        let (layout, files) = (layout.clone(), vec![data.path().to_owned()]);
        Self { format, layout, files, data, offset, header: None, written: Mutex::default() }
    }

    /// The format that is written.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The files that `commit` makes or replaces: one, or a `.mhd` header and its `.raw` data.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Puts the file in place, in one step. Fails unless every element has been written.
    pub fn commit(self) -> Result<()> {
        let (written, path) = (lock(&self.written).len(), self.files[0].display());
        if written < self.layout.len() {
            return Err(Error::invalid(format!(
                "{path} is not complete: {written} of its {} elements were written",
                self.layout.len()
            )));
        }
        let (data, header) = (self.data.finish()?, self.header.map(Staged::finish).transpose()?);
        data.publish()?;
        header.map_or(Ok(()), staged::Finished::publish)
    }
}

impl Sink for Output {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        let start = self.offset + byte_offset(&self.layout, &range)?;
        let encoding = Encoding::new(self.layout.dtype(), ByteOrder::Little);
        from.write(encoding, range.len(), |offset, bytes| self.data.write(start + offset, bytes))?;
        lock(&self.written).add(range);
        Ok(())
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Output({} as {} in {})", self.layout, self.format, self.files[0].display())
    }
}
