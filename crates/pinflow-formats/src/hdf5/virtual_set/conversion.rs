//! Converting the elements of a source to the type of its virtual set, as HDF5 does.
//!
//! HDF5 uses C's casts between types in the machine's byte order, and its own code for the others.
//! For some values C leaves the result undefined, or HDF5's own code contradicts the cast. There
//! the result depends on the machine that reads the file, so such a value is an error here.

use pinflow::{ByteOrder, DType, Encoding, Error, Layout, Result, View};

/// So many elements are examined at a time.
const BLOCK: usize = 4096;

pub(super) struct Conversion {
    /// The source's name, for messages.
    pub source: String,
    pub from: Encoding,
    /// The virtual set's type, in the byte order that its file declares.
    pub to: Encoding,
}

impl Conversion {
    /// Whether the stored bytes are the result.
    pub fn is_identity(&self) -> bool {
        self.from == self.to.dtype().into()
    }

    /// Converts `stored` into `out`, in the machine's byte order.
    pub fn apply(&self, stored: &[u8], out: &mut [u8]) -> Result<()> {
        let from = self.from.dtype();
        let to = self.to.dtype();
        let layout = Layout::new(from, &[stored.len() / from.size()])?;
        let view = View::from_bytes(stored, layout)?.byte_order(self.from.byte_order());
        if !self.has_edge_cases() {
            return pinflow::read_bytes_into(&view, 0, out, to);
        }
        let mut values = Vec::new();
        for (number, out) in out.chunks_mut(BLOCK * to.size()).enumerate() {
            values.resize(out.len() / to.size(), 0f64);
            pinflow::read_into(&view, number * BLOCK, &mut values)?;
            if let Some(format) = FloatFormat::of(to) {
                self.check(&values, |value| self.rounds_reliably(value, format))?;
                // HDF5 tests for overflow before it rounds.
                let overflowing = values.iter_mut().filter(|value| value.abs() > format.max());
                overflowing.for_each(|value| *value *= f64::INFINITY);
                pinflow::read_bytes_into(&View::new(&values), 0, out, to)?;
            } else {
                self.check(&values, |value| self.clamps_reliably(value))?;
                pinflow::read_bytes_into(&view, number * BLOCK, out, to)?;
            }
        }
        Ok(())
    }

    /// Whether HDF5 uses a cast.
    fn is_cast(&self) -> bool {
        [self.from, self.to]
            .iter()
            .all(|side| side.byte_order() == ByteOrder::NATIVE && side.dtype() != DType::BF16)
    }

    /// Whether HDF5 converts any value differently from pinflow's own conversion.
    fn has_edge_cases(&self) -> bool {
        let from = self.from.dtype();
        let to = self.to.dtype();
        match (from.is_float(), to.is_float()) {
            _ if from == to => false,
            (true, true) => to.size() <= from.size(),
            (false, true) => to == DType::F16,
            (true, false) => self.is_cast(),
            // HDF5 may only swap the bytes of such integers, and so wrap around.
            (false, false) => {
                from.size() == to.size() && self.from.byte_order() != self.to.byte_order()
            }
        }
    }

    fn rounds_reliably(&self, value: f64, format: FloatFormat) -> bool {
        if self.is_cast() || !value.is_finite() {
            return true;
        }
        let fraction = (value.abs() / format.step_at(value)).fract();
        let is_subnormal = value.abs() < 2f64.powi(1 - format.max_exponent);
        let is_tie = fraction == 0.5 && self.from.dtype().is_float();
        value.abs() <= format.max() && !is_tie && (fraction == 0.0 || !is_subnormal)
    }

    fn clamps_reliably(&self, value: f64) -> bool {
        let to = self.to.dtype();
        let is_signed = matches!(to, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        let bits = 8 * to.size() as i32 - i32::from(is_signed);
        let end = 2f64.powi(bits);
        let fits = (if is_signed { -end } else { 0.0 }..end).contains(&value.trunc());
        // HDF5 compares with the integer's limits after it has rounded them to the float's type.
        let clamps = FloatFormat::of(self.from.dtype()).is_some_and(|format| {
            end <= format.max() && !value.is_nan() && (value != end || bits <= format.precision)
        });
        fits || clamps
    }

    fn check(&self, values: &[f64], is_reliable: impl Fn(f64) -> bool) -> Result<()> {
        let Some(value) = values.iter().find(|&&value| !is_reliable(value)) else { return Ok(()) };
        Err(Error::invalid(format!(
            "{} holds the {} value {value}, which HDF5 does not convert reliably to the virtual \
             set's {}. Read that source itself, or give the virtual set its type",
            self.source,
            self.from.dtype(),
            self.to.dtype()
        )))
    }
}

#[derive(Clone, Copy)]
struct FloatFormat {
    /// The significant bits, with the implied one.
    precision: i32,
    max_exponent: i32,
}

impl FloatFormat {
    fn of(dtype: DType) -> Option<Self> {
        let (precision, max_exponent) = match dtype {
            DType::F16 => (11, 15),
            DType::BF16 => (8, 127),
            DType::F32 => (24, 127),
            DType::F64 => (53, 1023),
            _ => return None,
        };
        Some(Self { precision, max_exponent })
    }

    /// The largest finite value.
    fn max(self) -> f64 {
        (2.0 - 2f64.powi(1 - self.precision)) * 2f64.powi(self.max_exponent)
    }

    /// The distance between the two values of this format that lie around `value`.
    fn step_at(self, value: f64) -> f64 {
        let exponent = (value.abs().to_bits() >> 52) as i32 - 1023;
        2f64.powi(exponent.max(1 - self.max_exponent) + 1 - self.precision)
    }
}
