//! How an image lies in space.

/// Axes are listed from the fastest: x, y, z.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Geometry {
    pub spacing: Option<Vec<f64>>,
    /// Of a single image, the distance to the next one of its stack.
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
    /// The same for an array of `axes` axes, which has gained or lost some at the slow end.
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
}
