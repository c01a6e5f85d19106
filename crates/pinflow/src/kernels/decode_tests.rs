//! The decoding kernels against seeded data, on the device that `PINFLOW_DEVICE` names or the best.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::cast_slice;

use super::{Decode, Entry, Launcher, Span, bitshuffle, unpack};
use crate::backend::RawQueue;
use crate::pack::tests::Random;
use crate::pack::{self, PART, fixed};
use crate::{Api, DType, Device, Result};

/// What the output holds where nothing was written.
const UNTOUCHED: u8 = 0xa5;

/// Coded parts, and what they should decode to.
struct Job {
    dtype: DType,
    landing: Vec<u8>,
    table: Vec<Entry>,
    expected: Vec<u8>,
}

impl Job {
    fn new(dtype: DType) -> Self {
        Self { dtype, landing: Vec::new(), table: Vec::new(), expected: Vec::new() }
    }

    /// Adds the elements `range` of a part that holds `values`, after a gap in the output.
    fn push(&mut self, coded: &[u8], values: &[u8], range: Range<usize>) {
        let size = self.dtype.size();
        self.landing.resize(self.landing.len().next_multiple_of(16), 0xff);
        self.expected.extend(vec![UNTOUCHED; self.table.len() % 3 * size]);
        self.table.push(Entry {
            from: self.landing.len() as u64,
            to: (self.expected.len() / size) as u64,
            bytes: coded.len() as u32,
            len: (values.len() / size) as u32,
            skip: range.start as u32,
            take: range.len() as u32,
        });
        self.landing.extend(coded);
        self.expected.extend(&values[range.start * size..range.end * size]);
    }

    /// The output and the status after `enqueue`, which also gets the scratch and the status.
    fn run(
        &self,
        gpu: &Device,
        scratch: usize,
        enqueue: impl FnOnce(RawQueue, &Decode, [Span; 2]) -> Result<()>,
    ) -> (Vec<u8>, u32) {
        let landing = [&self.landing[..], &[0xff; 16]].concat();
        let output = vec![UNTOUCHED; self.expected.len()];
        let contents = [&output, &landing, cast_slice(&self.table), &vec![0xff; scratch], &[0; 4]];
        // Each span ends where its allocation does, so that a checker sees any access past it. The
        // pool serves a power of four with no larger block.
        let mut buffers = contents.map(|bytes| {
            let mut all = vec![0xff; 4usize.pow((bytes.len() + 4096).ilog(4) + 1)];
            let start = (all.len() - bytes.len()) / 16 * 16;
            all[start..][..bytes.len()].copy_from_slice(bytes);
            (gpu.upload(&all).unwrap(), start)
        });
        let starts = buffers.each_ref().map(|&(_, start)| start);
        let uses = buffers.each_mut().map(|(buffer, _)| buffer.write());
        let submitted = gpu.queue().unwrap().submit(uses, |stream, arrays| {
            let span =
                |i: usize| Span { place: arrays[i].place(starts[i]), bytes: contents[i].len() };
            let job =
                Decode { output: span(0), landing: span(1), table: span(2), dtype: self.dtype };
            enqueue(RawQueue(stream.native() as _), &job, [span(3), span(4)])
        });
        submitted.unwrap();
        let [output, status] = [0, 4].map(|i| {
            let mut all = buffers[i].0.to_vec().unwrap();
            let written: Vec<u8> = all.drain(starts[i]..starts[i] + contents[i].len()).collect();
            assert!(all.iter().all(|&byte| byte == 0xff), "a byte outside its span was written");
            written
        });
        (output, bytemuck::pod_read_unaligned(&status))
    }

    #[track_caller]
    fn assert_decoded(&self, output: &[u8]) {
        if let Some(at) = output.iter().zip(&self.expected).position(|(a, b)| a != b) {
            let entry = self.table.iter().find(|entry| entry.written(self.dtype.size()).end > at);
            panic!("byte {at} of {} is wrong, in or before {entry:?}", self.dtype);
        }
    }
}

