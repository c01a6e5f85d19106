//! Writing the synthetic scan as a RabbitCT file of version 2.

use pinflow::{DType, Error, Layout, Result, Sink};

use super::{Header, REFERENCE_EDGES, Units};
use crate::{Phantom, Volume};

/// Air is 0 and water 1000, as on the scale of a real scan.
const UNITS: Units = Units { scale: 1000.0, offset: 0.0 };

/// Writes a [`Phantom`] as the bytes of a RabbitCT file.
#[derive(Debug)]
pub struct Writer<'a> {
    phantom: &'a Phantom,
    header: Header,
    references: usize,
}

impl<'a> Writer<'a> {
    /// A file of the phantom's views and matrices.
    pub fn new(phantom: &'a Phantom) -> Self {
        let header = Header { version: 2, shape: phantom.shape(), units: UNITS };
        Self { phantom, header, references: 0 }
    }

    /// Adds the phantom's analytic densities as the reference volumes, up to the one of `edge`.
    pub fn references(self, edge: usize) -> Result<Self> {
        let index = REFERENCE_EDGES.iter().position(|&known| known == edge).ok_or_else(|| {
            Error::invalid(format!("a reference's edge is one of {REFERENCE_EDGES:?}, not {edge}"))
        })?;
        Ok(Self { references: index + 1, ..self })
    }

    /// The file, as an array of bytes.
    pub fn layout(&self) -> Layout {
        let bytes = self.header.reference_at(self.references);
        Layout::new(DType::U8, &[bytes]).expect("a phantom's size is limited")
    }

    /// Computes the file on all cores, and writes it to `to`, which has that [layout](Self::layout).
    pub fn write(&self, to: &impl Sink) -> Result<()> {
        let Header { version, shape: [views, height, width], units } = self.header;
        let scale = units.scale.to_bits();
        let offset = units.offset.to_bits();
        let words = [version, width as u32, height as u32, views as u32, scale, offset];
        pinflow::write_from(to, 0, words.map(u32::to_le_bytes).as_flattened())?;

        let view_len = self.header.view_len();
        pinflow::parallel_for(self.phantom.matrices().iter().enumerate(), |(view, matrix)| {
            let mut pixels = vec![0_f32; view_len];
            pinflow::read_into(self.phantom, view * view_len, &mut pixels)?;
            let mut record = matrix.column_major().map(f64::to_le_bytes).as_flattened().to_vec();
            record.extend(pixels.into_iter().flat_map(f32::to_le_bytes));
            pinflow::write_from(to, self.header.record_at(view), &record)
        })?;

        for (index, &edge) in REFERENCE_EDGES[..self.references].iter().enumerate() {
            let volume = Volume::rabbitct(edge)?;
            pinflow::parallel_for(0..edge, |z| {
                let density = |i| self.phantom.density(volume.position([i % edge, i / edge, z]));
                let slice =
                    (0..edge * edge).flat_map(|i| units.of(density(i) as f32).to_le_bytes());
                let slice: Vec<u8> = slice.collect();
                pinflow::write_from(to, self.header.reference_at(index) + z * slice.len(), &slice)
            })?;
        }
        Ok(())
    }
}
