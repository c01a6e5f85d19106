//! How an image lies in space.

use crate::select::{Axis, Map};

/// Axes are listed from the fastest: x, y, z.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Geometry {
    pub spacing: Option<Vec<f64>>,
    /// For a single image, the distance to the next image of its stack.
    pub slice_spacing: Option<f64>,
    pub origin: Option<Vec<f64>>,
    /// Each axis's unit vector, one after another.
    pub direction: Option<Vec<f64>>,
    /// Whether the array's last axis is not in space, but a pixel's colours or components.
    pub channels: bool,
    /// Lengths are in millimetres otherwise.
    pub in_angstroms: bool,
}

impl Geometry {
    /// The spacing in micrometres, from the slowest axis to the last. It is 1 along colours.
    pub fn in_micrometres(&self) -> Option<Vec<f64>> {
        let scale = |step: &f64| if self.in_angstroms { step / 1e4 } else { step * 1e3 };
        let steps = self.spacing.as_ref()?.iter().rev().map(scale);
        Some(steps.chain(self.channels.then_some(1.0)).collect())
    }

    /// This geometry for an array of `axes` axes, which has gained or lost leading axes.
    pub fn fitted(&self, axes: usize) -> Self {
        let channels = self.channels && axes > 1;
        let axes = (axes - usize::from(channels)).max(1);
        let resized = |values: &Vec<f64>, default| {
            (0..axes).map(|axis| values.get(axis).copied().unwrap_or(default)).collect()
        };
        // A part of a rotation is no rotation, so a matrix only grows.
        let direction = self.direction.as_ref().filter(|old| old.len() <= axes * axes).map(|old| {
            let old_axes = old.len().isqrt();
            let cell = |i: usize| match (i / axes, i % axes) {
                (row, column) if row.max(column) < old_axes => old[row * old_axes + column],
                (row, column) => f64::from(row == column),
            };
            (0..axes * axes).map(cell).collect()
        });
        let spacing =
            self.spacing.as_ref().map(|own| [own, self.slice_spacing.as_slice()].concat());
        Self {
            spacing: spacing.map(|spacing| resized(&spacing, 1.0)),
            slice_spacing: self.slice_spacing.filter(|_| axes == 2),
            origin: self.origin.as_ref().map(|origin| resized(origin, 0.0)),
            direction,
            channels,
            in_angstroms: self.in_angstroms,
        }
    }

    /// The geometry of the selection `map`. Every element keeps its position in space.
    ///
    /// With no orientation to record a transposition in, the axes of space change places too.
    pub fn mapped(&self, map: &Map) -> Self {
        let Self { spacing, origin, direction, channels, .. } = self.fitted(map.picks.len());
        let old = map.picks.len() - usize::from(channels);
        let keeps_channels = channels && map.axes.len() > 1 && map.axes.ends_with(&[Axis::Of(old)]);
        // For each axis in space, the one that it was.
        let was = |axis: &Axis| axis.of_whole().filter(|&own| own < old).map(|own| old - 1 - own);
        let axes = Vec::from_iter(map.axes.iter().rev().skip(keeps_channels.into()).map(was));
        if axes.iter().all(Option::is_none) {
            return Self { channels: keeps_channels, ..Self::default() };
        }
        let pick = |axis: usize| map.picks[old - 1 - axis];
        let distance = |axis: usize| spacing.as_ref().map_or(1.0, |spacing| spacing[axis]);
        let along = |axis: usize, coordinate: usize| match &direction {
            Some(direction) => direction[axis * old + coordinate],
            None => f64::from(axis == coordinate),
        };
        let mut coordinates = axes.clone();
        if direction.is_some() {
            coordinates.sort_by_key(|coordinate| coordinate.unwrap_or(usize::MAX));
        }
        let position = |origin: &[f64], coordinate: usize| {
            let moved = |axis| pick(axis).start as f64 * distance(axis) * along(axis, coordinate);
            origin[coordinate] + (0..old).map(moved).sum::<f64>()
        };
        let new_before = |list: &[Option<usize>]| list.iter().filter(|was| was.is_none()).count();
        let cell = |index: usize| {
            let row = index / axes.len();
            let column = index % axes.len();
            match (axes[row], coordinates[column]) {
                // Adding zero turns -0 into 0.
                (Some(axis), Some(to)) => along(axis, to) * pick(axis).step.signum() as f64 + 0.0,
                (None, None) => {
                    f64::from(new_before(&axes[..row]) == new_before(&coordinates[..column]))
                }
                _ => 0.0,
            }
        };
        let matrix = Vec::from_iter((0..axes.len() * axes.len()).map(cell));
        let is_unit = |row: &[f64]| (row.iter().map(|x| x * x).sum::<f64>() - 1.0).abs() < 1e-4;
        let is_flipped = axes.iter().flatten().any(|&axis| pick(axis).step < 0);
        let has_direction = direction.is_some() || (is_flipped && origin.is_some());
        let stretched = |axis: usize| distance(axis) * pick(axis).step.unsigned_abs() as f64;
        Self {
            spacing: (spacing.is_some() || origin.is_some())
                .then(|| axes.iter().map(|was| was.map_or(1.0, stretched)).collect()),
            slice_spacing: self.slice_spacing.filter(|_| axes.len() == old),
            origin: origin.map(|origin| {
                coordinates.iter().map(|was| was.map_or(0.0, |to| position(&origin, to))).collect()
            }),
            // An oblique slice of a volume has no orientation in fewer dimensions.
            direction: (has_direction && matrix.chunks(axes.len()).all(is_unit)).then_some(matrix),
            channels: keeps_channels,
            in_angstroms: self.in_angstroms,
        }
    }
}

/// `length` in millimetres, if `unit` is a known one of length.
pub(crate) fn millimetres(length: f64, unit: &str) -> Option<f64> {
    // ImageJ escapes what is not ASCII.
    let unit = unit.trim().to_lowercase().replace("\\u00b5", "u").replace(['µ', 'μ'], "u");
    if unit == "ms" {
        return None;
    }
    // Dividing by a whole number is exact more often than multiplying by its reciprocal.
    Some(match unit.replace("metre", "meter").trim_end_matches('s') {
        "pm" | "picometer" => length / 1e9,
        "å" | "\\u00c5" | "\\u212b" | "angstrom" | "ångström" => length / 1e7,
        "nm" | "nanometer" => length / 1e6,
        "um" | "micron" | "micrometer" => length / 1e3,
        "mm" | "millimeter" => length,
        "cm" | "centimeter" => length * 10.0,
        "dm" | "decimeter" => length * 100.0,
        "m" | "meter" => length * 1e3,
        "km" | "kilometer" => length * 1e6,
        "in" | "inch" | "inche" => length * 25.4,
        _ => return None,
    })
}
