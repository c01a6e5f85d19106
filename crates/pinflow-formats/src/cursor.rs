//! A position in a deflate stream, with the blocks just before it, for threads that arrive out of turn.

use std::collections::VecDeque;
use std::sync::Arc;

use flate2::Decompress;
use pinflow::Result;

pub(crate) const BLOCK: usize = 1 << 20;
/// How far a read may lie from the position, in blocks, and still count as in order.
pub(crate) const REACH: usize = 64;
/// Once more blocks than this are kept, those that have been served in full are dropped.
const ALWAYS_KEPT: usize = 16;

pub(crate) struct Cursor {
    /// Absent after an error.
    decoder: Option<Decompress>,
    /// The length of the whole decoded stream.
    len: usize,
    /// The oldest first.
    recent: VecDeque<Block>,
}

struct Block {
    number: usize,
    bytes: Arc<Vec<u8>>,
    served: usize,
}

impl Cursor {
    pub fn new(decoder: Decompress, len: usize) -> Self {
        Self { decoder: Some(decoder), len, recent: VecDeque::new() }
    }

    /// The block `number`, of which the caller takes `share` bytes. `None` if it is out of reach.
    ///
    /// `decode` fills a buffer with the stream's next bytes.
    pub fn block(
        &mut self,
        number: usize,
        share: usize,
        decode: impl Fn(&mut Decompress, &mut [u8]) -> Result<()>,
    ) -> Result<Option<Arc<Vec<u8>>>> {
        loop {
            if let Some(block) = self.recent.iter_mut().find(|block| block.number == number) {
                block.served += share;
                return Ok(Some(block.bytes.clone()));
            }
            let next = self.recent.back().map_or(0, |block| block.number + 1);
            let mut decoder = match self.decoder.take_if(|_| (next..next + REACH).contains(&number))
            {
                Some(decoder) => decoder,
                None => return Ok(None),
            };
            let mut bytes = vec![0; BLOCK.min(self.len - next * BLOCK)];
            decode(&mut decoder, &mut bytes)?;
            self.decoder = Some(decoder);
            self.make_room();
            self.recent.push_back(Block { number: next, bytes: Arc::new(bytes), served: 0 });
        }
    }

    fn make_room(&mut self) {
        while let Some(oldest) = self.recent.front()
            && self.recent.len() >= if oldest.served >= BLOCK { ALWAYS_KEPT } else { REACH }
        {
            self.recent.pop_front();
        }
    }
}
