//! Virtual data sets, whose elements come from other data sets.
//!
//! HDF5 gives the fill value for a source that is missing or short. Here that is an error.

mod array;
mod conversion;
mod mapping;
mod selection;

use std::sync::Arc;

use pinflow::{ByteOrder, Encoding, Error, Layout, Result, View};

use self::array::VirtualArray;
use self::conversion::Conversion;
use self::mapping::Mapping;
use self::selection::{Axis, Selection, Stored, UNLIMITED};
use super::checksum::lookup3;
use super::file::{Fields, File};
use super::heap;
use super::link::text;
use super::storage::{Array, Description, unsupported};

const WHAT: &str = "a virtual set's list of sources";
/// What stands for the file that holds the virtual set.
pub(super) const SAME_FILE: &str = ".";

/// How a virtual set opens other data sets. A `file` is named as `holder` has it.
pub(super) trait Sources {
    /// The data set, and its name for messages.
    fn open(&mut self, holder: &File, file: &str, path: &str) -> Result<(Array, String)>;

    fn exists(&mut self, holder: &File, file: &str, path: &str) -> Result<bool>;
}

/// A mapping as the file gives it.
struct Entry {
    /// The file and the path in it, in which `%b` stands for the number of a block.
    names: [String; 2],
    picked: Stored,
    target: Stored,
}

/// A mapping that grows with its sources: the axis, the target, and the source that ends first.
struct Growth {
    axis: usize,
    unlimited: Axis,
    available: usize,
    last_source: String,
}

pub(super) fn open(
    file: &File,
    set: &Description,
    list: Option<(usize, usize)>,
    sources: &mut impl Sources,
) -> Result<Array> {
    let entries = list.map_or(Ok(Vec::new()), |(at, number)| entries(file, set, at, number))?;
    let mut builder = Builder { file, set, sources, mappings: Vec::new(), growths: Vec::new() };
    for entry in entries {
        file.input.pool().check_cancelled()?;
        let context = |error: Error| error.context(format_args!("the virtual set {}", set.name));
        builder.add(entry).map_err(context)?;
    }
    let Builder { mappings, growths, .. } = builder;

    let mut shape = set.layout.shape().to_vec();
    let end = |axis: usize| mappings.iter().map(|m| m.target.0[axis].hull().end).max().unwrap_or(0);
    growths.iter().for_each(|growth| shape[growth.axis] = end(growth.axis));
    if (0..shape.len()).any(|axis| end(axis) > shape[axis]) {
        return Err(file.damaged(WHAT));
    }
    if let Some(short) = growths.iter().find(|g| g.unlimited.rank(shape[g.axis]) > g.available) {
        return Err(Error::invalid(format!(
            "the virtual set {} has a gap: {} is missing, or ends before its other sources",
            set.name, short.last_source
        )));
    }
    let dtype = set.layout.dtype();
    let mut fill = set.fill.clone();
    let stored = View::from_bytes(&set.fill, Layout::new(dtype, &[])?)?.byte_order(set.order);
    pinflow::read_bytes_into(&stored, 0, &mut fill, dtype)?;
    Ok(array(file.input.layout(dtype, &shape)?, fill, mappings))
}

/// `parts`, whose records are alike, one after another.
pub(super) fn joined(file: &File, parts: Vec<Array>) -> Result<Array> {
    let record = parts[0].layout.record();
    let mut records = 0usize;
    let mut mappings = Vec::new();
    for source in parts.into_iter().filter(|part| !part.layout.is_empty()) {
        let picked = Selection::all(source.layout.shape());
        let mut target = picked.clone();
        let start = records;
        records = records.checked_add(source.layout.records()).ok_or_else(|| file.damaged(WHAT))?;
        target.0[0] = Axis::run(start..records);
        let from = Encoding::new(record.dtype(), source.order);
        let conversion = Conversion { source: String::new(), from, to: record.dtype().into() };
        mappings.push(Mapping { target, source, picked, conversion });
    }
    Ok(array(record.stacked(records)?, vec![0; record.dtype().size()], mappings))
}

fn array(layout: Layout, fill: Vec<u8>, mappings: Vec<Mapping>) -> Array {
    let mut details = vec![("sources", mappings.len().to_string())];
    let first = mappings.iter().take(1).flat_map(|mapping| &mapping.source.details);
    details.extend(first.filter(|(key, _)| *key != "sources").cloned());
    let payload = Arc::new(VirtualArray::new(layout.clone(), fill, mappings));
    Array { layout, order: ByteOrder::NATIVE, payload, details }
}

fn entries(file: &File, set: &Description, heap: usize, number: usize) -> Result<Vec<Entry>> {
    /// An entry's flags say that a name is that of an earlier entry, or that it has no file name.
    const SHARES: [u8; 2] = [1, 2];
    const IN_SAME_FILE: u8 = 4;
    let bytes = heap::global_object(file, heap, number)?;
    let checked = bytes.split_last_chunk().filter(|(list, sum)| lookup3(list) == **sum);
    let mut fields = file.fields(checked.ok_or_else(|| file.damaged(WHAT))?.0, WHAT);
    let version = fields.byte()?;
    if version > 1 {
        return Err(unsupported(&set.name, format_args!("is a virtual set of version {version}")));
    }
    let mut entries: Vec<Entry> = Vec::new();
    for _ in 0..fields.length()? {
        let flags = if version == 0 { 0 } else { fields.byte()? };
        let mut name = |which: usize| match flags {
            _ if which == 0 && flags & IN_SAME_FILE != 0 => Ok(SAME_FILE.into()),
            _ if flags & SHARES[which] == 0 => fields.text().map(text),
            _ => match entries.get(fields.length()?) {
                Some(earlier) => Ok(earlier.names[which].clone()),
                None => Err(fields.damaged()),
            },
        };
        let names = [name(0)?, name(1)?];
        let selection = |fields: &mut Fields<'_>| match Stored::parse(fields)? {
            Stored::Irregular => {
                let why = "is a virtual set that picks single points, or blocks that form no grid";
                Err(unsupported(&set.name, why))
            }
            selection => Ok(selection),
        };
        entries.push(Entry {
            names,
            picked: selection(&mut fields)?,
            target: selection(&mut fields)?,
        });
    }
    Ok(entries)
}

