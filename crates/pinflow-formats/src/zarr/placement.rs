//! How an array lies in space: as a level of an OME-Zarr image, or by the attribute that pinflow writes.

use std::path::Path;

use serde_json::{Value, json};

use super::node::{Node, reals};
use crate::geometry::{Geometry, millimetres};

const OWN_ATTRIBUTE: &str = "pinflow";

/// The attributes that keep `geometry`.
pub(super) fn attributes(geometry: &Geometry) -> Value {
    let Geometry { spacing, origin, direction, channels, in_angstroms, .. } = geometry;
    if spacing.is_none() && origin.is_none() && !channels {
        return json!({});
    }
    json!({ OWN_ATTRIBUTE: {
        "spacing": spacing,
        "origin": origin,
        "direction": direction,
        "unit": if *in_angstroms { "angstrom" } else { "millimeter" },
        "channels_last": channels,
    }})
}

/// The geometry of `array`, which has `axes` axes and lies in `groups`, the outermost first.
pub(super) fn geometry(array: &Node, groups: &[Node], axes: usize) -> Geometry {
    let of_level =
        |group: &Node| level(group, array.folder.strip_prefix(&group.folder).ok()?, axes);
    groups.iter().rev().find_map(of_level).unwrap_or_else(|| {
        let own = &array.attributes[OWN_ATTRIBUTE];
        let channels = own["channels_last"] == true && axes > 1;
        let axes = axes - usize::from(channels);
        let list = |key: &str, len| reals(&own[key]).filter(|list| list.len() == len);
        Geometry {
            spacing: list("spacing", axes),
            slice_spacing: None,
            origin: list("origin", axes),
            direction: list("direction", axes * axes),
            channels,
            in_angstroms: own["unit"] == "angstrom",
        }
    })
}

/// The level's own transformations come first, and then those of the whole image.
fn level(group: &Node, path: &Path, axes: usize) -> Option<Geometry> {
    let ome = group.attributes.get("ome").unwrap_or(&group.attributes);
    let (image, level) = ome["multiscales"].as_array()?.iter().find_map(|image| {
        let is_it = |level: &&Value| {
            level["path"]
                .as_str()
                .is_some_and(|own| Path::new(own.trim_start_matches(['.', '/'])) == path)
        };
        Some((image, image["datasets"].as_array()?.iter().find(is_it)?))
    })?;
    let mut steps = Vec::from_iter(level["coordinateTransformations"].as_array()?);
    steps.extend(image["coordinateTransformations"].as_array().into_iter().flatten());
    let mut spacing = vec![1.0; axes];
    let mut origin = vec![0.0; axes];
    for step in &steps {
        let kind = step["type"].as_str()?;
        let values = || reals(&step[kind]).filter(|values| values.len() == axes);
        match kind {
            "identity" => {}
            "scale" => {
                let factors = values()?;
                (0..axes).for_each(|axis| spacing[axis] *= factors[axis]);
                (0..axes).for_each(|axis| origin[axis] *= factors[axis]);
            }
            "translation" => origin.iter_mut().zip(values()?).for_each(|(at, by)| *at += by),
            _ => return None,
        }
    }
    let converted = |values: Vec<f64>| {
        let along = |axis: usize| millimetres(values[axis], image["axes"][axis]["unit"].as_str()?);
        (0..axes).rev().map(|axis| along(axis).unwrap_or(values[axis])).collect()
    };
    let is_moved = steps.iter().any(|step| step["type"] == "translation");
    Some(Geometry {
        spacing: Some(converted(spacing)),
        origin: is_moved.then(|| converted(origin)),
        ..Geometry::default()
    })
}
