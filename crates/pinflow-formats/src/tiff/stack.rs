//! The pages of a file, one after another.
//!
//! All must agree in shape and type. Only those that are marked as reduced copies, such as
//! thumbnails, are left out, and a notice says so.

use std::collections::HashSet;
use std::sync::Arc;

use pinflow::Result;

use super::coding::Coding;
use super::directory::{Container, Directory, tag};
use super::page::{Chunks, Page};
use crate::payload::{Payload, split};

const MAX_PAGES: usize = 1 << 24;
/// Pages up to this size are best decoded whole by one thread.
const SMALL_PAGE: usize = 1 << 20;
/// Bands above this size are read in several pieces at once.
const LARGE_BAND: usize = 4 << 20;

pub(super) struct Stack {
    pub container: Container,
    /// Of the first page.
    pub coding: Arc<Coding>,
    pages: Vec<Page>,
}

impl Stack {
    /// Follows the chain of directories from `first`, which lies at `offset`.
    pub fn walk(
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
        if let left_out @ 1.. = visited.len() - pages.len() {
            notices.push(input.says(format_args!(
                "has {left_out} page(s) marked as smaller copies of the image, which are not read"
            )));
        }
        if first.field(tag::SUB_DIRECTORIES).is_some() {
            notices.push(input.says(match container.first(first, tag::SUBFILE_TYPE)? {
                Some(kind) if kind & 1 == 1 => {
                    "is read as its thumbnail: the full image is a sub-image, which is not read"
                }
                _ => "has sub-images, such as pyramid levels, which are not read",
            }));
        }
        Ok(Self { container, coding, pages })
    }

    pub fn len(&self) -> usize {
        self.pages.len()
    }

    /// Where the samples start, if those of all pages lie in one run, just as they are wanted.
    pub fn run(&self) -> Option<usize> {
        let &Page::Plain(start) = self.pages.first()? else { return None };
        let follows = |(number, page): (usize, &Page)| {
            let distance = number * self.coding.layout.bytes();
            matches!(page, Page::Plain(at) if at.checked_sub(start) == Some(distance))
        };
        self.pages.iter().enumerate().all(follows).then_some(start)
    }

    /// If the band at byte `offset` of `page` is being decoded, decodes a later one meanwhile.
    fn work_ahead(&self, page: usize, offset: usize) {
        let container = &self.container;
        let pages = self.pages[page..].iter().map_while(|page| match page {
            Page::Chunked(chunks) => Some(chunks),
            Page::Plain(_) => None,
        });
        let mut bands = pages.enumerate().flat_map(|(later, chunks)| {
            chunks.bands_from(if later == 0 { offset } else { 0 }).map(move |band| {
                let decode = move |out: &mut [u8]| chunks.band(container, band, out);
                (chunks.block(container, band), decode)
            })
        });
        if let Some(((wanted, _), _)) = bands.next() {
            container.input.pool().work_ahead(wanted, bands);
        }
    }
}

impl Payload for Stack {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        split(self.coding.layout.bytes(), offset, out).try_for_each(|(page, offset, out)| {
            match &self.pages[page] {
                Page::Plain(start) => self.container.input.read_into(start + offset, out),
                Page::Chunked(chunks) => {
                    if self.coding.band_bytes() > LARGE_BAND {
                        self.work_ahead(page, offset);
                    }
                    chunks.read(&self.container, offset, out)
                }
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
