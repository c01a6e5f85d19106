//! A source of 64-bit integers for a framework that holds only 32 bits.

use std::fmt::Display;
use std::ops::Range;

use pinflow::{DType, Element, Error, Fill, Hints, Layout, Source};

/// So many elements stay in the CPU's cache between the check and the conversion.
const BLOCK: usize = 4096;

/// Fails at a value that the narrow type cannot hold.
pub struct Narrowed<S>(pub S);

impl<S: Source> Narrowed<S> {
    fn fill<Wide, Narrow>(&self, range: Range<usize>, out: &mut Fill<'_>) -> pinflow::Result<()>
    where
        Wide: Element + Default + Display,
        Narrow: Element + TryFrom<Wide>,
    {
        let mut buffer = vec![Wide::default(); range.len().min(BLOCK)];
        for first in range.clone().step_by(BLOCK) {
            let values = &mut buffer[..BLOCK.min(range.end - first)];
            pinflow::read_into(&self.0, first, values)?;
            if let Some(value) = values.iter().find(|&&value| Narrow::try_from(value).is_err()) {
                return Err(Error::invalid(format!(
                    "{value} does not fit {}, the widest such type that the framework holds. For \
                     JAX, set jax_enable_x64",
                    Narrow::DTYPE
                )));
            }
            out.put(values)?;
        }
        Ok(())
    }
}

impl<S: Source> Source for Narrowed<S> {
    fn layout(&self) -> Layout {
        self.0.layout()
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> pinflow::Result<()> {
        match self.0.layout().dtype() {
            DType::I64 => self.fill::<i64, i32>(range, out),
            DType::U64 => self.fill::<u64, u32>(range, out),
            _ => self.0.fill_range(range, out),
        }
    }

    fn hints(&self) -> Hints {
        self.0.hints()
    }
}
