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
            other => unreachable!("the options allow no arithmetic on {other}"),
        }
    };
}
use with_type;

/// Calls `work` with pieces of `items` and their positions, on several threads if that pays.
/// An item stands for `weight` elements.
fn in_pieces<T: Send>(items: &mut [T], weight: usize, work: impl Fn(usize, &mut [T]) + Sync) {
    /// Takes several times as long as starting a thread does.
    const LEAST_ELEMENTS: usize = 256 << 10;
    static CORES: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    let threads = (items.len() * weight / LEAST_ELEMENTS).clamp(1, *CORES);
    let len = items.len().div_ceil(threads).max(1);
    let pieces = std::sync::Mutex::new(items.chunks_mut(len).enumerate());
    let next = || pieces.lock().ok()?.next();
    let help = || std::iter::from_fn(next).for_each(|(index, piece)| work(index * len, piece));
    std::thread::scope(|scope| {
        // A thread that cannot start leaves its piece to the others.
        (1..threads).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, help)));
        help();
    });
}
