//! Blocks that decode only as a whole, shared by the threads that read parts of them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pinflow::Result;
use quick_cache::sync::GuardResult;

use crate::cache::{self, Cache, lock};

/// The cache's size, unless a layer of chunks needs more.
const BUDGET: usize = 256 << 20;
const LARGEST_LAYER: usize = 2 << 30;
const USUAL_BLOCKS: usize = 4096;
/// The least weight of a block in the cache, which bounds the number of blocks.
const LEAST_WEIGHT: usize = 4 << 10;
const BLOCKS_AHEAD: usize = 16;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct BlockId {
    /// The id of an input or an array, and a page or an offset in it.
    pub owner: [usize; 2],
    /// The number of a separately decoded chunk.
    pub chunk: usize,
    /// The offset of the block's first byte in that chunk.
    pub offset: usize,
    /// Changes when the chunk is rewritten, so that an outdated block is not found.
    pub revision: u64,
}

/// Something that [`Blocks`] can decode.
pub(crate) trait Encoded {
    fn id(&self) -> BlockId;

    /// The decoded size.
    fn len(&self) -> usize;

    /// The decoded size without padding.
    fn useful_len(&self) -> usize {
        self.len()
    }

    /// Fills `out`, which has the decoded size.
    fn decode(&self, out: &mut [u8]) -> Result<()>;

    /// Room to decode into.
    fn allocate(&self) -> Result<Vec<u8>>;
}

/// Whether to wait for a block that another thread is decoding.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wait {
    No,
    Yes,
}

/// A block is decoded once and kept until as many bytes as it has have been served, so a pass over
/// a file holds only the blocks that are being read.
pub(crate) struct Blocks {
    cache: Cache<BlockId, Decoded>,
    /// The largest layer of chunks that is held whole.
    pub largest_layer: usize,
    /// The block whose bytes were all served most recently.
    last_used_up: Mutex<BlockId>,
}

struct Decoded {
    bytes: Vec<u8>,
    weight: usize,
    useful_len: usize,
    served: AtomicUsize,
}

impl Blocks {
    pub fn new() -> Self {
        let cache = cache::exact(BUDGET, USUAL_BLOCKS, |block: &Decoded| block.weight);
        Self { cache, largest_layer: Self::largest_layer(), last_used_up: Mutex::default() }
    }

    fn largest_layer() -> usize {
        (pinflow::host_memory() / 8).clamp(BUDGET / 2, LARGEST_LAYER)
    }

    /// The memory that a pass over layers of that size may hold.
    pub fn budget_for(layer: usize) -> usize {
        BUDGET.max(2 * layer.min(Self::largest_layer()))
    }

    /// Lets the cache grow to hold several such layers: a shuffle by blocks reads from eight.
    pub fn make_room(&self, layer: usize) {
        let budget = Self::budget_for(layer.saturating_mul(5));
        if budget > BUDGET && budget > self.budget() {
            self.cache.set_capacity(budget as u64);
        }
    }

    fn budget(&self) -> usize {
        self.cache.capacity() as usize
    }

    /// Copies a part of `block` to `out`, from byte `offset` on.
    pub fn read(&self, block: &impl Encoded, offset: usize, out: &mut [u8]) -> Result<()> {
        if out.len() == block.len() {
            return block.decode(out);
        }
        let copy = |decoded: &[u8]| {
            out.copy_from_slice(&decoded[offset..][..out.len()]);
            out.len()
        };
        self.serve(block, Wait::Yes, copy).map(drop)
    }

    /// Shows the decoded block to `take`, which says how many bytes it took. False if it would have
    /// had to wait.
    pub fn serve(
        &self,
        block: &impl Encoded,
        wait: Wait,
        take: impl FnOnce(&[u8]) -> usize,
    ) -> Result<bool> {
        let id = block.id();
        let timeout = (wait == Wait::No).then_some(Duration::ZERO);
        let decoded = match self.cache.get_value_or_guard(&id, timeout) {
            GuardResult::Value(decoded) => decoded,
            GuardResult::Timeout => return Ok(false),
            GuardResult::Guard(guard) => {
                let decoded = self.decode(block)?;
                let _ = guard.insert(decoded.clone());
                decoded
            }
        };
        self.count(id, &decoded, take(&decoded.bytes));
        Ok(true)
    }

    /// Like [`Blocks::serve`], but only if the block is decoded already.
    pub fn serve_cached(&self, block: &impl Encoded, take: impl FnOnce(&[u8]) -> usize) -> bool {
        let id = block.id();
        self.cache.get(&id).map(|decoded| self.count(id, &decoded, take(&decoded.bytes))).is_some()
    }

