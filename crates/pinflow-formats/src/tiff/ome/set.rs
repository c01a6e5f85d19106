//! The planes of the OME images that have any in one file, from all the files that hold them.
//!
//! A plane that should be there and is not is never filled in. Planes that are lacking at the end
//! shorten the array, with a notice. Any other lack is an error, unless the writer has put a
//! recorded page in the place of each, as Micro-Manager does: then each page is read once.

use std::collections::{HashMap, HashSet};
use std::path::{Component, Path};

use pinflow::Result;

use super::xml::{self, Document, FileRef, Image, Run};
use crate::file::Input;
use crate::format::{Format, HEAD_LEN};
use crate::memory;
use crate::message::file_name;
use crate::tiff::axes::Axes;
use crate::tiff::directory::{Container, Directory, MAX_PAGES, tag};
use crate::tiff::pages::Pages;
use crate::tiff::spacing::Steps;

const MAX_XML_LEN: usize = 1 << 30;
/// The root element's attributes lie within so many bytes.
const ROOT_LEN: usize = 4096;

pub(in crate::tiff) struct Set {
    /// The files after the one that was opened. They are counted from one.
    pub others: Vec<Pages>,
    /// A file that holds only the XML.
    pub companion: Option<Input>,
    /// The file and the page of each plane.
    pub planes: Vec<(u32, u32)>,
    pub axes: Axes,
    pub steps: Steps,
}

/// The set that `own` belongs to. `None` if the XML is of no use, which a notice then says.
///
/// A file that only points to the XML in another is read alone, unless it is `among_others`.
pub(in crate::tiff) fn open(
    own: &Pages,
    first: &Directory,
    among_others: bool,
    notices: &mut Vec<String>,
) -> Result<Option<Set>> {
    let input = &own.container.input;
    let mut ignore = |why: &str| {
        notices
            .push(input.says(format_args!("is read as its own pages, not by its OME-XML: {why}")));
        Ok(None)
    };
    let text = own.container.text(first.field(tag::DESCRIPTION), MAX_XML_LEN)?;
    let mut document = match Document::parse(input, &text)? {
        Ok(document) => document,
        Err(why) => return ignore(&why),
    };
    let own_uuid = document.uuid.clone();
    let mut holder = None;
    if let Some(name) = document.metadata_file.clone() {
        if !among_others || !input.path().with_file_name(&name).is_file() {
            return ignore(&format!("that is in {name}. Name a folder with all files of the set"));
        }
        let (file, text) = read_metadata(input, &name)?;
        document = Document::parse(&file, &text)?
            .map_err(|why| file.invalid(format_args!("has no valid OME-XML: {why}")))?;
        holder = Some((file, FileRef { name: Some(name), uuid: document.uuid.clone() }));
    }
    let runs = || document.images.iter().flat_map(|image| &image.runs);
    let named: HashSet<_> = runs().map(|run| &run.file).collect();
    let mut members = Members {
        own,
        own_uuid,
        // A file that has been renamed or copied still has its old name in its XML.
        is_alone: holder.is_none() && named.len() == 1,
        holder: holder.as_ref().map(|(_, holder)| holder),
        others: Vec::new(),
        known: HashMap::new(),
    };
    let is_own = |image: &&Image| image.runs.iter().any(|run| members.is_own(run));
    let images: Vec<_> = document.images.iter().filter(is_own).collect();
    let size = (own.coding.width, own.coding.height);
    if images.is_empty() {
        return ignore("that puts no plane in this file");
    } else if images.iter().any(|image| (image.width, image.height) != size) {
        return ignore("that describes planes of another size");
    }

    let mut planes = Vec::new();
    let mut shapes = Vec::new();
    for (number, image) in images.iter().enumerate() {
        let shape = members.add_planes(image, &mut planes, notices)?;
        if shape.is_some() && shapes.len() < number {
            let lacking = shapes.len() + 1;
            return Err(input.invalid(format_args!("holds no plane of its OME image {lacking}")));
        }
        shapes.extend(shape);
    }
    if shapes.is_empty() {
        return Err(input.invalid("holds none of the planes that its OME-XML describes"));
    } else if shapes.len() < images.len() {
        notices.push(input.says(format_args!(
            "holds only the first {} of the {} images that its OME-XML describes. Did the \
             recording stop early?",
            shapes.len(),
            images.len()
        )));
    }
    if images[..shapes.len()].iter().any(|image| image.steps != images[0].steps) {
        notices
            .push(input.says("holds OME images that differ in spacing; the first one's is kept"));
    }
    let outer = match &shapes[..] {
        [only] => only.clone(),
        [first, rest @ ..] if rest.iter().all(|other| other == first) => {
            let count = shapes.len();
            notices.push(input.says(format_args!("holds {count} OME images, which are stacked")));
            [&[('R', count)], &first[..]].concat()
        }
        _ => {
            notices.push(
                input.says("holds OME images of different shapes, whose planes form one axis"),
            );
            vec![('I', planes.len())]
        }
    };
    members.note_unused(&planes, notices);
    let Members { others, .. } = members;
    let is_bare = |file: &Input| Format::from_path(file.path()) != Some(Format::Tiff);
    Ok(Some(Set {
        others,
        companion: holder.as_ref().map(|(file, _)| file.clone()).filter(is_bare),
        planes,
        axes: Axes::of_pages(&outer, &own.coding.layout),
        steps: images[0].steps,
    }))
}

