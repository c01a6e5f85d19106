//! An array in one or more files, whatever their format.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::{ByteOrder, Fill, Hints, Layout, Result, Source};

use crate::file::Input;
use crate::format::Format;
use crate::geometry::Geometry;
use crate::message::Grouped;
use crate::payload::{Payload, Plain, Stored};
use crate::platform::{self, FileId};

/// An array in one or more files. It is a [`Source`]: any range can be read, from many threads.
///
/// Only headers have been read when it is made. It holds a few descriptors, however many files it
/// has. A clone shares them. Once a file has been written to, reading from it is an error.
#[derive(Clone)]
pub struct Dataset {
    pub(crate) format: Format,
    pub(crate) layout: Layout,
    pub(crate) source: Arc<dyn Source>,
    pub(crate) hints: Hints,
    pub(crate) kind: Kind,
    pub(crate) files: Files,
    pub(crate) stored_bytes: usize,
    pub(crate) geometry: Geometry,
    pub(crate) notices: Vec<String>,
    /// The whole that the file describes, if it holds only the start of that.
    pub(crate) described: Option<Layout>,
}

/// Files by the names that were given, and by their identities.
#[derive(Clone, Debug, Default)]
pub(crate) struct Files {
    pub paths: Vec<PathBuf>,
    pub ids: Vec<FileId>,
}

impl Files {
    pub fn of(input: &Input) -> Self {
        Self { paths: vec![input.path().to_owned()], ids: vec![input.file_id().to_owned()] }
    }

    pub fn push(&mut self, input: &Input) {
        self.append(Self::of(input));
    }

    pub fn append(&mut self, mut other: Self) {
        self.paths.append(&mut other.paths);
        self.ids.append(&mut other.ids);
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
    /// The files' format. Of inputs in several formats, the first one's.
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

    /// Every file that is read: headers, indexes and the data files that they name.
    pub fn files(&self) -> &[PathBuf] {
        &self.files.paths
    }

    /// Whether the file at `path` is one of [`Dataset::files`], under any name or link.
    pub fn reads(&self, path: impl AsRef<Path>) -> bool {
        platform::identify(path.as_ref()).is_some_and(|id| self.files.ids.contains(&id))
    }

    /// The size of those files together. Of a tensor, only its own bytes count.
    pub fn stored_bytes(&self) -> usize {
        self.stored_bytes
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
            source,
            layout,
            kind: Kind::Array,
            files: Files::of(input),
            stored_bytes: input.len(),
            geometry: Geometry::default(),
            notices: Vec::new(),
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

/// Judges the bytes that follow an array. Padding earns a notice; room for a plane is an error.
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

    fn hints(&self) -> Hints {
        self.hints
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dataset({} as {} in {} file(s))", self.layout, self.format, self.files().len())
    }
}
