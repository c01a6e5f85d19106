//! An array in one or more files, whatever their format.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::{ByteOrder, Coded, Fill, Gather, Hints, Layout, Result, Source};

use crate::file::Input;
use crate::format::Format;
use crate::geometry::Geometry;
use crate::message::Grouped;
use crate::payload::{Payload, Plain, Stored};
use crate::platform::{self, FileId};
use crate::select::{Axis, Index, Map, Revision, Selected, Whole};

/// A read that visits more files than this by turns has to open each of them again and again.
const MANY_FILES: usize = 32;

/// An array in one or more files. It is a [`Source`]: any range can be read, from many threads.
///
/// Only headers have been read when it is made. It holds a few descriptors, however many files it
/// has. A clone shares them. Once a file has been written to, reading from it is an error. Only the
/// chunks of a Zarr array may be rewritten, and a read then gives their new values.
#[derive(Clone)]
pub struct Dataset {
    pub(crate) format: Format,
    pub(crate) layout: Layout,
    pub(crate) source: Arc<dyn Source>,
    pub(crate) hints: Hints,
    pub(crate) chunk_shape: Option<Vec<usize>>,
    /// The source again, if it is a selection. A selection from that is taken from the same whole.
    pub(crate) selected: Option<Arc<Selected>>,
    /// Present if any of it is a Zarr array.
    pub(crate) revision: Option<Revision>,
    pub(crate) kind: Kind,
    pub(crate) files: Files,
    pub(crate) stored_bytes: usize,
    pub(crate) geometry: Geometry,
    pub(crate) notices: Vec<String>,
    pub(crate) details: Vec<(&'static str, String)>,
    pub(crate) image_key: Option<Arc<[u8]>>,
    /// The layout that the file declares, if the file holds only the start of that array.
    pub(crate) described: Option<Layout>,
}

/// One of the named arrays of a file, or a sentence that says why it is not read.
pub(crate) type Member = std::result::Result<Dataset, String>;

/// The files of a data set. `paths` has the name that was given for each of the `inputs`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Files {
    pub paths: Vec<PathBuf>,
    pub inputs: Vec<Input>,
    /// The absolute paths of the Zarr arrays' folders, which hold their chunks.
    pub folders: Vec<PathBuf>,
}

impl Files {
    pub fn of(input: &Input) -> Self {
        let paths = vec![input.path().to_owned()];
        Self { paths, inputs: vec![input.clone()], folders: Vec::new() }
    }

    pub fn ids(&self) -> impl Iterator<Item = FileId> {
        self.inputs.iter().map(|input| input.file_id().to_owned())
    }

    pub fn push(&mut self, input: &Input) {
        self.append(Self::of(input));
    }

    pub fn append(&mut self, mut other: Self) {
        self.paths.append(&mut other.paths);
        self.inputs.append(&mut other.inputs);
        self.folders.append(&mut other.folders);
    }
}

/// What the first axis means when data sets are joined.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// One 2-D image, perhaps with colours: it is one record.
    Image,
    /// Images or volumes, which are the records.
    Stack,
    /// The format does not say.
    Array,
}

impl Kind {
    pub fn of_image_axes(axes: usize) -> Self {
        if axes == 2 { Self::Image } else { Self::Stack }
    }
}

impl Dataset {
    /// The files' format. For inputs in several formats, the first input's.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The shape and the element type.
    pub fn layout(&self) -> Layout {
        self.layout.clone()
    }

    /// Whether the format says that it is one 2-D image, grey or colour, whose first axis is not
    /// that of a stack.
    pub fn is_single_image(&self) -> bool {
        self.kind == Kind::Image
    }

    /// Every file that is read: headers, indexes and the data files that they name. Of a Zarr
    /// array it is the metadata, and not each chunk.
    pub fn files(&self) -> &[PathBuf] {
        &self.files.paths
    }

    /// Whether the file at `path` is one of [`Dataset::files`], under any name or link.
    pub fn reads(&self, path: impl AsRef<Path>) -> bool {
        platform::identify(path.as_ref()).is_some_and(|id| self.files.ids().any(|own| own == id))
    }

