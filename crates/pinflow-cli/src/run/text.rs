//! Text files as editors and shells save them: UTF-8 or UTF-16, with or without a byte order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use pinflow::Error;

/// The file's text as UTF-8, as far as it is valid. Fails for a binary file.
pub fn open(path: &Path) -> io::Result<Box<dyn BufRead>> {
    let mut reader = BufReader::with_capacity(256 << 10, File::open(path)?);
    let unit = match reader.fill_buf()? {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, 1..=0x7f, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        head if head.contains(&0) => return Err(io::Error::other("it is not a text file")),
        head => {
            let mark = if head.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
            reader.consume(mark);
            return Ok(Box::new(reader));
        }
    };
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes)?;
    let units: Vec<u16> = bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
    let text = String::from_utf16_lossy(units.strip_prefix(&[0xfeff]).unwrap_or(&units));
    Ok(Box::new(Cursor::new(text)))
}

pub fn cannot_read(path: &Path, error: io::Error) -> Error {
    Error::from(error).context(format_args!("cannot read {}", path.display()))
}
