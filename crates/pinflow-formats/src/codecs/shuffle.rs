//! Elements, and the same as planes: the first byte or bit of each, then the second, and so on.
//!
//! Both sides of every function have one length. Bytes that fill no whole column come last, as they
//! are. A column is one element of byte planes, and eight elements of bit planes.

use std::array::from_fn;

use super::lanes::{LANES, Lanes, transpose_bits, zip_rounds};

const SPLIT_ROUNDS: u32 = LANES.ilog2();

pub(super) fn join_bytes(planes: &[u8], size: usize, elements: &mut [u8]) {
    let width = copy_rest(planes, size, elements);
    let done = match size {
        1 => return elements.copy_from_slice(planes),
        2 => join_byte_vectors::<2>(planes, elements),
        4 => join_byte_vectors::<4>(planes, elements),
        8 => join_byte_vectors::<8>(planes, elements),
        _ => 0,
    };
    for column in done..width {
        (0..size).for_each(|byte| elements[column * size + byte] = planes[byte * width + column]);
    }
}

pub(super) fn split_bytes(elements: &[u8], size: usize, planes: &mut [u8]) {
    let width = copy_rest(elements, size, planes);
    let done = match size {
        1 => return planes.copy_from_slice(elements),
        2 => split_byte_vectors::<2>(elements, planes),
        4 => split_byte_vectors::<4>(elements, planes),
        8 => split_byte_vectors::<8>(elements, planes),
        _ => 0,
    };
    for column in done..width {
        (0..size).for_each(|byte| planes[byte * width + column] = elements[column * size + byte]);
    }
}

pub(super) fn join_bits(planes: &[u8], size: usize, elements: &mut [u8]) {
    let width = copy_rest(planes, 8 * size, elements);
    let done = match size {
        1 => join_bit_vectors::<1>(planes, elements),
        2 => join_bit_vectors::<2>(planes, elements),
        4 => join_bit_vectors::<4>(planes, elements),
        8 => join_bit_vectors::<8>(planes, elements),
        _ => 0,
    };
    for column in done..width {
        for byte in 0..size {
            let bytes = transpose_word(from_fn(|bit| planes[(8 * byte + bit) * width + column]));
            (0..8).for_each(|k| elements[(8 * column + k) * size + byte] = bytes[k]);
        }
    }
}

pub(super) fn split_bits(elements: &[u8], size: usize, planes: &mut [u8]) {
    let width = copy_rest(elements, 8 * size, planes);
    let done = match size {
        1 => split_bit_vectors::<1>(elements, planes),
        2 => split_bit_vectors::<2>(elements, planes),
        4 => split_bit_vectors::<4>(elements, planes),
        8 => split_bit_vectors::<8>(elements, planes),
        _ => 0,
    };
    for column in done..width {
        for byte in 0..size {
            let bits = transpose_word(from_fn(|k| elements[(8 * column + k) * size + byte]));
            (0..8).for_each(|bit| planes[(8 * byte + bit) * width + column] = bits[bit]);
        }
    }
}

/// Copies what follows the whole columns of `column` bytes, and gives their number.
fn copy_rest(from: &[u8], column: usize, to: &mut [u8]) -> usize {
    let width = from.len() / column;
    to[width * column..].copy_from_slice(&from[width * column..]);
    width
}

// These four go as far as whole vectors do, and give the number of columns done.

fn join_byte_vectors<const SIZE: usize>(planes: &[u8], elements: &mut [u8]) -> usize {
    let width = planes.len() / SIZE;
    for (step, out) in elements.chunks_exact_mut(SIZE * LANES).enumerate() {
        let bytes = load::<SIZE>(&planes[step * LANES..], width);
        store(zip_rounds(bytes, SIZE.ilog2()), out, LANES);
    }
    width - width % LANES
}

fn split_byte_vectors<const SIZE: usize>(elements: &[u8], planes: &mut [u8]) -> usize {
    let width = planes.len() / SIZE;
    for (step, elements) in elements.chunks_exact(SIZE * LANES).enumerate() {
        let bytes = zip_rounds(load::<SIZE>(elements, LANES), SPLIT_ROUNDS);
        store(bytes, &mut planes[step * LANES..], width);
    }
    width - width % LANES
}

