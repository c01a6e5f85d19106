//! Reading RabbitCT files of both versions. Views go from the file straight into pinned memory.

use std::ops::Range;
use std::path::Path;

use pinflow::{ByteOrder, DType, Encoding, Error, ErrorKind, Fill, Layout, Result, Source};
use pinflow_formats::{Dataset, OpenOptions};

use super::{Header, MATRIX_BYTES, REFERENCE_EDGES, Reference, Units};
use crate::Matrix;
use crate::geometry::MAX_SIDE;

/// A RabbitCT file. As a [`Source`] it is the views: float32, of shape `[views, rows, columns]`.
#[derive(Debug)]
pub struct Scan {
    bytes: Dataset,
    header: Header,
    layout: Layout,
    matrices: Vec<Matrix>,
    notices: Vec<String>,
}

impl Scan {
    /// Reads the header and the matrices, and checks that all views are there.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = open_bytes(path)?;
        let len = bytes.layout().len();
        let named = |error: Error| error.context(path.display());
        let header = find_header(&bytes).map_err(named)?;
        let matrix = |view| {
            let mut values = [[0_u8; 8]; 12];
            pinflow::read_into(&bytes, header.record_at(view), values.as_flattened_mut())?;
            let matrix = Matrix::from_column_major(values.map(f64::from_le_bytes));
            matrix.check_finite(view).map(|()| matrix).map_err(named)
        };
        let matrices = (0..header.shape[0]).map(matrix).collect::<Result<_>>()?;
        let surplus = ends(header).filter(|&end| end <= len).map(|end| len - end).min();
        let notices = surplus.filter(|&surplus| surplus > 0).map(|surplus| {
            let path = path.display();
            format!("the last {surplus} bytes of {path} are no whole reference volume: not read")
        });
        let layout = Layout::new(DType::F32, &header.shape)?;
        Ok(Self { bytes, header, layout, matrices, notices: notices.into_iter().collect() })
    }

    /// The version of the file format: 1 or 2.
    pub fn version(&self) -> u32 {
        self.header.version
    }

    /// The number of views, rows and columns.
    pub fn shape(&self) -> [usize; 3] {
        self.header.shape
    }

    /// The matrix of each view.
    pub fn matrices(&self) -> &[Matrix] {
        &self.matrices
    }

    /// Sentences to show to the user about what the file holds that is not read.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// The reference volume with `edge` voxels on each axis, if the file has one.
    pub fn reference(&self, edge: usize) -> Option<Reference> {
        let index = REFERENCE_EDGES.iter().position(|&known| known == edge)?;
        let start = self.header.reference_at(index);
        let units = self.header.units;
        (self.header.reference_at(index + 1) <= self.bytes.layout().len())
            .then(|| Reference::new(self.bytes.clone(), start, edge.pow(3), units))
    }

    /// A reference volume of this scan that is a file of its own: bare uint16, `edge` on each axis.
    pub fn reference_in(&self, path: impl AsRef<Path>, edge: usize) -> Result<Reference> {
        let bytes = open_bytes(path.as_ref())?;
        let layout = Layout::new(DType::U16, &[edge; 3])?;
        if bytes.layout().len() != layout.bytes() {
            return Err(Error::invalid(format!(
                "{} has {} bytes, but a reference volume of {layout} has {}",
                path.as_ref().display(),
                bytes.layout().len(),
                layout.bytes()
            )));
        }
        Ok(Reference::new(bytes, 0, layout.len(), self.header.units))
    }
}

impl Source for Scan {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn fill_range(&self, mut range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        if range.end > self.layout.len() {
            let message = format!("elements {range:?} do not lie within {}", self.layout);
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        let view_len = self.header.view_len();
        let encoding = Encoding::new(DType::F32, ByteOrder::Little);
        while !range.is_empty() {
            let view = range.start / view_len;
            let pixel = range.start % view_len;
            let count = range.len().min(view_len - pixel);
            let start = self.header.record_at(view) + MATRIX_BYTES + pixel * size_of::<f32>();
            out.read(encoding, count, |at, to| pinflow::read_into(&self.bytes, start + at, to))?;
            range.start += count;
        }
        Ok(())
    }
}

fn open_bytes(path: &Path) -> Result<Dataset> {
    let file = std::fs::metadata(path)
        .map_err(|error| Error::from(error).context(format!("cannot read {}", path.display())))?;
    if !file.is_file() || file.len() == 0 {
        let problem = if file.is_file() { "empty" } else { "not a regular file" };
        return Err(Error::invalid(format!("{} is {problem}", path.display())));
    }
    OpenOptions::new().raw(Layout::new(DType::U8, &[file.len() as usize])?, 0).open(path)
}

/// The lengths that a whole file can have.
fn ends(header: Header) -> impl Iterator<Item = usize> {
    (0..=REFERENCE_EDGES.len()).map(move |references| header.reference_at(references))
}

/// Version 2 begins with its number and version 1 with the width, so the file's length decides.
fn find_header(bytes: &Dataset) -> Result<Header> {
    let (len, mut words) = (bytes.layout().len(), [[0_u8; 4]; 6]);
    if len < size_of_val(&words) {
        return Err(Error::invalid(format!("its {len} bytes are too few for a RabbitCT header")));
    }
    pinflow::read_into(bytes, 0, words.as_flattened_mut())?;
    let words = words.map(u32::from_le_bytes);
    let parse = |version: u32| {
        let fields = &words[version as usize - 1..];
        let shape = [2, 1, 0].map(|field| fields[field] as usize);
        let units = Units { scale: f32::from_bits(fields[3]), offset: f32::from_bits(fields[4]) };
        let plausible =
            !shape.contains(&0) && shape[1].max(shape[2]) <= MAX_SIDE && shape[0] < 1 << 24;
        // Read as version 1, version 2 has its view count for a scale, and that is subnormal.
        let fits = if version == 2 { words[0] == 2 } else { !units.scale.is_subnormal() };
        (plausible && fits).then_some(Header { version, shape, units })
    };
    let readings = [2, 1].into_iter().filter_map(parse);
    let exact = readings.clone().find(|&header| ends(header).any(|end| end == len));
    let Some(header) = exact.or(readings.clone().next()) else {
        return Err(Error::invalid("it does not begin like a RabbitCT file of version 1 or 2"));
    };
    let [views, height, width] = header.shape;
    let end = header.reference_at(0);
    let promise = format!("{views} views of {width} x {height}");
    let record = header.record_at(1) - header.record_at(0);
    let problem = if exact.is_some() || (len > end && !(len - end).is_multiple_of(record)) {
        return Ok(header);
    } else if len == header.bytes() + views * MATRIX_BYTES {
        format!("it holds only the matrices of {promise}. Give the file with the projections")
    } else if len < end {
        format!(
            "it is truncated: it ends at byte {len}, but its header promises {promise} ({end} \
             bytes). Was the copy cut short?"
        )
    } else {
        format!("its header promises {promise}, but it holds {}", views + (len - end) / record)
    };
    Err(Error::invalid(problem))
}
