//! Host-side work: reading sources, writing sinks, strides, byte order and conversion.
//!
//! A source or sink only says what it holds. [`Fill`] and [`Drain`] move it in one pass, so no
//! temporary is larger than a core's cache. Nothing here calls a driver.

mod cast;
mod coded;
mod concat;
mod convert;
mod coverage;
mod destination;
mod drain;
mod encoding;
mod fill;
mod gather;
mod grouped;
mod hints;
mod mover;
#[cfg(feature = "ndarray")]
mod ndarray;
mod parallel;
mod plane;
mod scratch;
mod serial;
mod sink;
mod source;
mod store;
mod stored;
mod stream;
mod strides;
#[cfg(test)]
mod tests;
mod transpose;
mod view;
mod view_mut;
mod workers;

pub use coded::{Codec, Coded, Part};
pub use concat::Concat;
pub use coverage::Coverage;
pub use destination::Destination;
pub use drain::Drain;
pub use encoding::{ByteOrder, Encoding};
pub use fill::Fill;
pub use gather::Gather;
pub(crate) use gather::check_indices;
pub use hints::Hints;
pub use parallel::{default_threads, parallel_for};
pub use serial::{Serial, SerialSink};
pub use sink::{Sink, write_from};
pub use source::{Source, read_box_into, read_bytes_into, read_into};
pub(crate) use source::{check_range, fill_exact, memory_runs};
pub(crate) use store::{Store, demote, prefetch};
pub use stored::Stored;
pub(crate) use stored::StoredAxis;
pub use view::View;
pub use view_mut::ViewMut;
pub(crate) use workers::{MAX_THREADS, Work, workers};