    fn count(&self, id: BlockId, decoded: &Arc<Decoded>, served: usize) {
        if decoded.served.fetch_add(served, Ordering::Relaxed) + served >= decoded.useful_len {
            self.cache.remove_if(&id, |kept| Arc::ptr_eq(kept, decoded));
            *lock(&self.last_used_up) = id;
        }
    }

    /// Whether `wanted` continues a pass in order. The block just before it may still be in use.
    pub fn is_next_in_order(&self, wanted: BlockId) -> bool {
        let last = *lock(&self.last_used_up);
        last.owner == wanted.owner && matches!(wanted.chunk.checked_sub(last.chunk), Some(1..=2))
    }

    fn decode(&self, block: &impl Encoded) -> Result<Arc<Decoded>> {
        let mut bytes = block.allocate()?;
        block.decode(&mut bytes)?;
        // Two blocks always fit: a reader that crosses from one to the next makes neither twice.
        let weight = bytes.len().clamp(LEAST_WEIGHT, self.budget() / 2);
        let useful_len = block.useful_len();
        Ok(Arc::new(Decoded { bytes, weight, useful_len, served: AtomicUsize::new(0) }))
    }

    /// Instead of waiting for another thread to decode `wanted`, decodes one of the blocks `ahead`.
    ///
    /// Blocks larger than a piece of work, or than a batch, would otherwise be decoded one at a
    /// time, with every worker waiting for the same one.
    pub fn work_ahead(&self, wanted: BlockId, ahead: impl Iterator<Item: Encoded>) {
        let claim = |id: BlockId| self.cache.get_value_or_guard(&id, Some(Duration::ZERO));
        let mut room = self.budget() / 2;
        for block in ahead.take(BLOCKS_AHEAD) {
            if block.len() > room || !matches!(claim(wanted), GuardResult::Timeout) {
                return;
            }
            if let GuardResult::Guard(guard) = claim(block.id()) {
                // An error is dropped: whoever asks for the block meets it again.
                let _ = self.decode(&block).map(|decoded| guard.insert(decoded));
                return;
            }
            room -= block.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn id(chunk: usize) -> BlockId {
        BlockId { chunk, ..BlockId::default() }
    }

    /// Eight bytes that all hold the block's number. It runs a closure while it is decoded.
    struct Counted<'a>(usize, &'a (dyn Fn() + Sync));

    impl Encoded for Counted<'_> {
        fn id(&self) -> BlockId {
            id(self.0)
        }

        fn len(&self) -> usize {
            8
        }

        fn decode(&self, out: &mut [u8]) -> Result<()> {
            self.1();
            out.fill(self.0 as u8);
            Ok(())
        }

        fn allocate(&self) -> Result<Vec<u8>> {
            Ok(vec![0; 8])
        }
    }

    #[test]
    fn threads_that_read_one_block_decode_it_once_and_leave_nothing_behind() {
        let blocks = Blocks::new();
        let decoded = AtomicUsize::new(0);
        let start = Barrier::new(8);
        let count = || _ = decoded.fetch_add(1, Ordering::Relaxed);
        let read = |offset| {
            start.wait();
            blocks.read(&Counted(7, &count), offset, &mut [0]).unwrap();
        };
        std::thread::scope(|scope| (0..8).for_each(|offset| _ = scope.spawn(move || read(offset))));
        assert_eq!((decoded.into_inner(), blocks.cache.len()), (1, 0));
    }

    #[test]
    fn a_pass_is_in_order_only_just_after_a_block_that_was_used_up() {
        let blocks = Blocks::new();
        let next = || Vec::from_iter((4..10).filter(|&n| blocks.is_next_in_order(id(n))));
        blocks.read(&Counted(5, &|| ()), 0, &mut [0; 4]).unwrap();
        assert_eq!(next(), [0usize; 0]);
        blocks.read(&Counted(5, &|| ()), 4, &mut [0; 4]).unwrap();
        assert_eq!(next(), [6, 7]);
        assert!(!blocks.is_next_in_order(BlockId { owner: [1, 0], ..id(6) }));
    }

    #[test]
    fn a_thread_works_ahead_only_while_its_block_is_being_decoded() {
        let blocks = Blocks::new();
        let work_ahead = || blocks.work_ahead(id(1), (2..5).map(|n| Counted(n, &|| ())));
        let kept = || (1..5).filter(|&n| blocks.cache.contains_key(&id(n))).collect::<Vec<_>>();
        work_ahead();
        assert_eq!(kept(), [0usize; 0]);
        let twice = || (0..2).for_each(|_| work_ahead());
        blocks.read(&Counted(1, &twice), 0, &mut [0]).unwrap();
        work_ahead();
        assert_eq!(kept(), [1, 2, 3]);
    }
}
