//! A group's links, in any of the three ways that HDF5 stores them.

use pinflow::Result;

use super::file::File;
use super::header::{Header, kind};
use super::{heap, old_btree};

const WHAT: &str = "a group";
/// A link message's flags. The lowest two bits give the size of the name's length.
const HAS_ORDER: u8 = 4;
const HAS_TYPE: u8 = 8;
const HAS_CHARSET: u8 = 16;
const SOFT: u8 = 1;
const EXTERNAL: u8 = 64;

pub(super) struct Link {
    pub name: String,
    pub target: Target,
    /// The link's message, as a header stores it.
    pub message: Vec<u8>,
}

#[derive(Clone)]
pub(super) enum Target {
    /// An object's header.
    Hard(usize),
    Soft(String),
    External {
        file: String,
        path: String,
    },
    /// A link of a type that an application has defined.
    Unknown,
}

pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// The links of the group with `header`, by name.
pub(super) fn of_group(file: &File, header: &Header) -> Result<Vec<Link>> {
    let messages = match header.body(file, kind::LINK_INFO)? {
        Some(info) => {
            let mut fields = file.fields(&info, WHAT);
            let flags = fields.skip(1)?.byte()?;
            match fields.skip(8 * usize::from(flags & 1))?.address()? {
                None => header.all(kind::LINK).map(|message| message.body.clone()).collect(),
                Some(heap) => {
                    let links = heap::indexed_objects(file, heap, fields.defined_address()?, 4)?;
                    let links: Option<_> = links.into_iter().collect();
                    links.ok_or_else(|| file.input.unsupported("has a link of over 4 KiB"))?
                }
            }
        }
        None => match header.body(file, kind::SYMBOL_TABLE)? {
            Some(table) => symbol_table(file, &table)?,
            None => Vec::new(),
        },
    };
    let mut links = messages.into_iter().map(|m| parse(file, m)).collect::<Result<Vec<_>>>()?;
    links.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(links)
}

fn parse(file: &File, message: Vec<u8>) -> Result<Link> {
    let mut fields = file.fields(&message, WHAT);
    let flags = fields.skip(1)?.byte()?;
    let size_if = |flag, size| if flags & flag == 0 { 0 } else { size };
    let kind = fields.number(size_if(HAS_TYPE, 1))? as u8;
    fields.skip(size_if(HAS_ORDER, 8) + size_if(HAS_CHARSET, 1))?;
    let len = fields.number(1 << (flags & 3))?;
    let name = text(fields.bytes(len)?);
    let target = match kind {
        0 => Target::Hard(fields.defined_address()?),
        SOFT => Target::Soft(text(fields.number(2).and_then(|len| fields.bytes(len))?)),
        EXTERNAL => {
            Target::External { file: text(fields.skip(3)?.text()?), path: text(fields.text()?) }
        }
        _ => Target::Unknown,
    };
    Ok(Link { name, target, message })
}

/// A link message. `value` is an address as stored, or if `is_soft` a path.
pub(super) fn encode(name: &[u8], value: &[u8], is_soft: bool, order: Option<usize>) -> Vec<u8> {
    let has_order = if order.is_some() { HAS_ORDER } else { 0 };
    let mut message = vec![1, 2 | HAS_TYPE | HAS_CHARSET | has_order, u8::from(is_soft)];
    message.extend(order.iter().flat_map(|order| order.to_le_bytes()));
    message.push(u8::from(!name.is_ascii() && str::from_utf8(name).is_ok()));
    message.extend((name.len() as u32).to_le_bytes());
    message.extend(name);
    if is_soft {
        message.extend((value.len() as u16).to_le_bytes());
    }
    message.extend(value);
    message
}

/// The entries of an old group, as link messages.
fn symbol_table(file: &File, table: &[u8]) -> Result<Vec<Vec<u8>>> {
    const SOFT_ENTRY: usize = 2;
    let mut fields = file.fields(table, WHAT);
    let tree = fields.defined_address()?;
    let len = 8 + 2 * file.length_size + file.address_size;
    let heap = file.read_signed(fields.defined_address()?, len, b"HEAP", WHAT)?;
    let mut fields = file.fields(&heap[8..], WHAT);
    let len = fields.length()?;
    let names = file.read(fields.skip(file.length_size)?.defined_address()?, len, WHAT)?;
    let name_at = |offset| file.fields(&names, WHAT).skip(offset)?.text();

    let entry_size = file.length_size + file.address_size + 24;
    let mut messages = Vec::new();
    // Entries that share nodes or names add up to more than the file.
    let mut allowance = file.input.len();
    for node in old_btree::symbol_nodes(file, tree)? {
        file.input.pool().check_cancelled()?;
        let count = file.fields(&file.read_signed(node, 8, b"SNOD", WHAT)?[6..], WHAT).number(2)?;
        for entry in file.read(node + 8, count * entry_size, WHAT)?.chunks(entry_size) {
            let mut fields = file.fields(entry, WHAT);
            let name = name_at(fields.length()?)?;
            let address = fields.bytes(file.address_size)?;
            let message = match fields.number(4)? {
                SOFT_ENTRY => encode(name, name_at(fields.skip(4)?.number(4)?)?, true, None),
                _ => encode(name, address, false, None),
            };
            allowance = allowance.checked_sub(message.len()).ok_or_else(|| file.damaged(WHAT))?;
            messages.push(message);
        }
    }
    Ok(messages)
}
