//! A folder that is a Zarr array or group, and its JSON documents.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinflow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::file::Input;
use crate::pool::Pool;

pub(crate) const V3: &str = "zarr.json";
pub(crate) const V2_ARRAY: &str = ".zarray";
pub(crate) const V2_GROUP: &str = ".zgroup";
pub(crate) const V2_ATTRIBUTES: &str = ".zattrs";
pub(crate) const V2_CONSOLIDATED: &str = ".zmetadata";

const MAX_DOCUMENT: usize = 256 << 20;
/// The most bytes that a byte of JSON takes once it is parsed.
const PARSED_SIZE: usize = 48;
/// Python writes these without quotes, which JSON does not allow.
const BARE_WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Version {
    Two,
    Three,
}

pub(crate) struct Node {
    pub folder: PathBuf,
    pub version: Version,
    pub is_array: bool,
    /// The file of the `document`.
    pub input: Input,
    pub document: Value,
    pub attributes: Value,
}

impl Node {
    /// `None` if the folder has no metadata. Where it has both versions, 3 counts.
    pub fn read(folder: &Path, pool: &Arc<Pool>) -> Result<Option<Self>> {
        let Some(name) = document_in(folder) else { return Ok(None) };
        let input = Input::open(&folder.join(name), pool)?;
        let mut document: Value = parse(&input)?;
        let version = if name == V3 { Version::Three } else { Version::Two };
        let (is_array, attributes) = match (version, document["zarr_format"].as_u64()) {
            (Version::Three, Some(3)) => {
                (document["node_type"] != "group", document["attributes"].take())
            }
            (Version::Two, Some(2)) => match folder.join(V2_ATTRIBUTES) {
                path if path.is_file() => (name == V2_ARRAY, parse(&Input::open(&path, pool)?)?),
                _ => (name == V2_ARRAY, Value::Null),
            },
            (_, Some(other)) => {
                return Err(
                    input.unsupported(format_args!("has zarr_format {other}, which is not read"))
                );
            }
            (_, None) => return Err(input.invalid("has no zarr_format")),
        };
        Ok(Some(Self { folder: folder.to_owned(), version, is_array, input, document, attributes }))
    }
}

/// The name of the file that makes `folder` an array or a group.
pub(crate) fn document_in(folder: &Path) -> Option<&'static str> {
    [V3, V2_ARRAY, V2_GROUP].into_iter().find(|name| folder.join(name).symlink_metadata().is_ok())
}

/// Parses a document. Each of Python's bare words becomes a string that begins with a zero byte.
pub(crate) fn parse<T: DeserializeOwned>(input: &Input) -> Result<T> {
    if input.len() > MAX_DOCUMENT {
        return Err(input.unsupported("is over 256 MiB, the limit for Zarr metadata"));
    }
    input.check_room(input.len() * PARSED_SIZE, "it")?;
    let bytes = input.read(0, input.len(), "it")?;
    serde_json::from_str(&quote_bare_words(&input.decode(&bytes, "it")?))
        .map_err(|why| input.invalid(format_args!("is not valid Zarr metadata: {why}")))
}

/// Undoes what [`parse`] did to bare words, in a document that is written back.
pub(crate) fn restore_bare_words(text: String) -> String {
    BARE_WORDS.iter().fold(text, |text, word| text.replace(&quoted(word), word))
}

fn quoted(word: &str) -> String {
    format!("\"\\u0000{word}\"")
}

fn quote_bare_words(mut text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    let mut in_string = false;
    let mut is_escaped = false;
    while let Some(next) = text.chars().next() {
        if !in_string && let Some(word) = BARE_WORDS.iter().find(|word| text.starts_with(*word)) {
            result += &quoted(word);
            text = &text[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !is_escaped;
        is_escaped = next == '\\' && !is_escaped;
        result.push(next);
        text = &text[next.len_utf8()..];
    }
    result
}

/// A list of whole numbers.
pub(super) fn sizes(value: &Value) -> Option<Vec<usize>> {
    value.as_array()?.iter().map(|size| Some(size.as_u64()? as usize)).collect()
}

/// A list of numbers.
pub(super) fn reals(value: &Value) -> Option<Vec<f64>> {
    value.as_array()?.iter().map(Value::as_f64).collect()
}

/// The name of an extension in version 3, which is an object or just that name.
pub(super) fn name_of(extension: &Value) -> &str {
    extension.as_str().or(extension["name"].as_str()).unwrap_or_default()
}
