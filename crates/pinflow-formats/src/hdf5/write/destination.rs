//! The place of a new data set in a file, and the links that lead to it.

use pinflow::{Error, Result};

use super::{Elements, Message, NewSet, Tail, UNDEFINED, frame};
use crate::file::Input;
use crate::format::{HDF5_SIGNATURE, find_hdf5_signature};
use crate::hdf5::checksum::lookup3;
use crate::hdf5::file::File;
use crate::hdf5::header::{Framing, Header, kind};
use crate::hdf5::link::{self, Target};
use crate::hdf5::paths::{Object, Paths, components};
use crate::message::excerpt;

const WHAT: &str = "a group";
/// The length of a new file's superblock.
const SUPERBLOCK_LEN: usize = 48;
/// The limit for the links in a group's header, and for the bytes of a name.
const MAX_COUNT: usize = 60_000;

pub(crate) struct Destination {
    /// The last group of the path that exists, unless the file starts afresh.
    parent: Option<Object>,
    /// The names from there to the data set.
    names: Vec<String>,
    /// Whether the file has a data set of that name.
    pub replaces: bool,
}

impl Destination {
    /// The place `name` in the file `old`, if there is one. A data set of that name is replaced.
    pub fn find(old: Option<&Input>, name: &str) -> Result<Self> {
        let names: Vec<_> = components(name).map(String::from).collect();
        if names.is_empty() || name.len() > MAX_COUNT || name.contains('\0') {
            return Err(Error::invalid(format!("{} is no name for a data set", excerpt(name))));
        }
        let input = match old {
            Some(input) if find_hdf5_signature(input)?.is_some() => input,
            _ => return Ok(Self { parent: None, names, replaces: false }),
        };
        let file = File::open(input)?;
        if file.is_unclosed {
            let why = "has not been closed by the program that writes it: write a new file";
            return Err(input.unsupported(why));
        }
        let mut paths = Paths::new(&file);
        let mut parent = Object::root(&file);
        let mut holds_nothing_else = file.base == 0;
        let mut depth = 0;
        let replaces = loop {
            let name = &names[depth];
            let header = parent.header()?;
            let links = paths.links(&parent)?;
            holds_nothing_else &=
                links.iter().all(|l| l.name == *name && matches!(l.target, Target::Hard(_)))
                    && !header.has(kind::ATTRIBUTE)
                    && !header.has(kind::ATTRIBUTE_INFO);
            let Some(found) = paths.find(&parent, name)? else { break false };
            let refuse =
                |why: &str| Err(input.invalid(format_args!("has {}, {why}", excerpt(name))));
            match (depth + 1 == names.len(), found.header()?.is_group()) {
                (true, true) => return refuse("which is a group: name a data set"),
                (true, false) => break true,
                (false, false) => return refuse("which is not a group"),
                _ if found.id().0 != input.id() => return refuse("which is in another file"),
                _ => parent = found,
            }
            depth += 1;
        };
        if !parent.header()?.is_group() {
            return Err(file.damaged(WHAT));
        }
        if holds_nothing_else {
            return Ok(Self { parent: None, names, replaces });
        }
        check_extensible(&file)?;
        if paths.links(&parent)?.len() >= MAX_COUNT {
            return Err(input.unsupported(format_args!("has a group of {MAX_COUNT} links or more")));
        }
        Ok(Self { parent: Some(parent), names: names[depth..].to_vec(), replaces })
    }

    /// The bytes of the old file that the new one must start with.
    pub fn kept_len(&self) -> usize {
        self.parent.as_ref().map_or(0, |parent| parent.file.input.len())
    }

    /// The first offset where the elements may go.
    pub fn free_from(&self) -> usize {
        self.kept_len().max(SUPERBLOCK_LEN)
    }

