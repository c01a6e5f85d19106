//! TIFF and BigTIFF files as one array: the pages are stacked, and their samples stay as stored.
//!
//! Programs that write stacks describe the whole array in the first page's tags. That description
//! gives the axes. It may also stand for pages that have no directory, or that are in other files.

mod axes;
mod chunks;
mod coding;
mod compression;
mod description;
mod directory;
mod ome;
mod pages;
mod predictor;
mod spacing;
mod stack;
pub(crate) mod write;

use pinflow::Result;

use self::axes::Axes;
use self::description::Description;
use self::directory::{Container, Directory, tag};
use self::pages::Pages;
use self::stack::Stack;
use crate::dataset::{Dataset, Kind};
use crate::file::Input;
use crate::format::Format;
use crate::payload::Plain;

/// How much is read of a description that is not OME-XML. The keys that are used come first.
const MAX_DESCRIPTION_LEN: usize = 1 << 20;

/// `among_others` says whether `input` is one of several files that are being opened.
///
/// The data set's first file is `input`. Any others are those of its OME set.
pub(crate) fn open(input: &Input, among_others: bool) -> Result<Dataset> {
    let (container, first) = Container::open(input)?;
    let text = container.text(first.field(tag::DESCRIPTION), MAX_DESCRIPTION_LEN)?;
    let description = Description::parse(&text);
    let mut notices = Vec::new();
    let mut steps = spacing::from_tags(&container, &first, &description, &mut notices)?;
    let pages = Pages::walk(container, &first, &mut notices)?;
    let coding = pages.coding.clone();
    let set = ome::is_ome(&text).then(|| ome::open(&pages, &first, among_others, &mut notices));
    let (mut dataset, mut axes) = match set.transpose()?.flatten() {
        Some(set) => {
            steps = if set.steps == [None; 3] { steps } else { set.steps };
            of_set(pages, set)?
        }
        None => of_file(pages, &first, &description)?,
    };
    let shape = dataset.layout.shape();
    let is_image = shape == coding.layout.shape() && coding.depth == 1;
    let channels =
        coding.interleaved > 1 && shape.len() > 2 && shape.last() == Some(&coding.interleaved);
    let in_space = shape.len() - usize::from(channels);
    if coding.depth > 1 {
        axes.z = in_space.checked_sub(3);
    }
    dataset.kind = if is_image { Kind::Image } else { Kind::Stack };
    dataset.geometry.channels = channels;
    dataset.geometry.spacing =
        spacing::as_written(&description, axes.shape.len() - usize::from(channels))
            .or_else(|| spacing::along(&axes, channels, steps));
    dataset.geometry.slice_spacing = steps[2].filter(|_| is_image && in_space == 2);
    dataset.notices.append(&mut notices);
    Ok(dataset)
}

fn of_set(own: Pages, set: ome::Set) -> Result<(Dataset, Axes)> {
    let input = own.container.input.clone();
    let order = own.container.order;
    let layout = input.layout(own.coding.layout.dtype(), &set.axes.shape)?;
    let others = set.others.iter().map(|pages| pages.container.input.clone());
    let others: Vec<_> = others.chain(set.companion).collect();
    let stack = Stack::of_planes([own].into_iter().chain(set.others).collect(), set.planes);
    let mut dataset = Dataset::new(Format::Tiff, &input, layout, order, stack);
    others.iter().for_each(|other| dataset.add_file(other));
    Ok((dataset, set.axes))
}

/// The axes are those of [`Dataset::described`], where there is one.
fn of_file(pages: Pages, first: &Directory, description: &Description) -> Result<(Dataset, Axes)> {
    let input = &pages.container.input.clone();
    let order = pages.container.order;
    let page = &pages.coding.layout;
    if pages.len() > 1 && description.is_truncated() {
        return Err(input.unsupported("holds several series, not all of whose pages are listed"));
    }
    let with_layout =
        |axes: Axes| input.layout(page.dtype(), &axes.shape).map(|found| (found, axes));
    let (found, flat) = with_layout(Axes::of_pages(&[('Z', pages.len())], page))?;
    let declared = match first.field(tag::METAMORPH_PLANES) {
        Some(planes) => Some(Axes::flat(planes.count, page)),
        None => description.axes(&pages.coding, pages.len()),
    };
    let declared = declared.map(with_layout).transpose()?;
    let new = |layout, pages: Pages| match pages.run() {
        Some(offset) => {
            Dataset::new(Format::Tiff, input, layout, order, Plain { input: input.clone(), offset })
        }
        None => Dataset::new(Format::Tiff, input, layout, order, Stack::of_file(pages)),
    };
    let Some((declared, axes)) = declared else { return Ok((new(found, pages), flat)) };
    if declared.len() < found.len() {
        // Images that were appended one by one each describe themselves, and are a plain stack.
        let notice = (declared.len() > page.len()).then(|| {
            input.says(format_args!(
                "holds more pages than the {declared} that it describes first, so all form one axis"
            ))
        });
        return Ok((Dataset { notices: notice.into_iter().collect(), ..new(found, pages) }, flat));
    }

    // ImageJ past 4 GiB, MetaMorph and tifffile's "truncate" list only the first page. The others
    // follow it, and no directory lies among them.
    let holds_the_rest = |&offset: &usize| {
        let run = offset..offset.saturating_add(declared.bytes());
        ![first.offset, first.next].iter().any(|directory| run.contains(directory))
            && (pages.len() == 1 || run.end <= input.len())
    };
    Ok(if declared.len() == found.len() {
        (new(declared, pages), axes)
    } else if let Some(offset) = pages.run().filter(holds_the_rest) {
        input.check_payload(offset, &declared)?;
        (new(declared, pages), axes)
    } else if pages.len() == 1 {
        // Tools that split a stack leave its description in every image.
        let notice = input.says(format_args!("is described as {declared}, but holds {found}"));
        (Dataset { notices: vec![notice], ..new(found, pages) }, flat)
    } else {
        (Dataset { described: Some(declared), ..new(found, pages) }, axes)
    })
}
