//! A synthetic scan in RabbitCT's geometry, prepared as the FDK algorithm does for a short scan.
//!
//! Its line integrals are exact. They are weighted by the ray's cosine and by Parker's weights,
//! ramp-filtered and scaled, so that backprojection alone gives back the densities.

mod filter;
mod head;

use std::f64::consts::{FRAC_PI_4, PI};
use std::fmt;
use std::ops::Range;

use pinflow::{DType, Error, ErrorKind, Fill, Hints, Layout, Result, Source};

use self::filter::Ramp;
use self::head::Head;
use crate::Matrix;
use crate::geometry::MAX_SIDE;

/// From the source to the axis, and to the detector, in millimetres.
const RADIUS: f64 = 745.0;
const DISTANCE: f64 = 1196.0;
/// The least height and width of the detector: 960 and 1248 pixels of 0.308 mm.
const DETECTOR: [f64; 2] = [960.0 * 0.308, 1248.0 * 0.308];
/// The source's arc about z. At 496 views, a step is 0.4 degrees.
const ARC: f64 = 198.4 * PI / 180.0;

/// A synthetic, RabbitCT-shaped scan of a 3-D Shepp-Logan head.
///
/// As a [`Source`] it is the filtered views, computed when they are read: float32, of shape
/// `[views, rows, columns]`. The head lies inside every view, whatever their number and size.
#[derive(Clone)]
pub struct Phantom {
    shape: [usize; 3],
    /// The distance from the source to the detector, in pixels.
    focal: f64,
    matrices: Vec<Matrix>,
    head: Head,
    ramp: Ramp,
}

impl Phantom {
    /// The shape of RabbitCT's own scan.
    pub const FULL_SIZE: [usize; 3] = [496, 960, 1248];

    /// A scan of `[views, rows, columns]`.
    pub fn new(shape @ [views, height, width]: [usize; 3]) -> Result<Self> {
        if shape.iter().any(|side| !(1..=MAX_SIDE).contains(side)) {
            return Err(Error::invalid(format!(
                "a phantom has 1 to {MAX_SIDE} views, rows and columns, not {views} views of \
                 {width} x {height}"
            )));
        }
        let focal = DISTANCE / (DETECTOR[0] / height as f64).max(DETECTOR[1] / width as f64);
        let matrix = |view| {
            let (sin, cos) = angle(view, views).sin_cos();
            let w = [-cos / RADIUS, -sin / RADIUS, 0.0, 1.0];
            let gain = focal / RADIUS;
            let row = |along: [f64; 4], side: usize| {
                [0, 1, 2, 3].map(|i| gain * along[i] + middle(side) * w[i])
            };
            let u = row([-sin, cos, 0.0, 0.0], width);
            let v = row([0.0, 0.0, 1.0, 0.0], height);
            Matrix::from_rows([u, v, w])
        };
        let matrices = (0..views).map(matrix).collect();
        let ramp = Ramp::new(width, RADIUS / focal);
        Ok(Self { shape, focal, matrices, head: Head::new(), ramp })
    }

    /// The number of views, rows and columns.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// The matrix of each view, for positions in millimetres.
    pub fn matrices(&self) -> &[Matrix] {
        &self.matrices
    }

    /// The analytic density at a position in millimetres: 0 in air, 2 in the skull, 1.02 in most
    /// of the brain.
    pub fn density(&self, position: [f64; 3]) -> f64 {
        self.head.density(position)
    }

    fn filtered_rows(&self, view: usize, rows: Range<usize>) -> Vec<f32> {
        let [views, height, width] = self.shape;
        let focal = self.focal;
        let angle = angle(view, views);
        let (sin, cos) = angle.sin_cos();
        // Integrals are by a ray's parameter. Its length times its cosine is `focal`.
        let weight = |column: usize| {
            let fan = -((column as f64 - middle(width)) / focal).atan();
            parker(angle, fan) * focal * ARC / views as f64
        };
        let weights: Vec<f64> = (0..width).map(weight).collect();
        let source = [RADIUS * cos, RADIUS * sin, 0.0];
        let step = [-sin, cos, 0.0];
        let [x, y] = [-focal * cos + middle(width) * sin, -focal * sin - middle(width) * cos];
        let mut pixels = Vec::with_capacity(rows.len() * width);
        let mut sums = vec![0.0; width];
        for row in rows {
            sums.as_mut_slice().fill(0.0);
            self.head.integrate(source, [x, y, row as f64 - middle(height)], step, &mut sums);
            pixels.extend(sums.iter().zip(&weights).map(|(sum, weight)| (sum * weight) as f32));
        }
        self.ramp.apply(&mut pixels);
        pixels
    }
}

fn middle(pixels: usize) -> f64 {
    (pixels - 1) as f64 / 2.0
}

/// Each view stands for an equal part of the arc, and lies in its middle.
fn angle(view: usize, views: usize) -> f64 {
    (view as f64 + 0.5) * ARC / views as f64
}

/// Shares each line between the two views that see it: (`angle`, `fan`) and (`angle` + π + 2 `fan`,
/// -`fan`).
fn parker(angle: f64, fan: f64) -> f64 {
    let spare = (ARC - PI) / 2.0;
    let rise = |way: f64, room: f64| match way < 2.0 * room {
        true => (FRAC_PI_4 * way / room).sin().powi(2),
        false => 1.0,
    };
    rise(angle, spare - fan) * rise(ARC - angle, spare + fan)
}

impl Source for Phantom {
    fn layout(&self) -> Layout {
        Layout::new(DType::F32, &self.shape).expect("the sides are limited")
    }

    fn fill_range(&self, mut range: Range<usize>, out: &mut Fill<'_>) -> Result<()> {
        let [views, height, width] = self.shape;
        if range.end > views * height * width {
            let message = format!("elements {range:?} do not lie within {}", self.layout());
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        while !range.is_empty() {
            let view = range.start / (height * width);
            let first = range.start % (height * width);
            let count = range.len().min(height * width - first);
            // Rows are filtered in pairs, and the same pairs keep the rounding the same.
            let end = (first + count).div_ceil(width).next_multiple_of(2).min(height);
            let pixels = self.filtered_rows(view, first / width / 2 * 2..end);
            out.put(&pixels[first % (2 * width)..][..count])?;
            range.start += count;
        }
        Ok(())
    }

    fn hints(&self) -> Hints {
        Hints::new().with_granule(2 * self.shape[2])
    }
}

impl fmt::Debug for Phantom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Phantom").field("shape", &self.shape).finish_non_exhaustive()
    }
}
