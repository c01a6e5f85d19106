//! Buffers that stay in a core's second-level cache, for data that cannot go straight to its place.
//!
//! Each thread keeps its own. A buffer leaves the thread's list while in use, so uses may nest.

use std::cell::RefCell;

/// The size of a buffer: a multiple of every element size.
const BYTES: usize = 256 << 10;
const ALIGN: usize = 64;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Lends `work` a buffer that starts on a cache line and holds arbitrary bytes.
pub(super) fn with<R>(work: impl FnOnce(&mut [u8]) -> R) -> R {
    let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
    let mut buffer = spare.unwrap_or_else(|| vec![0; BYTES + ALIGN]);
    let skip = buffer.as_ptr().addr().wrapping_neg() % ALIGN;
    let result = work(&mut buffer[skip..skip + BYTES]);
    // A thread that is exiting has no list any more, and frees the buffer instead.
    let _ = SPARE.try_with(|spare| spare.borrow_mut().push(buffer));
    result
}
