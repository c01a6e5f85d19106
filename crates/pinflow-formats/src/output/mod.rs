//! Writing an array to a file that appears whole or not at all.

mod detached;
mod folder;
mod framed;
mod hdf5;
#[cfg(target_os = "linux")]
mod mapped;
mod merge;
mod series;
mod sink;
mod staged;
mod writeback;
mod zarr;

use std::fmt::Display;
use std::path::Path;

use pinflow::{Error, ErrorKind, Layout, Result};

use self::series::Pattern;
pub use self::sink::Output;
use self::staged::Staged;
use crate::chunked::{Grid, default_chunk};
use crate::compression::Compression;
use crate::dataset::Dataset;
use crate::format::{Format, extension};
use crate::geometry::Geometry;
use crate::named::split_where;
use crate::npy;
use crate::platform::{self, FileId};

/// Starts a file of `layout`, in the format that its extension names: `.npy`, `.h5`, `.zarr`,
/// `.tif`, `.tiff`, `.mha`, `.mhd`, `.safetensors`, or the headerless `.raw` and `.bin`.
///
/// `FILE::NAME` names an array within a file, and `slices/s_%04d.tif` a file for each record.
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
    chunks: Option<Vec<usize>>,
    compression: Option<Compression>,
    headerless: bool,
    no_sync: bool,
    inputs: Vec<FileId>,
}

impl CreateOptions {
    /// Options for a plain array.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the spacing, origin, orientation and colour axis of `input`.
    ///
    /// They apply if the output is any number of the input's records, or one alone. The input's
    /// files count among the [`CreateOptions::inputs`].
    pub fn like(mut self, input: &Dataset) -> Self {
        self.inputs.extend(input.files.ids());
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

    /// Sets the shape of the chunks of HDF5 and Zarr. An extent over the array's is cut to that.
    ///
    /// By default a chunk is one image, or about 1 MiB where images are much smaller or larger.
    pub fn chunks(self, shape: &[usize]) -> Self {
        Self { chunks: Some(shape.into()), ..self }
    }

    /// Sets how the chunks of HDF5 and Zarr are compressed. Zarr's default is zstd.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// Writes the bare elements, whatever the extension: for a format that the caller encodes.
    pub fn headerless(self) -> Self {
        Self { headerless: true, ..self }
    }

    /// Whether [`Output::commit`] waits for the disk, as it does by default.
    ///
    /// Without that, a power cut soon after can lose both the output and the file that it replaced.
    pub fn sync(self, sync: bool) -> Self {
        Self { no_sync: !sync, ..self }
    }

    /// Names files that the job reads. The `.raw` file of a `.mhd` output, the files of a series and
    /// a Zarr array never replace one.
    pub fn inputs(mut self, paths: impl IntoIterator<Item: AsRef<Path>>) -> Self {
        self.inputs.extend(paths.into_iter().filter_map(|path| platform::identify(path.as_ref())));
        self
    }

    /// Like [`create`]. An earlier file of that name is not touched before [`Output::commit`].
    pub fn create(&self, path: impl AsRef<Path>, layout: &Layout) -> Result<Output> {
        let path = path.as_ref();
        let holds_names =
            |file: &Path| Format::from_path(file).is_some() || crate::zarr::is_store(file);
        let (file, name) =
            if self.headerless { (path, None) } else { split_where(path, holds_names) };
        let request = &Request {
            path,
            file,
            name,
            layout,
            geometry: self.geometry(layout),
            chunks: self.chunks.as_deref(),
            compression: self.compression,
            inputs: &self.inputs,
            sync: !self.no_sync,
        };
        let refuse = |why: &str| Err(refusal(path, why));
        match &*extension(file) {
            _ if self.headerless => {
                zarr::check_outside(path).and_then(|()| framed::after(request, Format::Raw, &[]))
            }
            "zarr" => zarr::create(request),
            _ if Format::from_path(file).is_none() && zarr::is_place(file) => zarr::create(request),
            _ if Format::from_path(file) == Some(Format::Hdf5) => hdf5::create(request),
            _ if self.chunks.is_some()
                || self.compression.is_some_and(|c| c != Compression::None) =>
            {
                refuse("only HDF5 and Zarr are written with chunks and a codec")
            }
            "safetensors" => framed::safetensors(request),
            _ if file != path => {
                refuse("only HDF5, Zarr and safetensors are written as FILE::NAME")
            }
            "raw" | "bin" => framed::after(request, Format::Raw, &[]),
            "npy" => match npy::header::write(layout) {
                Ok(header) => framed::after(request, Format::Npy, &header),
                Err(why) => refuse(&why),
            },
            "mha" => framed::mha(request),
            "mhd" => framed::mhd(request),
            "tif" | "tiff" => match Pattern::of(path) {
                Some(pattern) => series::create(request, pattern),
                None => framed::tiff(request),
            },
            // A device such as /dev/null needs no extension, and a folder gets its own message.
            _ if path.exists() && !path.is_file() => framed::after(request, Format::Raw, &[]),
            _ => refuse(
                "the extension picks the format, and must be .npy, .h5, .zarr, .tif, .tiff, .mha, \
                 .mhd, .safetensors, .raw or .bin",
            ),
        }
    }

    /// Makes `bytes` the whole of the file at `path`, whatever its extension, and commits it.
    ///
    /// It refuses the place of Zarr metadata, and any place inside a Zarr array.
    pub fn write(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
        zarr::check_outside(path.as_ref())?;
        Staged::holding(path.as_ref(), bytes, !self.no_sync)?.publish()
    }

    /// Fails if [`CreateOptions::write`] could not make a file at `path`. Call it before a long job.
    pub fn check(&self, path: impl AsRef<Path>) -> Result<()> {
        zarr::check_outside(path.as_ref())?;
        Staged::create(path.as_ref(), 0, false).map(drop)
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
            in_angstroms: kept.in_angstroms && self.spacing.is_none(),
            ..kept
        }
    }
}

/// An output that has been asked for.
struct Request<'a> {
    /// As the user gave it, and its parts before and after `::`.
    path: &'a Path,
    file: &'a Path,
    name: Option<&'a str>,
    layout: &'a Layout,
    geometry: Geometry,
    chunks: Option<&'a [usize]>,
    compression: Option<Compression>,
    inputs: &'a [FileId],
    sync: bool,
}

impl Request<'_> {
    fn grid(&self) -> Result<Grid> {
        let Self { path, layout, .. } = self;
        let mut chunk = self.chunks.map_or_else(|| default_chunk(layout), Vec::from);
        if chunk.len() == layout.shape().len() {
            chunk
                .iter_mut()
                .zip(layout.shape())
                .for_each(|(extent, &len)| *extent = len.max(1).min(*extent));
        }
        Grid::new(layout, &chunk)
            .map_err(|error| error.context(format_args!("cannot write {}", path.display())))
    }
}

fn refusal(path: &Path, why: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("cannot write {}: {why}", path.display()))
}
