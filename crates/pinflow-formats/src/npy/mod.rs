//! NumPy's .npy format, versions 1 to 3.

mod fortran;
pub(crate) mod header;

use pinflow::Result;

use self::header::MAGIC;
use crate::dataset::Dataset;
use crate::file::Input;
use crate::format::Format;

const MAX_HEADER_LEN: usize = 1 << 20;

pub(crate) fn open(input: &Input) -> Result<Dataset> {
    let head = input.head(12)?;
    let (start, len) = match head.strip_prefix(MAGIC) {
        Some(&[1, _, a, b, ..]) => (10, u16::from_le_bytes([a, b]) as usize),
        Some(&[2 | 3, _, a, b, c, d]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        Some(&[major @ (0 | 4..), ..]) => {
            return Err(input.unsupported(format_args!("has the unknown .npy version {major}")));
        }
        Some(_) => return Err(input.invalid("ends inside its header. Was the copy cut short?")),
        None => return Err(input.invalid("does not begin with the .npy signature")),
    };
    if len > MAX_HEADER_LEN {
        return Err(
            input.invalid(format_args!("claims a header of {len} bytes; the limit is 1 MiB"))
        );
    }
    let text = input.read(start, len, "its header")?;
    let header = header::parse(&String::from_utf8_lossy(&text), start + len)
        .map_err(|why| input.invalid(why))?;
    let layout = input.layout(header.dtype, &header.shape)?;
    let offset = start + len;
    let dataset = Dataset::plain(Format::Npy, input, offset, layout.clone(), header.order)?;
    let long_axes = header.shape.iter().filter(|&&axis| axis > 1).count();
    if header.fortran && long_axes > 1 && !layout.is_empty() {
        let reordered = fortran::Reordered::new(input, offset, &layout);
        return Ok(dataset.with_payload(header.order, reordered));
    }
    Ok(dataset)
}
