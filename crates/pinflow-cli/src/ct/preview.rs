//! A picture of a cube's three central slices, gathered while the cube streams past.

use std::sync::{Mutex, PoisonError};

use pinflow::{Error, Result};

/// Seen along z, y and x, side by side. y or z points up.
pub struct Preview {
    edge: usize,
    pixels: Mutex<Vec<f32>>,
}

impl Preview {
    pub fn new(edge: usize) -> Self {
        Self { edge, pixels: Mutex::new(vec![0.0; 3 * edge * edge]) }
    }

    /// Keeps what it needs of `voxels`, which begin at position `first`.
    pub fn gather(&self, mut first: usize, mut voxels: &[f32]) {
        let edge = self.edge;
        let middle = self.edge / 2;
        let mut pixels = self.pixels.lock().unwrap_or_else(PoisonError::into_inner);
        let at =
            |panel: usize, up: usize, right: usize| (3 * (edge - 1 - up) + panel) * edge + right;
        while !voxels.is_empty() {
            let x = first % edge;
            let y = first / edge % edge;
            let z = first / edge / edge;
            let (row, rest) = voxels.split_at(voxels.len().min(edge - x));
            if z == middle {
                pixels[at(0, y, x)..][..row.len()].copy_from_slice(row);
            }
            if y == middle {
                pixels[at(1, z, x)..][..row.len()].copy_from_slice(row);
            }
            if let Some(&voxel) = middle.checked_sub(x).and_then(|i| row.get(i)) {
                pixels[at(2, z, y)] = voxel;
            }
            first += row.len();
            voxels = rest;
        }
    }

    /// The PNG file, and the values that are black and white in it.
    pub fn encode(self, window: Option<[f32; 2]>) -> Result<(Vec<u8>, [f32; 2])> {
        let pixels = self.pixels.into_inner().unwrap_or_else(PoisonError::into_inner);
        let [black, white] = window.unwrap_or_else(|| window_of(&pixels));
        let grey = |value: &f32| ((value - black) / (white - black) * 255.0).round() as u8;
        let greys = pixels.iter().map(grey).collect::<Vec<_>>();
        let mut file = Vec::new();
        png::Encoder::new(&mut file, 3 * self.edge as u32, self.edge as u32)
            .write_header()
            .and_then(|mut writer| writer.write_image_data(&greys).and_then(|()| writer.finish()))
            .map_err(Error::callback)?;
        Ok((file, [black, white]))
    }
}

/// A window around the object's commonest material, wide enough for that material's spread.
fn window_of(pixels: &[f32]) -> [f32; 2] {
    let mut sorted: Vec<f32> = pixels.iter().copied().filter(|value| value.is_finite()).collect();
    sorted.sort_unstable_by(f32::total_cmp);
    let at = |values: &[f32], percent: usize| {
        values.get(values.len().saturating_sub(1) * percent / 100).copied().unwrap_or(0.0)
    };
    let air = at(&sorted, 99) / 4.0;
    let object = &sorted[sorted.partition_point(|&value| value <= air)..];
    if object.is_empty() {
        return [at(&sorted, 0), at(&sorted, 100)];
    }
    let median = at(object, 50);
    let lower_spread = at(object, 50) - at(object, 25);
    let half = (4.0 * lower_spread).max(0.04 * median);
    [(median - half).max(at(&sorted, 0)), median + half]
}
