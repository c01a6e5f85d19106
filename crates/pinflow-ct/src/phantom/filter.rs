//! The ramp filter, along the rows of a view.

use std::f64::consts::PI;
use std::sync::Arc;

use rustfft::num_complex::Complex32;
use rustfft::{Fft, FftPlanner};

/// Convolves rows with Shepp and Logan's kernel: a ramp, smoothed so that sharp edges ring less.
#[derive(Clone)]
pub(super) struct Ramp {
    width: usize,
    forward: Arc<dyn Fft<f32>>,
    inverse: Arc<dyn Fft<f32>>,
    spectrum: Vec<f32>,
}

impl Ramp {
    /// For rows of `width` samples that lie `spacing` apart.
    pub fn new(width: usize, spacing: f64) -> Self {
        // Twice the width keeps the ends of a row from seeing each other.
        let len = (2 * width).next_power_of_two();
        let len = [len / 8 * 5, len / 4 * 3].into_iter().find(|&n| n >= 2 * width).unwrap_or(len);
        let tap = |i: usize| 2.0 / (PI * PI * spacing * (1.0 - 4.0 * i.min(len - i).pow(2) as f64));
        let mut taps: Vec<_> = (0..len).map(|i| Complex32::from(tap(i) as f32)).collect();
        let mut planner = FftPlanner::new();
        let forward = planner.plan_fft_forward(len);
        let inverse = planner.plan_fft_inverse(len);
        forward.process(&mut taps);
        Self { width, forward, inverse, spectrum: taps.iter().map(|c| c.re / len as f32).collect() }
    }

    /// Filters whole rows in place. The kernel is real, so one transform carries two of them.
    pub fn apply(&self, rows: &mut [f32]) {
        let mut both = vec![Complex32::ZERO; self.spectrum.len()];
        let scratch = self.forward.get_inplace_scratch_len();
        let mut scratch =
            vec![Complex32::ZERO; scratch.max(self.inverse.get_inplace_scratch_len())];
        for pair in rows.chunks_mut(2 * self.width).filter(|pair| pair.iter().any(|&x| x != 0.0)) {
            let (upper, lower) = pair.split_at_mut(self.width);
            both.fill(Complex32::ZERO);
            both.iter_mut().zip(&*upper).for_each(|(both, &value)| both.re = value);
            both.iter_mut().zip(&*lower).for_each(|(both, &value)| both.im = value);
            self.forward.process_with_scratch(&mut both, &mut scratch);
            both.iter_mut().zip(&self.spectrum).for_each(|(both, &gain)| *both *= gain);
            self.inverse.process_with_scratch(&mut both, &mut scratch);
            upper.iter_mut().zip(&both).for_each(|(value, both)| *value = both.re);
            lower.iter_mut().zip(&both).for_each(|(value, both)| *value = both.im);
        }
    }
}
