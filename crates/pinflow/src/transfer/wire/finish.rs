//! The kernels of one parcel, and what they leave undone.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::kernels::Kernel;
use crate::backend::{Command, Event, Place, QueueHandle, RawMemory};
use crate::kernels::convert::Conversion;
use crate::kernels::{Decode, Span, bitshuffle, move_records, unpack};
use crate::report::trace::Activity;
use crate::report::{Direction, Tally};
use crate::sync::lock;
use crate::transfer::{Engine, Transfer, panic_point};
use crate::{DType, Result};

/// Elements that kernels do not deliver. Packing on the way adds to them until the parcel has landed.
pub(super) type Leftovers = Arc<Mutex<Vec<Range<usize>>>>;

/// What is done on the device. Ranges of bytes are those of the landing buffer.
pub(super) enum Step {
    /// Between these bytes and the array.
    Convert(Conversion, Range<usize>),
    Decode(Decoding),
    /// Copies rows of so many bytes from the host, by the table in these bytes.
    Gather {
        host: Span,
        row_bytes: usize,
        table: Range<usize>,
    },
}

pub(super) struct Decoding {
    pub dtype: DType,
    pub parts: Range<usize>,
    pub table: Range<usize>,
    /// Present for parts from a file, which may be damaged.
    pub check: Option<Check>,
    /// Present if the array has another type, with the bytes that the parts are decoded to first.
    pub then: Option<(Conversion, Range<usize>)>,
    pub leftovers: Leftovers,
}

pub(super) struct Check {
    /// The most elements in a part.
    pub longest: usize,
    pub scratch: Range<usize>,
    /// The kernels' verdict, and the address of the pinned word that it is copied to.
    pub status: Range<usize>,
    pub status_on_host: usize,
    /// All that the host reads again after a bad verdict.
    pub elements: Range<usize>,
}

pub(in crate::transfer) struct Finish {
    /// The upload that fills the landing buffer.
    pub upload: Option<Arc<Transfer>>,
    /// What the kernels add to the job's report.
    pub tally: Tally,
    pub(super) step: Step,
    pub(super) array: Span,
    pub(super) landing: RawMemory,
}

impl Finish {
    /// Whether the host has more to do, or memory to keep, until the kernels are complete.
    pub fn is_awaited(&self) -> bool {
        match &self.step {
            Step::Convert(..) => self.upload.is_none(),
            Step::Decode(decoding) => {
                decoding.check.is_some() || !lock(&decoding.leftovers).is_empty()
            }
            Step::Gather { .. } => true,
        }
    }

    pub fn may_leave_elements(&self) -> bool {
        matches!(self.step, Step::Decode(_))
    }

    /// The elements that must still be sent plain. The kernels are complete, and their transfer is
    /// not yet released.
    pub fn leftovers(&self) -> Vec<Range<usize>> {
        let Step::Decode(Decoding { check, leftovers, .. }) = &self.step else { return Vec::new() };
        // SAFETY: the transfer keeps the word, and the copy into it is complete.
        let is_bad = |check: &&Check| unsafe { (check.status_on_host as *const u32).read() } != 0;
        if let Some(check) = check.as_ref().filter(is_bad) {
            return vec![check.elements.clone()];
        }
        let mut ranges = std::mem::take(&mut *lock(leftovers));
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            if joins {
                last.end = last.end.max(next.end);
            }
            joins
        });
        ranges
    }

    /// Enqueues the kernels, and gives the event behind them. Without one, the transfer has failed,
    /// and unless the device is lost nothing was enqueued.
    pub fn send(&self, engine: &Engine, transfer: &Transfer) -> Option<Arc<Event>> {
        let direction = transfer.ends.host.direction();
        let queues = transfer.result().and_then(|()| engine.queues.for_kernels(engine.driver()));
        let queue = &queues.map_err(|error| transfer.fail(error)).ok()?[direction as usize];
        let landed = self.upload.as_ref().and_then(|upload| upload.fence().event());
        let launched = landed.map_or(Ok(()), |event| queue.wait_for(event)).and_then(|()| {
            let span = engine.tracer.begin_span(queue);
            panic_point(engine);
            // SAFETY: the transfer is admitted, so earlier uses of both blocks are complete or
            // ahead in the queue, and the blocks outlive its fence. An awaited step keeps the
            // transfer's host memory.
            unsafe { self.enqueue(engine, queue, direction) }?;
            engine.tracer.on_device(span, queue, Activity::Kernel, 0);
            Ok(())
        });
        // One kernel may be in the queue though the next has failed.
        launched.unwrap_or_else(|error| transfer.fail(error));
        panic_point(engine);
        queue.mark().ok()
    }

    /// # Safety
    /// The array, the landing buffer and any host memory of the step are free for these kernels.
    unsafe fn enqueue(
        &self,
        engine: &Engine,
        queue: &QueueHandle,
        direction: Direction,
    ) -> Result<()> {
        let kernel = |kernel| engine.wires.kernels.get(kernel);
        let span = |bytes: &Range<usize>| Span {
            place: Place { memory: self.landing, offset: bytes.start },
            bytes: bytes.len(),
        };
        let queue = queue.raw();
        let convert = |conversion: &Conversion, bytes| {
            let [from, to] = match direction {
                Direction::Up => [span(bytes), self.array],
                Direction::Down => [self.array, span(bytes)],
            };
            // SAFETY: the parcel was cut so that both spans hold the conversion's elements.
            unsafe { conversion.enqueue(kernel(Kernel::Convert)?, queue, from, to) }
        };
        let Decoding { dtype, parts, table, check, then, .. } = match &self.step {
            Step::Decode(decoding) => decoding,
            Step::Convert(conversion, bytes) => return convert(conversion, bytes),
            Step::Gather { host, row_bytes, table } => {
                let spans = [self.array, *host, span(table)];
                // SAFETY: the table was made from rows within `host`, and all are whole words.
                return unsafe {
                    move_records::gather(kernel(Kernel::Gather)?, queue, spans, *row_bytes)
                };
            }
        };
        let output = then.as_ref().map_or(self.array, |(_, bytes)| span(bytes));
        let job = Decode { output, landing: span(parts), table: span(table), dtype: *dtype };
        match check {
            // SAFETY: each entry was checked to lie within the parts and the output.
            None => unsafe { unpack::enqueue(kernel(Kernel::Unpack)?, queue, &job) }?,
            // SAFETY: as above, and the caller vouches for the word on the host.
            Some(Check { longest, scratch, status, status_on_host, .. }) => unsafe {
                let kernels = [kernel(Kernel::FindBlocks)?, kernel(Kernel::DecodeBlocks)?];
                bitshuffle::enqueue(kernels, queue, &job, *longest, span(scratch), span(status))?;
                let to = *status_on_host as *mut u8;
                let copy = Command::Download { from: span(status).place, to, bytes: status.len() };
                engine.driver().call(|backend| backend.enqueue(queue, copy))?;
            },
        }
        then.as_ref().map_or(Ok(()), |(conversion, bytes)| convert(conversion, bytes))
    }
}
