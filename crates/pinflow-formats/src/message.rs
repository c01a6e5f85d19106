//! The parts that error messages and notices are made of.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

use pinflow::{DType, Error};

pub(crate) fn io_error(error: io::Error, action: &str, path: &Path) -> Error {
    Error::from(error).context(format_args!("{action} {}", path.display()))
}

/// Prints a number as `1,048,576`.
pub(crate) struct Grouped(pub usize);

impl Display for Grouped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            ..1000 => write!(f, "{}", self.0),
            number => write!(f, "{},{:03}", Self(number / 1000), number % 1000),
        }
    }
}

/// Text from a file, quoted and cut to a length that suits a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The first few of `items`, and how many more there are.
pub(crate) fn first_few(items: impl IntoIterator<Item: Display>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        _ if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {} more", shown.join(", "), Grouped(more)),
    }
}

/// The last part of `path`.
pub(crate) fn file_name(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// Why `format` will not do for `dtype`, and what will.
pub(crate) fn cannot_hold(format: &str, dtype: DType) -> String {
    let remedy = match dtype {
        DType::C64 | DType::C128 => "write .npy",
        _ if dtype.is_arithmetic() => "convert them (--dtype f32), or write their bytes to .raw",
        _ => "write their bytes to .raw",
    };
    format!("{format} cannot hold {dtype} elements: {remedy}")
}
