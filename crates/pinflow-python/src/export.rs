//! Exporting device memory to other libraries, and tracking when they have finished with it.
//!
//! A consumer that drops its array may still have kernels queued. The end of an export therefore
//! records an event in the consumer's stream, and the pool reuses the memory only after that event.
//! If no event can be recorded, the memory goes to [`deferred`]. No destructor here needs the GIL.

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

/// What will use the exported memory.
pub enum Consumer {
    /// Work in this stream.
    Stream(Stream),
    /// The CPU, which is done when the export ends.
    Cpu,
    /// Work in streams that pinflow does not know.
    Unknown,
}

/// An array that pinflow owns, and that other libraries may hold exports of.
pub struct Exportable {
    pub place: &'static Place,
    pub layout: Layout,
    /// How often it has been an `out=`.
    pub version: AtomicUsize,
    /// `None` only during the drop.
    state: Mutex<Option<State>>,
}

struct State {
    array: Array,
    /// The streams that may have work on the array that no event covers yet, each with its number
    /// of open exports.
    streams: SmallVec<[(Stream, usize); 1]>,
    /// Whether it may have work in other streams too.
    has_unknown_streams: bool,
    was_exported: bool,
}

impl State {
    /// Records an event after the work so far in each stream. It fails while one is capturing.
    fn record_events(&mut self) -> pinflow::Result<()> {
        for (stream, _) in &self.streams {
            if stream.is_reachable() {
                stream.queue.submit(self.array.read(), |_, _| Ok(()))?;
            } else {
                self.has_unknown_streams = true;
            }
        }
        self.streams.retain(|(_, exports)| *exports > 0);
        Ok(())
    }

    /// Orders `queue` after every use that has an event, and gives the address.
    fn open_to(&mut self, queue: &Queue) -> pinflow::Result<usize> {
        self.was_exported = true;
        queue.submit(self.array.write(), |_, memory| Ok(memory.native() as usize))
    }
}

/// The right to use an array's memory, until it is dropped.
pub struct Export {
    pub address: usize,
    exportable: Arc<Exportable>,
    stream: Option<Stream>,
}

impl Exportable {
    /// No transfer of `array` is still being staged, so submitting it never blocks.
    pub fn new(place: &'static Place, array: Array) -> Arc<Self> {
        let layout = array.layout().clone();
        let state = State {
            array,
            streams: SmallVec::new(),
            has_unknown_streams: false,
            was_exported: false,
        };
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
        work(lock(&self.state).as_mut().expect("the array is present until the drop"))
    }

    /// Exports the memory. The consumer sees all that was written to it so far, by anyone.
    pub fn export(self: &Arc<Self>, py: Python<'_>, consumer: Consumer) -> PyResult<Export> {
        let Consumer::Stream(stream) = consumer else {
            self.wait_for_events(py)?;
            let address = self.with(|state| {
                state.has_unknown_streams |= matches!(consumer, Consumer::Unknown);
                state.open_to(&Stream::own(self.place)?.queue)
            });
            return Ok(Export {
                address: address.or_raise()?,
                exportable: self.clone(),
                stream: None,
            });
        };
        self.wait_for_unknown_streams(py)?;
        let address = self.with(|state| {
            let address = state.open_to(&stream.queue)?;
            match state.streams.iter_mut().find(|(known, _)| known.is(&stream)) {
                Some((_, exports)) => *exports += 1,
                None => state.streams.push((stream.clone(), 1)),
            }
            Ok(address)
        });
        Ok(Export { address: address.or_raise()?, exportable: self.clone(), stream: Some(stream) })
    }

    /// Exports the array to pinflow itself, in `stream` or in this thread's own. Transfers then treat
    /// it like any library's array, and hold no lock on it.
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
        let export = self.export(py, stream.clone().map_or(Consumer::Cpu, Consumer::Stream))?;
        let on = stream.map(|stream| (self.place, stream));
        Ok(Foreign::dense(export.address, self.layout.clone(), on, Arc::new(export)))
    }

    /// Whether its address has ever been exported.
    pub fn was_exported(&self) -> PyResult<bool> {
        self.with(|state| Ok(state.was_exported)).or_raise()
    }

    /// Orders `queue` after all work on the array.
    pub fn precede(&self, py: Python<'_>, queue: &Queue) -> PyResult<()> {
        self.wait_for_unknown_streams(py)?;
        self.with(|state| queue.submit(state.array.write(), |_, _| Ok(()))).or_raise()
    }

    /// Waits until all work on it is done.
    pub fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_for_unknown_streams(py)?;
        self.wait_for_events(py)
    }

    fn wait_for_events(&self, py: Python<'_>) -> PyResult<()> {
        self.with(State::record_events).or_raise()?;
        signals::wait_if_needed(py, |limit| self.with(|state| state.array.wait_timeout(limit)))
    }

    /// Waits for work in unknown streams. Afterwards, events cover all unfinished work on the array.
    fn wait_for_unknown_streams(&self, py: Python<'_>) -> PyResult<()> {
        if self
            .with(|state| state.record_events().map(|()| state.has_unknown_streams))
            .or_raise()?
        {
            deferred::wait_for_context(py, self.place)?;
        }
        Ok(())
    }
}

impl Export {
    /// Keeps the export open for as long as the array lives.
    pub fn extend(mut self) {
        self.stream = None;
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let Some(stream) = &self.stream else { return };
        // After a failure the stream stays on the list, and is tried again.
        drop(self.exportable.with(|state| {
            let known = state.streams.iter_mut().filter(|(known, _)| known.is(stream));
            known.for_each(|(_, exports)| *exports -= 1);
            state.record_events()
        }));
    }
}

impl Drop for Exportable {
    fn drop(&mut self) {
        let Ok(Some(mut state)) = self.state.get_mut().map(Option::take) else { return };
        if self.place.device.check().is_ok()
            && (state.record_events().is_err() || state.has_unknown_streams)
        {
            let streams = state.streams.iter().filter(|(stream, _)| stream.is_reachable());
            let queues = streams.map(|(stream, _)| stream.queue.clone()).collect();
            let bytes = self.layout.bytes();
            deferred::hold(deferred::Block { bytes, queues, _memory: Box::new(state) });
        }
    }
}
