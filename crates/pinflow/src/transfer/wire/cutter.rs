//! Finds a transfer's wire form, and cuts it into parcels.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::finish::{Check, Decoding, Leftovers, Step};
use super::packing::Packing;
use super::parcel::{Crossing, Parcel};
use super::parts::{Origin, Parts};
use crate::backend::{Place, RawMemory};
use crate::copy::StoredAxis;
use crate::kernels::convert::{Conversion, MOST_AXES};
use crate::kernels::move_records::GATHER_WORD;
use crate::kernels::{Span, bitshuffle};
use crate::memory::{Lease, Mode};
use crate::report::Direction;
use crate::sync::{catching, lock};
use crate::transfer::policy::wire::{self, Form, LARGEST_LANDING, Offer};
use crate::transfer::request::Endpoints;
use crate::transfer::{Client, Engine, Request, SHORTEST_DIRECT_RUN};
use crate::{Codec, Coded, DType, Error, Layout, Part, Pinned, Result, Source, Stored, Wire};

/// A parcel decodes to at most this many times the bytes that it may have on the link.
const MOST_GROWTH: usize = 4;
/// The alignment of what kernels write in a landing buffer.
const ALIGNMENT: usize = 256;

/// It borrows the request's host end, as the transfers that it makes do.
pub(in crate::transfer) struct Cutter<'a> {
    pub(super) engine: &'a Engine,
    pub(super) ends: Endpoints,
    pub(super) form: Form,
    stored: Option<Stored<'static>>,
    /// Asked for once, since a user's source may answer differently each time.
    coded: Option<&'static dyn Coded>,
    record_len: usize,
    pub(super) consumer_lags: bool,
    /// How many elements it has cut.
    pub(super) done: usize,
}

/// The next elements of a transfer: a parcel, or those that gain nothing from being one.
pub(super) type Cut = std::result::Result<Parcel, Range<usize>>;

impl<'a> Cutter<'a> {
    /// `None` if the transfer goes plain. A stream that `ran_dry` has no other transfer under way.
    pub(in crate::transfer) fn new(
        engine: &'a Engine,
        request: &Request<'_>,
        ends: &Endpoints,
        client: &Client,
        ran_dry: bool,
    ) -> Option<Self> {
        // SAFETY: all that is made from it is kept only by the request's transfers.
        let source = unsafe { ends.host.as_source() };
        let coded = source.filter(|_| !client.serial).and_then(Source::coded);
        let bytes = ends.bytes(&ends.range);
        let looks =
            wire::is_worth_a_look(&engine.options, engine.driver().info(), bytes, coded.is_some());
        (looks && !request.block.is_mappable() && !client.internal).then_some(())?;

        let stored = source.and_then(|source| source.stored(ends.range.clone()));
        // A user's source may have wrapped the wrong one.
        let stored = stored.filter(|stored| {
            let len: usize = stored.axes.iter().map(|axis| axis.len).product();
            (len, stored.source.layout().dtype()) == (ends.range.len(), ends.host.dtype)
        });
        let run = ends.host.memory(ends.range.start);
        let record_len = request.layout.shape().iter().skip(1).product::<usize>();
        let is_busy = || {
            request
                .block
                .direct_dependencies(Mode::Write)
                .iter()
                .any(|earlier| !earlier.fence.poll().unwrap_or(true))
        };
        let run_bytes = run.map_or(0, |run| run.len());
        let offer = Offer {
            direction: ends.host.direction(),
            pace: client.pace,
            len: ends.range.len(),
            host: ends.host.dtype,
            device: ends.dtype,
            record_bytes: record_len * ends.host.dtype.size(),
            run_bytes,
            codec: coded.map(|coded| coded.codec()),
            axes: stored.as_ref().map_or(0, |stored| stored.axes.len()),
            transposed: stored.as_ref().is_some_and(|stored| stored.is_transposed()),
            swapped: stored.as_ref().is_some_and(|stored| stored.swapped),
            // It matters only to a gather, and asking costs driver calls.
            consumer_lags: ran_dry || (run_bytes < SHORTEST_DIRECT_RUN && is_busy()),
        };
        let first_byte = match &stored {
            Some(stored) => stored.source.memory(0).map(|run| run.as_ptr().addr()),
            None => run.map(|run| run.addr().get()),
        };
        let is_pinned =
            || !client.always_stage && first_byte.and_then(|at| engine.pinned_extent(at)).is_some();
        let form = wire::form(&offer, &engine.options, is_pinned)?;
        if !request.block.is_ours() {
            let size = ends.dtype.real().size();
            // SAFETY: the block's memory is live.
            let suits =
                engine.driver().call(|b| unsafe { b.suits_kernels(ends.place.memory, size) });
            suits.ok().filter(|&suits| suits)?;
        }
        let stored = stored.filter(|_| matches!(form, Form::Convert { stored: true, .. }));
        Some(Self {
            engine,
            ends: ends.clone(),
            form,
            stored,
            coded,
            record_len,
            consumer_lags: offer.consumer_lags,
            done: 0,
        })
    }

