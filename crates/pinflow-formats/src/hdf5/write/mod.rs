//! Adding a data set to a file, new or old, after its elements have been written.
//!
//! Everything new goes after those elements. Of an old file, only the header of the group that gains
//! a link and the superblock's length change. HDF5 1.10 and later read the result.

mod destination;
mod set;

use pinflow::Result;

pub(crate) use self::destination::Destination;
pub(crate) use self::set::{Elements, NewSet, chain};
use super::checksum::lookup3;
use super::header::Framing;

/// The address that stands for none. Addresses and lengths are written in eight bytes.
const UNDEFINED: [u8; 8] = [0xff; 8];

/// A message's type and its body.
type Message = (usize, Vec<u8>);

/// The end of a file that is being written.
pub(crate) struct Tail<'a> {
    /// Writes bytes at an offset.
    write: &'a dyn Fn(usize, &[u8]) -> Result<()>,
    /// What stored addresses count from.
    base: usize,
    end: usize,
}

impl Tail<'_> {
    /// The stored form of the address `at`.
    fn address(&self, at: usize) -> [u8; 8] {
        (at - self.base).to_le_bytes()
    }

    /// Appends `bytes`, and gives their address as stored.
    fn push(&mut self, bytes: &[u8]) -> Result<[u8; 8]> {
        let at = self.end;
        self.end += bytes.len();
        (self.write)(at, bytes).map(|()| self.address(at))
    }

    /// Appends `bytes` and their checksum, and gives their address as stored.
    fn push_checked(&mut self, bytes: &[u8]) -> Result<[u8; 8]> {
        self.push(&[bytes, &lookup3(bytes)].concat())
    }

    /// Appends the header of a new object.
    fn push_header(&mut self, messages: &[Message]) -> Result<[u8; 8]> {
        let body = frame(Framing::Packed { has_order: false }, messages);
        self.push_checked(
            &[b"OHDR\x02\x02", &(body.len() as u32).to_le_bytes()[..], &body].concat(),
        )
    }
}

/// `messages` as a header holds them.
fn frame(framing: Framing, messages: &[Message]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (kind, body) in messages {
        let size = body.len().next_multiple_of(if framing == Framing::Aligned { 8 } else { 1 });
        let start = bytes.len() + framing.prefix();
        bytes.extend(&kind.to_le_bytes()[..framing.kind_size()]);
        bytes.extend((size as u16).to_le_bytes());
        bytes.resize(start, 0);
        bytes.extend(body);
        bytes.resize(start + size, 0);
    }
    bytes
}
