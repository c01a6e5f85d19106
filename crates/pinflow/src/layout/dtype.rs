//! Element types, and the Rust types that stand for them.

use std::any::TypeId;
use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::{Error, Result};

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident: $size:literal, $name:literal, [$($alias:literal),*];)*) => {
        /// The type of an array's elements.
        ///
        /// Real numbers convert to one another, to complex numbers and to `bool`, which is true
        /// unless the number is zero. Complex numbers convert only to complex numbers. Nothing
        /// converts to [`F8E8M0`](Self::F8E8M0), whose users round in different ways.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[DType] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }

            /// The name that NumPy and PyTorch use.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            fn aliases(self) -> &'static [&'static str] {
                match self { $(Self::$variant => &[$($alias),*],)* }
            }
        }
    };
}

dtypes! {
    /// One byte: zero or one.
    Bool: 1, "bool", [];
    /// `u8`.
    U8: 1, "uint8", ["u8", "ubyte"];
    /// `i8`.
    I8: 1, "int8", ["i8", "byte"];
    /// `u16`.
    U16: 2, "uint16", ["u16", "ushort"];
    /// `i16`.
    I16: 2, "int16", ["i16", "short"];
    /// `u32`.
    U32: 4, "uint32", ["u32", "uintc"];
    /// `i32`.
    I32: 4, "int32", ["i32", "intc"];
    /// `u64`.
    U64: 8, "uint64", ["u64", "ulonglong"];
    /// `i64`.
    I64: 8, "int64", ["i64", "longlong"];
    /// IEEE half precision.
    F16: 2, "float16", ["f16", "half"];
    /// The upper half of an `f32`.
    BF16: 2, "bfloat16", ["bf16"];
    /// `f32`.
    F32: 4, "float32", ["f32", "single"];
    /// `f64`.
    F64: 8, "float64", ["f64", "double"];
    /// Two `f32`: the real part, then the imaginary.
    C64: 8, "complex64", ["c64"];
    /// Two `f64`: the real part, then the imaginary.
    C128: 16, "complex128", ["c128"];
    /// An 8-bit float with four exponent bits and no infinity: what is too large becomes NaN.
    F8E4M3: 1, "float8_e4m3fn", ["f8e4m3"];
    /// An 8-bit float with five exponent bits.
    F8E5M2: 1, "float8_e5m2", ["f8e5m2"];
    /// An 8-bit power of two, used as a scale.
    F8E8M0: 1, "float8_e8m0fnu", ["f8e8m0"];
}

impl DType {
    /// Whether it is a real floating-point type, of any width.
    pub const fn is_float(self) -> bool {
        use DType::*;
        matches!(self, F16 | BF16 | F32 | F64 | F8E4M3 | F8E5M2 | F8E8M0)
    }

    /// Whether it is an integer, or a real float of 16 bits or more.
    pub const fn is_arithmetic(self) -> bool {
        use DType::*;
        matches!(self, U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64 | F16 | BF16 | F32 | F64)
    }

    /// The type of each half of a complex number, and otherwise the type itself.
    pub(crate) const fn real(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            other => other,
        }
    }

    /// Fails unless elements of this type can be delivered as `to`.
    pub fn check_conversion(self, to: DType) -> Result<()> {
        let reason = match to {
            _ if self == to => return Ok(()),
            Self::F8E8M0 => "scales of that type are rounded in more than one way",
            _ if self.real() != self && to.real() == to => "that would lose the imaginary parts",
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("cannot convert {self} to {to}: {reason}")))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Reads Rust's names (`f32`) and NumPy's (`float32`), in any letter case.
impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        let found = Self::ALL.iter().find(|t| t.name() == name || t.aliases().contains(&&*name));
        found.copied().ok_or_else(|| {
            Error::invalid(format!(
                "unknown element type {text:?}: use u8, i8, u16, i16, u32, i32, u64, i64, f16, \
                 bf16, f32 or f64, or a NumPy name such as float32"
            ))
        })
    }
}

/// A Rust type that is one of the [`DType`]s. Every bit pattern of it is valid.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The [`DType`] that stands for this type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        })*

        impl DType {
            /// The element type of an array of `T`: `T` itself if it is an [`Element`], or else `U8`.
            pub(crate) fn holding<T: bytemuck::Pod>() -> Self {
                const { assert!(size_of::<T>() > 0, "an array's type needs a size") };
                $(if TypeId::of::<T>() == TypeId::of::<$rust>() { return Self::$dtype; })*
                Self::U8
            }
        }
    };
}

elements!(
    u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64, [f32; 2] => C64, [f64; 2] => C128
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_and_numpy_names_both_parse() {
        for &dtype in DType::ALL {
            assert_eq!(dtype.name().parse::<DType>().unwrap(), dtype);
        }
        assert_eq!(" F32 ".parse::<DType>().unwrap(), DType::F32);
        assert!("f33".parse::<DType>().unwrap_err().to_string().contains("\"f33\""));
    }
}
