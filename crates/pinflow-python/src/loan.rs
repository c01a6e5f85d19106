//! Lending device memory to other libraries, and knowing when they are done with it.
//!
//! A consumer that lets go may still have kernels queued. So the end of a loan records an event on
//! the consumer's stream, and the pool reuses the memory only behind that event. Where no event can
//! be recorded, the memory waits in [`deferred`]. Nothing here needs the GIL to let go.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use pinflow::{Api, Array, Layout, Queue};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::error::OrRaise;
use crate::foreign::Foreign;
use crate::place::Place;
use crate::stream::Stream;
use crate::sync::lock;
use crate::{deferred, signals};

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
    /// How often it has been an `out=`.
    pub version: AtomicUsize,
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
        Arc::new(Self {
            place,
            layout,
            version: AtomicUsize::new(0),
            state: Mutex::new(Some(state)),
        })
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

    /// Lends it to pinflow itself, in `stream` or in this thread's own, so that one path serves all
    /// arrays and no lock is held for long.
    pub fn as_foreign(
        self: &Arc<Self>,
        py: Python<'_>,
        stream: Option<Stream>,
    ) -> PyResult<Foreign> {
        let stream = match stream {
            _ if self.place.api() == Api::Host => None,
            Some(stream) => Some(stream),
            None => Some(Stream::own(self.place).or_raise()?),
        };
        let loan = self.lend(py, stream.clone().map_or(Consumer::Cpu, Consumer::Stream))?;
        let on = stream.map(|stream| (self.place, stream));
        Ok(Foreign::dense(loan.address, self.layout.clone(), on, Arc::new(loan)))
    }

    /// Whether anyone has had its address.
    pub fn was_lent(&self) -> PyResult<bool> {
        self.with(|state| Ok(state.was_lent)).or_raise()
    }

    /// Puts `queue` behind all work on it.
    pub fn precede(&self, py: Python<'_>, queue: &Queue) -> PyResult<()> {
        self.wait_for_unseen(py)?;
        self.with(|state| queue.submit(state.array.write(), |_, _| Ok(()))).or_raise()
    }

    /// Waits until all work on it is done.
    pub fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_for_unseen(py)?;
        self.wait_for_events(py)
    }

    fn wait_for_events(&self, py: Python<'_>) -> PyResult<()> {
        self.with(State::catch_up).or_raise()?;
        signals::wait_if_needed(py, |limit| self.with(|state| state.array.wait_timeout(limit)))
    }

    /// Afterwards, events stand for all work on it that is not done.
    fn wait_for_unseen(&self, py: Python<'_>) -> PyResult<()> {
        if self.with(|state| state.catch_up().map(|()| state.unseen)).or_raise()? {
            deferred::wait_for_context(py, self.place)?;
        }
        Ok(())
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
            let streams = state.streams.iter().filter(|(stream, _)| stream.is_reachable());
            let queues = streams.map(|(stream, _)| stream.queue.clone()).collect();
            let bytes = self.layout.bytes();
            deferred::hold(deferred::Block { bytes, queues, _memory: Box::new(state) });
        }
    }
}
