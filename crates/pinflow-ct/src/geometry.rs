//! Where the voxels lie, and how a view sees them.

use pinflow::{DType, Error, Layout, Result};

/// The edge of RabbitCT's cube, in millimetres.
const RABBITCT_EDGE: f64 = 256.0;
/// The most voxels or pixels along an axis. Indices stay exact in float32, and grids within limits.
pub(crate) const MAX_SIDE: usize = 1 << 15;

/// The projection matrix of one view.
///
/// It maps a position to `(U, V, w) = A (x, y, z, 1)`. That is column `U / w` and row `V / w` of the
/// view, with pixel centres at whole numbers, and its weight is `1 / w²`: the scale matters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix([[f64; 4]; 3]);

impl Matrix {
    /// The matrix with these three rows.
    pub fn from_rows(rows: [[f64; 4]; 3]) -> Self {
        Self(rows)
    }

    /// The matrix whose values are listed column by column, as in RabbitCT.
    pub fn from_column_major(values: [f64; 12]) -> Self {
        Self([0, 1, 2].map(|row| [0, 1, 2, 3].map(|column| values[3 * column + row])))
    }

    /// Its three rows.
    pub fn rows(&self) -> [[f64; 4]; 3] {
        self.0
    }

    /// Its values, column by column.
    pub fn column_major(&self) -> [f64; 12] {
        std::array::from_fn(|i| self.0[i % 3][i / 3])
    }

    pub(crate) fn check_finite(&self, view: usize) -> Result<()> {
        let values = self.0.as_flattened();
        let Some(at) = values.iter().position(|value| !value.is_finite()) else { return Ok(()) };
        Err(Error::invalid(format!(
            "the matrix of view {view} is not finite: row {}, column {} is {} (all counted from 0)",
            at / 4,
            at % 4,
            values[at]
        )))
    }
}

/// A grid of cubic voxels. In memory, x varies fastest and z slowest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Volume {
    size: [usize; 3],
    voxel: f64,
    origin: [f64; 3],
}

impl Volume {
    /// `size` voxels along x, y and z, each of edge `voxel` in the matrices' unit, centred on zero.
    pub fn new(size: [usize; 3], voxel: f64) -> Result<Self> {
        if size.iter().any(|side| !(1..=MAX_SIDE).contains(side)) {
            let message = format!("a volume has 1 to {MAX_SIDE} voxels on each axis, not {size:?}");
            return Err(Error::invalid(message));
        }
        if !(voxel.is_finite() && voxel > 0.0) {
            return Err(Error::invalid(format!("the voxel size must be positive, not {voxel}")));
        }
        Ok(Self { size, voxel, origin: size.map(|side| -voxel * (side - 1) as f64 / 2.0) })
    }

    /// RabbitCT's cube of 256 mm, with `edge` voxels on each axis.
    pub fn rabbitct(edge: usize) -> Result<Self> {
        Self::new([edge; 3], RABBITCT_EDGE / edge as f64)
    }

    /// The same grid, with the centre of its first voxel at `origin`.
    pub fn with_origin(self, origin: [f64; 3]) -> Result<Self> {
        if origin.iter().any(|value| !value.is_finite()) {
            return Err(Error::invalid(format!("the origin {origin:?} is not finite")));
        }
        Ok(Self { origin, ..self })
    }

    /// The number of voxels along x, y and z.
    pub fn size(&self) -> [usize; 3] {
        self.size
    }

    /// The edge of a voxel.
    pub fn voxel_size(&self) -> f64 {
        self.voxel
    }

    /// The centre of the voxel with these indices along x, y and z.
    pub fn position(&self, index: [usize; 3]) -> [f64; 3] {
        [0, 1, 2].map(|axis| self.origin[axis] + self.voxel * index[axis] as f64)
    }

    /// The volume as an array: float32, of shape `[z, y, x]`.
    pub fn layout(&self) -> Layout {
        let [x, y, z] = self.size;
        Layout::new(DType::F32, &[z, y, x]).expect("the sides are limited")
    }

    pub(crate) fn slice_len(&self) -> usize {
        self.size[0] * self.size[1]
    }
}

/// A matrix as kernels take it, with `w` positive throughout the volume.
///
/// It maps voxel indices, less half the volume's size, to pixels, less half the view's size (both
/// halves rounded down). Counting from the middles halves the rounding errors of float32.
pub(crate) type Centred = [[f32; 4]; 3];

/// Prepares the matrix of view number `view`, or says what is wrong with it.
pub(crate) fn centre(
    matrix: &Matrix,
    view: usize,
    volume: &Volume,
    [height, width]: [usize; 2],
) -> Result<Centred> {
    matrix.check_finite(view)?;
    let apply = |[a, b, c, d]: [f64; 4], [x, y, z]: [f64; 3]| a * x + b * y + c * z + d;
    let [u, v, w] = matrix.rows();
    let corner = |bits: usize| [0, 1, 2].map(|axis| (bits >> axis & 1) * (volume.size[axis] - 1));
    let depths: [f64; 8] = std::array::from_fn(|bits| apply(w, volume.position(corner(bits))));
    let sign = depths[0].signum();
    if depths.iter().any(|depth| depth * sign <= 0.0) {
        return Err(Error::invalid(format!(
            "the volume reaches the source of view {view}, where w is zero and the weight 1/w² \
             infinite. Check the matrix's order and unit, or choose a smaller volume"
        )));
    }
    let less = |row: [f64; 4], side: usize| [0, 1, 2, 3].map(|i| row[i] - (side / 2) as f64 * w[i]);
    let middle = volume.position(volume.size.map(|side| side / 2));
    let centred = [less(u, width), less(v, height), w].map(|row| {
        let [x, y, z, _] = row.map(|value| value * volume.voxel);
        [x, y, z, apply(row, middle)].map(|value| (value * sign) as f32)
    });
    let weights_fit = depths.iter().all(|depth| (depth.powi(-2) as f32).is_normal());
    if !weights_fit || centred.as_flattened().iter().any(|value| !value.is_finite()) {
        return Err(Error::invalid(format!(
            "the matrix of view {view}, or its weight 1/w², is out of float32's range. Scale it"
        )));
    }
    Ok(centred)
}