/// `cases`, or a tenth as many on Oclgrind, which interprets every instruction.
fn scaled(gpu: &Device, cases: usize) -> usize {
    if gpu.info().name.contains("Oclgrind") { cases / 10 } else { cases }
}

#[test]
fn unpack_gives_any_range_of_any_part() {
    let gpu = Device::best().unwrap();
    let kernel = Launcher::build(gpu.driver(), &unpack::kernel_source()).unwrap();
    let mut random = Random(1);
    for &dtype in DType::ALL {
        let mut job = Job::new(dtype);
        for _ in 0..scaled(&gpu, 40) {
            let len = [PART, 1 + random.below(PART), 1 + random.below(300)][random.below(3)];
            let values = random.elements(dtype, len);
            let mut part = Vec::new();
            pack::pack(&values, dtype, &mut part);
            job.push(cast_slice(&part), &values, random.range(len));
        }
        for strays in (0..100).step_by(14).filter(|_| dtype == DType::BF16) {
            let values = random.weights_with_strays(strays);
            let mut part = [0; fixed::BYTES];
            let fits = fixed::pack(&values, &mut part);
            job.push(
                &part,
                if fits { &values } else { &[UNTOUCHED; 2 * PART] },
                random.range(PART),
            );
        }
        // SAFETY: the job's entries describe its parts, and the submission keeps the memory.
        let (output, _) =
            job.run(&gpu, 0, |queue, job, _| unsafe { unpack::enqueue(&kernel, queue, job) });
        job.assert_decoded(&output);
    }
}

#[test]
fn unpack_stays_within_bounds_on_bytes_that_are_no_part() {
    let gpu = Device::best().unwrap();
    if !matches!(gpu.info().api, Api::Cuda | Api::OpenCl) {
        return eprintln!("skipped: needs CUDA or OpenCL");
    }
    let kernel = Launcher::build(gpu.driver(), &unpack::kernel_source()).unwrap();
    for (seed, &dtype) in DType::ALL.iter().cycle().take(scaled(&gpu, 900)).enumerate() {
        let mut random = Random(seed as u64);
        let len = 1 + random.below(1000);
        let values = random.elements(dtype, len);
        let mut words = Vec::new();
        pack::pack(&values, dtype, &mut words);
        let mut part: Vec<u8> = cast_slice(&words).to_vec();
        match random.below(4) {
            0 => part.truncate(random.below(part.len()) / 16 * 16),
            1 => part[[0, 12, 13][random.below(3)]] = random.below(100) as u8 % [5, 100][seed % 2],
            2 => part[16..].fill_with(|| random.bits() as u8),
            _ => {
                part = (0..fixed::BYTES).map(|_| random.bits() as u8).collect();
                part[0] = random.below(4) as u8;
                part[12..16]
                    .copy_from_slice(&(random.below([99, 3000][seed % 2]) as u32).to_le_bytes());
            }
        }
        let mut job = Job::new(dtype);
        job.push(&part, &values, random.range(len));
        // SAFETY: the entry lies inside the job's memory, which the submission keeps.
        job.run(&gpu, 0, |queue, job, _| unsafe { unpack::enqueue(&kernel, queue, job) });
    }
}

struct Bitshuffle {
    gpu: Device,
    kernels: [Launcher; 2],
}

impl Bitshuffle {
    fn on(gpu: Device) -> Self {
        let build = |source| Launcher::build(gpu.driver(), &source).unwrap();
        let sources = [bitshuffle::find_blocks_source(), bitshuffle::decode_blocks_source()];
        Self { kernels: sources.map(build), gpu }
    }

    fn run(&self, job: &Job) -> (Vec<u8>, u32) {
        let longest = job.table.iter().map(|entry| entry.len as usize).max().unwrap();
        let scratch = bitshuffle::scratch_bytes(job.table.len(), longest, job.dtype);
        // SAFETY: the job's entries lie inside its memory, which the submission keeps.
        job.run(&self.gpu, scratch, |queue, job, [scratch, status]| unsafe {
            bitshuffle::enqueue(self.kernels.each_ref(), queue, job, longest, scratch, status)
        })
    }

