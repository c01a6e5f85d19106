//! The frame of an uncompressed TIFF stack: a header and one directory, all the samples in one
//! run, then the other pages' directories.
//!
//! The description holds the whole shape as tifffile writes it, so that any number of axes
//! survives, and the spacing along each. Other readers see a plain stack, and the spacing of its
//! pixels.

use pinflow::{DType, Layout, Result};
use serde_json::json;

use super::coding::SAMPLE_FORMATS;
use super::directory::{MAX_PAGES, RATIONAL, tag};
use super::spacing::EVERY_AXIS_KEY;
use crate::geometry::Geometry;
use crate::message::{Grouped, cannot_hold};

const ASCII: u16 = 2;
const SHORT: u16 = 3;
const LONG: u16 = 4;
const LONG8: u16 = 16;
/// The samples start at a multiple of this, as suits the page cache.
const ALIGNMENT: usize = 4096;

pub(crate) struct Frame {
    width: usize,
    height: usize,
    samples: usize,
    pages: usize,
    element: usize,
    sample_format: usize,
    description: Vec<u8>,
    /// The resolution tags, if the spacing is known.
    resolution: Vec<Entry>,
    /// The size of an offset: 4 bytes, or 8 in BigTIFF.
    word: usize,
    /// Where the samples start.
    pub offset: usize,
}

/// A tag, its type, and its values as bytes.
type Entry = (u16, u16, Vec<u8>);

impl Frame {
    /// An error says why TIFF will not do.
    pub fn new(layout: &Layout, geometry: &Geometry) -> Result<Self, String> {
        let dtype = if layout.dtype() == DType::Bool { DType::U8 } else { layout.dtype() };
        let found = SAMPLE_FORMATS.iter().find(|(_, dtypes)| dtypes.contains(&dtype));
        let &(sample_format, _) = found.ok_or_else(|| cannot_hold("TIFF", dtype))?;
        let (height, width, samples) = match *layout.shape() {
            [.., height, width, samples @ ..=0xffff] if geometry.channels => {
                (height, width, samples)
            }
            [.., height, width] => (height, width, 1),
            _ => (1, layout.len(), 1),
        };
        if layout.is_empty() || u32::try_from(height.max(width)).is_err() {
            return Err(format!("TIFF cannot hold an array of {layout}: write .npy"));
        }
        let pages = layout.len() / (height * width * samples);
        if pages > MAX_PAGES {
            let [pages, limit] = [pages, MAX_PAGES].map(Grouped);
            return Err(format!("{layout} is {pages} pages, and the limit is {limit}: write .npy"));
        }
        let mut description = format!("{{\"shape\": {:?}", layout.shape());
        if let Some(spacing) = &geometry.spacing {
            let unit = if geometry.in_angstroms { "angstrom" } else { "mm" };
            description +=
                &format!(", \"unit\": \"{unit}\", \"{EVERY_AXIS_KEY}\": {}", json!(spacing));
        }
        let mut frame = Self {
            width,
            height,
            samples,
            pages,
            element: dtype.size(),
            sample_format,
            description: (description + "}\0").into_bytes(),
            resolution: resolution(geometry).unwrap_or_default(),
            word: 4,
            offset: 0,
        };
        frame.place_samples();
        if u32::try_from(frame.len()).is_err() {
            frame.word = 8;
            frame.place_samples();
        }
        Ok(frame)
    }

    fn place_samples(&mut self) {
        self.offset = (2 * self.word + self.directory_len(true)).next_multiple_of(ALIGNMENT);
    }

    /// The size of the whole file.
    pub fn len(&self) -> usize {
        let others = (self.pages - 1).saturating_mul(self.directory_len(false));
        self.tail().saturating_add(others)
    }

    /// Gives `put` everything but the samples, as offsets and bytes.
    pub fn write(&self, mut put: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        const PAGES_AT_A_TIME: usize = 1024;
        let step = self.directory_len(false);
        let at = |page: usize| match page {
            0 => 2 * self.word,
            _ if page == self.pages => 0,
            _ => self.tail() + (page - 1) * step,
        };
        let signature: &[u8] = if self.word == 4 { b"II*\0" } else { b"II+\0\x08\0\0\0" };
        let mut bytes = [signature, &self.word(at(0))].concat();
        self.append(&self.entries(true), 0, at(0), at(1), &mut bytes);
        put(0, &bytes)?;
        let entries = self.entries(false);
        for start in (1..self.pages).step_by(PAGES_AT_A_TIME) {
            bytes.clear();
            for page in start..self.pages.min(start + PAGES_AT_A_TIME) {
                self.append(&entries, page, at(page), at(page + 1), &mut bytes);
            }
            put(at(start), &bytes)?;
        }
        Ok(())
    }

    fn page_bytes(&self) -> usize {
        self.height * self.width * self.samples * self.element
    }

    /// Where the second directory starts.
    fn tail(&self) -> usize {
        (self.offset + self.pages * self.page_bytes()).next_multiple_of(2)
    }

