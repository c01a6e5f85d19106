//! An array in one or more files, whatever their format.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use pinflow::{ByteOrder, Encoding, Fill, Hints, Layout, Result, Source};

use crate::Format;
use crate::file::{Grouped, Input};
use crate::payload::{Payload, Plain, Stored};

/// An array in one or more files. It is a [`Source`]: any range can be read, from many threads.
///
/// Only headers have been read when it is made. It holds a few descriptors, however many files it
/// has. A clone shares them.
#[derive(Clone)]
pub struct Dataset {
    pub(crate) format: Format,
    pub(crate) layout: Layout,
    pub(crate) source: Arc<dyn Source>,
    pub(crate) hints: Hints,
    pub(crate) kind: Kind,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) stored_bytes: usize,
    pub(crate) geometry: Geometry,
    pub(crate) notices: Vec<String>,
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

/// How an image lies in space. Axes are listed from the fastest: x, y, z.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Geometry {
    pub spacing: Option<Vec<f64>>,
    pub origin: Option<Vec<f64>>,
    /// Each axis's unit vector, one after another.
    pub direction: Option<Vec<f64>>,
    /// Whether the array's last axis is not in space, but a pixel's colours or components.
    pub channels: bool,
}

impl Geometry {
    /// The same for an array of `axes` axes, which has gained or lost some at the slow end.
    pub fn fitted(&self, axes: usize) -> Self {
        let channels = self.channels && axes > 1;
        let axes = (axes - usize::from(channels)).max(1);
        let resized = |values: &Vec<f64>, default| {
            (0..axes).map(|axis| values.get(axis).copied().unwrap_or(default)).collect()
        };
        // A part of a rotation is no rotation, so a matrix only grows.
        let direction = self.direction.as_ref().filter(|old| old.len() <= axes * axes).map(|old| {
            let old_axes = old.len().isqrt();
            let cell = |i: usize| match (i / axes, i % axes) {
                (row, column) if row.max(column) < old_axes => old[row * old_axes + column],
                (row, column) => f64::from(row == column),
            };
            (0..axes * axes).map(cell).collect()
        });
        Self {
            spacing: self.spacing.as_ref().map(|spacing| resized(spacing, 1.0)),
            origin: self.origin.as_ref().map(|origin| resized(origin, 0.0)),
            direction,
            channels,
        }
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
        &self.files
    }

    /// The size of those files together. Of a tensor, only its own bytes count.
    pub fn stored_bytes(&self) -> usize {
        self.stored_bytes
    }

    /// The distance between neighbours along x, y, z and so on, if the file gives it.
    ///
    /// x is the last axis of the shape, not counting one for colours.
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
        let encoding = Encoding::new(layout.dtype(), order);
        let source = Arc::new(Stored { layout: layout.clone(), encoding, payload });
        Self {
            format,
            hints: source.hints(),
            source,
            layout,
            kind: Kind::Array,
            files: vec![input.path().to_owned()],
            stored_bytes: input.len(),
            geometry: Geometry::default(),
            notices: Vec::new(),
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
        let (layout, encoding) = (self.layout(), Encoding::new(self.layout.dtype(), order));
        Self { source: Arc::new(Stored { layout, encoding, payload }), ..self }
    }

    pub(crate) fn add_file(&mut self, input: &Input) {
        self.files.push(input.path().to_owned());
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
        write!(f, "Dataset({} as {} in {} file(s))", self.layout, self.format, self.files.len())
    }
}
