//! The pages of one file.
//!
//! All must agree in shape and type. Only those that are marked as masks or as reduced copies, such
//! as thumbnails, are left out, and a notice says so.

use pinflow::Result;

use super::chunks::Chunks;
use super::coding::Coding;
use super::directory::{Container, Directory, MAX_PAGES, tag};
use crate::{chunked, memory};

/// Bits of the subfile type.
const REDUCED: usize = 1;
const MASK: usize = 4;
/// The photometric interpretation of a mask.
const TRANSPARENCY: usize = 4;

pub(super) struct Pages {
    pub container: Container,
    /// The first page's coding.
    pub coding: Coding,
    pages: Vec<Page>,
}

/// There may be millions, so it is small. The rest is read from the directory when it is needed.
struct Page {
    /// For a plain page the offset of its samples, and otherwise the offset of its directory.
    offset: usize,
    /// Among all directories, counted from zero.
    position: u32,
    storage: Storage,
}

#[derive(Clone, Copy, PartialEq)]
enum Storage {
    /// The whole page lies in one run, just as it is wanted.
    Plain,
    LikeTheFirst,
    OwnCoding,
}

/// What a file has besides its pages' samples.
#[derive(Default)]
struct Omissions {
    reduced: usize,
    masks: usize,
    absent_chunks: usize,
}

impl Pages {
    /// Follows the chain of directories from `first`.
    pub fn walk(
        container: Container,
        first: &Directory,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        let input = &container.input;
        let coding = Coding::parse(&container, first, 1)?;
        let mut pages = Vec::new();
        let mut omissions = Omissions::default();
        // A valid file has a byte for each byte of directory and each chunk. Requiring that of
        // every
        // file keeps the work linear, however its tables overlap.
        let mut allowance = input.len();
        let mut offset = first.offset;
        // A loop comes back to the directory that was seen at the last power of two.
        let mut landmark = 0;
        for number in 1usize.. {
            input.pool().check_cancelled()?;
            if number > MAX_PAGES {
                return Err(input.unsupported(format_args!("has more than {MAX_PAGES} pages")));
            }
            let directory = container.directory(offset, number)?;
            landmark = if number.is_power_of_two() { offset } else { landmark };
            if directory.next == landmark || directory.next == first.offset {
                return Err(input.invalid("is damaged: its pages form a loop"));
            }
            let mut spend = |cost| {
                let why =
                    "is damaged: it lists more than it has room for, or its pages form a loop";
                allowance
                    .checked_sub(cost)
                    .map(|left| allowance = left)
                    .ok_or_else(|| input.invalid(why))
            };
            spend(directory.len)?;
            if number == 1 || !omissions.leaves_out(&container, &directory, &coding)? {
                let own = Coding::parse(&container, &directory, number)?;
                if own.layout != coding.layout {
                    return Err(input.unsupported(format_args!(
                        "has pages of different sizes or types: page 1 is {}, page {number} is {}",
                        coding.layout, own.layout
                    )));
                }
                let storage =
                    if own == coding { Storage::LikeTheFirst } else { Storage::OwnCoding };
                let chunks = Chunks::new(&container, &directory, own, number)?;
                spend(chunks.len())?;
                let survey = chunks.check()?;
                omissions.absent_chunks += survey.absent;
                let (offset, storage) =
                    survey.plain.map_or((offset, storage), |at| (at, Storage::Plain));
                memory::push(&mut pages, Page { offset, position: number as u32 - 1, storage })
                    .map_err(|error| input.cannot_read("its list of pages", error))?;
            }
            offset = directory.next;
            if offset == 0 {
                break;
            }
        }
        notices
            .extend(omissions.notices(&container, first)?.into_iter().map(|text| input.says(text)));
        Ok(Self { container, coding, pages })
    }

    pub fn len(&self) -> usize {
        self.pages.len()
    }

    /// The page whose directory is at `position` of the chain, unless it is absent or left out.
    pub fn at_position(&self, position: usize) -> Option<usize> {
        self.pages.binary_search_by_key(&position, |page| page.position as usize).ok()
    }

    /// Where the samples start, if those of all pages lie in one run, just as they are wanted.
    pub fn run(&self) -> Option<usize> {
        let start = self.pages.first()?.offset;
        let follows = |(number, page): (usize, &Page)| {
            page.storage == Storage::Plain
                && page.offset.checked_sub(start) == Some(number * self.coding.layout.bytes())
        };
        self.pages.iter().enumerate().all(follows).then_some(start)
    }

    /// The chunks of `page`, unless it is plain.
    pub fn chunks(&self, page: usize) -> Result<Option<Chunks<'_>>> {
        let Page { offset, position, storage } = self.pages[page];
        if storage == Storage::Plain {
            return Ok(None);
        }
        let number = position as usize + 1;
        let directory = self.container.directory(offset, number)?;
        let coding = match storage {
            Storage::OwnCoding => Coding::parse(&self.container, &directory, number)?,
            _ => self.coding.clone(),
        };
        Chunks::new(&self.container, &directory, coding, number).map(Some)
    }

    /// Fills `out` from byte `offset` of `page` on.
    pub fn read(&self, page: usize, offset: usize, out: &mut [u8]) -> Result<()> {
        match self.chunks(page)? {
            Some(chunks) => chunked::read_run(&chunks, offset, out),
            None => self.container.input.read_into(self.pages[page].offset + offset, out),
        }
    }
}

impl Omissions {
    /// Counts the page if it is a mask, or a smaller copy of the `full` one.
    fn leaves_out(
        &mut self,
        container: &Container,
        page: &Directory,
        full: &Coding,
    ) -> Result<bool> {
        let value = |tag| container.first(page, tag).map(Option::unwrap_or_default);
        let kind = value(tag::SUBFILE_TYPE)?;
        if kind & MASK != 0 || value(tag::PHOTOMETRIC)? == TRANSPARENCY {
            self.masks += 1;
        } else if kind & REDUCED != 0
            && (value(tag::WIDTH)? < full.width || value(tag::HEIGHT)? < full.height)
        {
            self.reduced += 1;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// The rest of sentences about the file.
    fn notices(&self, container: &Container, first: &Directory) -> Result<Vec<String>> {
        let counted = [
            (self.reduced, "page(s) marked as smaller copies of the image, which are not read"),
            (self.masks, "page(s) marked as masks, which are not read"),
            (
                self.absent_chunks,
                "strip(s) or tile(s) that are not stored, and read as its no-data value or zero",
            ),
        ];
        let counted = counted.into_iter().filter(|&(count, _)| count > 0);
        let mut notices: Vec<_> =
            counted.map(|(count, what)| format!("has {count} {what}")).collect();
        if first.field(tag::SUB_DIRECTORIES).is_some() {
            notices.push(String::from(match container.first(first, tag::SUBFILE_TYPE)? {
                Some(kind) if kind & REDUCED != 0 => {
                    "is read as its thumbnail: the full image is a sub-image, which is not read"
                }
                _ => "has sub-images, such as pyramid levels, which are not read",
            }));
        }
        if let Ok(Some(turn @ 2..=8)) = container.first(first, tag::ORIENTATION) {
            notices
                .push(format!("has Orientation {turn}, which is not applied: rows come as stored"));
        }
        Ok(notices)
    }
}
