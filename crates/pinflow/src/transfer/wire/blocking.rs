//! A blocking transfer in a wire form. A long one is a stream of parcels, which its caller drives.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::cutter::Cutter;
use super::packing::Packing;
use crate::backend::Event;
use crate::memory::{Block, Fence, Mode};
use crate::sync::{catching, lock};
use crate::transfer::policy::Pace;
use crate::transfer::policy::wire::{Form, parcel_bytes};
use crate::transfer::request::Endpoints;
use crate::transfer::{Client, Engine, Request, Transfer};
use crate::{Api, Result, WireChoice};

/// One parcel is being filled, one crosses, and one is spare.
const PARCELS_AHEAD: usize = 3;

impl Cutter<'_> {
    /// Moves what `request` asks, and returns once its host end is no longer needed.
    pub(in crate::transfer) fn run(
        self,
        request: &Request<'_>,
        client: &Arc<Client>,
    ) -> Result<()> {
        if self.form == Form::PackOnTheWay && self.engine.options.wire == WireChoice::Auto {
            return self.run_on_trial(request, client);
        }
        self.run_in_form(request, client)
    }

    /// Packs on the way or sends plain, whichever has been faster, and times that.
    fn run_on_trial(self, request: &Request<'_>, client: &Arc<Client>) -> Result<()> {
        let engine = self.engine;
        if !Packing::suits(self.values()) {
            return engine.run_plain(request.clone(), self.ends, client);
        }
        let wants_to_pack = lock(&engine.wires.trial).next_packs();
        // Packing gains too little to make up for kernels that wait.
        let packs = wants_to_pack && self.is_ready(client);
        let bytes = self.ends.bytes(&self.ends.range);
        let began = Instant::now();
        match packs {
            true => self.run_in_form(request, client)?,
            false => engine.run_plain(request.clone(), self.ends, client)?,
        }
        lock(&engine.wires.trial).note(packs, bytes as f64 / began.elapsed().as_secs_f64());
        Ok(())
    }

    fn run_in_form(self, request: &Request<'_>, client: &Arc<Client>) -> Result<()> {
        let engine = self.engine;
        let bytes = self.ends.range.len() * self.crossing_size();
        if client.pace == Pace::Blocking && bytes > parcel_bytes(&engine.options, 0, bytes) {
            return ParcelStream::new(engine, request, client).run(self);
        }
        let ends = self.ends.clone();
        match self.start(request, client)? {
            Some(parcel) => engine.wait_for_copies(&parcel),
            None => engine.run_plain(request.clone(), ends, client),
        }
    }
}

/// The caller has the array to itself, or shares it only with readers. So the parcels
/// overlap, and one fence is left on the array for them all.
struct ParcelStream<'a> {
    engine: &'a Engine,
    request: &'a Request<'a>,
    client: &'a Arc<Client>,
    under_way: VecDeque<Arc<Transfer>>,
    /// Behind the last copy and the last kernel of the transfers that are released.
    last: [Option<Arc<Event>>; 2],
    /// Present if writes to the array must follow one another, to remember them. OpenCL does not
    /// define what two queues write to one buffer at once, even to different bytes.
    writes: Option<Rc<Block>>,
}

impl<'a> ParcelStream<'a> {
    fn new(engine: &'a Engine, request: &'a Request<'a>, client: &'a Arc<Client>) -> Self {
        let under_way = VecDeque::new();
        let mut stream =
            Self { engine, request, client, under_way, last: [None, None], writes: None };
        // The simulator follows OpenCL, so that its race detector covers this.
        let one_writer = matches!(engine.driver().info().api, Api::OpenCl | Api::Sim);
        stream.writes = (one_writer && request.mode() != Mode::Read).then(|| stream.alias());
        stream
    }

    fn run(mut self, mut cutter: Cutter<'_>) -> Result<()> {
        let mode = self.request.mode();
        self.engine.wait_for_earlier_uses(self.request.block, mode)?;
        cutter.consumer_lags = false;
        let result =
            catching("the source", || self.send_all(cutter).and_then(|()| self.wait_until_only(0)));
        self.engine.cancel(&self.under_way);
        while self.wait_until_only(0).is_err() {}
        // A fence has one event. Copies wait for nothing, so they are the ones to wait for here.
        let [mut copy, kernel] = self.last;
        let waited =
            self.engine.wait_done(&Fence::settled(copy.take_if(|_| kernel.is_some()), None), None);
        let result = result.and(waited.map(drop));
        // A download changes nothing, so its failure matters to the array only if work may be left.
        let error = result
            .clone()
            .err()
            .filter(|_| mode != Mode::Read || self.engine.driver().lost().is_some());
        self.request.block.record(mode, Fence::settled(kernel.or(copy), error));
        result
    }