    /// Whether a parcel's elements are scattered among those of others.
    pub(super) fn scatters(&self) -> bool {
        self.stored.is_some()
    }

    /// A number of elements after whose multiples the rest still has this form.
    pub(super) fn unit(&self) -> usize {
        let steps = self.stored.iter().flat_map(|stored| &stored.axes).map(|axis| axis.step);
        let by_records = self.scatters() || self.form == Form::Gather;
        steps.fold(if by_records { self.record_len.max(1) } else { 1 }, usize::max)
    }

    /// About how many bytes of the link an element takes.
    pub(super) fn crossing_size(&self) -> usize {
        match self.form {
            Form::Convert { crossing, .. } => crossing.size(),
            _ => self.ends.host.dtype.size(),
        }
    }

    /// The elements that are still to be cut.
    pub(super) fn left(&self) -> Range<usize> {
        self.ends.range.start + self.done..self.ends.range.end
    }

    /// The memory of those, where it is one run.
    pub(super) fn values(&self) -> &'static [u8] {
        // SAFETY: as in `new`.
        let run = unsafe { self.ends.host.as_source() }
            .and_then(|source| source.memory(self.left().start));
        run.and_then(|run| run.get(..self.ends.bytes(&self.left()))).unwrap_or_default()
    }

    /// Cuts the next elements, which take about `most` bytes of the link.
    pub(super) fn cut(&mut self, most: usize) -> Result<Cut> {
        let cut = match self.form {
            Form::Convert { crossing, .. } => self.converted(crossing, most)?,
            Form::Decode(_) | Form::PackOnTheWay => self.coded(most)?,
            Form::Gather => self.gathered(most).ok_or(self.left()),
        };
        self.done += cut.as_ref().map_or_else(Range::len, |parcel| parcel.elements.len());
        Ok(cut)
    }

    /// The next elements: whole `unit`s, of at most `most` bytes if one is.
    fn next(&self, unit: usize, most: usize) -> Range<usize> {
        let Range { start, end } = self.left();
        start..start + (end - start).min((most / self.crossing_size() / unit).max(1) * unit)
    }

    fn span(&self, elements: &Range<usize>) -> Span {
        Span { place: self.ends.place(elements), bytes: self.ends.bytes(elements) }
    }

    fn converted(&self, crossing: DType, most: usize) -> Result<Cut> {
        let Endpoints { range, dtype, host, .. } = &self.ends;
        let whole = [StoredAxis { len: range.len(), step: 1 }];
        let mut axes =
            SmallVec::<[_; MOST_AXES]>::from(self.stored.as_ref().map_or(&whole[..], |s| &s.axes));
        let inner = range.len() / axes[0].len;
        // A file's chunks are read once, and a gather gets whole records.
        let unit = [inner, host.hints.granule(), self.record_len]
            .into_iter()
            .filter(|&unit| unit.is_multiple_of(inner) && unit <= most / crossing.size())
            .max();
        let elements = self.next(unit.unwrap_or(inner).max(1), most);
        let bytes = elements.len() * crossing.size();
        if bytes > LARGEST_LANDING {
            return Ok(Err(self.left()));
        }
        axes[0].len = elements.len() / inner;
        let first = range.start + self.done / inner * axes[0].step;
        let reach: usize = axes.iter().map(|axis| (axis.len - 1) * axis.step).sum();
        let swapped = self.stored.as_ref().is_some_and(|stored| stored.swapped);
        let conversion = match host.direction() {
            Direction::Up => Conversion::new(crossing, swapped, *dtype, &axes),
            Direction::Down => Conversion::in_order(*dtype, crossing, elements.len()),
        };
        let row =
            Some(self.record_len).filter(|&len| elements.len().is_multiple_of(len)).unwrap_or(1);
        Ok(Ok(Parcel {
            wire: Wire::AsStored,
            crossing: Crossing {
                source: self.stored.as_ref().map(|stored| stored.source.clone()),
                first: if self.scatters() { self.done } else { elements.start },
                layout: Layout::new(crossing, &[elements.len() / row, row])?,
            },
            elements,
            array: self.span(&(first..first + reach + 1)),
            landing_bytes: bytes,
            step: Step::Convert(conversion, 0..bytes),
            keep: None,
        }))
    }

    fn coded(&self, most: usize) -> Result<Cut> {
        let Range { start, end } = self.left();
        let dtype = self.ends.host.dtype;
        let leftovers = Leftovers::default();
        let origin = match (self.coded, self.form) {
            (Some(coded), Form::Decode(codec)) => Origin::Source(coded, codec),
            _ => Origin::Packing(Arc::new(Packing::new(start, self.values(), leftovers.clone()))),
        };
        let mut parts = Parts::new(origin.clone());
        let mut at = start;
        let mut coded_len = 0;
        while at < end && parts.len() < most && (at - start) * dtype.size() / MOST_GROWTH < most {
            // The host's own read then gives the values, or its error in its turn.
            let part = catching("the source", || origin.coded().part(at));
            let part = part.unwrap_or(Part::uncoded(at..end)).moved(at..end, at);
            let elements = part.elements.clone();
            if elements.start != at || elements.is_empty() {
                return Err(Error::invalid(format!(
                    "a source's coded part does not hold element {at}"
                )));
            }
            match parts.push(part, at - start) {
                Some(()) => coded_len += elements.len(),
                None => lock(&leftovers).push(elements.clone()),
            }
            at = elements.end;
        }
        let elements = start..at;
        // Small records would each bring a whole part.
        let pays = 2 * coded_len >= elements.len()
            && parts.len() <= coded_len * dtype.size() / 4 * 5 + ALIGNMENT;
        if !pays || elements.len() > LARGEST_LANDING * MOST_GROWTH {
            return Ok(Err(elements));
        }

        let mut landing_bytes = parts.len();
        let mut reserve = |bytes: usize| {
            let start = landing_bytes.next_multiple_of(ALIGNMENT);
            landing_bytes = start + bytes;
            start..landing_bytes
        };
        let then = (dtype != self.ends.dtype).then(|| {
            (
                Conversion::in_order(dtype, self.ends.dtype, elements.len()),
                reserve(elements.len() * dtype.size()),
            )
        });
        let (mut check, mut keep, mut wire) = (None, None, Wire::Packed);
        if self.form == Form::Decode(Codec::BitshuffleLz4) {
            let Ok(mut status) = Pinned::<u32>::new(&self.engine.pool, 1, false) else {
                return Ok(Err(elements));
            };
            let longest = parts.entries().iter().map(|entry| entry.len as usize).max().unwrap_or(0);
            check = Some(Check {
                longest,
                scratch: reserve(bitshuffle::scratch_bytes(parts.entries().len(), longest, dtype)),
                status: parts.status_bytes(),
                status_on_host: status.as_mut_ptr() as usize,
                elements: elements.clone(),
            });
            keep = Some(Arc::new(status) as _);
            wire = Wire::BitshuffleLz4;
        }
        let decoding = Decoding {
            dtype,
            parts: parts.coded_bytes(),
            table: parts.table_bytes(),
            check,
            then,
            leftovers,
        };
        Ok(Ok(Parcel {
            wire,
            array: self.span(&elements),
            elements,
            crossing: Crossing { layout: parts.layout(), first: 0, source: Some(Arc::new(parts)) },
            landing_bytes,
            step: Step::Decode(decoding),
            keep,
        }))
    }

    /// `None` unless the records are rows of one pinned array that kernels can read.
    fn gathered(&self, most: usize) -> Option<Parcel> {
        let elements = self.next(self.record_len, most);
        let row_bytes = self.record_len * self.ends.dtype.size();
        let address = |first| {
            let run = self.ends.host.memory(first).filter(|run| run.len() >= row_bytes)?;
            Some(run.addr().get())
        };
        let lease = Lease::take(address(elements.start)?)?;
        let extent = self.engine.pinned_extent(address(elements.start)?)?;
        let base = extent.start + (address(elements.start)? - extent.start) % row_bytes;
        let RawMemory(memory) =
            self.engine.driver().call(|backend| Ok(backend.pinned_for_kernels(base))).ok()??;
        let array = self.span(&elements);
        let is_aligned =
            (memory | array.place.memory.0 | array.place.offset).is_multiple_of(GATHER_WORD);
        (is_aligned && elements.len().is_multiple_of(self.record_len)).then_some(())?;

        let mut rows = 0;
        // From pinned memory it crosses without waking a worker.
        let mut table =
            Pinned::<u32>::new(&self.engine.pool, 2 * elements.len() / self.record_len, false)
                .ok()?;
        for (first, to) in elements.clone().step_by(self.record_len).zip(0u32..) {
            let offset = address(first)?
                .checked_sub(base)
                .filter(|offset| offset.is_multiple_of(row_bytes))?;
            rows = rows.max(offset / row_bytes + 1);
            table.as_chunks_mut().0[to as usize] = [to, u32::try_from(offset / row_bytes).ok()?];
        }
        let host =
            Span { place: Place { memory: RawMemory(memory), offset: 0 }, bytes: rows * row_bytes };
        let landing_bytes = size_of_val(&table[..]);
        (base + host.bytes <= extent.end).then(|| Parcel {
            wire: Wire::Gathered,
            elements,
            array,
            crossing: Crossing { layout: table.layout(), first: 0, source: Some(Arc::new(table)) },
            landing_bytes,
            step: Step::Gather { host, row_bytes, table: 0..landing_bytes },
            keep: Some(Arc::new(lease)),
        })
    }
}
