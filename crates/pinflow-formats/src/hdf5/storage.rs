//! A data set's header: its type, its shape, and where its elements are.

use std::sync::Arc;

use pinflow::{ByteOrder, Encoding, Error, ErrorKind, Layout, Result};

use super::datatype::{Dataspace, Datatype};
use super::file::{Fields, File};
use super::filters;
use super::header::{Header, kind};
use super::index::ChunkIndex;
use crate::chunked::grid::repeat;
use crate::chunked::{Chunked, Grid};
use crate::codecs::Chain;
use crate::file::Input;
use crate::payload::{Payload, Plain};

const WHAT: &str = "a data set's header";
/// The classes of layout.
const COMPACT: u8 = 0;
pub(super) const CONTIGUOUS: u8 = 1;
pub(super) const CHUNKED: u8 = 2;
const VIRTUAL: u8 = 3;

/// A data set that can be read.
#[derive(Clone)]
pub(super) struct Array {
    pub layout: Layout,
    pub order: ByteOrder,
    pub payload: Arc<dyn Payload>,
    /// See [`crate::Dataset::details`].
    pub details: Vec<(&'static str, String)>,
}

pub(super) enum Storage {
    Own(Array),
    /// A virtual set. If it has mappings, the pair is their global heap's address and their number
    /// in that heap.
    Virtual(Description, Option<(usize, usize)>),
}

/// What every data set has.
pub(super) struct Description {
    /// As in "scan.h5::entry/data", for messages.
    pub name: String,
    pub layout: Layout,
    pub order: ByteOrder,
    limits: Vec<Option<usize>>,
    /// One element, as stored.
    pub fill: Vec<u8>,
}

/// Whether the object is a data set of numbers, be they of a type that is read or not.
pub(super) fn holds_numbers(file: &File, header: &Header) -> Result<bool> {
    Ok(header.has(kind::LAYOUT)
        && !matches!(datatype(file, header)?, Datatype::Other(_))
        && dataspace(file, header)?.is_some())
}

fn required(file: &File, header: &Header, kind: usize) -> Result<Vec<u8>> {
    header.body(file, kind)?.ok_or_else(|| file.damaged(WHAT))
}

fn datatype(file: &File, header: &Header) -> Result<Datatype> {
    Datatype::parse(&mut file.fields(&required(file, header, kind::DATATYPE)?, WHAT))
}

fn dataspace(file: &File, header: &Header) -> Result<Option<Dataspace>> {
    Dataspace::parse(&mut file.fields(&required(file, header, kind::DATASPACE)?, WHAT))
}

pub(super) fn unsupported(name: &str, predicate: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{name} {predicate}"))
}

impl Storage {
    pub fn parse(file: &File, header: &Header, name: String) -> Result<Self> {
        if !header.has(kind::LAYOUT) {
            let what = if header.is_group() { "a group" } else { "not a data set" };
            return Err(Error::invalid(format!("{name} is {what}")));
        }
        let set = Description::parse(file, header, name)?;
        let message = required(file, header, kind::LAYOUT)?;
        let mut fields = file.fields(&message, WHAT);
        let version = fields.byte()?;
        // The first two versions give a shape for every class, after the address.
        let old_axes = if version < 3 { fields.number(1)? } else { 0 };
        let class = fields.byte()?;
        fields.skip(if version < 3 { 5 } else { 0 })?;
        let array = |payload| Array {
            layout: set.layout.clone(),
            order: set.order,
            payload,
            details: Vec::new(),
        };
        Ok(Self::Own(match class {
            _ if !(1..=5).contains(&version) => {
                return Err(unsupported(
                    &set.name,
                    format_args!("has a layout of version {version}"),
                ));
            }
            COMPACT => {
                let len = fields.skip(4 * old_axes)?.number(if version < 3 { 4 } else { 2 })?;
                let bytes = fields.bytes(len)?.get(..set.layout.bytes());
                let bytes = bytes.ok_or_else(|| fields.damaged())?.to_vec();
                array(Arc::new(Compact { input: file.input.clone(), bytes }))
            }
            CONTIGUOUS if header.has(kind::EXTERNAL_FILES) => {
                let why = "has external storage, which is not read: open its raw files instead";
                return Err(unsupported(&set.name, why));
            }
            CONTIGUOUS => match fields.address()?.filter(|_| !set.layout.is_empty()) {
                Some(_) if version >= 3 && fields.length()? < set.layout.bytes() => {
                    return Err(fields.damaged());
                }
                Some(offset) => {
                    file.input.check_payload(offset, &set.layout)?;
                    array(Arc::new(Plain { input: file.input.clone(), offset }))
                }
                None => {
                    array(Arc::new(Unwritten { input: file.input.clone(), fill: set.fill.clone() }))
                }
            },
            CHUNKED => set.chunked(header, &mut fields, version, old_axes)?,
            VIRTUAL => {
                let heap = fields.address()?;
                return Ok(Self::Virtual(set, heap.zip(Some(fields.number(4)?))));
            }
            _ => return Err(fields.damaged()),
        }))
    }
}

impl Description {
    fn parse(file: &File, header: &Header, name: String) -> Result<Self> {
        let encoding = match datatype(file, header)? {
            Datatype::Number(encoding) => encoding,
            Datatype::OddNumber(what) => {
                return Err(unsupported(&name, format_args!("holds {what}, which are not read")));
            }
            Datatype::Other(what) => {
                return Err(unsupported(&name, format_args!("holds {what}, and not numbers")));
            }
        };
        let space = dataspace(file, header)?;
        let space =
            space.ok_or_else(|| unsupported(&name, "has a null dataspace, and no array"))?;
        Ok(Self {
            layout: file.input.layout(encoding.dtype(), &space.shape)?,
            order: encoding.byte_order(),
            limits: space.limits,
            fill: fill_value(file, header, encoding.dtype().size())?,
            name,
        })
    }

