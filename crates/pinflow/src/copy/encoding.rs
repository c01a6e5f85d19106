//! How elements are stored as bytes: a type and a byte order.

use crate::{DType, Error, Result};

/// The order of the bytes of a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ByteOrder {
    /// The least significant byte comes first.
    Little,
    /// The most significant byte comes first.
    Big,
}

impl ByteOrder {
    /// This machine's order.
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };
}

/// An element type and its byte order. A plain [`DType`] converts to its native encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding {
    dtype: DType,
    order: ByteOrder,
}

impl Encoding {
    /// Elements of `dtype` in `order`. Single bytes have no order, and count as native.
    pub const fn new(dtype: DType, order: ByteOrder) -> Self {
        Self { dtype, order: if dtype.size() == 1 { ByteOrder::NATIVE } else { order } }
    }

    /// The element type.
    pub const fn dtype(self) -> DType {
        self.dtype
    }

    /// The byte order. Of a complex number, it is the order within each half.
    pub const fn byte_order(self) -> ByteOrder {
        self.order
    }

    /// Whether this machine reads the elements as they are.
    pub fn is_native(self) -> bool {
        self.order == ByteOrder::NATIVE
    }

    /// The number of elements in `bytes`, which must be whole.
    pub(super) fn count(self, bytes: &[u8]) -> Result<usize> {
        let (len, dtype) = (bytes.len(), self.dtype);
        if !len.is_multiple_of(dtype.size()) {
            return Err(Error::invalid(format!(
                "{len} bytes are not a whole number of {dtype} elements"
            )));
        }
        Ok(len / dtype.size())
    }
}

impl From<DType> for Encoding {
    fn from(dtype: DType) -> Self {
        Self::new(dtype, ByteOrder::NATIVE)
    }
}
