//! Chunks written in any order read back as the same array, by runs, boxes and records.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use pinflow::{ByteOrder, DType, Gather, Layout, Result, View};

use super::*;
use crate::codecs::{Chain, Codec, bitshuffle, blosc};
use crate::file::Input;
use crate::payload::Stored;
use crate::pool::Pool;

const SHAPE: [usize; 3] = [7, 33, 50];

type Places = HashMap<Vec<usize>, std::ops::Range<usize>>;

/// A file's bytes, and where each chunk is in them.
#[derive(Default)]
struct Pile(Mutex<(Vec<u8>, Places)>);

impl Target for Pile {
    fn put(&self, cell: &[usize], stored: &[u8]) -> Result<()> {
        let (bytes, places) = &mut *self.0.lock().unwrap();
        assert!(places.insert(cell.to_vec(), bytes.len()..bytes.len() + stored.len()).is_none());
        bytes.extend(stored);
        Ok(())
    }
}

#[derive(Default)]
struct Calls {
    revision: AtomicUsize,
    find: AtomicUsize,
}

struct Table(Input, Places, Arc<Calls>);

impl Index for Table {
    fn revision(&self, _: &[usize]) -> Result<u64> {
        self.2.revision.fetch_add(1, Ordering::Relaxed);
        Ok(0)
    }

    fn find(&self, cell: &[usize]) -> Result<Option<Extent>> {
        self.2.find.fetch_add(1, Ordering::Relaxed);
        let extent = |bytes| Extent { input: self.0.clone(), bytes, skipped: 0 };
        Ok(self.1.get(cell).cloned().map(extent))
    }
}

fn values() -> Vec<u16> {
    (0..SHAPE.iter().product::<usize>()).map(|i| (i * i / 1000 % 700) as u16).collect()
}

fn chains() -> Vec<Chain> {
    let compressor = Some(bitshuffle::Compressor::Lz4);
    let blosc = |shuffle| vec![Codec::Blosc(blosc::Options { size: 2, shuffle })];
    let chains = [
        vec![],
        vec![Codec::Shuffle { size: 2 }, Codec::Zlib { level: 1 }],
        vec![Codec::Gzip { level: 1 }, Codec::Zstd { level: 1 }],
        vec![Codec::Bitshuffle(bitshuffle::Options { size: 2, block: 0, compressor })],
        blosc(blosc::Shuffle::Bits),
        blosc(blosc::Shuffle::Bytes),
        blosc(blosc::Shuffle::None),
    ];
    chains.into_iter().map(Chain::new).collect()
}

/// Writes the values backwards, in runs of `step`, and opens the result with a cache of that size.
fn round_trip(
    chunk: &[usize],
    chain: &Chain,
    step: usize,
    largest_layer: usize,
) -> (Stored<Chunked>, Arc<Calls>) {
    let layout = Layout::new(DType::U16, &SHAPE).unwrap();
    let grid = Grid::new(&layout, chunk).unwrap();
    let writer = Writer::new(grid.clone(), chain.clone(), Pile::default()).unwrap();
    let writer = writer.with_budget(2 * grid.chunk_bytes());
    for (number, run) in values().chunks(step).enumerate().rev() {
        pinflow::write_from(&writer, number * step, run).unwrap();
    }
    assert!(pinflow::write_from(&writer, 5, &[0u16]).unwrap_err().to_string().contains("twice"));
    let (bytes, places) = writer.finish().unwrap().0.into_inner().unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let mut pool = Pool::new(None);
    Arc::get_mut(&mut pool).unwrap().blocks.largest_layer = largest_layer;
    let calls = Arc::new(Calls::default());
    let table = Arc::new(Table(Input::open(file.path(), &pool).unwrap(), places, calls.clone()));
    let chunked = Chunked::new("x".into(), grid, chain.clone(), vec![0; 2], &pool, table).unwrap();
    (Stored::new(layout, ByteOrder::Little, chunked), calls)
}

