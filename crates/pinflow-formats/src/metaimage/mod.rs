//! MetaImage: a text header, with the data after it (.mha), beside it (.mhd) or in a file a slice.

mod header;
mod lines;
pub(crate) mod write;

use pinflow::{Layout, Result};

use self::header::Header;
use crate::dataset::Dataset;
use crate::dataset::{Kind, check_surplus};
use crate::file::Input;
use crate::format::Format;
use crate::geometry::Geometry;
use crate::message::excerpt;
use crate::payload::{Payload, Plain, split};
use crate::stream::Stream;

const USUAL_HEADER_LEN: usize = 16 << 10;
const MAX_HEADER_LEN: usize = 16 << 20;

pub(crate) fn open(input: &Input) -> Result<Dataset> {
    let invalid = |why: String| input.invalid(why);
    let header = read_header(input)?;
    if let Some(object) = header.text("ObjectType").filter(|o| !o.eq_ignore_ascii_case("Image")) {
        return Err(input.unsupported(format_args!("holds a {}, not an Image", excerpt(object))));
    }
    if header.flag("BinaryData").map_err(invalid)? == Some(false) {
        return Err(input.unsupported("has BinaryData = False: numbers as text are not read"));
    }
    let sizes = header.sizes().map_err(invalid)?;
    let channels = header.count("ElementNumberOfChannels").map_err(invalid)?.unwrap_or(1);
    if channels == 0 {
        return Err(input.invalid("has ElementNumberOfChannels = 0"));
    }
    let dtype = header.dtype().map_err(invalid)?;
    let layout_of = |sizes: &[usize]| {
        let shape = sizes.iter().rev().copied().chain((channels > 1).then_some(channels));
        input.layout(dtype, &shape.collect::<Vec<_>>())
    };
    let layout = layout_of(&sizes)?;
    let (files, axes) = data_files(input, &header, &sizes)?;
    let share = layout_of(&sizes[..axes])?;

    let mut notices = Vec::new();
    let located = files.iter().map(|file| locate(input, &header, file, &share, &mut notices));
    let slices = Slices { len: share.bytes(), slices: located.collect::<Result<_>>()? };
    let order = header.byte_order().map_err(invalid)?;
    let mut dataset = Dataset::new(Format::MetaImage, input, layout, order, slices);
    if header.local.is_none() {
        files.iter().for_each(|file| dataset.add_file(file));
    }
    dataset.kind = Kind::of_image_axes(sizes.len());
    dataset.geometry = geometry(&header, sizes.len(), channels > 1).map_err(invalid)?;
    dataset.notices = notices;
    Ok(dataset)
}

/// The one file that holds the data of the header `input`, if it has one of its own.
pub(crate) fn data_file(input: &Input) -> Option<Input> {
    let header = read_header(input).ok().filter(|header| header.local.is_none())?;
    let (mut files, _) = data_files(input, &header, &header.sizes().ok()?).ok()?;
    files.pop().filter(|_| files.is_empty())
}

fn read_header(input: &Input) -> Result<Header> {
    let complete = |header: &Header| header.local.is_some_and(|end| end < USUAL_HEADER_LEN);
    if let Some(header) = Header::parse(&input.head(USUAL_HEADER_LEN)?).ok().filter(complete) {
        return Ok(header);
    }
    let head = input.head(MAX_HEADER_LEN)?;
    // As text, a byte may take three. Parts of that are copied.
    input.check_room(6 * head.len(), "its header")?;
    let header = Header::parse(&head).map_err(|why| input.invalid(why))?;
    if header.local.is_none() && input.len() > MAX_HEADER_LEN {
        return Err(input.invalid("has no MetaImage header that ends within 16 MiB"));
    }
    Ok(header)
}

fn geometry(header: &Header, axes: usize, channels: bool) -> Result<Geometry, String> {
    let spacing = ["ElementSpacing", "ElementSize"].into_iter().find(|k| header.text(k).is_some());
    Ok(Geometry {
        spacing: spacing.map_or(Ok(None), |key| header.reals(key, axes))?,
        origin: header.reals("Offset", axes)?,
        direction: header.reals("TransformMatrix", axes * axes)?,
        channels,
        ..Geometry::default()
    })
}

