//! Scans that leave nothing to symmetry, and the formula in plain float64.

use pinflow::{Device, Result, View};
use pinflow_ct::{Matrix, Volume};

pub struct Case {
    pub shape: [usize; 3],
    pub views: Vec<f32>,
    pub matrices: Vec<Matrix>,
    pub volume: Volume,
}

impl Case {
    /// Signed noise, seen from all sides by a detector that rolls, tilts and misses the volume's
    /// corners. Every other matrix is negated, and each has its own scale.
    pub fn new(shape @ [views, height, width]: [usize; 3], size: [usize; 3]) -> Self {
        let mut state = 1_u64;
        let mut noise = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 40) as f32 / (1 << 23) as f32 - 1.0
        };
        let matrix = |view: usize| {
            let n = view as f64;
            let [(sa, ca), (st, ct), (sr, cr)] =
                [n * 0.7, 0.4 * n.sin(), 0.3 * n].map(f64::sin_cos);
            let (ahead, side, up) = (
                [-ca * ct, -sa * ct, -st, 500.0],
                [-sa, ca, 0.0, 3.0],
                [-ca * st, -sa * st, ct, 0.0],
            );
            let scale =
                (0.8 + 0.1 * (n % 5.0)) / if view.is_multiple_of(2) { 500.0 } else { -500.0 };
            let row = |a: f64, b: f64, pixels: f64| {
                let along = |i: usize| a * side[i] + b * up[i];
                [0, 1, 2, 3].map(|i| scale * pixels * (2.5 * along(i) + 0.47 * ahead[i]))
            };
            let w = ahead.map(|value| value * scale);
            Matrix::from_rows([row(cr, sr, width as f64), row(-sr, cr, height as f64), w])
        };
        let voxel = 256.0 / size.into_iter().max().unwrap() as f64;
        Self {
            shape,
            views: (0..views * height * width).map(|_| noise()).collect(),
            matrices: (0..views).map(matrix).collect(),
            volume: Volume::new(size, voxel).unwrap(),
        }
    }

    pub fn stack(&self) -> View<'_> {
        View::new(&self.views).shaped(&self.shape).unwrap()
    }

    pub fn each_view(&self) -> impl Iterator<Item = (&Matrix, &[f32])> {
        self.matrices.iter().zip(self.views.chunks(self.shape[1] * self.shape[2]))
    }

    /// An output in which an element that is never written shows.
    pub fn poisoned(&self) -> Vec<f32> {
        vec![f32::NAN; self.volume.layout().len()]
    }

    pub fn by_formula(&self) -> Vec<f64> {
        let ([nx, ny, nz], [_, height, width]) = (self.volume.size(), self.shape.map(|n| n as f64));
        let mut sums = vec![0.0; nx * ny * nz];
        for (matrix, view) in self.each_view() {
            let pixel =
                |i: f64, j: f64| match (0.0..width).contains(&i) && (0.0..height).contains(&j) {
                    true => f64::from(view[(j * width + i) as usize]),
                    false => 0.0,
                };
            for (at, sum) in sums.iter_mut().enumerate() {
                let [x, y, z] = self.volume.position([at % nx, at / nx % ny, at / nx / ny]);
                let [u, v, w] = matrix.rows().map(|[a, b, c, d]| a * x + b * y + c * z + d);
                let (i, j) = ((u / w).floor(), (v / w).floor());
                let (f, g) = (u / w - i, v / w - j);
                let row = |j| (1.0 - f) * pixel(i, j) + f * pixel(i + 1.0, j);
                *sum += ((1.0 - g) * row(j) + g * row(j + 1.0)) / (w * w);
            }
        }
        sums
    }
}

pub fn relative_error(found: &[f32], wanted: &[f64]) -> f64 {
    let error: f64 = found.iter().zip(wanted).map(|(&a, b)| (f64::from(a) - b).powi(2)).sum();
    (error / wanted.iter().map(|b| b * b).sum::<f64>()).sqrt()
}

pub fn device() -> Device {
    Device::best().unwrap()
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{words:?} is not in: {message}");
}