    /// The total size of [`Dataset::files`]. For a tensor, only its own bytes count.
    ///
    /// A Zarr array's chunks are counted now, which takes a look at each of their files.
    pub fn stored_bytes(&self) -> usize {
        let mut total = self.stored_bytes;
        let mut count = |entry: std::fs::DirEntry| {
            total += entry
                .path()
                .metadata()
                .ok()
                .filter(|file| file.is_file())
                .map_or(0, |file| file.len() as usize);
        };
        // What cannot be listed is not counted, and reading it gives the error.
        self.files.folders.iter().for_each(|folder| _ = platform::walk(folder, &mut count));
        total
    }

    /// The distance between neighbours along x, y, z and so on, if the file gives it.
    ///
    /// x is the last axis of the shape, not counting one for colours. A TIFF's spacing is converted
    /// to millimetres. Other formats' stays in the file's own unit.
    pub fn spacing(&self) -> Option<&[f64]> {
        self.geometry.spacing.as_deref()
    }

    /// The position of the first element, in the order of [`Dataset::spacing`].
    pub fn origin(&self) -> Option<&[f64]> {
        self.geometry.origin.as_deref()
    }

    /// Sentences to show to the user: what the files hold that is not read, or is read as a guess.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// How it is stored, as names and values to show to the user: `chunks`, `codecs`, and a
    /// `scale_factor` that the file gives. Such a factor is not applied.
    pub fn details(&self) -> &[(&'static str, String)] {
        &self.details
    }

    /// What each record of an NXtomo stack is: 0 a projection, 1 a flat, 2 a dark, 3 invalid.
    pub fn image_key(&self) -> Option<&[u8]> {
        self.image_key.as_deref()
    }

    /// NumPy's `array[indices]`. Nothing is read until the result is, and then only what it needs.
    ///
    /// The spacing, origin and orientation follow.
    ///
    /// ```
    /// use pinflow_formats::Index;
    ///
    /// # let folder = tempfile::tempdir()?;
    /// # std::env::set_current_dir(&folder)?;
    /// # let layout = pinflow::Layout::new(pinflow::DType::U8, &[100, 6, 8])?;
    /// # let output = pinflow_formats::create("scan.npy", &layout)?;
    /// # pinflow::write_from(&output, 0, &[0u8; 4800]).and_then(|()| output.commit())?;
    /// let scan = pinflow_formats::open("scan.npy")?; // 100 x 6 x 8
    /// let sinograms = scan.select(&Index::parse_list("10:90,::2")?)?.transpose(&[1, 0, 2])?;
    /// assert_eq!(sinograms.layout().shape(), [3, 80, 8]);
    /// # Ok::<(), pinflow::Error>(())
    /// ```
    pub fn select(&self, indices: &[Index]) -> Result<Self> {
        self.mapped(&Map::select(&self.layout, indices)?)
    }

    /// NumPy's `array.transpose(*axes)`, as lazily as [`Dataset::select`]. No axes reverse the order.
    pub fn transpose(&self, axes: &[isize]) -> Result<Self> {
        self.mapped(&Map::transpose(&self.layout, axes)?)
    }

    /// The records `indices`, in that order, as lazily as [`Dataset::select`].
    pub fn take(&self, indices: &[usize]) -> Result<Self> {
        let source = Gather::new(self.clone(), indices.to_vec())?;
        if let [first, .., last] = *indices
            && indices.is_sorted_by(|before, after| before + 1 == *after)
        {
            let [start, stop] = [first, last + 1].map(|bound| Some(bound as isize));
            return self.select(&[Index::Slice { start, stop, step: 1 }]);
        }
        Ok(Self {
            layout: source.layout(),
            hints: source.hints(),
            source: Arc::new(source),
            selected: None,
            revision: self.revision.clone().map(|revision| revision.taken(indices.to_vec())),
            image_key: self.image_key().map(|key| indices.iter().map(|&at| key[at]).collect()),
            ..self.clone()
        })
    }

    fn mapped(&self, map: &Map) -> Result<Self> {
        let shape = self.layout.shape();
        let selected = Arc::new(match &self.selected {
            Some(earlier) => Selected::new(earlier.whole.clone(), earlier.map.then(map))?,
            None => Selected::new(self.as_whole(), Map::whole(shape).then(map))?,
        });
        let layout = selected.layout();
        let geometry = self.geometry.mapped(map);
        let keeps_records = map.axes.first() == Some(&Axis::Of(0));
        let image_key = self.image_key().filter(|_| keeps_records).map(|key| {
            let records = map.picks[0];
            (0..records.len).map(|index| key[records.at(index)]).collect()
        });
        let kind = match self.kind {
            Kind::Array => Kind::Array,
            same if layout.shape().len() == shape.len() => same,
            _ => Kind::of_image_axes(layout.shape().len() - usize::from(geometry.channels)),
        };
        Ok(Self {
            layout,
            source: selected.clone(),
            hints: selected.hints(),
            chunk_shape: selected.chunk_shape(),
            selected: Some(selected),
            revision: self.revision.clone().map(|revision| revision.selected(map.clone())),
            kind,
            geometry,
            image_key,
            ..self.clone()
        })
    }

    fn as_whole(&self) -> Whole {
        let per_file = self.layout.len() / self.files().len().max(1);
        let of_a_file = if self.files().len() > MANY_FILES { per_file } else { 1 };
        let together = self.hints.granule().max(of_a_file.min(self.layout.record().len()));
        let unit = self.chunk_shape.clone().or_else(|| {
            let stride = |bytes: isize| bytes as usize / self.layout.dtype().size();
            let axes = self.layout.strides().into_iter().zip(self.layout.shape());
            let extents = axes.map(|(bytes, &len)| (together / stride(bytes)).min(len).max(1));
            (together > 1).then(|| extents.collect())
        });
        let is_chunked = self.chunk_shape.is_some();
        Whole {
            source: self.source.clone(),
            layout: self.layout(),
            hints: self.hints,
            unit,
            is_chunked,
            inputs: self.files.inputs[..].into(),
            revision: self.revision.clone(),
        }
    }

    pub(crate) fn new(
        format: Format,
        input: &Input,
        layout: Layout,
        order: ByteOrder,
        payload: impl Payload + 'static,
    ) -> Self {
        let source = Arc::new(Stored::new(layout.clone(), order, payload));
        Self {
            format,
            hints: source.hints(),
            chunk_shape: source.chunk_shape(),
            source,
            selected: None,
            revision: None,
            layout,
            kind: Kind::Array,
            files: Files::of(input),
            stored_bytes: input.len(),
            geometry: Geometry::default(),
            notices: Vec::new(),
            details: Vec::new(),
            image_key: None,
            described: None,
        }
    }

    /// The array that fills `input` from `offset` on.
    pub(crate) fn plain(
        format: Format,
        input: &Input,
        offset: usize,
        layout: Layout,
        order: ByteOrder,
    ) -> Result<Self> {
        let notice = check_surplus(input, &layout, input.check_payload(offset, &layout)?)?;
        let dataset =
            Self::new(format, input, layout, order, Plain { input: input.clone(), offset });
        Ok(Self { notices: notice.into_iter().collect(), ..dataset })
    }

    pub(crate) fn with_payload(self, order: ByteOrder, payload: impl Payload + 'static) -> Self {
        Self { source: Arc::new(Stored::new(self.layout(), order, payload)), ..self }
    }

    pub(crate) fn add_file(&mut self, input: &Input) {
        self.files.push(input);
        self.stored_bytes += input.len();
    }
}

/// Checks the bytes that follow an array. Padding gives a notice, and room for a plane an error.
pub(crate) fn check_surplus(
    input: &Input,
    layout: &Layout,
    surplus: usize,
) -> Result<Option<String>> {
    const LINE_BREAK: usize = 2;
    let plane = layout.shape().iter().rev().take(2).product::<usize>() * layout.dtype().size();
    let more =
        format!("has {} bytes more than the {layout} that its header promises", Grouped(surplus));
    match surplus {
        0 => Ok(None),
        _ if surplus < plane || surplus <= LINE_BREAK => {
            Ok(Some(input.says(format_args!("{more}; they are not read"))))
        }
        _ => Err(input.invalid(format_args!("{more}. Is the header wrong?"))),
    }
}

impl Source for Dataset {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        self.source.fill_range(range, out)
    }

    fn fill_box(&self, ranges: &[Range<usize>], out: &mut Fill<'_>) -> Result<()> {
        self.source.fill_box(ranges, out)
    }

    fn fill_records(&self, runs: &[Range<usize>], out: &mut Fill<'_>) -> Result<()> {
        self.source.fill_records(runs, out)
    }

    fn chunk_shape(&self) -> Option<Vec<usize>> {
        self.chunk_shape.clone()
    }

    fn coded(&self) -> Option<&dyn Coded> {
        self.source.coded()
    }

    fn hints(&self) -> Hints {
        self.hints
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dataset({} as {} in {} file(s))", self.layout, self.format, self.files().len())
    }
}
