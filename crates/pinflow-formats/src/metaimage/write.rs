//! The header of an uncompressed, little-endian MetaImage file.

use std::fmt::Display;

use pinflow::{DType, Layout};

use super::header::ELEMENT_TYPES;
use crate::geometry::Geometry;
use crate::message::cannot_hold;

/// The header for `layout`, whose data is in `data_file` or else follows. An error says why not.
pub(crate) fn header(
    layout: &Layout,
    geometry: &Geometry,
    data_file: Option<&str>,
) -> Result<String, String> {
    let dtype = if layout.dtype() == DType::Bool { DType::U8 } else { layout.dtype() };
    let Some((element, _)) = ELEMENT_TYPES.iter().find(|(_, known)| *known == dtype) else {
        return Err(cannot_hold("MetaImage", dtype));
    };
    if layout.is_empty() {
        return Err(format!("MetaImage cannot hold an empty array ({layout}): write .npy"));
    }
    let (sizes, channels) = match layout.shape() {
        [] => (&[1][..], None),
        [sizes @ .., channels] if geometry.channels => (sizes, Some(channels)),
        sizes => (sizes, None),
    };
    let mut text = format!(
        "ObjectType = Image\nNDims = {}\nBinaryData = True\nBinaryDataByteOrderMSB = False\n\
         CompressedData = False\n",
        sizes.len()
    );
    let Geometry { spacing, origin, direction, .. } = geometry;
    for (key, values, count) in [
        ("TransformMatrix", direction, sizes.len() * sizes.len()),
        ("Offset", origin, sizes.len()),
        ("ElementSpacing", spacing, sizes.len()),
    ] {
        let Some(values) = values else { continue };
        if values.len() != count || !values.iter().all(|value| value.is_finite()) {
            return Err(format!("{key} needs {count} finite numbers for {layout}, not {values:?}"));
        }
        text += &line(key, values.iter().map(|value| format!("{value:?}")));
    }
    text += &line("DimSize", sizes.iter().rev());
    text.extend(channels.map(|channels| line("ElementNumberOfChannels", [channels])));
    text += &line("ElementType", [element]);
    Ok(text + &line("ElementDataFile", [data_file.map_or(Ok("LOCAL".into()), literal_name)?]))
}

/// `name`, written so that readers take it for nothing but a file's name.
fn literal_name(name: &str) -> Result<String, String> {
    if name.contains(|c: char| c == '%' || c.is_control()) {
        return Err(
            "a .mhd header cannot name a file with % or a line break in it: write .mha".into()
        );
    }
    let is_plain = name.starts_with(char::is_alphanumeric) && !name.starts_with("LIST");
    Ok(if is_plain { name.into() } else { format!("./{name}") })
}

fn line(key: &str, values: impl IntoIterator<Item = impl Display>) -> String {
    let values: Vec<_> = values.into_iter().map(|value| value.to_string()).collect();
    format!("{key} = {}\n", values.join(" "))
}
