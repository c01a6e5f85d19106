//! Text as editors save it.

use std::borrow::Cow;

/// Drops a byte-order mark, and recodes the text if the mark says UTF-16.
pub(crate) fn to_utf8(bytes: &[u8]) -> Cow<'_, [u8]> {
    let recode = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units).into_bytes().into()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => recode(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => recode(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] => rest.into(),
        _ => bytes.into(),
    }
}
