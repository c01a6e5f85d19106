//! RabbitCT's error figures, gathered while the volume streams past.

use std::sync::{Mutex, PoisonError};

use pinflow::{Error, ErrorKind, Result};
use pinflow_formats::Dataset;

use super::{MAX_HU, Units};

/// Voxels that are read from the file at a time.
const PIECE: usize = 1 << 15;

/// A reference volume, with the differences from it so far.
#[derive(Debug)]
pub struct Reference {
    bytes: Dataset,
    start: usize,
    len: usize,
    units: Units,
    score: Mutex<Score>,
}

/// The differences from a reference volume, in Hounsfield units of 0 to 4095.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Score {
    max: u16,
    histogram: [u64; 11],
    squares: u128,
}

impl Reference {
    pub(super) fn new(bytes: Dataset, start: usize, len: usize, units: Units) -> Self {
        Self { bytes, start, len, units, score: Mutex::default() }
    }

    /// Compares `voxels` with those from position `first` on. Many threads may do so at once.
    pub fn compare(&self, first: usize, voxels: &[f32]) -> Result<()> {
        if first.checked_add(voxels.len()).is_none_or(|end| end > self.len) {
            let message = format!("the reference volume has only {} voxels", self.len);
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        let (mut ours, mut stored) = (Score::default(), vec![[0_u8; 2]; PIECE.min(voxels.len())]);
        for (first, voxels) in (first..).step_by(PIECE).zip(voxels.chunks(PIECE)) {
            let stored = &mut stored[..voxels.len()];
            pinflow::read_into(&self.bytes, self.start + 2 * first, stored.as_flattened_mut())?;
            for (&voxel, &wanted) in voxels.iter().zip(&*stored) {
                let error = self.units.of(voxel).abs_diff(u16::from_le_bytes(wanted));
                ours.max = ours.max.max(error);
                ours.histogram[usize::from(error.min(10))] += 1;
                ours.squares += u128::from(u32::from(error).pow(2));
            }
        }
        let mut all = self.score.lock().unwrap_or_else(PoisonError::into_inner);
        (all.max, all.squares) = (all.max.max(ours.max), all.squares + ours.squares);
        all.histogram.iter_mut().zip(ours.histogram).for_each(|(all, ours)| *all += ours);
        Ok(())
    }

    /// The figures of all that was compared.
    pub fn score(&self) -> Score {
        self.score.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Score {
    /// The largest absolute difference.
    pub fn max(&self) -> u16 {
        self.max
    }

    /// How many voxels differ by 0, 1, ..., 9, and by 10 or more.
    pub fn histogram(&self) -> [u64; 11] {
        self.histogram
    }

    /// The mean squared difference.
    pub fn mse(&self) -> f64 {
        self.squares as f64 / self.histogram.iter().sum::<u64>().max(1) as f64
    }

    /// The peak signal-to-noise ratio in decibels. Infinite if [`mse`](Self::mse) is at most 1e-8.
    pub fn psnr(&self) -> f64 {
        let ratio = f64::from(MAX_HU).powi(2) / self.mse();
        if self.mse() <= 1e-8 { f64::INFINITY } else { 10.0 * ratio.log10() }
    }
}