    /// Completes a file that has the kept bytes and the elements. `write` writes at an offset.
    pub fn complete(
        &self,
        set: &NewSet,
        elements: &Elements<'_>,
        write: &dyn Fn(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let base = self.parent.as_ref().map_or(0, |parent| parent.file.base);
        let mut tail = Tail { write, base, end: elements.bytes.end };
        let mut object = set.write(elements, &mut tail)?;
        for name in self.names[usize::from(self.parent.is_some())..].iter().rev() {
            let link = link::encode(name.as_bytes(), &object, false, None);
            object = tail.push_header(&group(None, vec![link]))?;
        }
        let Some(parent) = &self.parent else {
            let end = tail.end.to_le_bytes();
            let start =
                [HDF5_SIGNATURE, &[2, 8, 8, 0], &[0; 8], &UNDEFINED, &end, &object].concat();
            return write(0, &[&start[..], &lookup3(&start)].concat());
        };
        relink(parent, &self.names[0], object, &mut tail)?;
        set_length(&parent.file, &tail)
    }
}

/// Fails unless things can be added to `file` at its end.
fn check_extensible(file: &File) -> Result<()> {
    const PAGED: u8 = 1;
    let refuse = |why: &str| Err(file.input.unsupported(format_args!("{why}: write a new file")));
    if [file.address_size, file.length_size] != [8, 8] {
        return refuse("has addresses of fewer than 64 bits");
    }
    let settings = file.extension.map(|at| Header::read(file, at)).transpose()?;
    let space = settings.map(|header| header.body(file, kind::FILE_SPACE_INFO)).transpose()?;
    match space.flatten().as_deref() {
        Some([1, strategy, 0, ..]) if *strategy != PAGED => Ok(()),
        Some(_) => refuse("is in pages, or keeps a record of its free space"),
        None => Ok(()),
    }
}

/// The messages of a group that holds `links` in its header. If it tracks their order of creation,
/// `order` has the flags that say how, and the next number.
fn group(order: Option<(u8, usize)>, links: Vec<Vec<u8>>) -> Vec<Message> {
    let flags = order.map_or(0, |(flags, _)| flags);
    let mut info = vec![0, flags];
    info.extend(order.iter().flat_map(|(_, next)| next.to_le_bytes()));
    // It has no heap, no index by name, and no index by order.
    info.extend(UNDEFINED.repeat(2 + usize::from(flags >> 1 & 1)));
    let links = links.into_iter().map(|link| (kind::LINK, link));
    [(kind::LINK_INFO, info), (kind::GROUP_INFO, vec![0, 0])].into_iter().chain(links).collect()
}

/// Makes `name` in the group `parent` a link to `object`.
///
/// The group keeps its address, which links and references hold. All its links move to a new block
/// of its header, and the message that said where they were now leads to that block.
fn relink(parent: &Object, name: &str, object: [u8; 8], tail: &mut Tail<'_>) -> Result<()> {
    let file = &parent.file;
    let header = parent.header()?;
    let framing = header.framing;
    let order = match header.body(file, kind::LINK_INFO)? {
        Some(info) if info.get(1).is_some_and(|flags| flags & 1 != 0) => {
            Some((info[1], file.fields(&info[2..], WHAT).number(8)?))
        }
        _ => None,
    };
    let others = link::of_group(file, &header)?.into_iter().filter(|link| link.name != name);
    let mut links: Vec<_> = others.map(|link| link.message).collect();
    links.push(link::encode(name.as_bytes(), &object, false, order.map(|(_, next)| next)));
    if links.iter().any(|link| link.len() > usize::from(u16::MAX - 8)) {
        return Err(file.input.unsupported("has a link whose name is too long"));
    }
    let messages = group(order.map(|(flags, next)| (flags, next.wrapping_add(1))), links);
    let start = tail.end;
    let block = match framing {
        Framing::Aligned => {
            // Such a header says how many messages it has.
            let count = file.fields(&file.read(parent.at + 2, 2, WHAT)?, WHAT).number(2)?;
            let count = u16::try_from(count + messages.len()).map_err(|_| file.damaged(WHAT))?;
            (tail.write)(parent.at + 2, &count.to_le_bytes())?;
            tail.push(&frame(framing, &messages))?
        }
        Framing::Packed { .. } => {
            tail.push_checked(&[b"OCHK", &frame(framing, &messages)[..]].concat())?
        }
    };

    redirect(parent, &header, &[block, (tail.end - start).to_le_bytes()].concat(), tail)
}

/// Blanks the messages that describe the links of `parent`, and puts `continuation` in one's place.
fn redirect(parent: &Object, header: &Header, continuation: &[u8], tail: &Tail<'_>) -> Result<()> {
    let file = &parent.file;
    let framing = header.framing;
    let is_anchor = |kind| matches!(kind, kind::SYMBOL_TABLE | kind::LINK_INFO);
    let is_outdated = |kind| is_anchor(kind) || matches!(kind, kind::GROUP_INFO | kind::LINK);
    let mut continuation = Some(continuation);
    for messages in header.messages.chunk_by(|a, b| a.block == b.block) {
        let span = &messages[0].block;
        let mut bytes = file.read(span.start, span.len(), WHAT)?;
        // A block may end with a gap too small for a message, but not if it has a blank message.
        let last = &messages[messages.len() - 1];
        let gap = span.end - (last.at + framing.prefix() + last.body.len());
        let mut gap = if gap < framing.prefix() { gap } else { 0 };
        for message in messages.iter().rev().filter(|message| is_outdated(message.kind)) {
            let (kind, mut body) = match continuation.take_if(|_| is_anchor(message.kind)) {
                Some(body) => (kind::CONTINUATION, body.to_vec()),
                None => (kind::NIL, Vec::new()),
            };
            if body.len() > message.body.len() {
                return Err(file.damaged(WHAT));
            }
            body.resize(message.body.len() + std::mem::take(&mut gap), 0);
            let at = message.at - span.start;
            let old = at..at + framing.prefix() + message.body.len();
            bytes.splice(old, frame(framing, &[(kind, body)]));
        }
        bytes.truncate(span.len());
        match framing {
            // The first block starts with the count, which has changed.
            Framing::Aligned if span.start == parent.at => {
                (tail.write)(span.start + 4, &bytes[4..])
            }
            Framing::Aligned => (tail.write)(span.start, &bytes),
            Framing::Packed { .. } => {
                (tail.write)(span.start, &[&bytes[..], &lookup3(&bytes)].concat())
            }
        }?;
    }
    Ok(())
}

/// Has the superblock say where the file now ends.
fn set_length(file: &File, tail: &Tail<'_>) -> Result<()> {
    let span = file.checked.clone().unwrap_or(file.base..file.end_field + 8);
    let mut bytes = file.read(span.start, span.len(), "its superblock")?;
    // The base address is two fields before. It is out of date if a user block was added later.
    let at = file.end_field - span.start;
    bytes[at - 16..at - 8].copy_from_slice(&file.base.to_le_bytes());
    bytes[at..at + 8].copy_from_slice(&tail.end.to_le_bytes());
    if file.checked.is_some() {
        bytes.extend(lookup3(&bytes));
    }
    (tail.write)(span.start, &bytes)
}
