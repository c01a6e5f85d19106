//! A feed while it runs: a window of batches on their way, oldest first.
//!
//! A batch leaves the window once its uploads are all in a queue, which is when it is known that
//! none has failed. The first failure ends the course, after the batches before it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::builder::Settings;
use super::cache::{Cache, Planned};
use super::course::{Course, Visits};
use super::input::Input;
use super::routing::Routing;
use super::shortage::Shortage;
use super::{Batch, Order, Position, sizing};
use crate::sync::catching;
use crate::transfer::{Job, Transfer};
use crate::{Array, DType, Device, Error, ErrorKind};
use crate::{Report, Result, Route, Source};

/// A batch on its way.
struct Flight {
    visits: Visits,
    arrays: Vec<Array>,
    planned: Option<Planned>,
    transfers: Vec<Arc<Transfer>>,
    /// Why not all of its transfers started.
    error: Option<Error>,
}

impl Flight {
    /// Whether its uploads are all in a queue. With none, nothing else holds back a caller who runs
    /// ahead of its kernels, so it waits for its arrays' earlier uses as an upload would.
    fn is_ready(&self) -> bool {
        if self.transfers.is_empty() && self.error.is_none() {
            return self.arrays.iter().all(|array| array.block().poll_idle().unwrap_or(true));
        }
        self.transfers.iter().all(|transfer| transfer.fence().is_settled())
    }
}

/// What has been delivered.
#[derive(Default)]
struct Totals {
    records: usize,
    hits: usize,
    /// The records of the courses before this one.
    earlier_records: usize,
}

pub(super) struct Running {
    window: VecDeque<Flight>,
    cache: Option<Cache>,
    /// Empty once the feed is closed.
    inputs: Vec<Input>,
    course: Course,
    routing: Routing,
    prefetch: Option<usize>,
    /// The most batches in the window.
    limit: usize,
    shortage: Shortage,
    /// The records of the largest batch so far. All get that much room, so they share blocks.
    rows: usize,
    /// Where a failure ended the course.
    failed_at: Option<Position>,
    totals: Totals,
    job: Arc<Job>,
    device: Device,
}

impl Running {
    pub(super) fn new(settings: Settings, sources: Vec<(Arc<dyn Source>, DType)>) -> Result<Self> {
        let Settings { device, order, batch_size, drop_last, prefetch, cache, route } = settings;
        device.driver().check()?;
        let course = Course::new(order, count_records(&sources)?, batch_size, drop_last)?;
        let (routing, job) = (Routing::new(route)?, Arc::new(Job::new()));
        let stage = route == Some(Route::Staged);
        let open = |(source, dtype)| Input::new(&device, &job, source, dtype, stage);
        let inputs = sources.into_iter().map(open).collect::<Result<Vec<_>>>()?;

        let records: Vec<_> = inputs.iter().map(|input| input.record.clone()).collect();
        let in_place = routing.is_in_place(&device);
        let cache = Cache::new(&device, &job, &records, &course, cache, in_place)?;
        let mut running = Self {
            window: VecDeque::new(),
            cache,
            inputs,
            course,
            routing,
            prefetch,
            limit: 0,
            shortage: Shortage::default(),
            rows: 0,
            failed_at: None,
            totals: Totals::default(),
            job,
            device,
        };
        running.begin()?;
        Ok(running)
    }

    fn begin(&mut self) -> Result<()> {
        let visits = if self.course.is_requested() { usize::MAX } else { self.course.epoch_len() };
        let flight = self.flight_bytes(self.course.batch_size().min(visits).max(self.rows));
        let depth = || sizing::depth(flight, self.cache.is_some(), self.device.pool().available());
        self.limit = self.prefetch.unwrap_or_else(depth).saturating_add(1);
        (self.shortage, self.failed_at) = (Shortage::default(), None);
        self.review_route();
        self.fill_window()
    }

    /// One record of each source, on the device.
    fn record_bytes(&self) -> usize {
        self.inputs.iter().map(|input| input.record.bytes()).fold(0, usize::saturating_add)
    }

    /// The device memory that a batch of `rows` takes while it is on its way.
    fn flight_bytes(&self, rows: usize) -> usize {
        let copies = 1 + usize::from(self.cache.is_some());
        self.record_bytes().saturating_mul(rows).saturating_mul(copies)
    }

    pub(super) fn restart(&mut self, order: Order) -> Result<()> {
        self.check_open()?;
        let course = self.course.with_order(order)?;
        self.stop();
        self.cache.iter_mut().try_for_each(|cache| cache.expect(&course))?;
        (self.course, self.totals.earlier_records) = (course, self.totals.records);
        self.begin()
    }

