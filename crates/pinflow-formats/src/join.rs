//! Several data sets as one: single images are stacked, and the rest joined along the first axis.

use std::ops::Range;
use std::sync::Arc;

use pinflow::{Concat, Error, Fill, Hints, Layout, Result, Source};

use crate::dataset::{Dataset, Files, Kind};
use crate::format::Format;
use crate::geometry::Geometry;
use crate::select::Revision;

/// Thousands of files with the same oddity need not say so thousands of times.
const MAX_NOTICES: usize = 10;

pub(crate) fn join(parts: Vec<Dataset>) -> Result<Dataset> {
    let first = parts.first().ok_or_else(|| Error::invalid("there is no input to open"))?;
    let is_table = |part: &Dataset| part.kind == Kind::Array && part.layout.shape().len() == 2;
    // A 2-D array may be an image or a table. Only tables differ in their numbers of rows.
    let tables = parts.iter().all(is_table) && parts.iter().any(|part| part.layout != first.layout);
    // A TIFF of one time point has no axis for time.
    let first_record = first.layout.record();
    let is_one_step = |part: &Dataset| {
        part.format == Format::Tiff && first.kind == Kind::Stack && part.layout == first_record
    };
    let is_record = |part: &Dataset| {
        part.kind == Kind::Image || (is_table(part) && !tables) || is_one_step(part)
    };
    let record =
        |part: &Dataset| if is_record(part) { part.layout() } else { part.layout.record() };
    let expected = record(first);
    if let Some(other) = parts.iter().find(|part| record(part) != expected) {
        return Err(mismatch(first, other));
    }

    let source = |part: &Dataset| -> Result<Arc<dyn Source>> {
        let source = part.source.clone();
        Ok(if is_record(part) { Arc::new(Concat::stack([source])?) } else { source })
    };
    let source = Concat::new(parts.iter().map(source).collect::<Result<Vec<_>>>()?)?;
    let layout = source.layout();
    let mut notices: Vec<_> = parts.iter().flat_map(|part| part.notices.iter().cloned()).collect();
    if let more @ 1.. = notices.len().saturating_sub(MAX_NOTICES) {
        notices.truncate(MAX_NOTICES);
        notices.push(format!("there are {more} more such notices"));
    }
    if tables {
        notices.push(format!("the inputs differ in their rows, so they are joined as {layout}"));
    } else if parts.len() > 1 && parts.iter().all(is_table) {
        notices.push(format!("the 2-D arrays have one shape, so they are stacked as {layout}"));
    }
    let placed = |part: &Dataset| Geometry { channels: false, ..part.geometry.clone() };
    if let Some(other) = parts.iter().find(|part| placed(part) != placed(first)) {
        let [other, first] = [other, first].map(|part| part.files()[0].display());
        notices.push(format!(
            "{other} differs in spacing, origin or orientation from {first}, whose values are kept"
        ));
    }
    // Beside an NXtomo stack, frames without a key are projections.
    let key = |part: &Dataset| match part.image_key() {
        Some(key) => key.to_vec(),
        None => vec![0; if is_record(part) { 1 } else { part.layout.records() }],
    };
    let is_keyed = |part: &Dataset| part.image_key().is_some();
    let has_key =
        parts.iter().any(is_keyed) && !parts.iter().any(|part| is_keyed(part) && is_record(part));
    Ok(Dataset {
        format: first.format,
        source: Arc::new(source),
        // Cuts that miss the later files' strips still give each worker a strip of its own.
        hints: first.hints,
        chunk_shape: first.chunk_shape.as_ref().map(|chunk| {
            if is_record(first) { [&[1], &chunk[..]].concat() } else { chunk.clone() }
        }),
        selected: None,
        revision: Revision::joined(parts.iter().map(|part| match is_record(part) {
            true => (part.revision.clone().map(Revision::stacked), 1),
            false => (part.revision.clone(), part.layout.records()),
        })),
        kind: Kind::Stack,
        files: all_files(&parts),
        stored_bytes: parts.iter().map(|part| part.stored_bytes).sum(),
        geometry: first.geometry.fitted(layout.shape().len()),
        layout,
        notices,
        details: first.details.clone(),
        image_key: has_key.then(|| parts.iter().flat_map(key).collect()),
        described: None,
    })
}

/// Puts together each stack that is described as larger than its file, from the parts after it.
pub(crate) fn join_split_stacks(parts: Vec<Dataset>) -> Result<Vec<Dataset>> {
    if parts.iter().all(|part| part.described.is_none()) {
        return Ok(parts);
    }
    let mut joined = Vec::new();
    let mut parts = parts.into_iter();
    while let Some(first) = parts.next() {
        let Some(layout) = first.described.clone() else {
            joined.push(first);
            continue;
        };
        let short = format!("{} is described as {layout}", first.files()[0].display());
        let mut held = first.layout.len();
        let mut pieces = vec![first];
        while held < layout.len()
            && let Some(next) = parts.next()
        {
            held += next.layout.len();
            pieces.push(Dataset { notices: Vec::new(), ..next });
        }
        if held != layout.len() {
            return Err(Error::invalid(format!(
                "{short}, but holds {}. Was it written to the end? If it goes on in other files, \
                 name their folder or list them all",
                pieces[0].layout
            )));
        }
        let geometry = pieces[0].geometry.clone();
        let notices = pieces[0].notices.clone();
        let whole = join(pieces).map_err(|error| error.context(short))?;
        let source = Arc::new(Reshaped(layout.clone(), whole.source.clone()));
        joined.push(Dataset {
            layout,
            source,
            chunk_shape: None,
            revision: None,
            geometry,
            notices,
            ..whole
        });
    }
    Ok(joined)
}

/// The elements of a source in another shape.
struct Reshaped(Layout, Arc<dyn Source>);

impl Source for Reshaped {
    fn layout(&self) -> Layout {
        self.0.clone()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        self.1.fill_range(range, out)
    }

    fn hints(&self) -> Hints {
        self.1.hints()
    }
}

fn all_files(parts: &[Dataset]) -> Files {
    let mut files = Files::default();
    parts.iter().for_each(|part| files.append(part.files.clone()));
    files
}

fn mismatch(first: &Dataset, other: &Dataset) -> Error {
    let describe = |part: &Dataset| format!("{} is {}", part.files()[0].display(), part.layout);
    let rule = match other.layout.dtype() == first.layout.dtype() {
        true => "records of one shape",
        false => "one element type",
    };
    Error::invalid(format!("{}, but {}: inputs need {rule}", describe(other), describe(first)))
}