#[test]
fn every_grid_and_chain_gives_back_every_run_box_and_record() {
    let values = values();
    let view = View::new(&values).shaped(&SHAPE).unwrap();
    for chunk in [[1, 33, 50], [3, 33, 50], [1, 10, 50], [4, 8, 16], [9, 40, 64], [7, 1, 1]] {
        for (chain, step) in chains().iter().zip([997, 1650, 20000].into_iter().cycle()) {
            let (array, _) = round_trip(&chunk, chain, step, step);
            for run in [0..values.len(), 1650..3300, 49..1701, 11000..11001] {
                let mut same = vec![0u16; run.len()];
                let mut wider = vec![0u32; run.len()];
                pinflow::read_into(&array, run.start, &mut same).unwrap();
                pinflow::read_into(&array, run.start, &mut wider).unwrap();
                assert!(same == values[run], "{chunk:?}, {chain:?}");
                assert!(wider.into_iter().eq(same.into_iter().map(u32::from)));
            }
            for ranges in [[0..7, 5..6, 0..50], [2..6, 7..30, 15..49], [0..7, 0..33, 49..50]] {
                let mut read = [vec![0u16; grid::volume(&ranges)], vec![1; grid::volume(&ranges)]];
                pinflow::read_box_into(&array, &ranges, &mut read[0]).unwrap();
                pinflow::read_box_into(&view, &ranges, &mut read[1]).unwrap();
                assert!(read[0] == read[1], "{chunk:?}, {chain:?}, {ranges:?}");
            }
            for order in [&[6, 2, 0, 4][..], &[3, 1, 3, 5, 0, 6, 2, 3, 6]] {
                let expected = order.iter().flat_map(|at| &values[at * 1650..][..1650]);
                let mut read = vec![0u16; order.len() * 1650];
                pinflow::read_into(&Gather::new(&array, order).unwrap(), 0, &mut read).unwrap();
                assert!(read.iter().eq(expected), "{chunk:?}, {chain:?}, {order:?}");
            }
        }
    }
}

#[test]
fn a_pass_by_rows_fetches_each_chunk_once_or_once_for_each_slab_that_fits() {
    const LAYER: usize = 5 * 4 * (4 * 8 * 16 * 2);
    for (largest_layer, passes) in [(LAYER, 2), (LAYER / 2, 4), (1, 7)] {
        let (array, calls) = round_trip(&[4, 8, 16], &chains()[1], 20000, largest_layer);
        for (number, expected) in values().chunks(50).enumerate() {
            let mut row = [0u16; 50];
            pinflow::read_into(&array, number * 50, &mut row).unwrap();
            assert_eq!(row, expected);
        }
        assert_eq!(calls.find.load(Ordering::Relaxed), passes * 5 * 4);
    }
}

#[test]
fn scattered_records_share_the_look_ups_of_their_chunks() {
    let (array, calls) = round_trip(&[7, 11, 50], &chains()[1], 20000, 1 << 20);
    for order in [&[6, 2, 0, 4][..], &[1, 3, 5]] {
        let mut read = vec![0u16; order.len() * 1650];
        pinflow::read_into(&Gather::new(&array, order).unwrap(), 0, &mut read).unwrap();
        assert_eq!(calls.revision.swap(0, Ordering::Relaxed), 2 * 3);
    }
    assert_eq!(calls.find.load(Ordering::Relaxed), 3);
    // The last record has used the chunks up.
    pinflow::read_into(&array, 0, &mut [0u16; 1650]).unwrap();
    assert_eq!(calls.find.load(Ordering::Relaxed), 2 * 3);
}

#[test]
fn a_default_chunk_is_an_image_or_about_a_mebibyte() {
    let chunk = |shape: &[usize]| default_chunk(&Layout::new(DType::U16, shape).unwrap());
    assert_eq!(chunk(&[100, 1000, 1200]), [1, 1000, 1200]);
    assert_eq!(chunk(&[100, 4096, 4096]), [1, 128, 4096]);
    assert_eq!(chunk(&[1024, 32, 32]), [512, 32, 32]);
    assert_eq!(chunk(&[0, 3]), [1, 3]);
    assert_eq!(chunk(&[]), [0; 0]);
}