    pub(super) fn request(&mut self, indices: &[usize]) -> Result<()> {
        self.check_open()?;
        if self.failed_at.is_some() {
            let message = "the feed has stopped at an error: restart it to go on";
            return Err(Error::new(ErrorKind::Cancelled, message));
        }
        self.course.request(indices)?;
        // A lack of memory is met again, and reported, at the batch that it concerns.
        drop(self.fill_window());
        Ok(())
    }

    fn check_open(&self) -> Result<()> {
        if self.inputs.is_empty() {
            let message = "the feed borrowed its sources, and was used after its scope had ended";
            return Err(Error::new(ErrorKind::Cancelled, message));
        }
        self.device.driver().check()
    }

    /// Starts batches while there is room. Fails only if not even one is on its way.
    fn fill_window(&mut self) -> Result<()> {
        self.shortage.review(self.flight_bytes(self.rows), || self.device.pool().available());
        while self.failed_at.is_none()
            && self.window.len() < self.shortage.limit().unwrap_or(self.limit)
            && self.window.back().is_none_or(|last| last.error.is_none())
            && let Some(len) = self.course.next_len()
        {
            match self.launch(len) {
                Ok(flight) => self.window.push_back(flight),
                Err(error) if self.window.is_empty() => {
                    return Err(error.context(format!("no room for a batch of {len} records")));
                }
                Err(_) => self.shortage.begin(self.window.len(), self.device.pool().available()),
            }
        }
        Ok(())
    }

    /// After an error, which is one of allocation, nothing has changed.
    fn launch(&mut self, len: usize) -> Result<Flight> {
        let (rows, in_place) = (self.rows.max(len), self.routing.is_in_place(&self.device));
        let allocate = |input: &mut Input| input.allocate(&self.device, rows, in_place);
        let arrays = self.inputs.iter_mut().map(allocate).collect::<Result<_>>()?;
        let inbox = self.cache.as_mut().map(|cache| cache.inbox(rows)).transpose()?;
        self.rows = rows;

        let visits = self.course.advance(len);
        let plan = |(cache, inbox): (&mut Cache, _)| cache.plan(&self.course, &visits, inbox);
        let planned = self.cache.as_mut().zip(inbox).map(plan);
        let mut flight = Flight { visits, arrays, planned, transfers: Vec::new(), error: None };
        // The course and the cache have counted the batch, so it must not vanish in a panic.
        flight.error = catching("the source", || self.start_uploads(&mut flight)).err();
        Ok(flight)
    }

    fn start_uploads(&mut self, flight: &mut Flight) -> Result<()> {
        let (mut indices, mut targets) = (flight.visits.indices.clone(), &mut flight.arrays);
        if let Some((cache, planned)) = self.cache.as_mut().zip(flight.planned.as_mut()) {
            flight.transfers.extend(cache.send_table(planned)?);
            if planned.recipe.misses.len() < indices.len() {
                for (input, array) in self.inputs.iter().zip(targets) {
                    array.set_layout(input.record.stacked(indices.len())?)?;
                }
                (indices, targets) = (planned.recipe.misses[..].into(), &mut planned.inbox.arrays);
            }
        }
        for (input, array) in self.inputs.iter_mut().zip(targets).filter(|_| !indices.is_empty()) {
            flight.transfers.push(input.upload(indices.clone(), array)?);
        }
        Ok(())
    }

    /// Waits until `next` would not, or for the deadline, and tells which.
    pub(super) fn wait(&mut self, deadline: Option<Instant>) -> bool {
        // `next` meets the same error, and reports it.
        drop(self.fill_window());
        self.wait_for_oldest(deadline)
    }

    /// Like `wait`, but shares in the work, and so looks at the deadline only between pieces.
    pub(super) fn work(&mut self, deadline: Option<Instant>) -> bool {
        drop(self.fill_window());
        let late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
        self.device.engine().wait(self.job.id(), None, || self.oldest_is_ready() || late());
        self.oldest_is_ready()
    }

    fn wait_for_oldest(&self, deadline: Option<Instant>) -> bool {
        self.device.engine().wait(self.job.id(), deadline, || self.oldest_is_ready())
    }

    fn oldest_is_ready(&self) -> bool {
        self.window.front().is_none_or(Flight::is_ready)
    }

