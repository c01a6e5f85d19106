//! Text as editors and shells save it: UTF-8, or whatever its byte order mark says.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Opens a text file that goes with the data, such as a list of indices, to be read as UTF-8.
///
/// A byte order mark is dropped, and selects UTF-16 if it is that encoding's. A binary file is
/// [`io::ErrorKind::InvalidData`].
pub fn open_text(path: impl AsRef<Path>) -> io::Result<Box<dyn BufRead + Send>> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    let mut text = decoder.utf8_passthru(true).strip_bom(true).build(File::open(path)?);
    let mut head = Vec::new();
    text.by_ref().take(4096).read_to_end(&mut head)?;
    if head.contains(&0) {
        let why = "it is not a text file in UTF-8, or in UTF-16 with a byte order mark";
        return Err(io::Error::new(io::ErrorKind::InvalidData, why));
    }
    Ok(Box::new(BufReader::with_capacity(256 << 10, Cursor::new(head).chain(text))))
}
