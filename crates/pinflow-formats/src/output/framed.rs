//! The formats that are a frame of known size around one run of little-endian elements.
//!
//! The frame is written first, so the workers can then write their ranges in any order.

use std::ops::Range;
use std::path::Path;

use pinflow::{ByteOrder, Drain, Encoding, Hints, Layout, Result, Sink};

use super::detached::DetachedHeader;
use super::sink::{Body, Output};
use super::staged::Staged;
use super::{Request, refusal};
use crate::file::Input;
use crate::format::Format;
use crate::message::excerpt;
use crate::pool::Pool;
use crate::{metaimage, safetensors, tiff};

struct Framed {
    layout: Layout,
    data: Staged,
    /// The offset of the first element in `data`.
    offset: usize,
    header: Option<DetachedHeader>,
}

/// A file whose elements follow `header`.
pub(super) fn after(request: &Request, format: Format, header: &[u8]) -> Result<Output> {
    let framed = Framed::after(request, request.file, header)?;
    Ok(Output::new(format, vec![request.file.into()], framed))
}

pub(super) fn mhd(request: &Request) -> Result<Output> {
    let Request { file, layout, inputs, sync, .. } = *request;
    let header = DetachedHeader::create(file, layout, request.geometry.clone(), inputs, sync)?;
    let framed = Framed::after(request, header.data_path(), &[])?;
    let files = vec![header.path().into(), header.data_path().into()];
    Ok(Output::new(Format::MetaImage, files, Framed { header: Some(header), ..framed }))
}

pub(super) fn mha(request: &Request) -> Result<Output> {
    let text = metaimage::write::header(request.layout, &request.geometry, None);
    after(request, Format::MetaImage, text.map_err(|why| refusal(request.path, why))?.as_bytes())
}

pub(super) fn tiff(request: &Request) -> Result<Output> {
    let Request { path, layout, sync, .. } = *request;
    let frame =
        tiff::write::Frame::new(layout, &request.geometry).map_err(|why| refusal(path, why))?;
    let data = Staged::create(path, frame.len(), sync)?;
    frame.write(|offset, bytes| data.write(offset, bytes))?;
    let framed = Framed { layout: layout.clone(), data, offset: frame.offset, header: None };
    Ok(Output::new(Format::Tiff, vec![path.into()], framed))
}

/// A file of one tensor. It replaces no file that holds others.
pub(super) fn safetensors(request: &Request) -> Result<Output> {
    let name = request.name.unwrap_or("data");
    if request.file.is_file() {
        let earlier = safetensors::header::entries(&Input::open(request.file, &Pool::new(None))?);
        if let Some(other) = earlier.iter().flatten().find(|tensor| tensor.name != name) {
            let other = excerpt(&other.name);
            let why = format_args!("its tensor {other} would be lost. Choose another file");
            return Err(refusal(request.path, why));
        }
    }
    let header = safetensors::header::write(name, request.layout);
    after(request, Format::Safetensors, &header.map_err(|why| refusal(request.path, why))?)
}

impl Framed {
    fn after(request: &Request, path: &Path, header: &[u8]) -> Result<Self> {
        let layout = request.layout.clone();
        let data = Staged::create(path, header.len() + layout.bytes(), request.sync)?;
        data.write(0, header).map(|()| Self { layout, data, offset: header.len(), header: None })
    }
}

impl Sink for Framed {
    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn drain_range(&self, range: Range<usize>, from: &mut Drain<'_>) -> Result<()> {
        let dtype = self.layout.dtype();
        let start = self.offset + range.start * dtype.size();
        let encoding = Encoding::new(dtype, ByteOrder::Little);
        from.write(encoding, range.len(), |offset, bytes| self.data.write(start + offset, bytes))
    }

    fn hints(&self) -> Hints {
        Hints::new().with_granule(self.data.granule() / self.layout.dtype().size())
    }
}

impl Body for Framed {
    fn commit(self: Box<Self>) -> Result<()> {
        let data = self.data.finish()?;
        match self.header {
            Some(header) => header.publish_with(data),
            None => data.publish(),
        }
    }
}
