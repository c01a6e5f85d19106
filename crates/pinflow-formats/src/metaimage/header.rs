//! The values of a MetaImage header, as programs write them and as people type them.
//!
//! A value that makes no sense is an error. Errors are the rest of a sentence about the file.

use std::collections::HashMap;

use pinflow::{ByteOrder, DType};

use super::lines::{Lines, list_suffix};
use crate::message::excerpt;

type Result<T> = std::result::Result<T, String>;

/// The first name of a type is the one that is written.
pub(super) const ELEMENT_TYPES: [(&str, DType); 12] = [
    ("MET_UCHAR", DType::U8),
    ("MET_CHAR", DType::I8),
    ("MET_USHORT", DType::U16),
    ("MET_SHORT", DType::I16),
    ("MET_UINT", DType::U32),
    ("MET_INT", DType::I32),
    ("MET_ULONG", DType::U32),
    ("MET_LONG", DType::I32),
    ("MET_ULONG_LONG", DType::U64),
    ("MET_LONG_LONG", DType::I64),
    ("MET_FLOAT", DType::F32),
    ("MET_DOUBLE", DType::F64),
];

pub(super) struct Header {
    values: HashMap<&'static str, String>,
    /// The lines after `ElementDataFile = LIST`.
    pub list: String,
    /// The offset of the byte after the line `ElementDataFile = LOCAL`.
    pub local: Option<usize>,
}

impl Header {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let Lines { values, list, local } = Lines::parse(bytes)?;
        Ok(Self { values, list, local })
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }

    pub fn required(&self, key: &str) -> Result<&str> {
        self.text(key).filter(|value| !value.is_empty()).ok_or_else(|| match self.local {
            Some(_) => {
                format!("has no {key} before `ElementDataFile = LOCAL`, which ends a header")
            }
            None => format!("has no {key} in its MetaImage header"),
        })
    }

    /// If the data is in a list of files, how many axes each of them has, where that is given.
    pub fn list_suffix(&self) -> Option<Option<usize>> {
        list_suffix(self.text("ElementDataFile")?)
    }

    /// The value of `key` as `parse` reads it. `wanted` says what would have been right.
    fn value<T>(
        &self,
        key: &str,
        wanted: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = |text| format!("has {key} = {}, which should be {wanted}", excerpt(text));
        self.text(key).map(|text| parse(text).ok_or_else(|| wrong(text))).transpose()
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.value(key, "True or False", |text| match &*text.to_ascii_lowercase() {
            "true" | "t" | "1" => Some(true),
            "false" | "f" | "0" => Some(false),
            _ => None,
        })
    }

    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.value(key, "a whole number", whole_number)
    }

    pub fn byte_order(&self) -> Result<ByteOrder> {
        let big = self.flag("BinaryDataByteOrderMSB")? == Some(true);
        Ok(if big { ByteOrder::Big } else { ByteOrder::Little })
    }

    pub fn dtype(&self) -> Result<DType> {
        let given = self.required("ElementType")?;
        let name = given.to_ascii_uppercase();
        let found =
            ELEMENT_TYPES.iter().find(|(known, _)| *known == name.trim_end_matches("_ARRAY"));
        found.map(|&(_, dtype)| dtype).ok_or_else(|| {
            let known = ELEMENT_TYPES.map(|(name, _)| name).join(", ");
            format!("has ElementType = {}, which should be one of {known}", excerpt(given))
        })
    }

    /// The length of each axis, the fastest first.
    pub fn sizes(&self) -> Result<Vec<usize>> {
        self.required("DimSize")?;
        let sizes = self.value("DimSize", "whole numbers above zero", |text| {
            let words = text.split(|c: char| c.is_whitespace() || matches!(c, ',' | 'x' | 'X'));
            let size = |word| whole_number(word).filter(|&size| size > 0);
            let sizes: Vec<_> =
                words.filter(|word| !word.is_empty()).map(size).collect::<Option<_>>()?;
            (!sizes.is_empty()).then_some(sizes)
        });
        let sizes = sizes?.unwrap_or_default();
        match self.count("NDims")? {
            Some(axes) if axes != sizes.len() => {
                Err(format!("has NDims = {axes}, but {} numbers in DimSize", sizes.len()))
            }
            _ => Ok(sizes),
        }
    }

    /// Exactly `count` real numbers, with decimal points or decimal commas.
    pub fn reals(&self, key: &str, count: usize) -> Result<Option<Vec<f64>>> {
        self.value(key, &format!("{count} numbers"), |text| {
            let parse =
                |word: &str| word.trim().trim_end_matches(',').replace(',', ".").parse().ok();
            let complete = |numbers: &Vec<f64>| {
                numbers.len() == count && numbers.iter().all(|number| number.is_finite())
            };
            let spaced = text.split_whitespace().map(parse).collect::<Option<_>>().filter(complete);
            spaced.or_else(|| text.split(',').map(parse).collect::<Option<_>>().filter(complete))
        })
    }
}

/// Also takes `512.0`, as scripts print it, but not `1.000`, which may mean a thousand.
fn whole_number(text: &str) -> Option<usize> {
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}