    pub(super) fn next(&mut self) -> Option<Result<Batch>> {
        if self.batches_left() == 0 {
            return None;
        }
        let batch = self.deliver();
        if batch.is_err() {
            self.stop();
        }
        batch.transpose()
    }

    fn deliver(&mut self) -> Result<Option<Batch>> {
        self.check_open()?;
        self.fill_window()?;
        self.wait_for_oldest(None);
        let Some(flight) = self.window.front_mut() else { return Ok(None) };
        flight.error.clone().map_or(Ok(()), Err)?;
        flight.transfers.iter().try_for_each(|transfer| transfer.result())?;
        if let Some((cache, planned)) = self.cache.as_mut().zip(flight.planned.as_ref()) {
            cache.deliver(planned, &mut flight.arrays)?;
        }

        let Some(Flight { visits, arrays, planned, .. }) = self.window.pop_front() else {
            return Ok(None);
        };
        self.totals.records += visits.indices.len();
        self.job.note_turn();
        self.shortage.count_batch();
        if let Some((cache, planned)) = self.cache.as_mut().zip(planned) {
            self.totals.hits += visits.indices.len() - planned.recipe.misses.len();
            cache.recycle(planned);
        }
        self.review_route();
        Ok(Some(Batch::new(arrays, visits)))
    }

    fn review_route(&mut self) {
        let Totals { records: delivered, hits, earlier_records, .. } = self.totals;
        // Where the future is unknown, it is taken to be as long as the past.
        let visits = match self.course.is_requested() {
            true => delivered,
            false => self.course.visits_left().max(earlier_records),
        };
        let records = self.course.records().max(1) as f64;
        let uncached = 1.0 - self.cache.as_ref().map_or(0, Cache::slots) as f64 / records;
        let arrived = (delivered - hits).saturating_mul(self.record_bytes());
        let state = (arrived, visits as f64 / records * uncached, self.course.run_len());
        self.routing.review((&self.device, &self.job), &mut self.inputs, state);
    }

    /// Ends the course, and cancels the batches on their way without waiting for them.
    pub(super) fn stop(&mut self) {
        self.failed_at = Some(self.position());
        self.inputs.iter_mut().for_each(Input::cancel);
        for planned in self.window.drain(..).filter_map(|flight| flight.planned) {
            self.cache.iter_mut().for_each(|cache| cache.abandon(&planned));
        }
    }

    /// Stops, and gives up the sources. Dropping them waits until they are no longer used.
    pub(super) fn close(&mut self) -> Vec<Input> {
        let unfinished = self.batches_left() > 0;
        let position = self.position();
        self.stop();
        self.cache = None;
        if unfinished {
            // A feed that outlives its scope must fail, not seem to have ended.
            self.failed_at = None;
            let visits = Visits { indices: Arc::new([]), start: position };
            let (arrays, transfers) = Default::default();
            let error = Some(Error::new(ErrorKind::Cancelled, "the feed was closed"));
            self.window.push_back(Flight { visits, arrays, planned: None, transfers, error });
        }
        std::mem::take(&mut self.inputs)
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    pub(super) fn job(&self) -> &Arc<Job> {
        &self.job
    }

    /// The records of the largest batch that is still to come.
    pub(super) fn largest_batch(&self) -> usize {
        self.course.batch_size().min(self.records_left())
    }

    pub(super) fn position(&self) -> Position {
        let next = self.window.front().map_or(self.course.cursor(), |flight| flight.visits.start);
        self.failed_at.unwrap_or(next)
    }

    pub(super) fn batches_left(&self) -> usize {
        let left = self.course.batches_left().saturating_add(self.window.len());
        if self.failed_at.is_some() { 0 } else { left }
    }

    pub(super) fn records_left(&self) -> usize {
        let in_flight = self.window.iter().map(|flight| flight.visits.indices.len());
        let left = in_flight.fold(self.course.visits_left(), usize::saturating_add);
        if self.failed_at.is_some() { 0 } else { left }
    }

    pub(super) fn report(&self) -> Report {
        let mut report = self.device.report(&self.job, self.totals.records);
        report.cache_hits = self.totals.hits;
        self.routing.explain(&mut report);
        report
    }
}

fn count_records(sources: &[(Arc<dyn Source>, DType)]) -> Result<usize> {
    let records = sources[0].0.layout().records();
    for (index, (source, _)) in sources.iter().enumerate() {
        let layout = source.layout();
        if layout.records() != records {
            return Err(Error::invalid(format!(
                "source {index} is {layout}, but source 0 has {records} records: the sources of a \
                 feed share one index"
            )));
        }
    }
    Ok(records)
}
