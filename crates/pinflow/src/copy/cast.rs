//! The conversion of one element, written without branches so that loops over it vectorise.
//!
//! Floats round to nearest even. Conversion to an integer truncates and saturates, and NaN gives 0.
#![allow(unsafe_code)]

use half::{bf16, f16};

/// Conversion from `S`.
pub(super) trait Cast<S>: Copy {
    fn cast(value: S) -> Self;
}

/// An `f32` rounded to odd: truncated, with its last bit set if anything was lost. Rounding it
/// again to a narrower type gives what rounding the original would have, which nearest does not.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Odd(f32);

/// A number with its bytes reversed.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Swapped<T>(T);

macro_rules! casts {
    ($($from:ty),+ => $to:ty, |$value:ident| $body:expr) => {$(
        impl Cast<$from> for $to {
            #[inline(always)]
            fn cast($value: $from) -> Self {
                $body
            }
        }
    )+};
}

casts!(u8, i8, u16, i16, u32, i32, u64, i64, f64 => f32, |value| value as f32);
casts!(u32, i32, u64, i64, f32 => f64, |value| value as f64);

casts!(u16 => Swapped<u16>, |value| Self(value.swap_bytes()));
casts!(u32 => Swapped<u32>, |value| Self(value.swap_bytes()));
casts!(u64 => Swapped<u64>, |value| Self(value.swap_bytes()));

casts!(u32, u64 => i32, |value| value.min(i32::MAX as _) as i32);
casts!(i64 => i32, |value| value.clamp(i32::MIN.into(), i32::MAX.into()) as i32);
casts!(i32 => u32, |value| value.max(0) as u32);
casts!(u64, i64 => u32, |value| value.clamp(0, u32::MAX.into()) as u32);
casts!(u32, i32 => i64, |value| value.into());
casts!(u64 => i64, |value| value.min(i64::MAX as u64) as i64);
casts!(u32 => u64, |value| value.into());
casts!(i32, i64 => u64, |value| value.max(0) as u64);

/// `as` means the same, but x86 compiles it one element at a time.
macro_rules! truncations {
    ($float:ty => $($int:ty),+) => {$(
        casts!($float => $int, |value| {
            const LOW: $float = <$int>::MIN as $float;
            const LIMIT: $float = (<$int>::MAX as u128 + 1) as $float;
            const HIGH: $float = LIMIT.next_down();
            let clamped = if value.is_nan() { 0.0 } else { value };
            let clamped = if clamped > LOW { clamped } else { LOW };
            let clamped = if clamped < HIGH { clamped } else { HIGH };
            // SAFETY: `clamped` is a number, and its whole part is in the integer's range.
            let whole = unsafe { clamped.to_int_unchecked() };
            if HIGH as $int != <$int>::MAX && value >= LIMIT { <$int>::MAX } else { whole }
        });
    )+};
}

truncations!(f32 => u8, i8, u16, i16, u32, i32, u64, i64);
truncations!(f64 => u32, i32, u64, i64);

casts!(f16 => f32, |value| value.to_f32());
casts!(f32 => f16, |value| f16::from_f32(value));
casts!(bf16 => f32, |value| f32::from_bits(u32::from(value.to_bits()) << 16));
casts!(f32 => bf16, |value| {
    const QUIET: u32 = 1 << 22;
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits((if value.is_nan() { bits | QUIET } else { rounded } >> 16) as u16)
});

casts!(f64 => Odd, |value| {
    let nearest = value as f32;
    let back = f64::from(nearest);
    let truncated = nearest.to_bits() - u32::from(back.abs() > value.abs());
    Self(f32::from_bits(truncated | u32::from(back != value)))
});
casts!(u32, i32 => Odd, |value| Self::cast(f64::from(value)));
casts!(u64, i64 => Odd, |value| {
    // A large value is first rounded to odd at bit 11, which makes it exact as an `f64`.
    const LOW_BITS: u8 = 11;
    let lost = value << (64 - LOW_BITS) != 0;
    let sticky = (value >> LOW_BITS | if lost { 1 } else { 0 }) << LOW_BITS;
    Self::cast(if value.abs_diff(0) < 1 << 53 { value } else { sticky } as f64)
});
