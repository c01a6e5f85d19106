//! Lending device memory to other libraries, and knowing when they are done with it.
//!
//! A consumer that lets go may still have kernels queued. So the end of a loan records an event on
//! the consumer's stream, and the pool reuses the memory only behind that event. Where no event can
//! be recorded, the memory waits in [`Limbo`]. Nothing here needs the GIL to let go.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pinflow::{Array, Device, Layout, Queue, Region};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::error::OrRaise;
use crate::place::{Place, lock};
use crate::signals;
use crate::stream::Stream;

/// Who is to use the memory.
pub enum Consumer {
    /// Work in this stream.
    Stream(Stream),
    /// The CPU, which is done when the loan ends.
    Cpu,
    /// Work in streams that we are not told.
    Unknown,
}

/// An array of ours that others may hold.
pub struct Lender {
    pub place: &'static Place,
    pub layout: Layout,
    /// Absent only once the lender is being dropped.
    state: Mutex<Option<State>>,
}

struct State {
    array: Array,
    /// The streams that may have work on it that no event stands for, and their open loans.
    streams: SmallVec<[(Stream, usize); 1]>,
    /// Whether it may have work in other streams too.
    unseen: bool,
    was_lent: bool,
}

impl State {
    /// Records an event behind the work so far in each stream. It fails while one is capturing.
    fn catch_up(&mut self) -> pinflow::Result<()> {
        for (stream, _) in &self.streams {
            if stream.is_reachable() {
                stream.queue.submit(self.array.read(), |_, _| Ok(()))?;
            } else {
                self.unseen = true;
            }
        }
        self.streams.retain(|(_, loans)| *loans > 0);
        Ok(())
    }

    /// Orders `queue` behind every use that has an event, and gives the address.
    fn open_to(&mut self, queue: &Queue) -> pinflow::Result<usize> {
        self.was_lent = true;
        queue.submit(self.array.write(), |_, memory| Ok(memory.native() as usize))
    }
}

/// The right to use an array's memory, until it is dropped.
pub struct Loan {
    pub address: usize,
    lender: Arc<Lender>,
    stream: Option<Stream>,
}

impl Lender {
    /// No transfer of `array` is still being staged, so submitting it never blocks.
    pub fn new(place: &'static Place, array: Array) -> Arc<Self> {
        let layout = array.layout().clone();
        let state = State { array, streams: SmallVec::new(), unseen: false, was_lent: false };
        Arc::new(Self { place, layout, state: Mutex::new(Some(state)) })
    }

    fn with<T>(&self, work: impl FnOnce(&mut State) -> pinflow::Result<T>) -> pinflow::Result<T> {
        // In a forked child the lock may be held for ever.
        self.place.device.check()?;
        work(lock(&self.state).as_mut().expect("a lender has its array until it is dropped"))
    }

    /// Lends the memory. The consumer sees all that was written to it so far, by anyone.
    pub fn lend(self: &Arc<Self>, py: Python<'_>, consumer: Consumer) -> PyResult<Loan> {
        let Consumer::Stream(stream) = consumer else {
            self.wait_for_events(py)?;
            let address = self.with(|state| {
                state.unseen |= matches!(consumer, Consumer::Unknown);
                state.open_to(&Stream::own(self.place)?.queue)
            });
            return Ok(Loan { address: address.or_raise()?, lender: self.clone(), stream: None });
        };
        self.wait_for_unseen(py)?;
        let address = self.with(|state| {
            let address = state.open_to(&stream.queue)?;
            match state.streams.iter_mut().find(|(known, _)| known.is(&stream)) {
                Some((_, loans)) => *loans += 1,
                None => state.streams.push((stream.clone(), 1)),
            }
            Ok(address)
        });
        Ok(Loan { address: address.or_raise()?, lender: self.clone(), stream: Some(stream) })
    }