    fn send_all(&mut self, first: Cutter<'_>) -> Result<()> {
        let Self { engine, request, .. } = *self;
        let options = &engine.options;
        // Until the device has room, the start goes plain.
        let mut left = first.left();
        let unit = request.end.hints.granule().min(left.len()).next_multiple_of(first.unit());
        let step = (2 * parcel_bytes(options, 0, usize::MAX) / first.ends.dtype.size())
            .next_multiple_of(unit);
        while !left.is_empty() && !first.is_ready(self.client) {
            let end = left.end.min(left.start + step);
            self.send_plain(std::mem::replace(&mut left.start, end)..end)?;
            self.wait_until_only(PARCELS_AHEAD - 1)?;
        }
        let rest = self.part(request.block, left.clone());
        let cutter = match left.len() {
            0 => None,
            len if len == first.left().len() => Some(first),
            _ => {
                let ends =
                    Endpoints { around: self.around(&left), ..first.ends.part(left.clone()) };
                let second = Cutter::new(engine, &rest, &ends, self.client, false);
                second.filter(|second| second.form == first.form)
            }
        };
        let Some(mut cutter) = cutter else { return self.send_plain(left) };

        while !cutter.left().is_empty() {
            let [done, to_do] =
                [cutter.done, cutter.left().len()].map(|n| n * cutter.crossing_size());
            let cut = cutter.cut(parcel_bytes(options, done, to_do))?;
            self.wait_until_only(PARCELS_AHEAD - 1)?;
            let array = self.alias();
            // First, since a landing buffer that is dropped is freed, which waits for the device.
            let earlier_writes = engine.dependencies(&array, rest.mode())?;
            let mut landing = cut.as_ref().ok().and_then(|parcel| cutter.landing(parcel));
            if landing.is_none() && cutter.scatters() {
                self.wait_until_only(0)?;
                engine.wait_done(&Fence::settled(self.last[1].clone(), None), None)?;
                landing = cut.as_ref().ok().and_then(|parcel| cutter.landing(parcel));
            }
            match (cut, landing) {
                (Ok(parcel), Some(landing)) => {
                    let rest = Request { block: &array, ..rest.clone() };
                    let mut chain =
                        cutter.plan(parcel, landing, &rest, self.client, Default::default())?;
                    chain.planned.follow(earlier_writes);
                    self.under_way.push_back(chain.submit(engine, &array, rest.mode()));
                }
                _ if cutter.scatters() => return self.send_plain(left),
                (Ok(parcel), None) => self.send_plain(parcel.elements)?,
                (Err(elements), _) => self.send_plain(elements)?,
            }
        }
        Ok(())
    }

    /// The array's memory, without the uses that a part need not follow.
    fn alias(&self) -> Rc<Block> {
        let array = self.request.block;
        let fresh = || Block::borrowed(self.engine.driver(), array.memory(), array.capacity());
        self.writes.clone().unwrap_or_else(|| fresh().into())
    }

    fn part<'b>(&self, block: &'b Block, range: Range<usize>) -> Request<'b>
    where
        'a: 'b,
    {
        let first = self.request.first + (range.start - self.request.range.start);
        Request { block, range, first, ..self.request.clone() }
    }

    /// The bytes of the array before `part` and after it.
    fn around(&self, part: &Range<usize>) -> [usize; 2] {
        let Request { range, layout, .. } = self.request;
        [part.start - range.start, range.end - part.end].map(|len| len * layout.dtype().size())
    }

    fn send_plain(&mut self, elements: Range<usize>) -> Result<()> {
        if !elements.is_empty() {
            let array = self.alias();
            let request = self.part(&array, elements);
            let ends = Endpoints { around: self.around(&request.range), ..request.check()? };
            self.under_way.push_back(self.engine.start_plain(request, ends, self.client)?);
        }
        Ok(())
    }

    /// Works on the oldest transfers until only `count` are under way, or one has failed.
    fn wait_until_only(&mut self, count: usize) -> Result<()> {
        while self.under_way.len() > count
            && let Some(oldest) = self.under_way.pop_front()
        {
            self.engine.wait_for_parcel(&oldest, !self.under_way.is_empty());
            if let Some(event) = oldest.fence().event().filter(|event| !event.is_done()) {
                let is_copy = self.engine.queues.lanes().iter().any(|lane| lane.follows(event));
                let last = &mut self.last[usize::from(!is_copy)];
                if last.as_ref().is_none_or(|last| !last.covers(event)) {
                    *last = Some(event.clone());
                }
            }
            oldest.result()?;
        }
        Ok(())
    }
}
