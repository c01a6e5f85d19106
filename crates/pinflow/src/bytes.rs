//! Sizes as people write and read them.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// A size in bytes that prints as `1.5 GiB` and parses from `64MiB`, `1.5G`, `500mb` or `4096`.
///
/// `kB`, `MB`, `GB` and `TB` are powers of 1000. `KiB` and a bare `K`, and so on, are powers of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.max(1).ilog(1024);
        let number = format!("{:.1}", self.0 as f64 / 1024f64.powi(power as i32));
        let unit = if self.0 == 1 { "byte" } else { UNITS[power as usize] };
        f.pad(&format!("{} {unit}", number.trim_end_matches(".0")))
    }
}

impl FromStr for Bytes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase().replace('_', "");
        let number = lower.trim_end_matches(char::is_alphabetic);
        let scale = unit(&lower[number.len()..]);
        let bytes = number.trim().parse::<f64>().ok().zip(scale).map(|(n, scale)| n * scale);
        match bytes {
            Some(bytes) if (0.0..isize::MAX as f64).contains(&bytes) => Ok(Self(bytes as usize)),
            _ => Err(Error::invalid(format!(
                "{text:?} is not a size: write it like 64MiB, 1.5G, 500MB or 4096"
            ))),
        }
    }
}

fn unit(name: &str) -> Option<f64> {
    if matches!(name, "" | "b" | "byte" | "bytes") {
        return Some(1.0);
    }
    let (prefix, rest) = name.split_at_checked(1)?;
    let base: f64 = match rest {
        "" | "i" | "ib" => 1024.0,
        "b" => 1000.0,
        _ => return None,
    };
    Some(base.powi("kmgt".find(prefix)? as i32 + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_type_them() {
        let sizes =
            [("64MiB", 64 << 20), ("1.5G", 3 << 29), ("500mb", 500_000_000), (" 2 KiB ", 2048)];
        for (text, bytes) in sizes.into_iter().chain([("4096", 4096), ("1e6", 1_000_000)]) {
            assert_eq!(text.parse::<Bytes>().unwrap(), Bytes(bytes), "{text}");
        }
        for text in ["", "-1", "MiB", "1,5G", "12 parsecs", "nan", "1e30", "5é"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_in_binary_units() {
        let printed = [0, 1000, 64 << 20, 3 << 29].map(|n| Bytes(n).to_string());
        assert_eq!(printed, ["0 bytes", "1000 bytes", "64 MiB", "1.5 GiB"]);
    }
}
