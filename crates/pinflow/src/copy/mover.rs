//! Moves contiguous runs from one encoding to another, in one pass over memory.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::convert::{Kernel, Simd};
use super::store::{Aligned, stream};
use super::{Encoding, Store};
use crate::Result;

const BLOCK: usize = 4096;

/// A conversion and a kind of store, chosen once for many runs.
#[derive(Clone)]
pub(super) struct Mover {
    pub src_size: usize,
    pub dst_size: usize,
    steps: SmallVec<[Kernel; 4]>,
    store: Store,
    simd: Simd,
}

impl Mover {
    /// Fails if `from` cannot be converted to `to`.
    pub fn new(from: Encoding, to: Encoding, store: Store) -> Result<Self> {
        from.dtype().check_conversion(to.dtype())?;
        let (src_size, dst_size, simd) = (from.dtype().size(), to.dtype().size(), Simd::best());
        Ok(Self { src_size, dst_size, steps: simd.steps(from, to), store, simd })
    }

    /// Whether bytes arrive unchanged.
    pub fn is_plain(&self) -> bool {
        self.steps.is_empty()
    }

    /// The same conversion with ordinary stores.
    pub fn cached(&self) -> Self {
        Self { store: Store::Cached, ..self.clone() }
    }

    /// Moves `src` to `dst`, which has room for exactly as many elements.
    pub fn copy(&self, src: &[u8], dst: &mut [u8]) {
        let len = src.len() / self.src_size;
        assert_eq!(len * self.dst_size, dst.len());
        let run = (src.as_ptr(), dst.as_mut_ptr());
        // SAFETY: both slices hold `len` elements, and `dst` is borrowed exclusively.
        unsafe { self.runs(1, len, &|_| run) }
    }

    /// Moves `count` runs of `len` elements. `run(i)` gives the source and destination of one.
    ///
    /// # Safety
    /// Each source is readable, and each destination is the caller's alone.
    pub unsafe fn runs(
        &self,
        count: usize,
        len: usize,
        run: &dyn Fn(usize) -> (*const u8, *mut u8),
    ) {
        let mut blocks = MaybeUninit::<[Aligned<BLOCK>; 2]>::uninit();
        let blocks = blocks.as_mut_ptr().cast::<u8>();
        let step = if self.is_plain() { len.max(1) } else { BLOCK / 16 };
        for (src, dst) in (0..count).map(run) {
            for at in (0..len).step_by(step) {
                let len = step.min(len - at);
                // SAFETY: the caller vouches for the run, and a block holds `step` of any type.
                unsafe {
                    let (mut src, dst) = (src.add(at * self.src_size), dst.add(at * self.dst_size));
                    for (i, kernel) in self.steps.iter().enumerate() {
                        let block = blocks.add(i % 2 * BLOCK);
                        kernel(src, block, len);
                        src = block;
                    }
                    match self.store {
                        Store::Cached => dst.copy_from_nonoverlapping(src, len * self.dst_size),
                        Store::Streaming => stream(self.simd, src, dst, len * self.dst_size),
                    }
                }
            }
        }
    }
}