    #[track_caller]
    fn assert_decodes(&self, job: &Job) {
        let (output, status) = self.run(job);
        assert_eq!(status, 0, "refused {:?}", job.table[status.saturating_sub(1) as usize]);
        job.assert_decoded(&output);
    }
}

const SHUFFLED: [DType; 3] = [DType::U8, DType::U16, DType::U32];

/// `values` as a chunk whose header gives blocks of `stated` bytes.
fn chunk(values: &[u8], size: usize, stated: usize) -> Vec<u8> {
    let mut chunk = (values.len() as u64).to_be_bytes().to_vec();
    chunk.extend((stated as u32).to_be_bytes());
    let (shuffled, leftover) = values.split_at(values.len() - values.len() % (8 * size));
    for block in shuffled.chunks(if stated == 0 { 8192 } else { stated }) {
        let len = block.len() / size;
        let mut planes = vec![0; block.len()];
        for at in 0..8 * block.len() {
            let bit = at / len;
            planes[at / 8] |= (block[at % len * size + bit / 8] >> (bit % 8) & 1) << (at % 8);
        }
        let mut coded = vec![0; lz4_flex::block::get_maximum_output_size(planes.len())];
        let bytes = lz4_flex::block::compress_into(&planes, &mut coded).unwrap();
        chunk.extend((bytes as u32).to_be_bytes());
        chunk.extend(&coded[..bytes]);
    }
    [&chunk, leftover].concat()
}

#[test]
fn bitshuffle_decodes_what_hdf5plugin_wrote() {
    // h5py's read_direct_chunk of these values, stored with hdf5plugin.Bitshuffle(nelems=1024).
    let chunks: [&[u8]; 3] = [
        include_bytes!("../../tests/data/bitshuffle-u8.chunk"),
        include_bytes!("../../tests/data/bitshuffle-u16.chunk"),
        include_bytes!("../../tests/data/bitshuffle-u32.chunk"),
    ];
    let value = |i: u32| if i.is_multiple_of(97) { i * i * 613 } else { i / 5 % 7 };
    let decoder = Bitshuffle::on(Device::best().unwrap());
    for (dtype, chunk) in SHUFFLED.into_iter().zip(chunks) {
        let values = (0..2501).flat_map(|i| value(i).to_le_bytes().into_iter().take(dtype.size()));
        let mut job = Job::new(dtype);
        job.push(chunk, &values.collect::<Vec<_>>(), 0..2501);
        decoder.assert_decodes(&job);
    }
}

#[test]
fn bitshuffle_gives_any_range_for_any_length_and_block_size() {
    let decoder = Bitshuffle::on(Device::best().unwrap());
    let mut random = Random(2);
    for dtype in SHUFFLED {
        let size = dtype.size();
        let mut job = Job::new(dtype);
        for _ in 0..scaled(&decoder.gpu, 60) {
            let stated = [0, 8192, 8 * size, 8 * size * (1 + random.below(100))][random.below(4)];
            let block = if stated == 0 { 8192 } else { stated } / size;
            let most =
                [20, 3 * block, (250 * block).min(scaled(&decoder.gpu, 100_000))][random.below(3)];
            let len = 1 + random.below(most);
            let values = random.elements(dtype, len);
            job.push(&chunk(&values, size, stated), &values, random.range(len));
        }
        decoder.assert_decodes(&job);
    }
}

#[test]
fn bitshuffle_is_not_misled_by_data_that_looks_like_blocks() {
    // Blocks of 16 bytes stay literals. This length in their planes leads to its like in the next.
    let planes = [9, 8, 7, 6, 5, 0, 0, 0, 18, 1, 2, 3, 4, 5, 6, 0x80];
    let mut values = [0u8; 16];
    for at in 0..128 {
        values[at % 16] |= (planes[at / 8] >> (at % 8) & 1) << (at / 16);
    }
    let values = values.repeat(250);
    let chunk = chunk(&values, 1, 16);
    assert_eq!(chunk[18..34], planes);
    let mut job = Job::new(DType::U8);
    job.push(&chunk, &values, 0..values.len());
    Bitshuffle::on(Device::best().unwrap()).assert_decodes(&job);
}