/// The XML in the file `name`, which is another TIFF or a `.companion.ome`.
fn read_metadata(input: &Input, name: &str) -> Result<(Input, String)> {
    let file = input.sibling(name)?;
    let text = if Format::from_content(&file.head(HEAD_LEN)?) == Some(Format::Tiff) {
        let (container, first) = Container::open(&file)?;
        container.text(first.field(tag::DESCRIPTION), MAX_XML_LEN)?
    } else {
        file.decode(&file.head(MAX_XML_LEN)?, "its OME-XML")?.into_owned()
    };
    Ok((file, text))
}

/// Keeps only the first plane that each page stands for, and gives the number of the others.
fn remove_repeats(placed: &mut Vec<(usize, (u32, u32))>) -> usize {
    let listed = placed.len();
    placed.sort_unstable_by_key(|&(plane, place)| (place, plane));
    placed.dedup_by_key(|&mut (_, place)| place);
    placed.sort_unstable();
    listed - placed.len()
}

/// The files of a set, opened as their planes come up.
struct Members<'a> {
    own: &'a Pages,
    own_uuid: Option<String>,
    is_alone: bool,
    /// The file with the XML, unless that is `own`.
    holder: Option<&'a FileRef>,
    others: Vec<Pages>,
    known: HashMap<&'a FileRef, usize>,
}