/// Each step turns bit planes into short byte planes, and those into elements.
fn join_bit_vectors<const SIZE: usize>(planes: &[u8], elements: &mut [u8]) -> usize {
    let width = planes.len() / (8 * SIZE);
    let mut bytes = [[0; 8 * LANES]; SIZE];
    for (step, out) in elements.chunks_exact_mut(8 * SIZE * LANES).enumerate() {
        for (byte, plane) in bytes.iter_mut().enumerate() {
            let bits = load(&planes[8 * byte * width + step * LANES..], width);
            store(zip_rounds(transpose_bits(bits), 8usize.ilog2()), plane, LANES);
        }
        join_byte_vectors::<SIZE>(bytes.as_flattened(), out);
    }
    width - width % LANES
}

fn split_bit_vectors<const SIZE: usize>(elements: &[u8], planes: &mut [u8]) -> usize {
    let width = planes.len() / (8 * SIZE);
    let mut bytes = [[0; 8 * LANES]; SIZE];
    for (step, elements) in elements.chunks_exact(8 * SIZE * LANES).enumerate() {
        split_byte_vectors::<SIZE>(elements, bytes.as_flattened_mut());
        for (byte, plane) in bytes.iter().enumerate() {
            let bits = transpose_bits(zip_rounds(load(plane, LANES), SPLIT_ROUNDS));
            store(bits, &mut planes[8 * byte * width + step * LANES..], width);
        }
    }
    width - width % LANES
}

/// `N` vectors that start `pitch` bytes apart.
#[inline(always)]
fn load<const N: usize>(bytes: &[u8], pitch: usize) -> [Lanes; N] {
    let mut rows = [Lanes::load(&[0; LANES]); N];
    for (at, row) in rows.iter_mut().enumerate() {
        *row = Lanes::load(&bytes[at * pitch..]);
    }
    rows
}

#[inline(always)]
fn store<const N: usize>(rows: [Lanes; N], out: &mut [u8], pitch: usize) {
    for (at, row) in rows.iter().enumerate() {
        row.store(&mut out[at * pitch..]);
    }
}

/// Moves bit `k` of byte `i` to bit `i` of byte `k`.
fn transpose_word(bytes: [u8; 8]) -> [u8; 8] {
    const STEPS: [(u32, u64); 3] =
        [(7, 0x00aa_00aa_00aa_00aa), (14, 0x0000_cccc_0000_cccc), (28, 0xf0f0_f0f0)];
    let trade = |word: u64, (shift, mask): (u32, u64)| {
        let differ = (word >> shift ^ word) & mask;
        word ^ differ ^ differ << shift
    };
    STEPS.into_iter().fold(u64::from_le_bytes(bytes), trade).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The planes of `unit` bits each, made one bit at a time.
    fn planes(elements: &[u8], size: usize, unit: usize) -> Vec<u8> {
        let count = elements.len() / size / (8 / unit) * (8 / unit);
        let mut planes = elements.to_vec();
        planes[..count * size].fill(0);
        for from in 0..count * size * 8 {
            let bit = from % (8 * size);
            let to = (bit / unit * count + from / (8 * size)) * unit + bit % unit;
            planes[to / 8] |= (elements[from / 8] >> (from % 8) & 1) << (to % 8);
        }
        planes
    }

    #[test]
    fn planes_are_those_of_the_definition_for_every_size_and_remainder() {
        type Method = fn(&[u8], usize, &mut [u8]);
        let ways: [(usize, Method, Method); 2] =
            [(8, split_bytes, join_bytes), (1, split_bits, join_bits)];
        for (unit, split, join) in ways {
            for size in [1, 2, 3, 4, 8, 16] {
                for len in [0, 5, 128 * size, 300 * size + 1] {
                    let elements: Vec<_> = (0..len).map(|i| (i * i * 31 / 7) as u8).collect();
                    let expected = planes(&elements, size, unit);
                    let mut out = vec![0xee; len];
                    split(&elements, size, &mut out);
                    assert_eq!(out, expected, "{unit} bits of {size} bytes, {len} in all");
                    join(&expected, size, &mut out);
                    assert_eq!(out, elements, "{unit} bits of {size} bytes, {len} in all");
                }
            }
        }
    }
}
