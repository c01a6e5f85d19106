//! Deferred frees: memory that has been dropped, but that another library's queued work may still
//! use.
//!
//! The streams of that work are unknown, so the memory returns to its pool only after an event for
//! the whole context. One event covers a batch of blocks. Such an event makes a graph capture fail,
//! so none is recorded while a stream is known to be capturing.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pinflow::{Event, Queue};
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::place::Place;
use crate::sync::lock;
use crate::{framework, signals, stream};

/// A batch is closed once it has this many bytes or blocks.
const BATCH_BYTES: usize = 64 << 20;
const BATCH_BLOCKS: usize = 256;
/// With more unfinished batches than this, the caller waits for the oldest.
const MOST_BATCHES: usize = 4;
/// Long enough for an idle GPU to reach an event, so that the next allocation gets the old memory.
const IDLE_LATENCY: Duration = Duration::from_micros(200);

pub struct Block {
    pub bytes: usize,
    /// Streams that it was used in, which may be capturing.
    pub queues: Vec<Queue>,
    pub _memory: Box<dyn Send>,
}

struct Batch {
    events: Vec<Event>,
    _blocks: Vec<Block>,
}

struct DeferredFrees {
    open: Vec<Block>,
    open_bytes: usize,
    closed: VecDeque<Batch>,
}

static FREES: Mutex<DeferredFrees> =
    Mutex::new(DeferredFrees { open: Vec::new(), open_bytes: 0, closed: VecDeque::new() });
/// Lets programs that never defer a free skip the lock.
static WAS_USED: AtomicBool = AtomicBool::new(false);

/// Defers the free of `block`, whose device must be usable in this process. It needs no GIL.
pub fn hold(block: Block) {
    WAS_USED.store(true, Relaxed);
    let mut frees = lock(&FREES);
    frees.open_bytes += block.bytes;
    frees.open.push(block);
}

/// Runs `allocate` on `place`. If memory runs out, it frees the deferred blocks and the pools'
/// idle ones, and tries once more.
pub fn with_room<T>(
    py: Python<'_>,
    place: &Place,
    mut allocate: impl FnMut() -> PyResult<T>,
) -> PyResult<T> {
    if place.gpu().is_none() {
        return allocate();
    }
    free_completed(py)?;
    allocate().or_else(|error| {
        if !error.is_instance_of::<PyMemoryError>(py) || stream::is_any_capturing(py, place)? {
            return Err(error);
        }
        release_all(py)?;
        py.detach(|| place.device.trim());
        allocate()
    })
}

/// Frees the batches whose events have completed, and closes the open batch if it is full.
pub fn free_completed(py: Python<'_>) -> PyResult<()> {
    if !WAS_USED.load(Relaxed) {
        return Ok(());
    }
    let frees = lock(&FREES);
    let is_full = frees.open_bytes >= BATCH_BYTES || frees.open.len() >= BATCH_BLOCKS;
    drop(frees);
    let patience = if is_full && close_batch(py)? { IDLE_LATENCY } else { Duration::ZERO };
    while let Some((events, batches)) = oldest() {
        if batches > MOST_BATCHES {
            signals::wait(py, |limit| have_completed(&events, limit))?;
        } else if !have_completed(&events, patience).or_raise()? {
            break;
        }
        release_oldest();
    }
    Ok(())
}

/// Waits for all batches and frees them. The open batch stays if a graph is being captured.
pub fn release_all(py: Python<'_>) -> PyResult<()> {
    if !lock(&FREES).open.is_empty() {
        close_batch(py)?;
    }
    while let Some((events, _)) = oldest() {
        signals::wait(py, |limit| have_completed(&events, limit))?;
        release_oldest();
    }
    Ok(())
}

/// Waits for all work on the device, in every stream.
pub fn wait_for_context(py: Python<'_>, place: &Place) -> PyResult<()> {
    if stream::is_any_capturing(py, place)? {
        return Err(PyValueError::new_err(
            "this array was used in an unknown stream, and waiting for it would break the CUDA \
             graph capture that is under way. Take it by DLPack, or use it after the capture",
        ));
    }
    let done = place.device.record_context().or_raise()?;
    signals::wait(py, |limit| done.wait_timeout(limit))
}

/// The events of the oldest closed batch, and how many batches there are.
fn oldest() -> Option<(Vec<Event>, usize)> {
    let closed = &lock(&FREES).closed;
    closed.front().map(|batch| (batch.events.clone(), closed.len()))
}

fn have_completed(events: &[Event], limit: Duration) -> pinflow::Result<bool> {
    events.iter().try_fold(true, |all, event| Ok(all && event.wait_timeout(limit)?))
}

/// Checks the events again, because another thread may have freed the batch that was waited for.
fn release_oldest() {
    let is_over =
        |batch: &mut Batch| have_completed(&batch.events, Duration::ZERO).unwrap_or(false);
    let released = lock(&FREES).closed.pop_front_if(is_over);
    drop(released);
}

/// Records the events for the open batch, and tells whether it could. The GIL is held from the last
/// check to the records, which keeps other threads from beginning a capture in between.
fn close_batch(py: Python<'_>) -> PyResult<bool> {
    // Pinned memory can be copied by any GPU.
    for gpu in framework::all(py)?.call_method0("gpus_in_use")?.extract::<Vec<usize>>()? {
        Place::cuda(py, gpu)?;
    }
    let gpus: Vec<_> = Place::all().into_iter().filter(|place| place.gpu().is_some()).collect();
    for place in &gpus {
        if stream::is_any_capturing(py, place)? {
            return Ok(false);
        }
    }
    let mut frees = lock(&FREES);
    if frees.open.iter().flat_map(|block| &block.queues).any(|queue| queue.is_idle().is_err()) {
        return Ok(false);
    }
    let events: pinflow::Result<_> = gpus.iter().map(|gpu| gpu.device.record_context()).collect();
    let closed = events.map(|events| {
        let batch = Batch { events, _blocks: std::mem::take(&mut frees.open) };
        frees.open_bytes = 0;
        frees.closed.push_back(batch);
    });
    drop(frees);
    closed.or_raise().map(|()| true)
}
