//! Transposes squares of elements in 16-byte vectors, which every target has.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m128i as Vector, *};

#[cfg(not(target_arch = "x86_64"))]
type Vector = [u8; 16];

/// Reads `N` vectors of `N` elements that are `from` bytes apart, and writes their columns as
/// vectors that are `to` bytes apart.
///
/// # Safety
/// All those vectors are valid. They need no alignment.
#[inline(always)]
pub(super) unsafe fn square<const N: usize>(src: *const u8, from: isize, dst: *mut u8, to: isize) {
    // SAFETY: the caller vouches for the vectors.
    let load =
        |i: usize| unsafe { src.offset(i as isize * from).cast::<Vector>().read_unaligned() };
    let mut rows = [load(0); N];
    for (i, row) in rows.iter_mut().enumerate() {
        *row = load(i);
    }
    // Each round rotates the bits of an element's position, until row and column have swapped.
    for _ in 0..N.ilog2() {
        let before = rows;
        for i in 0..N / 2 {
            [rows[2 * i], rows[2 * i + 1]] = interleave::<N>(before[i], before[i + N / 2]);
        }
    }
    for (i, &row) in rows.iter().enumerate() {
        // SAFETY: the caller vouches for the vectors.
        unsafe { dst.offset(i as isize * to).cast::<Vector>().write_unaligned(row) };
    }
}

/// The `N` elements of `a` and of `b`, in turns.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn interleave<const N: usize>(a: Vector, b: Vector) -> [Vector; 2] {
    // SAFETY: every x86-64 CPU has these instructions.
    unsafe {
        match N {
            16 => [_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)],
            8 => [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)],
            4 => [_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)],
            _ => [_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)],
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
use portable_interleave as interleave;

#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
fn portable_interleave<const N: usize>(a: [u8; 16], b: [u8; 16]) -> [[u8; 16]; 2] {
    let size = 16 / N;
    let byte = |i: usize| [a, b][i / size % 2][i / size / 2 * size + i % size];
    [std::array::from_fn(byte), std::array::from_fn(|i| byte(16 + i))]
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn the_portable_interleave_equals_the_instructions() {
        fn check<const N: usize>() {
            let bytes: [u8; 32] = std::array::from_fn(|i| i as u8);
            let [a, b]: [[u8; 16]; 2] = bytemuck::cast(bytes);
            let vectors = interleave::<N>(bytemuck::cast(a), bytemuck::cast(b));
            assert_eq!(portable_interleave::<N>(a, b), vectors.map(bytemuck::cast::<_, [u8; 16]>));
        }
        [check::<2>, check::<4>, check::<8>, check::<16>].iter().for_each(|check| check());
    }
}
