//! The names of an array's chunk files.

use std::fmt::Write;
use std::path::Path;

/// A scheme of names, such as `0.3`, `0/3`, `c/0/3` or `c.0.3`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Keys {
    pub has_prefix: bool,
    pub separator: char,
}

impl Keys {
    /// The defaults of each version.
    pub const V2: Self = Self { has_prefix: false, separator: '.' };
    pub const V3: Self = Self { has_prefix: true, separator: '/' };

    /// The path of the chunk at `cell`, within the array's folder.
    pub fn of(self, cell: &[usize]) -> String {
        let mut key = String::from(if self.has_prefix { "c" } else { "" });
        for at in cell {
            key.extend((!key.is_empty()).then_some(self.separator));
            write!(key, "{at}").expect("a string has room");
        }
        if key.is_empty() { "0".into() } else { key }
    }

    /// Whether `name` is a key, or a part of one between slashes.
    pub fn is_part(name: &str) -> bool {
        let is_number = |part: &str| !part.is_empty() && part.bytes().all(|c| c.is_ascii_digit());
        name == "c" || name.strip_prefix("c.").unwrap_or(name).split('.').all(is_number)
    }

    /// How the chunks in `folder` are named, if some are named otherwise and none in this way. Every
    /// chunk would then seem to be missing. The array has `axes` axes.
    pub fn other_in(self, folder: &Path, axes: usize) -> Option<Self> {
        const SAMPLES: usize = 64;
        let mut other = None;
        for entry in folder.read_dir().ok()?.take(SAMPLES).flatten() {
            let name = entry.file_name();
            let Some(name) = name.to_str().filter(|name| Self::is_part(name)) else { continue };
            let has_prefix = name.starts_with('c');
            let separator = match axes + usize::from(has_prefix) {
                ..=1 => self.separator,
                _ if name.contains('.') => '.',
                _ => '/',
            };
            if (Self { has_prefix, separator }) == self {
                return None;
            }
            other = Some(Self { has_prefix, separator });
        }
        other
    }
}
