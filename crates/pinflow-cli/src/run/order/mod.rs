//! Reading the file of `--order`. Every index that comes back names a record.
//!
//! Text may have one index a line or many, as people, spreadsheets and NumPy write them. Where it
//! could mean something else, the file is refused rather than guessed at.

mod ambiguities;

use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use pinflow::{Bytes, DType, Error, ErrorKind, Result};
use pinflow_formats::Format;

use self::ambiguities::Ambiguities;
use crate::common::counted;

/// The indices that `path` lists, for an input of `records` records.
pub fn read(path: &Path, records: usize, notices: &mut Vec<String>) -> Result<Vec<usize>> {
    let mut indices =
        if is_array(path) { read_npy(path, records)? } else { read_text(path, records, notices)? };
    if indices.is_empty() {
        return Err(Error::invalid(format!("the order {} lists no indices", path.display())));
    }
    indices.shrink_to_fit();
    Ok(indices)
}

/// The files that [`read`] reads.
pub fn files(path: &Path) -> Result<Vec<PathBuf>> {
    Ok(if is_array(path) { pinflow_formats::open(path)?.files().into() } else { vec![path.into()] })
}

fn is_array(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"))
        || pinflow_formats::split_name(path).1.is_some()
        || path.is_file() && pinflow_formats::detect(path).is_ok_and(|f| f == Format::Npy)
}

/// Makes room for `more` indices. An order can be larger than the process may be.
fn reserve(indices: &mut Vec<usize>, more: usize) -> Result<()> {
    indices.try_reserve(more).map_err(|_| {
        let count = indices.len().saturating_add(more);
        let message = format!(
            "the order is too long for the memory that this process may use: {count} indices take \
             {}. Split it over several runs, or raise the limit",
            Bytes(count.saturating_mul(size_of::<usize>()))
        );
        Error::new(ErrorKind::OutOfMemory, message)
    })
}

fn read_npy(path: &Path, records: usize) -> Result<Vec<usize>> {
    let array = pinflow_formats::open(path)?;
    let layout = array.layout();
    let name = path.display();
    let axes = layout.shape().iter().filter(|&&axis| axis > 1).count();
    if axes > 1 || layout.dtype().check_conversion(DType::F64).is_err() {
        return Err(Error::invalid(format!(
            "the order {name} is {layout}, but must be a list of whole numbers"
        )));
    }
    let mut indices = Vec::new();
    reserve(&mut indices, layout.len()).map_err(|error| error.context(&name))?;
    let mut block = vec![0f64; 8192];
    while indices.len() < layout.len() {
        block.truncate(layout.len() - indices.len());
        pinflow::read_into(&array, indices.len(), &mut block)?;
        for &value in &block {
            let at = |error: Error| error.context(format!("{name}, position {}", indices.len()));
            indices.push(index(value, records).map_err(at)?);
        }
    }
    Ok(indices)
}

fn index(value: f64, records: usize) -> Result<usize> {
    let index = value as usize;
    if index as f64 == value && index < records {
        return Ok(index);
    }
    if value.fract() != 0.0 {
        return Err(Error::invalid(format!("{value} is not a whole number")));
    }
    let hint = if index == records && index > 0 { ". Does the file count from 1?" } else { "" };
    let has = format!("the input has {}, counted from 0", counted(records, "record"));
    Err(Error::new(ErrorKind::OutOfRange, format!("index {value} is out of range: {has}{hint}")))
}

fn read_text(path: &Path, records: usize, notices: &mut Vec<String>) -> Result<Vec<usize>> {
    let unreadable = |error| super::cannot_read(path, error);
    let at = |line: usize, error: Error| error.context(format!("{}, line {line}", path.display()));
    let mut reader = pinflow_formats::open_text(path).map_err(unreadable)?;
    let mut parser =
        Parser { records, ambiguities: Ambiguities::new(records), ..Parser::default() };
    let mut buffer = Vec::new();
    while read_line(&mut reader, &mut buffer).map_err(unreadable)? {
        let content = buffer.strip_suffix(b"\n").unwrap_or(&buffer);
        let end = content.iter().rposition(|&byte| byte != b'\r').map_or(0, |last| last + 1);
        for line in content[..end].split(|&byte| byte == b'\r') {
            parser.take(line).map_err(|error| at(parser.line, error))?;
        }
        buffer.clear();
    }
    if let Some((line, ambiguity)) = parser.ambiguities.first() {
        return Err(at(line, Error::invalid(format!("{ambiguity}. Write one plain index a line"))));
    }
    let skipped =
        |(line, text)| format!("{}, line {line}: {text:?} is taken as a header", path.display());
    notices.extend(parser.header.map(skipped));
    Ok(parser.indices)
}

/// Like `read_until`, but a line that is larger than memory is an error. Tells whether there was one.
fn read_line(reader: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    const STEP: usize = 64 << 10;
    while !line.ends_with(b"\n") {
        line.try_reserve(STEP)?;
        if reader.take(STEP as u64).read_until(b'\n', line)? == 0 {
            break;
        }
    }
    Ok(!line.is_empty())
}

#[derive(Default)]
struct Parser {
    records: usize,
    indices: Vec<usize>,
    /// The number of the line that was taken last, from 1.
    line: usize,
    /// The last line of words before the first index.
    header: Option<(usize, String)>,
    ambiguities: Ambiguities,
}

impl Parser {
    fn take(&mut self, line: &[u8]) -> Result<()> {
        self.line += 1;
        let plain = |sum: u32, digit: &u8| {
            sum.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?)
        };
        if let Some(value) = line.iter().try_fold(0, plain).filter(|_| !line.is_empty()) {
            self.ambiguities.note_plain();
            return self.push(value.into());
        }

        let line = String::from_utf8_lossy(line);
        let line = line.split('#').next().unwrap_or_default().trim();
        let separates = |c: char| c.is_whitespace() || ",;[]()\"'`\u{feff}\u{1a}".contains(c);
        let words = || line.split(separates).filter(|word| !word.is_empty());
        let is_word = |word: &str| {
            !word.starts_with(|c: char| c.is_numeric()) && word.parse::<f64>().is_err()
        };
        if self.indices.is_empty() && words().next().is_some() && words().all(is_word) {
            self.header = Some((self.line, excerpt(line)));
            self.ambiguities.note_header(line, words().count());
            return Ok(());
        }

        let before = self.indices.len();
        for word in words() {
            let value = word.parse().map_err(|_| {
                let word = excerpt(word);
                let advice = match self.ambiguities.has_columns {
                    true => "The table has several columns: keep only the one with the indices",
                    false => "A comment starts with #",
                };
                Error::invalid(format!("{word:?} is not an index. {advice}"))
            })?;
            self.push(value)?;
        }
        self.ambiguities.note(self.line, line, &self.indices[before..]);
        Ok(())
    }

    fn push(&mut self, value: f64) -> Result<()> {
        reserve(&mut self.indices, 1)?;
        self.indices.push(index(value, self.records)?);
        Ok(())
    }
}

fn excerpt(text: &str) -> String {
    text.chars().take(40).collect()
}
