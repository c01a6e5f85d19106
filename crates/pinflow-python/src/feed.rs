//! The engine's feed, one order at a time. `pinflow.Feed` adds epochs, samplers and nesting.

use std::sync::Mutex;

use pinflow::{Bytes, DType, Feed, Order, Source};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::framework::Framework;
use crate::loan::Lender;
use crate::place::{Place, lock};
use crate::report::Report;
use crate::source::{self, Input};
use crate::{dtype, signals};

type Object<'py> = Bound<'py, PyAny>;

/// Delivers batches of some sources, in whichever order it was last given.
#[pyclass(frozen, module = "pinflow._native")]
pub struct Runner {
    /// Locked only without the GIL, and absent only while the runner is dropped.
    feed: Mutex<Option<Feed>>,
    place: &'static Place,
    framework: Framework,
    /// How many records each source has.
    #[pyo3(get)]
    records: usize,
}

impl Runner {
    fn with<T>(&self, work: impl FnOnce(&mut Feed) -> pinflow::Result<T>) -> pinflow::Result<T> {
        // In a forked child the lock may be held for ever.
        self.place.device.check()?;
        work(lock(&self.feed).as_mut().expect("a runner has its feed until it is dropped"))
    }

    fn listed(&self, indices: &Object<'_>) -> PyResult<Vec<usize>> {
        let (memory, records) = (source::in_memory(indices)?, self.records);
        let mut listed = vec![0i64; memory.layout().len()];
        pinflow::read_into(&memory, 0, &mut listed).or_raise()?;
        match listed.iter().position(|&index| index as usize >= records) {
            None => Ok(listed.into_iter().map(|index| index as usize).collect()),
            Some(at) => Err(PyIndexError::new_err(format!(
                "index {} (at position {at} of the order) is out of range: there are {records} \
                 records, counted from 0",
                listed[at]
            ))),
        }
    }

    fn restart(&self, py: Python<'_>, order: Order) -> PyResult<()> {
        py.detach(|| self.with(|feed| feed.restart(order))).or_raise()
    }
}

fn open(
    (value, dtype): &(Object<'_>, Option<Object<'_>>),
    in_order: bool,
) -> PyResult<(Box<dyn Source>, DType)> {
    let source = Input::of(value)?.into_source(in_order);
    let layout = source.layout();
    if layout.shape().is_empty() {
        return Err(PyValueError::new_err("a feed's source needs a first axis, but is a scalar"));
    }
    let dtype = dtype::parse_optional(dtype.as_ref())?.unwrap_or(layout.dtype());
    dtype::check_conversion(layout.dtype(), dtype).map(|()| (source, dtype))
}

#[pymethods]
impl Runner {
    #[new]
    #[pyo3(signature = (sources, *, batch_size, drop_last, in_order, cache, device, framework))]
    fn new(
        sources: Vec<(Object<'_>, Option<Object<'_>>)>,
        batch_size: usize,
        drop_last: bool,
        in_order: bool,
        cache: &Object<'_>,
        device: Option<&Object<'_>>,
        framework: Option<&Object<'_>>,
    ) -> PyResult<Self> {
        let py = cache.py();
        let Bytes(cache) = cache.str()?.to_str()?.parse().or_raise()?;
        let place = Place::of(py, device)?;
        let framework = Framework::of(framework, place)?;
        let mut sources = sources.iter().map(|source| open(source, in_order));
        let none = || PyValueError::new_err("a feed needs at least one source");
        let (first, dtype) = sources.next().ok_or_else(none)??;
        let records = first.layout().records();
        let builder = sources.try_fold(place.device.feed_as(first, dtype), |builder, source| {
            source.map(|(source, dtype)| builder.source_as(source, dtype))
        })?;
        let builder =
            builder.order(idle()).batch_size(batch_size).drop_last(drop_last).cache(cache);
        let feed = py.detach(|| builder.start()).or_raise()?;
        Ok(Self { feed: Mutex::new(Some(feed)), place, framework, records })
    }

    /// Starts a pass over every record, shuffled if there is a seed.
    fn visit_all(
        &self,
        py: Python<'_>,
        seed: Option<u64>,
        epoch: usize,
        rank: usize,
        world_size: usize,
    ) -> PyResult<()> {
        let order = seed.map_or_else(Order::sequential, Order::shuffled);
        self.restart(py, order.only_epoch(epoch).shard(rank, world_size))
    }

    /// Starts a pass over the records in an array of indices.
    fn visit(&self, indices: &Object<'_>, rank: usize, world_size: usize) -> PyResult<()> {
        self.restart(indices.py(), Order::listed(self.listed(indices)?).shard(rank, world_size))
    }

    /// Fails unless each index is that of a record.
    fn check(&self, indices: &Object<'_>) -> PyResult<()> {
        self.listed(indices).map(drop)
    }

    /// Cancels the batches on their way.
    fn stop(&self, py: Python<'_>) {
        // It fails only where the device cannot be used, and then nothing is running.
        drop(self.restart(py, idle()));
    }

    /// An array for each source, or `None` at the end of the order.
    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<Vec<Object<'py>>>> {
        let mut batch = None;
        signals::wait(py, |limit| {
            self.place.limbo.tidy(&self.place.device)?;
            self.with(|feed| {
                let ready = feed.work_timeout(limit);
                batch = ready.then(|| feed.next()).flatten().transpose()?;
                Ok(ready)
            })
        })?;
        self.place.warn(py)?;
        let wrap = |array| self.framework.wrap(py, Lender::new(self.place, array), None);
        batch.map(|batch| batch.into_arrays().into_iter().map(wrap).collect()).transpose()
    }

    fn report(&self, py: Python<'_>) -> PyResult<Report> {
        let report = py.detach(|| self.with(|feed| Ok(feed.report()))).or_raise()?;
        Ok(Report::new(self.place, report))
    }
}

fn idle() -> Order {
    Order::sequential().epochs(0)
}

impl Drop for Runner {
    fn drop(&mut self) {
        let mut feed = self.feed.get_mut().ok().and_then(Option::take);
        // Closing waits for readers, which may need the GIL. At shutdown they will never get it.
        Python::try_attach(|py| py.detach(|| drop(feed.take())));
        std::mem::forget(feed);
    }
}
