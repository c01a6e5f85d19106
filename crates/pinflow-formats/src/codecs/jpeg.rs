//! JPEG with 8-bit samples, baseline or progressive.

use pinflow::{Error, Result};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::memory::{check_room, zeroed};

/// No image decodes to more than so many times its size.
pub(crate) const MAX_RATIO: usize = 4096;

/// The image that a chunk is expected to hold.
pub(crate) struct Expected {
    pub width: usize,
    /// The image may have more rows than are wanted, up to this number.
    pub max_height: usize,
    pub components: usize,
    /// Whether three components are red, green and blue already, unless a JFIF header denies it.
    pub is_rgb: bool,
}

/// Fills `out` with the first rows. YCbCr becomes RGB.
///
/// `tables` is empty, or a JPEG stream that holds the tables which `stored` lacks.
pub(crate) fn decode(tables: &[u8], stored: &[u8], image: &Expected, out: &mut [u8]) -> Result<()> {
    const START: &[u8] = b"\xff\xd8";
    const END: &[u8] = b"\xff\xd9";
    let is_jfif = stored.get(6..10) == Some(b"JFIF");
    // A progressive image is held as coefficients of two bytes each.
    check_room(stored.len() + 4 * image.max_height * image.width * image.components)?;
    let stream = match (tables.strip_suffix(END), stored.strip_prefix(START)) {
        (Some(tables), Some(scan)) => &[tables, scan].concat(),
        _ => stored,
    };
    let options = DecoderOptions::default().set_strict_mode(true);
    let options = options.set_max_width(u16::MAX.into()).set_max_height(u16::MAX.into());
    let mut headers = JpegDecoder::new_with_options(ZCursor::new(stream), options);
    headers.decode_headers().map_err(failed)?;
    let (info, colours) =
        headers.info().zip(headers.input_colorspace()).ok_or_else(super::damaged)?;
    let [width, height] = [info.width, info.height].map(usize::from);
    let components = usize::from(info.components);
    let len = width * height * components;
    if (width, components) != (image.width, image.components)
        || height > image.max_height
        || len < out.len()
    {
        let found = format!("{height} x {width} x {components}");
        return Err(Error::invalid(format!("it holds a JPEG image of the wrong size, {found}")));
    }
    let colours = match colours {
        ColorSpace::YCbCr if is_jfif || !image.is_rgb => ColorSpace::RGB,
        ColorSpace::YCCK => return Err(Error::invalid("it holds a JPEG image in YCCK colour")),
        stored => stored,
    };
    let options = options.jpeg_set_out_colorspace(colours);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(stream), options);
    if len == out.len() {
        return decoder.decode_into(out).map_err(failed);
    }
    let mut whole = zeroed(len)?;
    decoder.decode_into(&mut whole).map_err(failed)?;
    out.copy_from_slice(&whole[..out.len()]);
    Ok(())
}

fn failed(error: DecodeErrors) -> Error {
    Error::invalid(format!("its JPEG data is damaged, or lossless: {}", error.to_string().trim()))
}
