//! Headerless files, whose layout the user gives.
//!
//! The file's size is the only check on that layout, so it has to fit exactly. Only someone who
//! gives an offset is taken to be picking a part on purpose.

use pinflow::{ByteOrder, Layout, Result};

use crate::dataset::{Dataset, Kind};
use crate::file::Input;
use crate::format::Format;
use crate::message::Grouped;
use crate::payload::Plain;

/// What the user says that each headerless file holds.
#[derive(Clone, Debug)]
pub(crate) enum Raw {
    /// An array, from a byte offset on.
    Array(Layout, usize),
    /// One or more records.
    Records(Layout),
}

pub(crate) fn open(input: &Input, raw: &Raw) -> Result<Dataset> {
    match raw {
        Raw::Array(layout, offset) => open_array(input, layout, *offset),
        Raw::Records(record) if input.len() > 0 && input.len().is_multiple_of(record.bytes()) => {
            open_array(input, &record.stacked(input.len() / record.bytes())?, 0)
                .map(|dataset| Dataset { kind: Kind::Stack, ..dataset })
        }
        Raw::Records(record) => Err(input.invalid(format_args!(
            "holds {} bytes, which is not one or more records of {record} ({} bytes each)",
            Grouped(input.len()),
            Grouped(record.bytes())
        ))),
    }
}

fn open_array(input: &Input, layout: &Layout, offset: usize) -> Result<Dataset> {
    let held = input.len().saturating_sub(offset);
    let after = if offset == 0 { String::new() } else { format!(" after offset {offset}") };
    let sizes = format!(
        "holds {} bytes{after}, but {layout} takes {}",
        Grouped(held),
        Grouped(layout.bytes())
    );
    if held < layout.bytes() || (held > layout.bytes() && offset == 0) {
        let record = layout.record();
        let hint = match held.checked_rem(record.bytes()) {
            Some(0) if held > 0 => {
                format!("; it has room for {} of {record}", held / record.bytes())
            }
            _ => String::new(),
        };
        return Err(
            input.invalid(format_args!("{sizes}{hint}. Check the shape, the type and the offset"))
        );
    }
    let payload = Plain { input: input.clone(), offset };
    let mut dataset = Dataset::new(Format::Raw, input, layout.clone(), ByteOrder::Little, payload);
    if held > layout.bytes() {
        dataset.notices.push(input.says(format_args!("{sizes}; the rest is not read")));
    }
    Ok(dataset)
}
