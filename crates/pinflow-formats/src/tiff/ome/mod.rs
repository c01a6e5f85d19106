//! OME-TIFF: XML in the description says which page of which file holds each plane.

mod set;
mod xml;

pub(super) use self::set::{Set, open};
pub(super) use self::xml::is_ome;