    /// They are the same for all pages but the first. [`Frame::append`] sets the strip's offset.
    fn entries(&self, is_first: bool) -> Vec<Entry> {
        let shorts =
            |tag, value: usize, count| (tag, SHORT, (value as u16).to_le_bytes().repeat(count));
        let long = |tag, value: usize| (tag, LONG, (value as u32).to_le_bytes().to_vec());
        let word = |tag, value| (tag, if self.word == 4 { LONG } else { LONG8 }, self.word(value));
        let (photometric, colours) = if matches!(self.samples, 3 | 4) { (2, 3) } else { (1, 1) };
        let mut entries = vec![
            long(tag::WIDTH, self.width),
            long(tag::HEIGHT, self.height),
            shorts(tag::BITS_PER_SAMPLE, self.element * 8, self.samples),
            shorts(tag::COMPRESSION, 1, 1),
            shorts(tag::PHOTOMETRIC, photometric, 1),
            (tag::DESCRIPTION, ASCII, if is_first { self.description.clone() } else { vec![] }),
            word(tag::STRIP_OFFSETS, 0),
            shorts(tag::SAMPLES_PER_PIXEL, self.samples, 1),
            long(tag::ROWS_PER_STRIP, self.height),
            word(tag::STRIP_BYTE_COUNTS, self.page_bytes()),
            shorts(tag::PLANAR_CONFIGURATION, 1, 1),
            shorts(tag::EXTRA_SAMPLES, 0, self.samples - colours),
            shorts(tag::SAMPLE_FORMAT, self.sample_format, self.samples),
        ];
        entries.extend_from_slice(&self.resolution);
        entries.sort_by_key(|&(tag, ..)| tag);
        entries.retain(|(_, _, values)| !values.is_empty());
        entries
    }

    /// Appends the directory of `page` and the values that do not fit in it, for writing at `at`.
    fn append(&self, entries: &[Entry], page: usize, at: usize, next: usize, out: &mut Vec<u8>) {
        let count_len = if self.word == 4 { 2 } else { 8 };
        let word = |out: &mut Vec<u8>, value: usize| out.extend(&value.to_le_bytes()[..self.word]);
        let mut overflow = at + count_len + entries.len() * (4 + 2 * self.word) + self.word;
        out.extend(&entries.len().to_le_bytes()[..count_len]);
        for (tag, kind, values) in entries {
            let size = match *kind {
                ASCII => 1,
                SHORT => 2,
                _ => values.len(),
            };
            out.extend([tag.to_le_bytes(), kind.to_le_bytes()].as_flattened());
            word(out, values.len() / size);
            if *tag == tag::STRIP_OFFSETS {
                word(out, self.offset + page * self.page_bytes());
            } else if values.len() <= self.word {
                out.extend(values.iter().chain(&[0; 8]).take(self.word));
            } else {
                word(out, overflow);
                overflow += values.len().next_multiple_of(2);
            }
        }
        word(out, next);
        for (.., values) in entries.iter().filter(|(.., values)| values.len() > self.word) {
            out.extend(values.iter().chain(&[0]).take(values.len().next_multiple_of(2)));
        }
    }

    fn directory_len(&self, is_first: bool) -> usize {
        let mut bytes = Vec::new();
        self.append(&self.entries(is_first), 0, 0, 0, &mut bytes);
        bytes.len()
    }

    fn word(&self, value: usize) -> Vec<u8> {
        value.to_le_bytes()[..self.word].to_vec()
    }
}

/// The tags for pixels a centimetre. Ångströms stay as they are, with the tag for no unit.
fn resolution(geometry: &Geometry) -> Option<Vec<Entry>> {
    let (length, unit) = if geometry.in_angstroms { (1.0, 1u16) } else { (10.0, 3) };
    let spacing = geometry.spacing.as_ref()?;
    let entry = |tag, step: &f64| {
        Some((tag, RATIONAL, fraction(length / step)?.map(u32::to_le_bytes).concat()))
    };
    Some(vec![
        entry(tag::X_RESOLUTION, spacing.first()?)?,
        entry(tag::Y_RESOLUTION, spacing.get(1)?)?,
        (tag::RESOLUTION_UNIT, SHORT, unit.to_le_bytes().into()),
    ])
}

/// The last convergent of `value`'s continued fraction whose parts fit 32 bits, if it is above zero.
fn fraction(mut value: f64) -> Option<[u32; 2]> {
    let mut before = [0.0, 1.0];
    let mut best = [1.0, 0.0];
    loop {
        let next = [0, 1].map(|part| value.floor() * best[part] + before[part]);
        if !next.iter().all(|part| (0.0..=f64::from(u32::MAX)).contains(part)) {
            return (!best.contains(&0.0)).then(|| best.map(|part| part as u32));
        }
        before = std::mem::replace(&mut best, next);
        value = value.fract().recip();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::write_all_at;

    #[test]
    fn a_stack_becomes_bigtiff_once_its_last_directory_passes_4_gib() {
        for (pages, version) in [(4095, 42), (4096, 43), (5000, 43)] {
            let layout = Layout::new(DType::U8, &[pages, 1024, 1024]).unwrap();
            let frame = Frame::new(&layout, &Geometry::default()).unwrap();
            let sparse = tempfile::NamedTempFile::new().unwrap();
            let put = |offset, bytes: &[u8]| Ok(write_all_at(sparse.as_file(), offset, bytes)?);
            frame.write(put).unwrap();
            put(frame.offset + layout.bytes() - 1, &[7]).unwrap();

            let mut start = [0; 3];
            let mut last = [0u8];
            crate::platform::read_exact_at(sparse.as_file(), 0, &mut start).unwrap();
            let stack = crate::open(sparse.path()).unwrap();
            pinflow::read_into(&stack, layout.len() - 1, &mut last).unwrap();
            assert_eq!((start[2], last, stack.stored_bytes()), (version, [7], frame.len()));
        }
    }
}
