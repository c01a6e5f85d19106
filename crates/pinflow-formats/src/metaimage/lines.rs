//! The `Key = value` lines of a MetaImage header.
//!
//! A user's own fields are passed over. A line that is no field is an error, since it may be a
//! mistyped one, except for a title before the first field and remarks after `ElementDataFile`.
//! Errors are the rest of a sentence about the file.

use std::collections::HashMap;

use encoding_rs::UTF_8;

use crate::message::excerpt;

/// Each key that is used, then its other spellings.
const KEYS: [&[&str]; 15] = [
    &["ObjectType"],
    &["NDims"],
    &["DimSize"],
    &["ElementType"],
    &["ElementNumberOfChannels"],
    &["BinaryData"],
    &["BinaryDataByteOrderMSB", "ElementByteOrderMSB"],
    &["CompressedData"],
    &["CompressedDataSize"],
    &["HeaderSize"],
    &["ElementSpacing"],
    &["ElementSize"],
    &["Offset", "Origin", "Position"],
    &["TransformMatrix", "Rotation", "Orientation"],
    &["ElementDataFile"],
];

/// Keys whose values are numbers, and whose names users give to fields of their own.
const PLAIN_WORDS: [&str; 5] =
    ["Offset", "TransformMatrix", "ElementSize", "HeaderSize", "ElementNumberOfChannels"];

const DATA_FILE: &str = "ElementDataFile";

#[derive(Default)]
pub(super) struct Lines {
    /// The values, by the first spelling of each key.
    pub values: HashMap<&'static str, String>,
    /// The lines after `ElementDataFile = LIST`.
    pub list: String,
    /// The offset of the byte after the line `ElementDataFile = LOCAL`.
    pub local: Option<usize>,
}

impl Lines {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let (text, encoding, _) = UTF_8.decode(bytes);
        // The format's own reader heeds letter case. So a key in another case counts only where
        // the header lacks the exact one: beside that, it is the user's.
        let mut exact = Values::default();
        let mut loose = Values::default();
        let mut lines = Self::default();
        let mut has_begun = false;
        for (index, line) in text.split_inclusive(['\r', '\n']).enumerate() {
            let line = line.trim_matches(|c: char| c.is_whitespace() || c == '\u{1a}');
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let pair = split(line);
            let known = pair.and_then(|(name, value)| Some((name, key(name)?, value)));
            let data_file = exact.found.get(DATA_FILE).or(loose.found.get(DATA_FILE));
            if let Some((name, names, value)) = known {
                let value = clean(names[0], value);
                let is_exact = names.contains(&name);
                if name == names[0] || !is_users_own_field(names[0], value) {
                    if is_exact { &mut exact } else { &mut loose }.set(names[0], value);
                }
                if names[0] == DATA_FILE && value.eq_ignore_ascii_case("LOCAL") {
                    if encoding != UTF_8 {
                        return Err(
                            "was saved as UTF-16 text, which destroys the data in it".into()
                        );
                    }
                    lines.local = Some(end_of_line(bytes, index));
                    break;
                }
            } else if data_file.is_some_and(|name| list_suffix(name).is_some()) {
                lines.list.extend([unquote(line), "\n"]);
            } else if pair.is_none() && ((has_begun && data_file.is_none()) || names_a_key(line)) {
                return Err(format!("has a line that is not `Key = value`: {}", excerpt(line)));
            }
            has_begun |= pair.is_some();
        }
        if bytes.contains(&0) && exact.found.is_empty() && loose.found.is_empty() {
            return Err(
                "has no MetaImage header in UTF-8, or in UTF-16 with a byte order mark".into()
            );
        }
        loose.conflicts.retain(|key, _| !exact.found.contains_key(key));
        if let Some(conflict) =
            exact.conflicts.into_values().chain(loose.conflicts.into_values()).min()
        {
            return Err(conflict);
        }
        lines.values = loose.found.into_iter().chain(exact.found).collect();
        Ok(lines)
    }
}

#[derive(Default)]
struct Values {
    found: HashMap<&'static str, String>,
    /// The error for each key that has two different values.
    conflicts: HashMap<&'static str, String>,
}

impl Values {
    fn set(&mut self, key: &'static str, value: &str) {
        let differ = |earlier: &String| {
            !earlier.to_lowercase().split_whitespace().eq(value.to_lowercase().split_whitespace())
        };
        if let Some(earlier) = self.found.insert(key, value.into()).filter(differ) {
            let [earlier, later] = [&earlier, value].map(excerpt);
            self.conflicts.insert(key, format!("gives {key} twice: as {earlier} and as {later}"));
        }
    }
}

/// If the value of `ElementDataFile` announces a list, how many axes each file has, if it says.
pub(super) fn list_suffix(value: &str) -> Option<Option<usize>> {
    let (word, rest) = value.split_at_checked(4)?;
    let axes = rest.trim().trim_end_matches(['D', 'd']).trim().parse().ok();
    (word.eq_ignore_ascii_case("LIST") && (rest.is_empty() || axes.is_some())).then_some(axes)
}

/// The name and the value, if the line is a field.
fn split(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once(['=', ':'])?;
    let name = name.trim();
    // As in `CompressedData True # see: notes`.
    let is_in_comment = name.contains('#') && names_a_key(name);
    (!name.is_empty() && !is_in_comment).then_some((name, value))
}

/// The spellings of the key `name`.
fn key(name: &str) -> Option<&'static [&'static str]> {
    KEYS.into_iter().find(|names| names.iter().any(|known| known.eq_ignore_ascii_case(name)))
}

/// Whether the first word of `line` is a key.
fn names_a_key(line: &str) -> bool {
    line.split(|c: char| !c.is_ascii_alphabetic()).next().and_then(key).is_some()
}

/// Whether the line is a user's own field that shares a key's name, such as `orientation = axial`.
fn is_users_own_field(key: &str, value: &str) -> bool {
    let is_number = value.starts_with(|c: char| c.is_ascii_digit() || "+-.([".contains(c));
    PLAIN_WORDS.contains(&key) && !is_number
}

fn clean<'a>(key: &str, value: &'a str) -> &'a str {
    // A file's name may have a # in it.
    let comment = value.find('#').filter(|_| key != DATA_FILE);
    unquote(value[..comment.unwrap_or(value.len())].trim())
}

fn unquote(text: &str) -> &str {
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(text)
}

/// Where the line `index` ends, if CR and LF each end one, but past the LF of a CR LF.
fn end_of_line(bytes: &[u8], index: usize) -> usize {
    let is_break = |byte: &u8| matches!(byte, b'\r' | b'\n');
    let end: usize = bytes.split_inclusive(is_break).take(index + 1).map(<[u8]>::len).sum();
    // Where lines end in a CR alone, an LF is data.
    let first_break = bytes.iter().position(is_break).map(|at| &bytes[at..]);
    let ends_in_cr = matches!(first_break, Some([b'\r', next, ..]) if *next != b'\n');
    end + usize::from(!ends_in_cr && bytes[end - 1..].starts_with(b"\r\n"))
}