impl<'a> Members<'a> {
    fn input(&self) -> &'a Input {
        &self.own.container.input
    }

    fn pages(&self, file: usize) -> &Pages {
        file.checked_sub(1).map_or(self.own, |other| &self.others[other])
    }

    fn is_own(&self, run: &Run) -> bool {
        let Some(file) = run.file.as_ref().or(self.holder) else { return true };
        let is_named = || file.name.as_deref() == Some(&file_name(self.input().path()));
        self.is_alone || (file.uuid.is_some() && file.uuid == self.own_uuid) || is_named()
    }

    /// The number of the file that holds `run`.
    fn file_of(&mut self, run: &'a Run) -> Result<usize> {
        let file = run.file.as_ref().or(self.holder).filter(|_| !self.is_own(run));
        let Some(file) = file else { return Ok(0) };
        if !self.known.contains_key(file) {
            self.others.push(self.open_member(file)?);
            self.known.insert(file, self.others.len());
        }
        Ok(self.known[file])
    }

    fn open_member(&self, file: &FileRef) -> Result<Pages> {
        let input = self.input();
        let name = file.name.as_ref().ok_or_else(|| {
            input.invalid("has planes in another file, which its OME-XML gives no name for")
        })?;
        let member = input.sibling(name)?;
        let (container, first) = Container::open(&member)?;
        let uuid = xml::own_uuid(&container.text(first.field(tag::DESCRIPTION), ROOT_LEN)?);
        let is_local = Path::new(name).components().all(|c| c != Component::ParentDir)
            && Path::new(name).is_relative();
        // Outside the folder, only its UUID shows that a file is part of the set.
        let belongs = uuid.as_ref().zip(file.uuid.as_ref()).map_or(is_local, |(a, b)| a == b);
        let own = input.path().display();
        if !belongs {
            return Err(member.invalid(format_args!("lacks the UUID that {own} expects of it")));
        }
        let pages = Pages::walk(container, &first, &mut Vec::new())?;
        let kind = |pages: &Pages| (pages.coding.layout.clone(), pages.container.order);
        if kind(&pages) != kind(self.own) {
            let why =
                format_args!("differs in size, type or byte order from {own}, of the same set");
            return Err(member.invalid(why));
        }
        Ok(pages)
    }

    /// Appends the planes of `image` in its order, and gives the axes that they lie along. `None`
    /// if it has no plane.
    fn add_planes(
        &mut self,
        image: &'a Image,
        planes: &mut Vec<(u32, u32)>,
        notices: &mut Vec<String>,
    ) -> Result<Option<Vec<(char, usize)>>> {
        let input = self.input();
        let samples = self.own.coding.planes * self.own.coding.interleaved;
        let mut axes = image.axes.map(|(letter, len)| match letter {
            'C' if len % samples == 0 => (letter, len / samples),
            _ => (letter, len),
        });
        let total = axes.iter().try_fold(1, |total, &(_, len)| usize::checked_mul(total, len));
        let total = total.ok_or_else(|| input.invalid("has OME sizes whose product overflows"))?;
        let mut placed = self.place(image, &axes, total, MAX_PAGES - planes.len())?;
        let repeats = remove_repeats(&mut placed);
        let held = placed.len();
        if held == 0 {
            return Ok(None);
        }
        let first_lacking = (0..held).find(|&plane| placed[plane].0 != plane);
        if let Some(plane) = first_lacking.filter(|_| repeats == 0) {
            let [(a, _), (b, middle), (c, fast)] = axes;
            return Err(input.invalid(format_args!(
                "holds {held} of the {total} planes that its OME-XML describes: the first that it \
                 lacks is {a}={}, {b}={}, {c}={}",
                plane / fast / middle,
                plane / fast % middle,
                plane % fast
            )));
        }
        input.check_room(size_of_val(&planes[..]) * 2 + 16 * held, "its list of planes")?;
        planes.extend(placed.into_iter().map(|(_, place)| place));
        if first_lacking.is_some() {
            notices.push(input.says(format_args!(
                "has other pages stand in for {repeats} of the {total} planes that its OME-XML \
                 describes, so the {held} that were recorded form one axis"
            )));
            return Ok(Some(vec![('I', held)]));
        } else if held < total {
            let slowest = axes.iter().position(|&(_, len)| len > 1).unwrap_or(0);
            let step = total / axes[slowest].1;
            let is_whole = held % step == 0;
            notices.push(input.says(format_args!(
                "holds only the first {held} of the {total} planes that its OME-XML describes{}. \
                 Did the recording stop early?",
                if is_whole { "" } else { ", so they form one axis" }
            )));
            if !is_whole {
                return Ok(Some(vec![('I', held)]));
            }
            axes[slowest].1 = held / step;
        }
        let unfold = |(letter, len): (char, usize)| match image.folded.get(&letter) {
            Some(&inner @ 1..) if len % inner == 0 => [(letter, len / inner), ('Q', inner)],
            _ => [(letter, len), ('Q', 1)],
        };
        Ok(Some(axes.into_iter().flat_map(unfold).collect()))
    }

    /// The number, the file and the page of each plane that exists, in order. `limit` at most.
    fn place(
        &mut self,
        image: &'a Image,
        axes: &[(char, usize); 3],
        total: usize,
        limit: usize,
    ) -> Result<Vec<(usize, (u32, u32))>> {
        let input = self.input();
        let mut placed = Vec::new();
        // Where two runs claim a plane, the later counts.
        for run in image.runs.iter().rev() {
            let step = |plane, (&at, &(_, len))| (at < len).then(|| plane * len + at);
            let Some(start) = run.start.iter().zip(axes).try_fold(0, step) else { continue };
            let file = self.file_of(run)?;
            let pages = self.pages(file);
            for offset in 0..run.count.unwrap_or(usize::MAX).min(pages.len()).min(total - start) {
                input.pool().check_cancelled()?;
                let Some(page) = pages.at_position(run.first_page.saturating_add(offset)) else {
                    break;
                };
                if placed.len() == limit {
                    return Err(input.unsupported(format_args!("has more than {MAX_PAGES} planes")));
                }
                memory::push(&mut placed, (start + offset, (file as u32, page as u32)))
                    .map_err(|error| input.cannot_read("its list of planes", error))?;
            }
        }
        input.check_room(size_of_val(&placed[..]), "its list of planes")?;
        placed.sort_by_key(|&(plane, _)| plane);
        placed.dedup_by_key(|&mut (plane, _)| plane);
        Ok(placed)
    }

    fn note_unused(&self, planes: &[(u32, u32)], notices: &mut Vec<String>) {
        let pages: usize = (0..=self.others.len()).map(|file| self.pages(file).len()).sum();
        if let unused @ 1.. = pages.saturating_sub(planes.len()) {
            notices.push(self.input().says(format_args!(
                "has {unused} page(s) that its OME-XML gives no place, which are not read"
            )));
        }
    }
}
