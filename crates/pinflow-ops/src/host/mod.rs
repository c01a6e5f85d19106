//! The built-in kernels in Rust, for `host` and `sim`. They take the arguments of their namesakes
//! in `kernels/`, and round alike.

mod map;
mod number;
mod reduce;

pub use map::{flatfield, scale};
pub use reduce::{max, mean};

/// Evaluates `$body` with `$T` as the Rust type of `$dtype`, which has arithmetic.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!($dtype, $T => $body; U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64,
            I64 i64, F16 pinflow::f16, BF16 pinflow::bf16, F32 f32, F64 f64)
    };
    ($dtype:expr, $T:ident => $body:expr; $($variant:ident $type:ty),*) => {
        match $dtype {
            $(pinflow::DType::$variant => {
                type $T = $type;
                $body
            })*
            other => unreachable!("a job allows no arithmetic on {other}"),
        }
    };
}
use with_type;

/// Calls `work` with pieces of `items` and their positions, on several threads if that pays.
/// An item stands for `weight` elements.
fn in_pieces<T: Send>(
    items: &mut [T],
    weight: usize,
    work: impl Fn(usize, &mut [T]) + Sync,
) -> pinflow::Result<()> {
    /// Takes several times as long as waking a worker does.
    const LEAST_ELEMENTS: usize = 256 << 10;
    let pieces = (items.len() * weight / LEAST_ELEMENTS).clamp(1, pinflow::default_threads()?);
    let len = items.len().div_ceil(pieces).max(1);
    pinflow::parallel_for(items.chunks_mut(len).enumerate(), |(index, piece)| {
        work(index * len, piece);
        Ok(())
    })
}
