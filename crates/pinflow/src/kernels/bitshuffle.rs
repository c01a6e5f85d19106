//! The kernels that decode chunks of HDF5's bitshuffle filter with LZ4, for 8, 16 and 32 bits.
//!
//! A chunk begins with its decoded size in 8 bytes and the size of a block in 4, both big-endian.
//! Each block is a big-endian length of 4 bytes and that much LZ4, which decodes to a plane for each
//! bit of the elements. The last block may be shorter. A block has a multiple of eight elements, and
//! those left over end the chunk as they are.
//!
//! A chunk that is damaged is refused. So is one of 2 GiB, one with blocks of more than 8 KiB, which
//! is the format's default, and one with more blocks than [`scratch_bytes`] has room for.
#![allow(unsafe_code)]

use super::decode::{self, value};
use super::{Decode, Entry, Launcher, Span};
use crate::backend::{Grid, HostArgs, KernelSource, RawQueue};
use crate::{DType, Result};

const MAX_BLOCK: usize = 8192;
const HEADER: usize = 12;

/// The kernel that finds the blocks, and the one that decodes them.
pub(crate) fn find_blocks_source() -> KernelSource {
    kernel_source("find_blocks").host(find_on_host)
}

pub(crate) fn decode_blocks_source() -> KernelSource {
    kernel_source("decode_blocks").host(decode_on_host)
}

fn kernel_source(name: &'static str) -> KernelSource {
    decode::kernel_source(name, include_str!("bitshuffle.cu")).ptx(include_str!("bitshuffle.ptx"))
}

/// The scratch memory for so many entries, the longest of which decodes to `longest` elements.
pub(crate) fn scratch_bytes(entries: usize, longest: usize, dtype: DType) -> usize {
    4 * entries * slots(longest, dtype)
}

/// The words of scratch for an entry: enough for blocks of 512 bytes, or for 256 smaller ones.
fn slots(longest: usize, dtype: DType) -> usize {
    1 + (longest * dtype.size()).div_ceil(512).max(256).min(longest / 8)
}

/// Enqueues both kernels. If they refuse any entry, they raise the `u32` at `status` to one more
/// than the number of the last such, whose elements of the output are then unspecified.
///
/// # Safety
/// As for [`Launcher::launch`]. `kernels` are these two, and the elements have 1, 2 or 4 bytes. Each
/// entry lies inside the landing and the output, and takes only elements within its `len`.
/// `scratch` has [`scratch_bytes`], and it and `status` begin at multiples of 4.
pub(crate) unsafe fn enqueue(
    kernels: [&Launcher; 2],
    queue: RawQueue,
    job: &Decode,
    longest: usize,
    scratch: Span,
    status: Span,
) -> Result<()> {
    let [find, decode] = kernels;
    let size = job.dtype.size();
    let groups = (longest * size).div_ceil(MAX_BLOCK).max(1);
    let mut args = job.args(find);
    args.extend([scratch, status].into_iter().flat_map(|span| find.span(span, true)));
    args.extend([size, slots(longest, job.dtype), groups].map(|n| value(n as u32)));
    // The threads that decode a block wait for each other at every match, so they are one warp.
    for (kernel, blocks, threads) in [(find, 1, 1024), (decode, groups, 32)] {
        let threads = kernel.max_block().min(threads);
        let grid = Grid::blocks([job.entries() * blocks * threads, 1, 1], [threads, 1, 1]);
        // SAFETY: these are the kernel's arguments, and the caller vouches for the rest.
        unsafe { kernel.launch(queue, grid, &args)? };
    }
    Ok(())
}

fn find_on_host(args: &HostArgs<'_>) -> Result<()> {
    for_each_entry(args, |entry, chunk, size, index, _| {
        index[0] = find(chunk, entry.len as usize, size, &mut index[1..]).unwrap_or(0) as u32;
        (index[0] != 0).then_some(())
    })
}

fn decode_on_host(args: &HostArgs<'_>) -> Result<()> {
    for_each_entry(args, |entry, chunk, size, index, out| {
        let [len, skip, take, block] =
            [entry.len, entry.skip, entry.take, index[0]].map(|n| n as usize);
        let shuffled = len / 8 * 8;
        let mut write = |first: usize, values: &[u8]| {
            let start = first.max(skip) * size;
            let end = (first * size + values.len()).min((skip + take) * size);
            if start < end {
                out[start - skip * size..end - skip * size]
                    .copy_from_slice(&values[start - first * size..end - first * size]);
            }
        };
        for i in skip.checked_div(block)?..shuffled.min(skip + take).div_ceil(block) {
            let start = index[1 + i] as usize;
            let bytes = &chunk[start + 4..][..big_endian(chunk, start)?];
            let planes = &mut [0; MAX_BLOCK][..block.min(shuffled - i * block) * size];
            lz4_flex::block::decompress_into(bytes, planes).ok().filter(|&n| n == planes.len())?;
            write(i * block, &unshuffle(planes, size));
        }
        write(shuffled, &chunk[chunk.len() - len % 8 * size..]);
        Some(())
    })
}

/// Gives `work` each entry, its chunk, the elements' size, its scratch and its part of the output.
fn for_each_entry(
    args: &HostArgs<'_>,
    work: impl Fn(&Entry, &[u8], usize, &mut [u32], &mut [u8]) -> Option<()>,
) -> Result<()> {
    let (output, landing, table) = decode::host_args(args)?;
    let size = args.value::<u32>(10)? as usize;
    let indexes = args.output::<u32>(6)?.chunks_mut(args.value::<u32>(11)? as usize);
    let status = &mut args.output::<u32>(8)?[0];
    for ((entry, index), number) in table.iter().zip(indexes).zip(1..) {
        let out = &mut output[entry.written(size)];
        if work(entry, &landing[entry.coded()], size, index, out).is_none() {
            *status = number.max(*status);
        }
    }
    Ok(())
}

/// Notes where each block begins, and gives the elements in one.
fn find(chunk: &[u8], len: usize, size: usize, starts: &mut [u32]) -> Option<usize> {
    let stated = big_endian(chunk, 8)?;
    let block = (if stated == 0 { MAX_BLOCK } else { stated } / size).min((len / 8 * 8).max(8));
    let sound = chunk[..8] == ((len * size) as u64).to_be_bytes() && stated % (8 * size) == 0;
    if !sound || block * size > MAX_BLOCK || chunk.len().max(len * size) >= 1 << 31 {
        return None;
    }
    let mut at = HEADER;
    for start in starts.get_mut(..(len / 8 * 8).div_ceil(block))? {
        *start = at as u32;
        at += 4 + big_endian(chunk, at)?;
    }
    (at + len % 8 * size == chunk.len()).then_some(block)
}

fn big_endian(chunk: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_be_bytes(*chunk.get(at..)?.first_chunk()?) as usize)
}

fn unshuffle(planes: &[u8], size: usize) -> Vec<u8> {
    let mut values = vec![0; planes.len()];
    for (bit, plane) in planes.chunks(planes.len() / (8 * size)).enumerate() {
        for (i, value) in values.chunks_mut(size).enumerate() {
            value[bit / 8] |= (plane[i / 8] >> (i % 8) & 1) << (bit % 8);
        }
    }
    values
}
