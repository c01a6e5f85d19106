//! The RabbitCT benchmark's files and error figures.
//!
//! A file is a header, then each view's matrix and pixels, then perhaps reference volumes. All is
//! little-endian, with no padding and no magic number.

mod read;
mod score;
mod write;

pub use read::Scan;
pub use score::{Reference, Score};
pub use write::Writer;

/// The edges of the reference volumes, in the order in which they may follow the views.
const REFERENCE_EDGES: [usize; 4] = [128, 256, 512, 1024];

const MATRIX_BYTES: usize = 12 * size_of::<f64>();
/// The top of RabbitCT's scale of Hounsfield units, which starts at zero.
const MAX_HU: u16 = 4095;

#[derive(Clone, Copy, Debug)]
struct Header {
    version: u32,
    /// Views, rows and columns.
    shape: [usize; 3],
    units: Units,
}

/// How a voxel becomes Hounsfield units.
#[derive(Clone, Copy, Debug)]
struct Units {
    scale: f32,
    offset: f32,
}

impl Units {
    fn of(self, voxel: f32) -> u16 {
        let rounded = (self.scale * voxel + self.offset + 0.5) as u16;
        if voxel > 0.0 { rounded.min(MAX_HU) } else { 0 }
    }
}

impl Header {
    fn bytes(&self) -> usize {
        if self.version == 1 { 20 } else { 24 }
    }

    fn view_len(&self) -> usize {
        self.shape[1] * self.shape[2]
    }

    /// Where the matrix of `view` starts. Its pixels follow.
    fn record_at(&self, view: usize) -> usize {
        self.bytes() + view * (MATRIX_BYTES + self.view_len() * size_of::<f32>())
    }

    /// Where reference volume number `index` starts, which is where those before it end.
    fn reference_at(&self, index: usize) -> usize {
        let before = REFERENCE_EDGES[..index].iter().map(|edge| edge.pow(3) * size_of::<u16>());
        self.record_at(self.shape[0]) + before.sum::<usize>()
    }
}