/// The files that hold the data, and how many of the fastest axes each of them spans.
fn data_files(input: &Input, header: &Header, sizes: &[usize]) -> Result<(Vec<Input>, usize)> {
    let name = header.required("ElementDataFile").map_err(|why| input.invalid(why))?;
    let open = |name: &str| {
        let from_windows = |error| input.sibling(name.replace('\\', "/")).map_err(|_| error);
        let retry = |error| if name.contains('\\') { from_windows(error) } else { Err(error) };
        input.sibling(name).or_else(retry).map_err(|error| match name.contains('\u{fffd}') {
            true => error.context("the header is not UTF-8: save it so"),
            false => error,
        })
    };
    let check_count = |axes: usize, count: usize| match sizes[axes..].iter().product::<usize>() {
        needed if needed == count => Ok(()),
        needed => {
            Err(input.invalid(format_args!("names {count} data files; DimSize needs {needed}")))
        }
    };
    if header.local.is_some() {
        Ok((vec![input.clone()], sizes.len()))
    } else if let Some(axes) = header.list_suffix() {
        let axes = axes.unwrap_or(sizes.len() - 1).min(sizes.len());
        check_count(axes, header.list.lines().count())?;
        Ok((header.list.lines().map(open).collect::<Result<_>>()?, axes))
    } else if let Some(series) =
        Series::parse(name).filter(|_| !input.path().with_file_name(name).exists())
    {
        let axes = sizes.len() - 1;
        check_count(axes, series.count().unwrap_or(sizes[axes]))?;
        Ok(((0..sizes[axes]).map(|i| open(&series.name(i))).collect::<Result<_>>()?, axes))
    } else {
        Ok((vec![open(name)?], sizes.len()))
    }
}

/// Finds the elements of `layout` in `file`.
fn locate(
    input: &Input,
    header: &Header,
    file: &Input,
    layout: &Layout,
    notices: &mut Vec<String>,
) -> Result<Box<dyn Payload>> {
    let invalid = |why: String| input.invalid(why);
    let compressed = header.flag("CompressedData").map_err(invalid)? == Some(true);
    let stored = match compressed {
        true => header.count("CompressedDataSize").map_err(invalid)?,
        false => Some(layout.bytes()),
    };
    let start = header.local.unwrap_or(0);
    let offset = match header.text("HeaderSize") {
        // The data is the end of the file.
        Some("-1") => stored.map_or(0, |stored| file.len().saturating_sub(stored)),
        _ => header.count("HeaderSize").map_err(invalid)?.unwrap_or(0),
    };
    let offset = offset.max(start);
    if compressed {
        return Ok(Box::new(Stream::zlib(file, offset, layout)?));
    }
    let surplus = file.check_payload(offset, layout)?;
    if surplus > 0 && header.local == Some(offset) {
        // An editor's blank line before the data, or its CRs inside, would shift every element.
        let ending = file.read(file.len() - surplus.min(3), surplus.min(3), "its end")?;
        if !matches!(&*ending, b"\n" | b"\r\n") {
            return Err(file.invalid(format_args!(
                "has {surplus} bytes more than the {layout} that its header promises. Is the \
                 header wrong, or was the file saved by a text editor?"
            )));
        }
    }
    notices.extend(check_surplus(file, layout, surplus)?);
    Ok(Box::new(Plain { input: file.clone(), offset }))
}

/// Payloads of `len` bytes each, one after another.
struct Slices {
    len: usize,
    slices: Vec<Box<dyn Payload>>,
}

impl Payload for Slices {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        split(self.len, offset, out).try_for_each(|(i, at, out)| self.slices[i].read(at, out))
    }

    fn granule(&self) -> Option<usize> {
        self.slices.first()?.granule()
    }

    fn as_plain(&self) -> Option<&Plain> {
        self.slices.first().filter(|_| self.slices.len() == 1)?.as_plain()
    }
}

/// Numbered files, given as `slice%03d.raw FIRST LAST STEP`.
struct Series<'a> {
    prefix: &'a str,
    suffix: &'a str,
    zeros: bool,
    width: usize,
    first: i64,
    last: Option<i64>,
    step: i64,
}

impl<'a> Series<'a> {
    fn parse(mut text: &'a str) -> Option<Self> {
        let mut numbers = Vec::new();
        while let Some((rest, word)) = text.rsplit_once(char::is_whitespace) {
            let Ok(number) = word.parse::<i32>() else { break };
            numbers.push(i64::from(number));
            text = rest.trim_end();
        }
        let (prefix, rest) = text.trim_matches('"').split_once('%')?;
        let (width, suffix) = rest.split_once(['d', 'i', 'u'])?;
        Some(Self {
            prefix,
            suffix,
            zeros: width.starts_with(['0', '.']),
            width: format!("0{}", width.trim_start_matches('.')).parse::<u8>().ok()?.into(),
            first: numbers.pop().unwrap_or(1),
            last: numbers.pop(),
            step: numbers.pop().unwrap_or(1),
        })
        .filter(|series| series.step != 0)
    }

    fn count(&self) -> Option<usize> {
        self.last.map(|last| usize::try_from((last - self.first) / self.step + 1).unwrap_or(0))
    }

    fn name(&self, index: usize) -> String {
        let Self { prefix, suffix, width, .. } = self;
        match self.first + index as i64 * self.step {
            number if self.zeros => format!("{prefix}{number:0width$}{suffix}"),
            number => format!("{prefix}{number:width$}{suffix}"),
        }
    }
}
