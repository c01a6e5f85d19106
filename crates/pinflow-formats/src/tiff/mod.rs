//! TIFF and BigTIFF files as one array: the pages are stacked, and their samples stay as stored.
//!
//! All pages must agree in shape and type. Only those that are marked as reduced copies, such as
//! thumbnails, are left out, and a notice says so.

mod codec;
mod coding;
mod directory;
mod page;
pub(crate) mod write;

use std::collections::HashSet;
use std::sync::Arc;

use pinflow::{Layout, Result};

use self::coding::Coding;
use self::directory::{Container, Directory, tag};
use self::page::{Chunks, Page};
use crate::dataset::Kind;
use crate::file::Input;
use crate::payload::{Payload, Plain, split};
use crate::{Dataset, Format};

const MAX_PAGES: usize = 1 << 24;
/// Pages up to this size are best decoded whole by one thread.
const SMALL_PAGE: usize = 1 << 20;

struct Stack {
    container: Container,
    /// Of the first page.
    coding: Arc<Coding>,
    pages: Vec<Page>,
}

pub(crate) fn open(input: &Input) -> Result<Dataset> {
    let (container, start) = Container::open(input)?;
    if start == 0 {
        return Err(input.invalid("has no pages. Was it written to the end?"));
    }
    let first = container.directory(start, 1)?;
    let mut notices = Vec::new();
    let stack = Stack::walk(container, &first, start, &mut notices)?;
    let (coding, order) = (stack.coding.clone(), stack.container.order);
    let page = &coding.layout;
    let stacked = |count| input.layout(page.dtype(), &[&[count], page.shape()].concat());
    let found = if stack.pages.len() == 1 { page.clone() } else { stacked(stack.pages.len())? };

    let declared = declared_layout(&stack.container, &first, page)?;
    let mut dataset = match (declared, &stack.pages[..]) {
        (Some(declared), _) if declared.len() == found.len() => {
            Dataset::new(Format::Tiff, input, declared, order, stack)
        }
        // ImageJ past 4 GiB, MetaMorph and tifffile's "truncate" describe only the first page.
        (Some(declared), &[Page::Plain(offset)])
            if declared.len() > found.len() && (start < offset || is_metamorph(&first)) =>
        {
            input.check_payload(offset, &declared)?;
            let payload = Plain { input: input.clone(), offset };
            Dataset::new(Format::Tiff, input, declared, order, payload)
        }
        (Some(declared), _) if declared.len() > found.len() => {
            // Tools that split or crop a stack keep its description.
            notices.push(input.says(format_args!("is described as {declared}, but holds {found}")));
            Dataset::new(Format::Tiff, input, found, order, stack)
        }
        _ => Dataset::new(Format::Tiff, input, found, order, stack),
    };
    let shape = dataset.layout.shape();
    dataset.kind = if shape == page.shape() { Kind::Image } else { Kind::Stack };
    dataset.geometry.channels =
        coding.interleaved > 1 && shape.len() > 2 && shape.last() == Some(&coding.interleaved);
    dataset.notices = notices;
    Ok(dataset)
}

impl Stack {
    /// Follows the chain of directories from `first`, which lies at `offset`.
    fn walk(
        container: Container,
        first: &Directory,
        mut offset: usize,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        let input = &container.input;
        let coding = Arc::new(Coding::parse(&container, first, 1)?);
        let (mut pages, mut visited) = (Vec::new(), HashSet::new());
        // An honest file has a byte for each byte of directory and each chunk. Holding others to
        // that keeps the work linear, however their tables overlap.
        let mut allowance = input.len();
        while offset != 0 {
            if !visited.insert(offset) {
                return Err(input.invalid("is damaged: its pages form a loop"));
            }
            let number = visited.len();
            if number > MAX_PAGES {
                return Err(input.unsupported(format_args!("has more than {MAX_PAGES} pages")));
            }
            let directory = container.directory(offset, number)?;
            let mut spend = |cost| {
                let overlap = || input.invalid("is damaged: it lists more than it has room for");
                allowance.checked_sub(cost).map(|left| allowance = left).ok_or_else(overlap)
            };
            spend(directory.len)?;
            offset = directory.next;
            if is_reduced_copy(&container, &directory, &coding)? {
                continue;
            }
            let own = Coding::parse(&container, &directory, number)?;
            if own.layout != coding.layout {
                return Err(input.unsupported(format_args!(
                    "has pages of different sizes or types: page 1 is {}, page {number} is {}",
                    coding.layout, own.layout
                )));
            }
            let own = if own == *coding { coding.clone() } else { Arc::new(own) };
            let chunks = Chunks::find(&container, &directory, own, number)?;
            spend(chunks.len())?;
            pages.push(chunks.check(&container)?);
        }
        if pages.len() > 1
            && container.text(first, tag::DESCRIPTION)?.contains("\"truncated\": true")
        {
            return Err(
                input.unsupported("holds several series, not all of whose pages are listed")
            );
        }
        if let left_out @ 1.. = visited.len() - pages.len() {
            notices.push(input.says(format_args!(
                "has {left_out} page(s) marked as smaller copies of the image, which are not read"
            )));
        }
        if first.field(tag::SUB_DIRECTORIES).is_some() {
            notices.push(input.says("has sub-images, such as pyramid levels, which are not read"));
        }
        Ok(Self { container, coding, pages })
    }
}

impl Payload for Stack {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        split(self.coding.layout.bytes(), offset, out).try_for_each(|(page, offset, out)| {
            match &self.pages[page] {
                Page::Plain(start) => self.container.input.read_into(start + offset, out),
                Page::Chunked(chunks) => chunks.read(&self.container, offset, out),
            }
        })
    }

    fn granule(&self) -> Option<usize> {
        match self.coding.layout.bytes() {
            _ if self.coding.is_plain() => None,
            page @ ..=SMALL_PAGE => Some(page),
            _ => Some(self.coding.band_bytes()),
        }
    }
}

fn is_reduced_copy(container: &Container, directory: &Directory, full: &Coding) -> Result<bool> {
    let value = |tag| container.first(directory, tag).map(Option::unwrap_or_default);
    Ok(value(tag::SUBFILE_TYPE)? & 1 == 1 && value(tag::WIDTH)? < full.width)
}

fn is_metamorph(first: &Directory) -> bool {
    first.field(tag::METAMORPH_PLANES).is_some()
}

/// The whole array as ImageJ, tifffile or MetaMorph describe it in the first page's tags.
fn declared_layout(
    container: &Container,
    first: &Directory,
    page: &Layout,
) -> Result<Option<Layout>> {
    let description = container.text(first, tag::DESCRIPTION)?;
    let of_pages = |mut axes: Vec<usize>| {
        axes.retain(|&axis| axis > 1);
        [&axes, page.shape()].concat()
    };
    let shape = match first.field(tag::METAMORPH_PLANES) {
        Some(planes) => Some(of_pages(vec![planes.count])),
        None if description.starts_with("ImageJ=") => Some(of_pages(imagej_axes(&description))),
        None => tifffile_shape(&description),
    };
    let layout = shape.map(|shape| container.input.layout(page.dtype(), &shape)).transpose()?;
    Ok(layout.filter(|layout| layout.len() % page.len() == 0))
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