/// `name` for the block of that number.
fn substitute(name: &str, block: usize) -> String {
    let pieces: Vec<_> = name.split("%%").map(|p| p.replace("%b", &block.to_string())).collect();
    pieces.join("%")
}

struct Builder<'a, S> {
    file: &'a File,
    set: &'a Description,
    sources: &'a mut S,
    mappings: Vec<Mapping>,
    growths: Vec<Growth>,
}

impl<S: Sources> Builder<'_, S> {
    fn add(&mut self, Entry { names, picked, target }: Entry) -> Result<()> {
        let shape = self.set.layout.shape();
        let mut target = match target {
            Stored::All => Selection::all(shape),
            Stored::Some(target) if target.0.len() == shape.len() => target,
            Stored::Some(_) => return Err(self.file.damaged(WHAT)),
            Stored::Nothing | Stored::Irregular => return Ok(()),
        };
        let names_of = |block| names.each_ref().map(|name| substitute(name, block));
        let Some(axis) = target.unlimited_axis() else {
            let (source, picked, name) = self.source(&names_of(0), &picked)?;
            return self.push(target, source, picked, &name);
        };
        let unlimited = target.0[axis].clone();
        if names_of(0) == names_of(1) {
            let (source, mut picked, name) = self.source(&names_of(0), &picked)?;
            let along = picked.unlimited_axis().ok_or_else(|| self.file.damaged(WHAT))?;
            let available = picked.0[along].rank(source.layout.shape()[along]);
            picked.0[along].limit(available);
            target.0[axis].limit(available);
            self.push(target, source, picked, &name)?;
            self.growths.push(Growth { axis, unlimited, available, last_source: name });
            return Ok(());
        }

        // Each block has a source of its own, and the series ends where two in a row are missing.
        let len = unlimited.run_at(0).len();
        for block in 0.. {
            let available = len.checked_mul(block).filter(|&rank| rank < UNLIMITED);
            let available = available.ok_or_else(|| self.file.damaged(WHAT))?;
            if block > 0 && !self.exists(&names_of(block))? && !self.exists(&names_of(block + 1))? {
                let last_source = names_of(block).join("::");
                self.growths.push(Growth { axis, unlimited, available, last_source });
                break;
            }
            let (source, picked, name) = self.source(&names_of(block), &picked)?;
            target.0[axis] = Axis::run(unlimited.run_at(available));
            self.push(target.clone(), source, picked, &name)?;
        }
        Ok(())
    }

    fn exists(&mut self, [file, path]: &[String; 2]) -> Result<bool> {
        self.sources.exists(self.file, file, path)
    }

    /// A source, what is picked from it, and its name.
    fn source(
        &mut self,
        names: &[String; 2],
        picked: &Stored,
    ) -> Result<(Array, Selection, String)> {
        let (source, name) = self.sources.open(self.file, &names[0], &names[1])?;
        let layout = &source.layout;
        let dtype = self.set.layout.dtype();
        if dtype != layout.dtype() && !(dtype.is_arithmetic() && layout.dtype().is_arithmetic()) {
            let why = format_args!("holds {}, which is not converted to {dtype}", layout.dtype());
            return Err(unsupported(&name, why));
        }
        let picked = match picked {
            Stored::Some(picked) if picked.0.len() == layout.shape().len() => picked.clone(),
            Stored::All => Selection::all(layout.shape()),
            _ => return Err(Error::invalid(format!("{name} is {layout}, which has other axes"))),
        };
        Ok((source, picked, name))
    }

    /// Adds a mapping. Fails unless the source, which is called `name`, has all that is picked.
    fn push(
        &mut self,
        target: Selection,
        source: Array,
        picked: Selection,
        name: &str,
    ) -> Result<()> {
        let conversion = Conversion {
            source: name.into(),
            from: Encoding::new(source.layout.dtype(), source.order),
            to: Encoding::new(self.set.layout.dtype(), self.set.order),
        };
        let mapping = Mapping { target, source, picked, conversion };
        let layout = &mapping.source.layout;
        let len =
            |s: &Selection| Layout::new(layout.dtype(), &s.shape()).map(|layout| layout.len());
        let wanted = len(&mapping.target)?;
        if wanted == 0 {
            return Ok(());
        }
        let reach = mapping.picked.0.iter().map(|axis| axis.hull().end);
        if reach.zip(layout.shape()).any(|(end, &len)| end > len) || len(&mapping.picked)? != wanted
        {
            let shape = Layout::new(self.set.layout.dtype(), &mapping.target.shape())?;
            return Err(Error::invalid(format!(
                "{name} is {layout}, which does not give the {shape} that is taken from it. Was \
                 it written to the end?"
            )));
        }
        self.mappings.push(mapping);
        Ok(())
    }
}
