//! What the host's kernels need of each element type.

use std::ops::{Add, Div, Mul, Neg, Sub};

use bytemuck::Pod;
use pinflow::{Element, bf16, f16};

/// A type that arithmetic is done in.
pub trait Real:
    Element
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    fn ln(self) -> Self;
}

impl Real for f32 {
    fn ln(self) -> Self {
        self.ln()
    }
}

impl Real for f64 {
    fn ln(self) -> Self {
        self.ln()
    }
}

pub trait Number: Element {
    type Real: Real;
    /// A running sum. All zero bits are zero.
    type Sum: Pod + Send;
    /// An unsigned integer that is ordered as the values are, with every NaN above infinity.
    type Rank: Pod + Ord + Send;

    fn widen(self) -> Self::Real;
    /// Floats round to nearest even. Integers truncate and saturate, and NaN gives 0.
    fn narrow(value: Self::Real) -> Self;
    fn to_sum(self) -> Self::Sum;
    fn add_sums(a: Self::Sum, b: Self::Sum) -> Self::Sum;
    fn mean(sum: Self::Sum, count: u64) -> Self;
    fn to_rank(self) -> Self::Rank;
    fn from_rank(rank: Self::Rank) -> Self;
}

macro_rules! integers {
    ($($type:ty: $real:ty, $rank:ty;)*) => {$(
        impl Number for $type {
            type Real = $real;
            /// An `i128`, less strictly aligned.
            type Sum = [u64; 2];
            type Rank = $rank;

            fn widen(self) -> $real { self as $real }
            fn narrow(value: $real) -> Self { value as Self }
            fn to_sum(self) -> [u64; 2] { bytemuck::cast(i128::from(self)) }
            fn add_sums(a: [u64; 2], b: [u64; 2]) -> [u64; 2] {
                bytemuck::cast(bytemuck::cast::<_, i128>(a) + bytemuck::cast::<_, i128>(b))
            }
            fn mean(sum: [u64; 2], count: u64) -> Self {
                (bytemuck::cast::<_, i128>(sum) / i128::from(count)) as Self
            }
            fn to_rank(self) -> $rank { (self ^ Self::MIN) as $rank }
            fn from_rank(rank: $rank) -> Self { rank as Self ^ Self::MIN }
        }
    )*};
}

integers! {
    u8: f32, u8;
    i8: f32, u8;
    u16: f32, u16;
    i16: f32, u16;
    u32: f64, u32;
    i32: f64, u32;
    u64: f64, u64;
    i64: f64, u64;
}

macro_rules! float_ranks {
    ($rank:ty) => {
        type Rank = $rank;

        fn to_rank(self) -> $rank {
            const SIGN: $rank = !(<$rank>::MAX >> 1);
            let bits = self.to_bits();
            let negative = (SIGN..=Self::NEG_INFINITY.to_bits()).contains(&bits);
            if negative { !bits } else { bits | SIGN }
        }

        fn from_rank(rank: $rank) -> Self {
            const SIGN: $rank = !(<$rank>::MAX >> 1);
            Self::from_bits(if rank >= SIGN { rank ^ SIGN } else { !rank })
        }
    };
}

macro_rules! narrow_floats {
    ($($type:ty: $rank:ty, $narrow:expr;)*) => {$(
        impl Number for $type {
            type Real = f32;
            type Sum = f64;

            fn widen(self) -> f32 { self.into() }
            fn narrow(value: f32) -> Self { $narrow(value) }
            fn to_sum(self) -> f64 { self.widen().into() }
            fn add_sums(a: f64, b: f64) -> f64 { a + b }
            fn mean(sum: f64, count: u64) -> Self { Self::narrow((sum / count as f64) as f32) }
            float_ranks!($rank);
        }
    )*};
}

narrow_floats! {
    f16: u16, f16::from_f32;
    bf16: u16, bf16::from_f32;
    f32: u32, std::convert::identity;
}

impl Number for f64 {
    type Real = f64;
    /// The rounded sum, and what rounding lost.
    type Sum = [f64; 2];

    fn widen(self) -> f64 {
        self
    }

    fn narrow(value: f64) -> Self {
        value
    }

    fn to_sum(self) -> [f64; 2] {
        [self, 0.0]
    }

    fn add_sums([a, a_low]: [f64; 2], [b, b_low]: [f64; 2]) -> [f64; 2] {
        let rounded = a + b;
        let taken = rounded - a;
        let lost = (a - (rounded - taken)) + (b - taken) + (a_low + b_low);
        let high = if rounded.is_finite() { rounded + lost } else { rounded };
        [high, if high.is_finite() { lost - (high - rounded) } else { 0.0 }]
    }

    fn mean([high, low]: [f64; 2], count: u64) -> Self {
        let count = count as f64;
        let guess = high / count;
        if guess.is_finite() {
            guess + ((-guess).mul_add(count, high) + low) / count
        } else {
            guess
        }
    }

    float_ranks!(u64);
}