    fn chunked(
        self,
        header: &Header,
        fields: &mut Fields<'_>,
        version: u8,
        old_axes: usize,
    ) -> Result<Array> {
        let Self { name, layout, order, limits, fill } = self;
        let file = fields.file;
        let flags = if version > 3 { fields.byte()? } else { 0 };
        // A chunk has one more axis, for the bytes of an element.
        let axes = if version < 3 { old_axes } else { fields.number(1)? };
        let (root, size) =
            if version > 3 { (None, fields.number(1)?) } else { (fields.address()?, 4) };
        let mut chunk = (0..axes).map(|_| fields.number(size)).collect::<Result<Vec<_>>>()?;
        let grid = chunk.pop().filter(|&size| size == layout.dtype().size());
        let grid =
            grid.and_then(|_| Grid::new(&layout, &chunk).ok()).ok_or_else(|| fields.damaged())?;
        let chain = match header.body(file, kind::FILTERS)? {
            Some(message) => {
                let encoding = Encoding::new(layout.dtype(), order);
                filters::parse(&mut file.fields(&message, WHAT), encoding, chunk.iter().product())?
            }
            None => Ok(Chain::default()),
        };
        let chain = chain.map_err(|filter| {
            let remedy = "rewrite it with `h5repack -f GZIP=1`, or pass its h5py object in Python";
            unsupported(&name, format_args!("uses {filter}, which is not read: {remedy}"))
        })?;
        let index = match version {
            ..=3 => ChunkIndex::old(file, &grid, root),
            _ => ChunkIndex::parse(fields, flags, &grid, &limits)?,
        };
        let chunked = Chunked::new(name, grid, chain, fill, file.input.pool(), Arc::new(index))?;
        Ok(Array { layout, order, details: chunked.details(), payload: Arc::new(chunked) })
    }
}

/// The element that stands for those which were never written.
fn fill_value(file: &File, header: &Header, size: usize) -> Result<Vec<u8>> {
    const NEVER: u8 = 1;
    let new = header.body(file, kind::FILL_VALUE)?;
    let old = header.body(file, kind::OLD_FILL_VALUE)?;
    let sized_value = match (new.as_deref(), &old) {
        (Some([1 | 2, _, when, 1, rest @ ..]), _) if *when != NEVER => rest,
        (Some([3, flags, rest @ ..]), _) if flags & 0x20 != 0 && flags >> 2 & 3 != NEVER => rest,
        (None, Some(old)) => old,
        _ => &[0; 4][..],
    };
    let mut fields = file.fields(sized_value, WHAT);
    match fields.limited(4)? {
        None | Some(0) => Ok(vec![0; size]),
        Some(len) if len == size => Ok(fields.bytes(size)?.to_vec()),
        Some(_) => Err(fields.damaged()),
    }
}

/// Elements that lie in the header.
struct Compact {
    input: Input,
    bytes: Vec<u8>,
}

impl Payload for Compact {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self.bytes[offset..][..out.len()]);
        self.input.check_unchanged()
    }
}

/// The fill value of an array that has no room in the file yet.
struct Unwritten {
    input: Input,
    fill: Vec<u8>,
}

impl Payload for Unwritten {
    fn read(&self, _: usize, out: &mut [u8]) -> Result<()> {
        repeat(&self.fill, out);
        self.input.check_unchanged()
    }
}
