//! The kernel for the `host` device: tiles of rows on threads, and runs of voxels in vectors.
//!
//! The arithmetic is plain loops over short arrays, which the compiler vectorises for each
//! instruction set. Only the taps are fetched one voxel at a time, two pixels a load.
#![allow(unsafe_code)]

use std::array::from_fn;

use pinflow::{HostArgs, Result};

use crate::geometry::Centred;
use crate::kernel::{FROM_SUMS, FROM_ZERO, Launch};

/// The voxels of a row that go through each loop together.
const RUN: usize = 32;
/// A thread takes this many slices and about this many voxels at a time. They stay in its cache
/// through all views, and neighbouring slices share the cache lines of a view.
const TILE_DEPTH: usize = 16;
const TILE: usize = 1 << 16;
/// Adding this rounds to a whole number, and leaves that in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// The views of a launch.
struct Views<'a> {
    launch: Launch,
    pixels: &'a [f32],
    matrices: &'a [Centred],
}

/// One row of the volume.
struct Row<'a> {
    y: usize,
    z: usize,
    voxels: &'a mut [f32],
}

pub(crate) fn launch(args: &HostArgs<'_>) -> Result<()> {
    let launch: Launch = args.value(4)?;
    let [size_x, size_y, _] = launch.size.map(|side| side as usize);
    let slices = launch.first_z as usize..launch.end_z as usize;
    let first = launch.first_view as usize;
    let (sums, pixels): (&[f32], &[f32]) = (args.input(1)?, args.input(2)?);
    let views = Views {
        launch,
        pixels: &pixels[first * (launch.width * launch.height) as usize..],
        matrices: &bytemuck::cast_slice::<f32, _>(args.input(3)?)[first..][..launch.views as usize],
    };
    let height = (TILE / TILE_DEPTH).div_ceil(size_x).min(TILE_DEPTH);
    let across = size_y.div_ceil(height);
    let mut tiles = Vec::from_iter((0..across * slices.len().div_ceil(TILE_DEPTH)).map(|_| vec![]));
    for (z, slice) in slices.clone().zip(args.output::<f32>(0)?.chunks_mut(size_x * size_y)) {
        for (y, voxels) in slice.chunks_mut(size_x).enumerate() {
            tiles[(z - slices.start) / TILE_DEPTH * across + y / height].push(Row { y, z, voxels });
        }
    }
    pinflow::parallel_for(tiles.into_iter(), |mut tile| {
        for Row { y, z, voxels } in &mut tile {
            if launch.start == FROM_ZERO {
                voxels.fill(0.0);
            } else if launch.start == FROM_SUMS {
                let row = (*z - launch.sums_z as usize) * size_y + *y;
                voxels.copy_from_slice(&sums[row * size_x..][..size_x]);
            }
        }
        views.add_with_best_vectors(&mut tile);
        Ok(())
    })
}

impl Views<'_> {
    fn add_with_best_vectors(&self, tile: &mut [Row<'_>]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn add(views: &Views<'_>, tile: &mut [Row<'_>]) {
                views.add(tile);
            }
            // SAFETY: the CPU has the feature.
            return unsafe { add(self, tile) };
        }
        self.add(tile);
    }

    #[inline(always)]
    fn add(&self, tile: &mut [Row<'_>]) {
        let Launch { size: [size_x, size_y, size_z], width, height, .. } = self.launch;
        for (pixels, matrix) in self.pixels.chunks((width * height) as usize).zip(self.matrices) {
            let view = View { pixels, width, height };
            for row in &mut *tile {
                let y = row.y as i32 - size_y / 2;
                let z = row.z as i32 - size_z / 2;
                let along = |[a, b, c, d]: [f32; 4]| [a, b * y as f32 + (c * z as f32 + d)];
                let line = [along(matrix[0]), along(matrix[1]), along(matrix[2])];
                for (x, run) in (-(size_x / 2)..).step_by(RUN).zip(row.voxels.chunks_mut(RUN)) {
                    view.add(&line, x, run);
                }
            }
        }
    }
}

#[derive(Clone, Copy)]
struct View<'a> {
    pixels: &'a [f32],
    width: i32,
    height: i32,
}

impl View<'_> {
    /// Adds the view to the voxels from `x` on. `line` is the slope and offset of U, V and w.
    #[inline(always)]
    fn add(&self, line: &[[f32; 2]; 3], x: i32, sums: &mut [f32]) {
        let Self { pixels, width, height } = *self;
        let len = sums.len().min(RUN);
        let project = |x: i32| {
            let at = |[slope, offset]: [f32; 2]| slope * x as f32 + offset;
            let r = 1.0 / at(line[2]);
            (split(at(line[0]) * r, width), split(at(line[1]) * r, height), r * r)
        };
        let mut columns = [0; RUN];
        let mut rows = [0; RUN];
        let mut across = [0.0; RUN];
        let mut down = [0.0; RUN];
        let mut weights = [0.0; RUN];
        for k in 0..RUN {
            ((columns[k], across[k]), (rows[k], down[k]), weights[k]) = project(x + k as i32);
        }
        // The run's image is a straight line, so its ends tell where it lies.
        let left = columns[0].min(columns[len - 1]);
        let right = columns[0].max(columns[len - 1]);
        let top = rows[0].min(rows[len - 1]);
        let bottom = rows[0].max(rows[len - 1]);
        if right < -2 || left > width || bottom < -2 || top > height {
            return;
        }
        let (mut upper, mut lower) = ([[0.0; 2]; RUN], [[0.0; 2]; RUN]);
        if left > 0 && right < width - 2 && top > 0 && bottom < height - 2 {
            let next_row = &pixels[width as usize..];
            let last = pixels.len() - width as usize - 2;
            let index = |k: usize| rows[k].wrapping_mul(width).wrapping_add(columns[k]) as u32;
            let taps: [u32; RUN] = from_fn(|k| index(k).min(last as u32));
            for k in 0..RUN {
                // SAFETY: a tap is at most `last`, which leaves two floats in both slices.
                let pair = |row: &[f32]| unsafe {
                    row.as_ptr().add(taps[k] as usize).cast::<[f32; 2]>().read()
                };
                (upper[k], lower[k]) = (pair(pixels), pair(next_row));
            }
        } else {
            let near = |i: i32, side: i32| (-1..side).contains(&i);
            for k in (0..len).filter(|&k| near(columns[k], width) && near(rows[k], height)) {
                let i = columns[k];
                let j = rows[k];
                upper[k] = [self.pixel(i, j), self.pixel(i + 1, j)];
                lower[k] = [self.pixel(i, j + 1), self.pixel(i + 1, j + 1)];
            }
        }
        for k in 0..len {
            let mix = |[a, b]: [f32; 2], part: f32| a + part * (b - a);
            let pair = [mix(upper[k], across[k]), mix(lower[k], across[k])];
            sums[k] += mix(pair, down[k]) * weights[k];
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
    let limit = (side + 4) as f32;
    let position = if position > -limit { position } else { -limit };
    let position = if position < limit { position } else { limit };
    let rounded = (position - 0.5) + ROUNDER;
    let whole = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    (whole.wrapping_add(side / 2), position - (rounded - ROUNDER))
}
