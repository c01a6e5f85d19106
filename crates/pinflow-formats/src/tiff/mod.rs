//! TIFF and BigTIFF files as one array: the pages are stacked, and their samples stay as stored.
//!
//! Programs that write stacks describe the whole array in the first page's tags. That description
//! gives the axes, and may also stand for pages that have no directory of their own.

mod codec;
mod coding;
mod directory;
mod page;
mod stack;
pub(crate) mod write;

use pinflow::{Layout, Result};

use self::directory::{Container, Directory, tag};
use self::stack::Stack;
use crate::dataset::Kind;
use crate::file::Input;
use crate::payload::Plain;
use crate::{Dataset, Format};

pub(crate) fn open(input: &Input) -> Result<Dataset> {
    let (container, start) = Container::open(input)?;
    if start == 0 {
        return Err(input.invalid("has no pages. Was it written to the end?"));
    }
    let first = container.directory(start, 1)?;
    let description = container.text(&first, tag::DESCRIPTION)?;
    let mut notices = Vec::new();
    let stack = Stack::walk(container, &first, start, &mut notices)?;
    if stack.len() > 1 && description.contains(r#""truncated": true"#) {
        return Err(input.unsupported("holds several series, not all of whose pages are listed"));
    }
    let (coding, order) = (stack.coding.clone(), stack.container.order);
    let page = &coding.layout;
    let found = input.layout(page.dtype(), &of_pages(&[stack.len()], page))?;
    let declared = declared_shape(&first, &description, page);
    let declared = declared.map(|shape| input.layout(page.dtype(), &shape)).transpose()?;
    let declared = declared.filter(|declared| declared.len() >= found.len());
    let declared = declared.unwrap_or_else(|| found.clone());

    // ImageJ past 4 GiB, MetaMorph and tifffile's "truncate" list only the first page. The others
    // follow it, and no directory lies among them.
    let holds_the_rest = |&offset: &usize| {
        let run = offset..offset.saturating_add(declared.bytes());
        ![start, first.next].iter().any(|directory| run.contains(directory))
    };
    let shortfall = || format!("is described as {declared}, but holds {found}");
    let mut dataset = if declared.len() == found.len() {
        Dataset::new(Format::Tiff, input, declared, order, stack)
    } else if let Some(offset) = stack.run().filter(holds_the_rest) {
        input.check_payload(offset, &declared)?;
        Dataset::new(Format::Tiff, input, declared, order, Plain { input: input.clone(), offset })
    } else if stack.len() == 1 {
        // Tools that split a stack leave its description in every image.
        notices.push(input.says(shortfall()));
        Dataset::new(Format::Tiff, input, found, order, stack)
    } else {
        return Err(input.invalid(format_args!("{}. Was it written to the end?", shortfall())));
    };
    let shape = dataset.layout.shape();
    dataset.kind = if shape == page.shape() { Kind::Image } else { Kind::Stack };
    dataset.geometry.channels =
        coding.interleaved > 1 && shape.len() > 2 && shape.last() == Some(&coding.interleaved);
    dataset.notices = notices;
    Ok(dataset)
}

/// The whole array's shape as MetaMorph, ImageJ or tifffile give it.
fn declared_shape(first: &Directory, description: &str, page: &Layout) -> Option<Vec<usize>> {
    // After a crop or a turn by another program, tifffile's shape no longer ends in the page's.
    let fits = |shape: &Vec<usize>| long_axes(shape).ends_with(&long_axes(page.shape()));
    match first.field(tag::METAMORPH_PLANES) {
        Some(planes) => Some(of_pages(&[planes.count], page)),
        None if description.starts_with("ImageJ=") => {
            Some(of_pages(&imagej_axes(description), page))
        }
        None => tifffile_shape(description).filter(fits),
    }
}

/// The shape of pages that are arranged along `axes`.
fn of_pages(axes: &[usize], page: &Layout) -> Vec<usize> {
    [&long_axes(axes), page.shape()].concat()
}

fn long_axes(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&axis| axis > 1).collect()
}

/// Time, depth and channel, or a single axis if they do not account for all the images.
fn imagej_axes(description: &str) -> Vec<usize> {
    let count = |key: &str| {
        let value = description.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        value?.trim().parse::<usize>().ok()
    };
    let axes = ["frames", "slices", "channels"].map(|key| count(key).unwrap_or(1));
    match count("images") {
        Some(images) if axes.into_iter().try_fold(1, usize::checked_mul) != Some(images) => {
            vec![images]
        }
        _ => axes.into(),
    }
}

fn tifffile_shape(description: &str) -> Option<Vec<usize>> {
    let json: serde_json::Value = serde_json::from_str(description).ok()?;
    json.get("shape")?.as_array()?.iter().map(|axis| Some(axis.as_u64()? as usize)).collect()
}
