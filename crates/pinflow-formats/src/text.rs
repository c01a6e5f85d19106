//! Text as editors and shells save it: UTF-8 or UTF-16, with or without a byte order mark.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

const MARK: &[u8] = "\u{feff}".as_bytes();
/// UTF-16 is recoded in memory.
const MOST_UTF16_BYTES: usize = 1 << 30;

/// Opens a text file that goes with the data, such as a list of indices, to be read as UTF-8.
///
/// It drops a byte order mark and recodes UTF-16. A binary file is [`io::ErrorKind::InvalidData`].
pub fn open_text(path: impl AsRef<Path>) -> io::Result<Box<dyn BufRead + Send>> {
    let refuse = |why: &str| Err(io::Error::new(io::ErrorKind::InvalidData, why));
    let mut reader = BufReader::with_capacity(256 << 10, File::open(path)?);
    let head = reader.fill_buf()?;
    if utf16_unit(head).is_some() {
        let mut bytes = Vec::new();
        if reader.take(MOST_UTF16_BYTES as u64).read_to_end(&mut bytes)? == MOST_UTF16_BYTES {
            return refuse("it is UTF-16 text of 1 GiB or more: save it as UTF-8");
        }
        return Ok(Box::new(Cursor::new(to_utf8(&bytes).into_owned())));
    } else if head.contains(&0) {
        return refuse("it is not a text file");
    } else if head.starts_with(MARK) {
        reader.consume(MARK.len());
    }
    Ok(Box::new(reader))
}

/// The same for text that has been read.
pub(crate) fn to_utf8(bytes: &[u8]) -> Cow<'_, [u8]> {
    let Some(unit) = utf16_unit(bytes) else {
        return bytes.strip_prefix(MARK).unwrap_or(bytes).into();
    };
    let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16_lossy(units.strip_prefix(&[0xfeff]).unwrap_or(&units)).into_bytes().into()
}

/// How to read a pair of bytes, if the text that begins with `head` is UTF-16.
fn utf16_unit(head: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match head {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, 1..=0x7f, 0, ..] => Some(u16::from_le_bytes),
        [0xfe, 0xff, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}
