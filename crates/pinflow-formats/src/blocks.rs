//! Blocks that decode only as a whole, shared by the threads that read parts of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use pinflow::Result;
use quick_cache::sync::GuardResult;

use crate::cache::{self, Cache};

const BUDGET: usize = 256 << 20;
const MAX_BLOCKS: usize = 4096;
const BLOCKS_AHEAD: usize = 16;

/// An input's id, a page or an array of it, and a separately decoded block of that.
pub(crate) type BlockId = (usize, usize, usize);

/// Something that [`Blocks`] can decode.
pub(crate) trait Encoded {
    fn id(&self) -> BlockId;

    /// The decoded size.
    fn len(&self) -> usize;

    /// Fills `out`, which has that size.
    fn decode(&self, out: &mut [u8]) -> Result<()>;

    /// Room to decode into, or an error that names the file.
    fn allocate(&self) -> Result<Vec<u8>>;
}

pub(crate) struct Blocks(Cache<BlockId, Decoded>);

struct Decoded {
    bytes: Vec<u8>,
    served: AtomicUsize,
}

impl Decoded {
    fn new(block: &impl Encoded) -> Result<Arc<Self>> {
        let mut bytes = block.allocate()?;
        block.decode(&mut bytes)?;
        Ok(Arc::new(Self { bytes, served: AtomicUsize::new(0) }))
    }
}

impl Blocks {
    pub fn new() -> Self {
        Self(cache::new(BUDGET, MAX_BLOCKS, |block| block.bytes.len()))
    }

    /// Copies a part of `block` to `out`, from byte `offset` on.
    ///
    /// The block is decoded once and kept until as many bytes as it has have been served, so a pass
    /// over a file holds only the blocks that are being read.
    pub fn read(&self, block: &impl Encoded, offset: usize, out: &mut [u8]) -> Result<()> {
        if out.len() == block.len() {
            return block.decode(out);
        }
        let decoded = self.0.get_or_insert_with(&block.id(), || Decoded::new(block))?;
        out.copy_from_slice(&decoded.bytes[offset..][..out.len()]);
        if decoded.served.fetch_add(out.len(), Ordering::Relaxed) + out.len() >= block.len() {
            self.0.remove_if(&block.id(), |kept| Arc::ptr_eq(kept, &decoded));
        }
        Ok(())
    }

    /// Instead of waiting for another thread to decode `wanted`, decodes one of the blocks `ahead`.
    ///
    /// Blocks larger than a piece of work would otherwise be decoded one at a time, with every
    /// worker waiting for the same one.
    pub fn work_ahead(&self, wanted: BlockId, ahead: impl Iterator<Item: Encoded>) {
        let claim = |id: BlockId| self.0.get_value_or_guard(&id, Some(Duration::ZERO));
        let mut room = BUDGET / 2;
        for block in ahead.take(BLOCKS_AHEAD) {
            if block.len() > room || !matches!(claim(wanted), GuardResult::Timeout) {
                return;
            }
            if let GuardResult::Guard(guard) = claim(block.id()) {
                // An error is dropped: whoever asks for the block meets it again.
                let _ = Decoded::new(&block).map(|decoded| guard.insert(decoded));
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

    /// Eight bytes that all hold the block's number. It runs a closure while it is decoded.
    struct Counted<'a>(usize, &'a (dyn Fn() + Sync));

    impl Encoded for Counted<'_> {
        fn id(&self) -> BlockId {
            (0, 0, self.0)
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
        assert_eq!((decoded.into_inner(), blocks.0.len()), (1, 0));
    }

    #[test]
    fn a_thread_works_ahead_only_while_its_block_is_being_decoded() {
        let blocks = Blocks::new();
        let work_ahead = || blocks.work_ahead((0, 0, 1), (2..5).map(|n| Counted(n, &|| ())));
        let kept = || (1..5).filter(|&n| blocks.0.contains_key(&(0, 0, n))).collect::<Vec<_>>();
        work_ahead();
        assert_eq!(kept(), [0usize; 0]);
        let twice = || (0..2).for_each(|_| work_ahead());
        blocks.read(&Counted(1, &twice), 0, &mut [0]).unwrap();
        work_ahead();
        assert_eq!(kept(), [1, 2, 3]);
    }
}
