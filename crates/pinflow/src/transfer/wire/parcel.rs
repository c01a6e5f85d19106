//! Turns a parcel into the transfers that carry it out.

use std::ops::Range;
use std::sync::Arc;

use super::cutter::Cutter;
use super::finish::{Finish, Step};
use crate::backend::Place;
use crate::kernels::Span;
use crate::memory::{Block, Dependency, Mode};
use crate::report::{Direction, Tally};
use crate::transfer::engine::{Dependencies, Planned};
use crate::transfer::policy::wire::{Form, LARGEST_LANDING};
use crate::transfer::request::{Endpoints, Keep};
use crate::transfer::{Client, Engine, HostEnd, Request, Transfer};
use crate::{Hints, Layout, Result, Source, Wire};

/// What fills a landing buffer, or is taken from it.
pub(super) struct Crossing {
    /// Absent if it is the transfer's own host end.
    pub source: Option<Arc<dyn Source>>,
    /// The first of that one's elements, and what they are in the landing buffer.
    pub first: usize,
    pub layout: Layout,
}

/// A part of a transfer in a wire form.
pub(super) struct Parcel {
    pub wire: Wire,
    /// Its elements of the host end. Of a transposed one, only their number means anything.
    pub elements: Range<usize>,
    /// The bytes of the array that the kernels may touch.
    pub array: Span,
    pub crossing: Crossing,
    pub landing_bytes: usize,
    pub step: Step,
    /// What the kernels need of the host until they are complete.
    pub keep: Option<Keep>,
}

/// A planned transfer, with its landing buffer and the upload to that, if it has them.
pub(super) struct Chain {
    pub planned: Planned,
    landing: Option<Block>,
    upload: Option<Box<Chain>>,
}

impl Chain {
    pub(super) fn submit(self, engine: &Engine, block: &Block, mode: Mode) -> Arc<Transfer> {
        if let Some(landing) = self.landing {
            self.upload.map(|upload| upload.submit(engine, &landing, Mode::Overwrite));
            engine.guard(|| landing.record(Mode::Write, self.planned.transfer().fence().clone()));
            engine.wires.landings.give_back(landing);
        }
        engine.submit(self.planned, block, mode)
    }
}

impl Cutter<'_> {
    /// Starts the whole transfer as one parcel. With `None` it should go plain.
    pub(in crate::transfer) fn start(
        mut self,
        request: &Request<'_>,
        client: &Arc<Client>,
    ) -> Result<Option<Arc<Transfer>>> {
        // First, since a landing buffer that is dropped is freed, which waits for the device.
        let dependencies = self.engine.dependencies(request.block, request.mode())?;
        let Some((parcel, landing)) = self.whole(client)? else { return Ok(None) };
        let chain = self.plan(parcel, landing, request, client, dependencies)?;
        Ok(Some(chain.submit(self.engine, request.block, request.mode())))
    }

    pub(super) fn is_ready(&self, client: &Client) -> bool {
        self.engine.wires.kernels.are_ready(self.engine, self.form, client)
    }

    pub(super) fn landing(&self, parcel: &Parcel) -> Option<Block> {
        let fits = parcel.landing_bytes <= LARGEST_LANDING;
        fits.then(|| self.engine.wires.landings.take_landing(parcel.landing_bytes))?
    }

    fn whole(&mut self, client: &Client) -> Result<Option<(Parcel, Block)>> {
        let cut = self.is_ready(client).then(|| self.cut(LARGEST_LANDING)).transpose()?;
        let parcel = cut.and_then(|cut| cut.ok()).filter(|_| self.left().is_empty());
        Ok(parcel.and_then(|parcel| self.landing(&parcel).map(|landing| (parcel, landing))))
    }

    /// `dependencies` are those of the array. The first transfer of the chain waits for them.
    pub(super) fn plan(
        &self,
        parcel: Parcel,
        landing: Block,
        request: &Request<'_>,
        client: &Arc<Client>,
        dependencies: Dependencies,
    ) -> Result<Chain> {
        let Parcel { wire, elements, array, crossing, step, keep, .. } = parcel;
        let Self { engine, ends, .. } = self;
        let size = crossing.layout.dtype().size();
        let memory = landing.memory();
        let [before, after] =
            [self.done - elements.len(), self.left().len()].map(|len| len * self.crossing_size());
        let around = [ends.around[0] + before, after + ends.around[1]];
        let finish = Finish { upload: None, tally: Tally::default(), step, array, landing: memory };
        if ends.host.direction() == Direction::Down {
            let ends = Endpoints {
                host: ends.host,
                range: elements,
                place: Place { memory, offset: 0 },
                mapping: None,
                dtype: crossing.layout.dtype(),
                each: Tally { moved: size, wire, ..ends.each },
                around,
            };
            let planned = engine.plan(request.clone(), ends, client, dependencies, Some(finish))?;
            return Ok(Chain { planned, landing: Some(landing), upload: None });
        }

        let Crossing { source, first, layout } = crossing;
        let upload = Request {
            // SAFETY: the upload keeps `source`, and what keeps the source that this borrows.
            end: source.as_deref().map_or(ends.host, |source| unsafe { HostEnd::source(source) }),
            range: first..first + layout.len(),
            block: &landing,
            layout: &layout,
            first: 0,
            keep: Some(Arc::new((source.clone(), request.keep.clone()))),
            kept_bytes: request.kept_bytes,
        };
        // A gather's table is not worth reporting, and its kernel moves the bytes.
        let (by_link, by_kernel) =
            if wire == Wire::Gathered { (0, ends.each.moved) } else { (size, 0) };
        let each = Tally { moved: by_link, ..Tally::default() };
        let around = if by_link == 0 { [0; 2] } else { around };
        let upload_ends = Endpoints { each, around, ..upload.check()? };
        let upload = self.plan_upload(upload, upload_ends, client, dependencies)?;
        let landed = upload.planned.transfer().clone();
        let after = [Dependency::after(landed.fence().clone())].into_iter().collect();
        let tally = Tally { moved: by_kernel, wire, ..ends.each }.times(elements.len());
        let finish = Finish { upload: Some(landed), tally, ..finish };

        // With a client of its own, it does not count as one more that waits for the consumer.
        let mut own = Client::new(&client.job, client.pace, Hints::new());
        own.job_owner = client.job_owner;
        let ends = Endpoints {
            each: Tally { moved: ends.each.moved, ..Tally::default() },
            ..ends.part(elements)
        };
        let request =
            Request { keep: Some(Arc::new((keep, request.keep.clone()))), ..request.clone() };
        let planned = engine.plan(request, ends, &Arc::new(own), after, Some(finish))?;
        Ok(Chain { planned, landing: Some(landing), upload: Some(Box::new(upload)) })
    }

    /// Plans the upload to a landing buffer. Records that are widened can be gathered first.
    fn plan_upload(
        &self,
        request: Request<'_>,
        ends: Endpoints,
        client: &Arc<Client>,
        dependencies: Dependencies,
    ) -> Result<Chain> {
        if matches!(self.form, Form::Convert { .. })
            && let Some(mut gather) =
                Cutter::new(self.engine, &request, &ends, client, self.consumer_lags)
            && gather.form == Form::Gather
            && let Some((parcel, landing)) = gather.whole(client)?
        {
            return gather.plan(parcel, landing, &request, client, dependencies);
        }
        let planned = self.engine.plan(request, ends, client, dependencies, None)?;
        Ok(Chain { planned, landing: None, upload: None })
    }
}
