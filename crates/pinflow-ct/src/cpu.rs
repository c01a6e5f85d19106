//! The kernel for the `host` device: bands of rows on threads, and runs of voxels in vectors.
//!
//! The arithmetic is plain loops over short arrays, which the compiler vectorises for each
//! instruction set. Only the taps are fetched one voxel at a time, two pixels a load.
#![allow(unsafe_code)]

use std::array::from_fn;

use pinflow::{HostArgs, Result};

use crate::geometry::Centred;
use crate::kernel::{FROM_SUMS, FROM_ZERO, Launch};
use crate::threads;

const LANES: usize = 16;
/// The voxels that a thread takes at a time. They stay in its cache through all views.
const BAND: usize = 1 << 14;
/// Adding this rounds to a whole number, and leaves that in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// Whole rows of one slice, and the views to add to them.
struct Band<'a> {
    launch: &'a Launch,
    views: &'a [f32],
    matrices: &'a [Centred],
    first_y: usize,
    z: usize,
}

pub(crate) fn launch(args: &HostArgs<'_>) -> Result<()> {
    let launch: Launch = args.value(4)?;
    let [size_x, size_y, first_z, end_z, sums_z, first_view, count] = [
        launch.size[0],
        launch.size[1],
        launch.first_z,
        launch.end_z,
        launch.sums_z,
        launch.first_view,
        launch.views,
    ]
    .map(|number| number as usize);
    let (sums, views): (&[f32], &[f32]) = (args.input(1)?, args.input(2)?);
    let views = &views[first_view * (launch.width * launch.height) as usize..];
    let matrices = &bytemuck::cast_slice::<f32, Centred>(args.input(3)?)[first_view..][..count];
    let (slice_len, rows) = (size_x * size_y, BAND.div_ceil(size_x));
    let mut bands = Vec::new();
    for (z, slice) in (first_z..end_z).zip(args.output::<f32>(0)?.chunks_mut(slice_len)) {
        let band = |first_y| Band { launch: &launch, views, matrices, first_y, z };
        bands.extend((0..).step_by(rows).map(band).zip(slice.chunks_mut(rows * size_x)));
    }
    threads::for_each(bands.into_iter(), |(band, out)| {
        if launch.start == FROM_ZERO {
            out.fill(0.0);
        } else if launch.start == FROM_SUMS {
            let first = (band.z - sums_z) * slice_len + band.first_y * size_x;
            out.copy_from_slice(&sums[first..][..out.len()]);
        }
        band.add_with_best_vectors(out);
        Ok(())
    })
}

impl Band<'_> {
    fn add_with_best_vectors(&self, out: &mut [f32]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn add(band: &Band<'_>, out: &mut [f32]) {
                band.add(out);
            }
            // SAFETY: the CPU has the feature.
            return unsafe { add(self, out) };
        }
        self.add(out);
    }

    #[inline(always)]
    fn add(&self, out: &mut [f32]) {
        let Launch { size: [size_x, size_y, size_z], width, height, .. } = *self.launch;
        let (z, views) = (self.z as i32 - size_z / 2, self.views.chunks((width * height) as usize));
        for (pixels, matrix) in views.zip(self.matrices) {
            let view = View { pixels, width, height };
            for (y, row) in
                (self.first_y as i32 - size_y / 2..).zip(out.chunks_mut(size_x as usize))
            {
                let line = matrix.map(|[a, b, c, d]| [a, b * y as f32 + (c * z as f32 + d)]);
                let (runs, rest) = row.as_chunks_mut::<LANES>();
                let mut x = -(size_x / 2);
                for run in runs {
                    view.add(&line, x, run);
                    x += LANES as i32;
                }
                if !rest.is_empty() {
                    let mut run = from_fn(|lane| rest.get(lane).copied().unwrap_or(0.0));
                    view.add(&line, x, &mut run);
                    rest.copy_from_slice(&run[..rest.len()]);
                }
            }
        }
    }
}

struct View<'a> {
    pixels: &'a [f32],
    width: i32,
    height: i32,
}

impl View<'_> {
    /// Adds the view to the voxels from `x` on. `line` is the slope and offset of U, V and w.
    #[inline(always)]
    fn add(&self, line: &[[f32; 2]; 3], x: i32, sums: &mut [f32; LANES]) {
        let Self { pixels, width, height } = *self;
        let (mut columns, mut rows) = ([0; LANES], [0; LANES]);
        let (mut across, mut down, mut weights) = ([0.0; LANES], [0.0; LANES], [0.0; LANES]);
        let (mut all_inside, mut any_near) = (true, false);
        for lane in 0..LANES {
            let x = (x + lane as i32) as f32;
            let at = |[slope, offset]: [f32; 2]| slope * x + offset;
            let r = 1.0 / at(line[2]);
            (columns[lane], across[lane]) = split(at(line[0]) * r, width);
            (rows[lane], down[lane]) = split(at(line[1]) * r, height);
            weights[lane] = r * r;
            let (i, j) = (columns[lane], rows[lane]);
            all_inside &= ((i as u32) < width as u32 - 1) & ((j as u32) < height as u32 - 1);
            any_near |= ((i + 1) as u32 <= width as u32) & ((j + 1) as u32 <= height as u32);
        }
        let (mut upper, mut lower) = ([[0.0; 2]; LANES], [[0.0; 2]; LANES]);
        if all_inside && pixels.len() == (width * height) as usize {
            for lane in 0..LANES {
                let tap = (rows[lane] * width + columns[lane]) as usize;
                // SAFETY: the column and the row are inside the view, and neither is its last.
                unsafe {
                    upper[lane] = pixels.as_ptr().add(tap).cast::<[f32; 2]>().read();
                    lower[lane] =
                        pixels.as_ptr().add(tap + width as usize).cast::<[f32; 2]>().read();
                }
            }
        } else if any_near {
            for lane in 0..LANES {
                let (i, j) = (columns[lane], rows[lane]);
                upper[lane] = [self.pixel(i, j), self.pixel(i + 1, j)];
                lower[lane] = [self.pixel(i, j + 1), self.pixel(i + 1, j + 1)];
            }
        } else {
            return;
        }
        for lane in 0..LANES {
            let mix = |[a, b]: [f32; 2], part: f32| a + part * (b - a);
            let pair = [mix(upper[lane], across[lane]), mix(lower[lane], across[lane])];
            sums[lane] += mix(pair, down[lane]) * weights[lane];
        }
    }

    #[inline(always)]
    fn pixel(&self, i: i32, j: i32) -> f32 {
        let inside = (0..self.width).contains(&i) && (0..self.height).contains(&j);
        if inside { self.pixels[(j * self.width + i) as usize] } else { 0.0 }
    }
}

/// The pixel at or before `position`, which counts from the middle of `side`, and the way past it.
#[inline(always)]
fn split(position: f32, side: i32) -> (i32, f32) {
    // Unlike `clamp`, this turns NaN into a position outside.
    let limit = (side + 2) as f32;
    let position = if position > -limit { position } else { -limit };
    let position = if position < limit { position } else { limit };
    let rounded = (position - 0.5) + ROUNDER;
    let whole = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    (whole.wrapping_add(side / 2), position - (rounded - ROUNDER))
}
