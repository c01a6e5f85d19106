//! Whether a scan's views see a volume at all. A geometry in the wrong form or unit would otherwise
//! give a volume of zeros, or of a few streaks, with no error.

use pinflow::{Error, Result};

use crate::geometry::centre;
use crate::{Matrix, Volume};

/// How many voxels are sampled.
const SAMPLES: usize = 8000;
/// A geometry is refused unless the views together see one voxel in this many.
const SPARSEST: usize = 1000;
/// Of a longer scan, this many evenly spaced views are tested.
const MOST_VIEWS: usize = 1 << 14;

type Vector = [f64; 3];

/// Fails if `volume` misses a detector of `[rows, columns]`: if under a thousandth of its voxels
/// lie in any view, or if `matrices` are really the vectors of an ASTRA geometry.
///
/// A [`Backprojector`](crate::Backprojector) refuses ASTRA's vectors too. It accepts a volume that
/// no view sees, since that may be one part of a larger volume, and its sums are rightly zero.
pub fn check_geometry(volume: &Volume, matrices: &[Matrix], detector: [usize; 2]) -> Result<()> {
    refuse_astra_vectors(matrices)?;
    for (view, matrix) in matrices.iter().enumerate() {
        centre(matrix, view, volume, detector)?;
    }
    let tested = matrices.iter().step_by(matrices.len().div_ceil(MOST_VIEWS).max(1));
    let is_seen = |&point: &Vector| tested.clone().any(|matrix| sees(matrix, point, detector));
    let seen = (0..SAMPLES).map(|index| sample(volume, index)).filter(is_seen);
    if seen.take(SAMPLES / SPARSEST).count() == SAMPLES / SPARSEST {
        return Ok(());
    }
    let [rows, columns] = detector;
    Err(Error::invalid(format!(
        "the volume misses the detector: under 1 voxel in {SPARSEST} lies in any view of {columns} x \
         {rows}. Check that each matrix is given row by row, that it maps to pixels counted from \
         the view's corner, and that the voxel size ({}) is in its unit",
        volume.voxel_size()
    )))
}

pub(crate) fn refuse_astra_vectors(matrices: &[Matrix]) -> Result<()> {
    if !are_astra_vectors(matrices) {
        return Ok(());
    }
    Err(Error::invalid(
        "these are ASTRA's vectors (source or ray, detector centre, u, v), not projection \
         matrices: taken as matrices, they make the volume miss the detector. Convert each view \
         to the 3 x 4 matrix that maps (x, y, z, 1) to (column * w, row * w, w)",
    ))
}

/// The centre of one voxel. Irrational steps spread the samples evenly, with no plane left out.
fn sample(volume: &Volume, index: usize) -> Vector {
    let steps = [2.0, 3.0, 5.0].map(f64::sqrt);
    let size = volume.size();
    volume
        .position([0, 1, 2].map(|i| ((index as f64 * steps[i]).fract() * size[i] as f64) as usize))
}

/// Whether `point` takes anything from the view.
fn sees(matrix: &Matrix, [x, y, z]: Vector, [rows, columns]: [usize; 2]) -> bool {
    let [u, v, w] = matrix.rows().map(|[a, b, c, d]| a * x + b * y + c * z + d);
    let within = |pixel: f64, side: usize| -1.0 < pixel && pixel < side as f64;
    within(u / w, columns) && within(v / w, rows)
}

/// Whether each view's twelve numbers are four vectors, of which the last two are the axes of a
/// detector that faces the first, and which turns during the scan.
fn are_astra_vectors(matrices: &[Matrix]) -> bool {
    let vectors = |matrix: &Matrix| -> [Vector; 4] { bytemuck::cast(matrix.rows()) };
    let Some([_, _, first_u, first_v]) = matrices.first().map(vectors) else { return false };
    let views = || matrices.iter().map(vectors);
    let faces = |[source, _, u, v]: [Vector; 4]| {
        cosine(u, v) < 0.01 && cosine(source, u).hypot(cosine(source, v)) < 0.7
    };
    let turned = |[_, _, u, v]: [Vector; 4]| cosine(u, first_u).min(cosine(v, first_v)) < 0.95;
    views().all(faces) && views().any(turned)
}

/// The cosine of the angle between two lines. It is NaN if either vector is zero.
fn cosine(a: Vector, b: Vector) -> f64 {
    let dot = |a: Vector, b: Vector| a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
    dot(a, b).abs() / (dot(a, a) * dot(b, b)).sqrt()
}
