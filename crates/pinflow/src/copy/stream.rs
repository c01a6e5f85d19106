//! Loops that load, convert and stream whole cache lines, along several runs side by side.
//!
//! One core's speed is set by how many loads it has in flight. The hardware prefetches within a
//! page, so several pages at once, and a software prefetch of the next ones, keep more going.
#![allow(unsafe_code)]

use super::Encoding;
use super::convert::Simd;

/// One of the runs that a [`Streamer`] works along.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(super) struct Lane {
    pub src: *const u8,
    /// Starts a cache line.
    pub dst: *mut u8,
    /// The number of lines to write.
    pub lines: usize,
    /// What to prefetch in step with `src`. It need not be valid.
    pub next: *const u8,
}

/// Writes the lanes with streaming stores. Their sources must be readable, and their destinations
/// the caller's alone.
pub(super) type Streamer = unsafe fn(&[Lane]);

/// The loop that goes from `from` to `to` in registers, if this CPU has one for the pair.
pub(super) fn streamer(simd: Simd, from: Encoding, to: Encoding) -> Option<Streamer> {
    #[cfg(target_arch = "x86_64")]
    return x86::streamer(simd, from, to);
    #[cfg(not(target_arch = "x86_64"))]
    {
        let _ = (simd.level(), from, to);
        None
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::super::convert::Level;
    use super::super::store::{LINE, prefetch};
    use super::{Encoding, Lane, Simd, Streamer};
    use crate::DType::{F32, F64, I16, U8, U16};

    /// How many lines one lane writes before the next has its turn.
    const TURN: usize = 4;

    pub fn streamer(simd: Simd, from: Encoding, to: Encoding) -> Option<Streamer> {
        if from == to {
            return Some(match simd.level() {
                Level::Baseline => plain_sse2,
                Level::Avx2 => plain_avx2,
                Level::Avx512 => plain_avx512,
            });
        } else if !from.is_native() || to != F32.into() {
            return None;
        }
        Some(match (simd.level(), from.dtype()) {
            (Level::Avx2, F64) => f64_avx2,
            (Level::Avx2, U16) => u16_avx2,
            (Level::Avx2, I16) => i16_avx2,
            (Level::Avx2, U8) => u8_avx2,
            (Level::Avx512, F64) => f64_avx512,
            (Level::Avx512, U16) => u16_avx512,
            (Level::Avx512, I16) => i16_avx512,
            (Level::Avx512, U8) => u8_avx512,
            _ => return None,
        })
    }

    /// Defines streamers, each of which makes a `$vector` out of the `$reads` bytes at `$src`.
    macro_rules! streamers {
        (
            $features:literal, $vector:ty, $store:ident;
            $($name:ident: $reads:literal, |$src:ident| $load:expr;)+
        ) => {$(
            #[target_feature(enable = $features)]
            unsafe fn $name(lanes: &[Lane]) {
                const VECTORS: usize = LINE / size_of::<$vector>();
                const READS: usize = $reads * VECTORS;
                let longest = lanes.iter().fold(0, |longest, lane| lane.lines.max(longest));
                for turn in 0..longest.div_ceil(TURN) {
                    for &Lane { src, dst, lines, next } in lanes {
                        for line in turn * TURN..lines.min((turn + 1) * TURN) {
                            prefetch(next.wrapping_add(line * READS));
                            if READS > LINE {
                                prefetch(next.wrapping_add(line * READS + LINE));
                            }
                            for i in 0..VECTORS {
                                // SAFETY: this is one of the lane's lines, which are aligned.
                                unsafe {
                                    let $src = src.add(line * READS + i * $reads);
                                    let dst = dst.add(line * LINE).cast::<$vector>().add(i);
                                    $store(dst.cast(), $load);
                                }
                            }
                        }
                    }
                }
            }
        )+};
    }

    streamers! {
        "sse2", __m128i, _mm_stream_si128;
        plain_sse2: 16, |src| _mm_loadu_si128(src.cast());
    }

    streamers! {
        "avx2", __m256, _mm256_stream_ps;
        plain_avx2: 32, |src| _mm256_loadu_ps(src.cast());
        f64_avx2: 64, |src| _mm256_set_m128(
            _mm256_cvtpd_ps(_mm256_loadu_pd(src.add(32).cast())),
            _mm256_cvtpd_ps(_mm256_loadu_pd(src.cast())),
        );
        u16_avx2: 16, |src| _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(_mm_loadu_si128(src.cast())));
        i16_avx2: 16, |src| _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128(src.cast())));
        u8_avx2: 8, |src| _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(src)));
    }

    streamers! {
        "avx512f,avx512dq", __m512, _mm512_stream_ps;
        plain_avx512: 64, |src| _mm512_loadu_ps(src.cast());
        f64_avx512: 128, |src| _mm512_insertf32x8::<1>(
            _mm512_castps256_ps512(_mm512_cvtpd_ps(_mm512_loadu_pd(src.cast()))),
            _mm512_cvtpd_ps(_mm512_loadu_pd(src.add(64).cast())),
        );
        u16_avx512: 32, |src|
            _mm512_cvtepi32_ps(_mm512_cvtepu16_epi32(_mm256_loadu_si256(src.cast())));
        i16_avx512: 32, |src|
            _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(_mm256_loadu_si256(src.cast())));
        u8_avx512: 16, |src| _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(src.cast())));
    }
}