    /// Waits until all work on it is done.
    pub fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_for_unseen(py)?;
        self.wait_for_events(py)
    }

    fn wait_for_events(&self, py: Python<'_>) -> PyResult<()> {
        self.with(State::catch_up).or_raise()?;
        let attempt = |limit| self.with(|state| state.array.wait_timeout(limit));
        if attempt(Duration::ZERO).or_raise()? { Ok(()) } else { signals::wait(py, attempt) }
    }

    /// Afterwards, events stand for all work on it that is not done.
    fn wait_for_unseen(&self, py: Python<'_>) -> PyResult<()> {
        if self.with(|state| state.catch_up().map(|()| state.unseen)).or_raise()? {
            py.detach(|| self.place.device.wait_for_context()).or_raise()?;
        }
        Ok(())
    }

    /// Takes the array back, with `queue` behind all work on it. If others still hold it, they keep
    /// it, and the result is a new array: a copy if `contents` matter.
    pub fn take_back(
        mut self: Arc<Self>,
        py: Python<'_>,
        queue: &Queue,
        contents: bool,
    ) -> PyResult<Array> {
        self.wait_for_unseen(py)?;
        let ordered = |state: &mut State| state.was_lent.then(|| state.open_to(queue)).transpose();
        self.with(ordered).or_raise()?;
        if let Some(state) = Arc::get_mut(&mut self).and_then(|only| lock(&only.state).take()) {
            return Ok(state.array);
        }
        let mut spare = py.detach(|| self.place.device.array(self.layout.clone())).or_raise()?;
        let copy = |state: &mut State| {
            queue.submit((state.array.read(), spare.overwrite()), |stream, (from, to)| {
                stream.copy(from, to, Region::new(from.len()))
            })
        };
        if contents {
            self.with(copy).or_raise()?;
            // The holder may write to it as soon as we return.
            self.wait_for_events(py)?;
        }
        Ok(spare)
    }
}

impl Loan {
    /// Lets its stream use the memory for as long as anyone holds the array.
    pub fn extend(mut self) {
        self.stream = None;
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(stream) = &self.stream else { return };
        // After a failure the stream stays on the list, and is tried again.
        drop(self.lender.with(|state| {
            let known = state.streams.iter_mut().filter(|(known, _)| known.is(stream));
            known.for_each(|(_, loans)| *loans -= 1);
            state.catch_up()
        }));
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        let Ok(Some(mut state)) = self.state.get_mut().map(Option::take) else { return };
        if self.place.device.check().is_ok() && (state.catch_up().is_err() || state.unseen) {
            lock(&self.place.limbo.0).push(state);
        }
    }
}

/// Arrays that nobody holds, but that kernels may still be using behind our back.
#[derive(Default)]
pub struct Limbo(Mutex<Vec<State>>);

impl Limbo {
    /// One wait for the whole device frees them all, so they are left to gather up to here.
    const MOST_BYTES: usize = 256 << 20;
    const MOST_ARRAYS: usize = 256;

    /// Gives them back to the pool if enough have gathered. Call it before allocating.
    pub fn tidy(&self, device: &Device) -> pinflow::Result<()> {
        device.check()?;
        let mut waiting = lock(&self.0);
        let safe = |state: &mut State| state.catch_up().is_ok() && !state.unseen;
        waiting.retain_mut(|state| !safe(state));
        let bytes: usize = waiting.iter().map(|state| state.array.layout().bytes()).sum();
        let crowded = bytes >= Self::MOST_BYTES || waiting.len() >= Self::MOST_ARRAYS;
        drop(waiting);
        if crowded { self.empty(device) } else { Ok(()) }
    }

    /// Gives back all but those whose stream is capturing a graph.
    pub fn empty(&self, device: &Device) -> pinflow::Result<()> {
        device.check()?;
        let due: Vec<_> = lock(&self.0).extract_if(.., |state| state.catch_up().is_ok()).collect();
        if due.iter().any(|state| state.unseen)
            && let Err(error) = device.wait_for_context()
        {
            lock(&self.0).extend(due);
            return Err(error);
        }
        Ok(())
    }
}
