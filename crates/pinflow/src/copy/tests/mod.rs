//! Compares everything here with a plain scalar loop.
#![allow(unsafe_code)]

mod adapters;
mod conversion;
mod cursors;
mod reference;
mod views;

use super::{ByteOrder, Source, Store, fill_exact, read_into};
use crate::{DType, Element, Layout};

const STORES: [Store; 2] = [Store::Cached, Store::Streaming];
const ORDERS: [ByteOrder; 2] = [ByteOrder::Little, ByteOrder::Big];

fn layout(dtype: DType, shape: &[usize]) -> Layout {
    Layout::new(dtype, shape).unwrap()
}

/// Bytes without a pattern, the same for the same seed.
fn noise(len: usize, mut seed: u64) -> Vec<u8> {
    let next = |_| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 56) as u8
    };
    (0..len).map(next).collect()
}

/// All of `source`, as `T`.
fn all<T: Element>(source: &dyn Source) -> Vec<T> {
    let mut values = vec![T::zeroed(); source.layout().len()];
    read_into(source, 0, &mut values).unwrap();
    values
}

/// Lets `write` fill `len` bytes that start `skew` bytes into a cache line, and checks that it
/// left their neighbours alone.
fn guarded(len: usize, skew: usize, write: impl FnOnce(&mut [u8])) -> Vec<u8> {
    const GUARD: u8 = 0xa5;
    let mut buffer = vec![GUARD; len + 256];
    let start = 64 + buffer.as_ptr().addr().wrapping_neg() % 64 + skew;
    write(&mut buffer[start..start + len]);
    assert!(buffer[..start].iter().chain(&buffer[start + len..]).all(|&byte| byte == GUARD));
    buffer[start..start + len].to_vec()
}

/// `range` of `source` as `dtype`, the way the engine asks for it.
fn filled(
    source: &dyn Source,
    range: std::ops::Range<usize>,
    dtype: DType,
    store: Store,
    skew: usize,
) -> Vec<u8> {
    let len = range.len() * dtype.size();
    guarded(len, skew, |dst| fill_exact(source, range, dst, dtype, store).unwrap())
}
