//! NumPy's .npy format, versions 1 to 3.

mod fortran;
pub(crate) mod header;

use std::ops::Range;

use pinflow::{Layout, Result};

use self::fortran::Reordered;
use self::header::{Header, MAGIC, Refusal};
use crate::dataset::{Dataset, check_surplus};
use crate::file::Input;
use crate::format::Format;
use crate::payload::{Payload, Plain};

/// The signature, the version and the header's length lie within so many bytes.
pub(crate) const PREFIX_LEN: usize = 12;
const MAX_HEADER_LEN: usize = 1 << 20;

pub(crate) fn open(input: &Input) -> Result<Dataset> {
    let text = header_text(&input.head(PREFIX_LEN)?).map_err(|why| input.invalid(why))?;
    let offset = text.end;
    let text = input.read(text.start, text.len(), "its header")?;
    let header = header::parse(&String::from_utf8_lossy(&text), Some(offset))
        .map_err(|(Refusal::Damage(why) | Refusal::Type(why))| input.invalid(why))?;
    let layout = input.layout(header.dtype, &header.shape)?;
    let notice = check_surplus(input, &layout, input.check_payload(offset, &layout)?)?;
    let elements = Plain { input: input.clone(), offset };
    let dataset = dataset(Format::Npy, input, 0, layout, &header, elements);
    Ok(Dataset { notices: notice.into_iter().collect(), ..dataset })
}

/// Where the header's text lies. An error is the rest of a sentence about the file.
pub(crate) fn header_text(prefix: &[u8]) -> Result<Range<usize>, String> {
    let (start, len) = match prefix.strip_prefix(MAGIC) {
        Some(&[1, _, a, b, ..]) => (10, u16::from_le_bytes([a, b]) as usize),
        Some(&[2 | 3, _, a, b, c, d]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        Some(&[major @ (0 | 4..), ..]) => {
            return Err(format!("has the unknown .npy version {major}"));
        }
        Some(_) => return Err("ends inside its header. Was the copy cut short?".into()),
        None => return Err("does not begin with the .npy signature".into()),
    };
    if len > MAX_HEADER_LEN {
        return Err(format!("claims a header of {len} bytes; the limit is 1 MiB"));
    }
    Ok(start..start + len)
}

/// The array of the .npy file that begins at byte `start` of `input`, given its stored `elements`.
pub(crate) fn dataset(
    format: Format,
    input: &Input,
    start: usize,
    layout: Layout,
    header: &Header,
    elements: impl Payload + 'static,
) -> Dataset {
    let long_axes = header.shape.iter().filter(|&&axis| axis > 1).count();
    if header.fortran && long_axes > 1 && !layout.is_empty() {
        let reordered = Reordered::new(input, start, &layout, Box::new(elements));
        return Dataset::new(format, input, layout, header.order, reordered);
    }
    Dataset::new(format, input, layout, header.order, elements)
}