#[test]
fn bitshuffle_names_the_entry_whose_blocks_are_too_large_or_too_many() {
    let decoder = Bitshuffle::on(Device::best().unwrap());
    let values = Random(3).elements(DType::U16, 4200);
    for stated in [8208, 16] {
        let mut job = Job::new(DType::U16);
        for stated in [0, stated, 8192] {
            job.push(&chunk(&values, 2, stated), &values, 0..100);
        }
        assert_eq!(decoder.run(&job).1, 2);
    }
}

#[test]
fn bitshuffle_refuses_each_kind_of_bad_lz4() {
    let decoder = Bitshuffle::on(Device::best().unwrap());
    let status = |lz4: &[u8]| {
        let header = [0, 16, 16, lz4.len() as u32].map(u32::to_be_bytes);
        let mut job = Job::new(DType::U8);
        job.push(&[header.as_flattened(), lz4].concat(), &[0; 16], 0..16);
        decoder.run(&job).1
    };
    // One literal, a match of ten that begins one back, and five literals.
    assert_eq!(status(&[0x16, 0, 1, 0, 0x50, 0, 0, 0, 0, 0]), 0);
    for (fault, lz4) in [
        ("no distance", &[0x16, 0, 0, 0, 0x50, 0, 0, 0, 0, 0][..]),
        ("a match from before the start", &[0x16, 0, 2, 0, 0x50, 0, 0, 0, 0, 0]),
        ("a match past the end", &[0x1f, 0, 1, 0, 255, 255, 9, 0x00]),
        ("literals past the end", &[0x16, 0, 1, 0, 0x60, 0, 0, 0, 0, 0, 0]),
        ("literals that are not there", &[0x16, 0, 1, 0, 0x50, 0, 0]),
        ("too few elements", &[0x15, 0, 1, 0, 0x50, 0, 0, 0, 0, 0]),
        ("a byte too many", &[0x16, 0, 1, 0, 0x50, 0, 0, 0, 0, 0, 0]),
        ("a length without end", &[0xf0, 255, 255]),
        ("half a distance", &[0x16, 0, 1]),
        ("no bytes", &[]),
    ] {
        assert_eq!(status(lz4), 1, "{fault}");
    }
}

#[test]
fn bitshuffle_refuses_a_damaged_chunk_or_decodes_it_as_the_host_does() {
    let decoder = Bitshuffle::on(Device::best().unwrap());
    let host = Bitshuffle::on(Device::open("host").unwrap());
    let cases = scaled(&decoder.gpu, 500);
    let mut refused = 0;
    for seed in 0..cases {
        let mut random = Random(seed as u64);
        let dtype = SHUFFLED[seed % 3];
        let size = dtype.size();
        let len = 1 + random.below(1500);
        let values = random.elements(dtype, len);
        let mut chunk = chunk(&values, size, [0, 8 * size, 512][random.below(3)]);
        let at = random.below(chunk.len());
        match random.below(6) {
            0 => chunk.truncate(at),
            1 => drop(chunk.splice(at..=at, [])),
            2 => chunk[at..].iter_mut().take(40).for_each(|byte| *byte = 0xff),
            3 => chunk[at] = 0,
            4 => chunk[at % 16.min(at + 1)] ^= 1 << random.below(8),
            _ => chunk[at] = random.bits() as u8,
        }
        let mut job = Job::new(dtype);
        job.push(&chunk, &values, 0..len);
        let (output, status) = decoder.run(&job);
        let (expected, expected_status) = host.run(&job);
        assert_eq!(status, expected_status, "seed {seed}");
        assert!(status != 0 || output == expected, "seed {seed}");
        refused += status as usize;
    }
    assert!((cases / 2..cases).contains(&refused), "{refused} of {cases} were refused");
}
