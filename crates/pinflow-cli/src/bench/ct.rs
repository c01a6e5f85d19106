//! Backprojection from an existing pageable array to an existing pageable volume, beside its
//! kernels alone. Rates are the bytes of the views.

use std::process::Command;

use pinflow::{Element, Error, ErrorKind, Source, View, parallel_for};
use pinflow_ct::rabbitct::Scan;
use pinflow_ct::{Backprojector, Matrix, Volume};

use super::data::{self, value};
use super::{Bench, Link, Reference};
use crate::common::Result;

/// The voxels that are compared with the formula.
const SAMPLES: usize = 4096;
/// A larger relative error means a wrong volume, and not the textures' rounding.
const LARGEST_ERROR: f64 = 1e-2;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// All views in one call.
    Whole,
    /// One view a call.
    Pushed,
    /// All views in one call, interpolated in float32.
    Exact,
}

/// Times volumes of half of `edge`, of `edge` and of twice `edge`, and the other modes at `edge`.
pub fn run(bench: &mut Bench, link: Link, scan: &Scan, edge: usize) -> Result<()> {
    let mut views = vec![0f32; scan.layout().len()];
    let view_len = scan.layout().record().len();
    let read = |(index, view)| pinflow::read_into(scan, index * view_len, view);
    parallel_for(views.chunks_mut(view_len).enumerate(), read)?;

    for size in [edge / 2, edge, 2 * edge] {
        let volume = Volume::rabbitct(size)?;
        let voxels = vec![0.0; volume.layout().len()];
        let mut job = Job { bench, link, scan, volume, voxels };
        job.time("", &views, Mode::Whole)?;
        if size == edge {
            job.time(", pushed", &views, Mode::Pushed)?;
            let doubles = data::pageable(views.len(), |i| f64::from(views[i]));
            job.time(", from f64", &doubles, Mode::Whole)?;
            job.time(", from f64, pushed", &doubles, Mode::Pushed)?;
            // Integers cannot hold the filtered views, whose values are small and signed.
            let counts = data::pageable(views.len(), |i| value(i) as u32 as u16);
            job.time(", from u16, pushed", &counts, Mode::Pushed)?;
            job.time(", exact", &views, Mode::Exact)?;
        }
    }
    Ok(())
}

/// The rows of one volume.
struct Job<'a> {
    bench: &'a mut Bench,
    link: Link,
    scan: &'a Scan,
    volume: Volume,
    voxels: Vec<f32>,
}

impl Job<'_> {
    fn time<T: Element + Into<f64>>(
        &mut self,
        suffix: &str,
        views: &[T],
        mode: Mode,
    ) -> Result<()> {
        let name = format!("{}³{suffix}", self.volume.size()[0]);
        let shape = self.scan.shape();
        let matrices = self.scan.matrices();
        let stack = View::new(views).shaped(&shape)?;
        let backprojector =
            Backprojector::new(&self.bench.gpu, self.volume).exact(mode == Mode::Exact);
        data::fill(&mut self.voxels, |_| f32::NAN);
        let timing = self.bench.timer.with_few_runs().time(size_of_val(views), || {
            let voxels = &mut self.voxels[..];
            if mode != Mode::Pushed {
                return backprojector.run(&stack, matrices, voxels).map(drop);
            }
            let mut session = backprojector.start(shape)?;
            for (matrix, view) in matrices.iter().zip(views.chunks(shape[1] * shape[2])) {
                session.push(matrix, view)?;
            }
            session.finish(voxels).map(drop)
        })?;
        // The pool still holds the job's memory.
        let device_memory = suffix.is_empty().then(device_mebibytes);
        let kernel_seconds = backprojector.kernel_time(&stack, matrices)?.as_secs_f64();
        let error = self.relative_error(views);
        if error.is_nan() || error > LARGEST_ERROR {
            let message = format!("{name}: the volume is off by {error:.1e} of its norm");
            return Err(Error::new(ErrorKind::Driver, message).into());
        }
        let kernels = Reference::at_rate("kernels", timing.bytes as f64 / 1e9 / kernel_seconds);
        self.bench.rows.add(&name, timing, kernels)?;
        self.bench.rows.add_key("relative_error", error.into());
        self.bench.rows.add_key("device_mebibytes", device_memory.into());
        self.bench.rows.add_link(timing, self.link.up)
    }

    /// The relative L2 error against the formula in float64, over voxels spread through the volume.
    fn relative_error<T: Copy + Into<f64>>(&self, views: &[T]) -> f64 {
        let [_, height, width] = self.scan.shape();
        let edge = self.volume.size()[0];
        let mut squared_error = 0.0;
        let mut squared_norm = 0.0;
        for at in (0..SAMPLES).map(|sample| sample.wrapping_mul(0x9e37_79b1) % self.voxels.len()) {
            let position = self.volume.position([at % edge, at / edge % edge, at / edge / edge]);
            let views = self.scan.matrices().iter().zip(views.chunks(height * width));
            let expected: f64 =
                views.map(|(matrix, view)| contribution(matrix, view, width, position)).sum();
            squared_error += (f64::from(self.voxels[at]) - expected).powi(2);
            squared_norm += expected * expected;
        }
        (squared_error / squared_norm).sqrt()
    }
}

/// What one view adds to the voxel at `[x, y, z]`.
fn contribution<T: Copy + Into<f64>>(
    matrix: &Matrix,
    view: &[T],
    width: usize,
    [x, y, z]: [f64; 3],
) -> f64 {
    let [u, v, w] = matrix.rows().map(|[a, b, c, d]| a * x + b * y + c * z + d);
    let [u, v] = [u, v].map(|coordinate| coordinate / w);
    let columns = 0.0..width as f64;
    let rows = 0.0..(view.len() / width) as f64;
    let mut sum = 0.0;
    for row in [v.floor(), v.floor() + 1.0].into_iter().filter(|row| rows.contains(row)) {
        for column in [u.floor(), u.floor() + 1.0].into_iter().filter(|at| columns.contains(at)) {
            let weight = (1.0 - (u - column).abs()) * (1.0 - (v - row).abs());
            sum += view[row as usize * width + column as usize].into() * weight;
        }
    }
    sum / (w * w)
}

/// The first GPU's memory in use, as NVIDIA's driver sees it.
fn device_mebibytes() -> Option<usize> {
    let query = ["--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"];
    let output = Command::new("nvidia-smi").args(query).output().ok()?;
    String::from_utf8_lossy(&output.stdout).trim().parse().ok()
}
