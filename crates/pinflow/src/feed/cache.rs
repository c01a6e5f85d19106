//! Records kept on the device.
//!
//! The policy runs ahead of the contents: it learns of a batch when that is planned, and the
//! contents follow when it is delivered. Batches are delivered in the order they were planned, on
//! one queue, so each finds what its plan expects. A batch that is never delivered is abandoned,
//! which vacates the slots that it would have filled.
//!
//! Uploads never touch the cache. They land in an inbox, which no kernel of the user's ever sees.

use std::collections::VecDeque;
use std::sync::Arc;

use super::batch_plan::{BatchPlan, Leg};
use super::cursor::{BatchCursor, Visits};
use super::moves::{self, Mover};
use super::next_use::NextUse;
use super::policy::{MOST_SLOTS, Policy};
use super::{Position, sizing};
use crate::report::Job;
use crate::transfer::{Channel, Client, HostEnd, Request, Transfer};
use crate::{Array, Bytes, DType, Device, Error, Hints, Kernel, Layout, Queue, Result};

pub(super) struct Cache {
    policy: Policy,
    next_uses: Option<NextUse>,
    slots: usize,
    part_len: usize,
    /// One record of each source, and the parts of its cache.
    stores: Vec<(Layout, Vec<Array>)>,
    /// Oldest first.
    inboxes: VecDeque<Inbox>,
    /// The kernel, and the channel for its tables.
    kernel: Option<(Kernel, Channel)>,
    queue: Queue,
    in_place: bool,
}

/// Where a batch's misses and its table of moves arrive.
pub(super) struct Inbox {
    rows: usize,
    pub arrays: Vec<Array>,
    table: Array,
}

/// A batch that the policy has seen.
pub(super) struct Planned {
    pub plan: BatchPlan,
    pub inbox: Inbox,
}

impl Cache {
    /// A cache of at most `budget` bytes, if that holds a record.
    pub(super) fn new(
        device: &Device,
        job: &Arc<Job>,
        records: &[Layout],
        cursor: &BatchCursor,
        budget: usize,
        in_place: bool,
    ) -> Result<Option<Self>> {
        let sizes: Vec<_> = records.iter().map(Layout::bytes).collect();
        let wanted = cursor.records().min(MOST_SLOTS);
        let (slots, part_len) = sizing::cache(&sizes, wanted, budget, device.info().max_allocation);
        if slots == 0 {
            let record = sizes.iter().copied().fold(0, usize::saturating_add);
            if budget > 0 && wanted > 0 && record > 0 {
                device.driver().notice("cache", || {
                    let budget = Bytes(budget);
                    let record = Bytes(record);
                    let taken = Bytes(sizing::footprint(&sizes, 1));
                    format!(
                        "a cache of {budget} cannot hold a record of {record}, which takes {taken} \
                         on the device, so it is not used"
                    )
                });
            }
            return Ok(None);
        }
        let store = |record: &Layout| {
            let part = |first: usize| device.array(record.stacked(part_len.min(slots - first))?);
            Ok((record.clone(), (0..slots).step_by(part_len).map(part).collect::<Result<_>>()?))
        };
        let stores = records.iter().map(store).collect::<Result<_>>();
        let stores = stores.map_err(|error| error.context("the feed's cache does not fit"))?;
        let by_kernel = sizes.iter().any(|&bytes| moves::needs_kernel(bytes, cursor.batch_size()));
        let kernel = by_kernel.then(|| {
            let mut client = Client::streaming(job, Hints::new());
            client.internal = true;
            Ok::<_, Error>((
                device.kernel(&moves::kernel_source())?,
                Channel::open(device.engine(), client)?,
            ))
        });
        let mut cache = Self {
            policy: Policy::new(cursor.records(), slots)?,
            next_uses: None,
            slots,
            part_len,
            stores,
            inboxes: VecDeque::new(),
            kernel: kernel.transpose()?,
            queue: device.untimed_queue()?,
            in_place,
        };
        cache.expect(cursor)?;
        Ok(Some(cache))
    }

    pub(super) fn slots(&self) -> usize {
        self.slots
    }

    /// Prepares for an order that has not begun.
    pub(super) fn expect(&mut self, cursor: &BatchCursor) -> Result<()> {
        let next_uses = NextUse::new(cursor)?;
        match &next_uses {
            Some(NextUse::Scans) => self.policy.expect_scans(),
            Some(next_uses) => self.policy.expect(|record| next_uses.first_use(cursor, record)),
            None => self.policy.expect_anything()?,
        }
        self.next_uses = next_uses;
        Ok(())
    }

    /// Room for the misses of a batch of up to `rows`.
    pub(super) fn inbox(&mut self, rows: usize) -> Result<Inbox> {
        if let Some(inbox) = self.inboxes.pop_front().filter(|inbox| inbox.rows >= rows) {
            return Ok(inbox);
        }
        if rows > MOST_SLOTS {
            return Err(Error::invalid(format!(
                "a cached batch holds at most {MOST_SLOTS} records"
            )));
        }
        let allocate = |layout| Array::allocate(self.queue.device(), layout, self.in_place);
        let arrays = self.stores.iter().map(|(record, _)| allocate(record.stacked(rows)?));
        let moves = if self.kernel.is_some() { 2 * rows } else { 0 };
        Ok(Inbox {
            rows,
            arrays: arrays.collect::<Result<_>>()?,
            table: allocate(Layout::new(DType::U32, &[moves, 2])?)?,
        })
    }

    pub(super) fn plan(&mut self, cursor: &BatchCursor, visits: &Visits, inbox: Inbox) -> Planned {
        let next_use = |row, record| {
            let at = Position { offset: visits.start.offset + row, ..visits.start };
            self.next_uses.as_mut().map(|known| known.next_use(cursor, record, at))
        };
        let may_repeat = cursor.may_repeat();
        let part_len = self.part_len as u32;
        let plan =
            BatchPlan::new(&mut self.policy, &visits.indices, next_use, may_repeat, part_len);
        Planned { plan, inbox }
    }

    /// Starts uploading the batch's moves, if the kernel is to make any.
    pub(super) fn send_table(&mut self, planned: &mut Planned) -> Result<Option<Arc<Transfer>>> {
        let moves = &planned.plan.moves;
        let table = &mut planned.inbox.table;
        let Some((_, channel)) = self.kernel.as_mut().filter(|_| !moves.is_empty()) else {
            return Ok(None);
        };
        let words = Arc::new(moves.as_flattened().to_vec());
        table.set_layout(Layout::of(&words))?;
        // SAFETY: the transfer keeps `words`.
        let end = unsafe { HostEnd::source(&*words) };
        channel.start(Request { keep: Some(words), ..table.request(end, 0) }).map(Some)
    }

    /// Completes `batch` and updates the contents. The batch's uploads have settled without error.
    pub(super) fn deliver(&mut self, planned: &Planned, batch: &mut [Array]) -> Result<()> {
        let Planned { plan, inbox } = planned;
        if plan.legs.is_empty() {
            return Ok(());
        }
        for (((_, parts), uploaded), batch) in self.stores.iter_mut().zip(&inbox.arrays).zip(batch)
        {
            // The policy knows which slots are valid, so a failure must not poison the others.
            let parts: Vec<_> = parts.iter_mut().map(Array::overwrite).collect();
            let whole = plan.misses.len() == batch.layout().records();
            let batch = if whole { batch.read() } else { batch.overwrite() };
            let uploaded =
                Vec::from_iter((!whole && !plan.misses.is_empty()).then(|| uploaded.read()));
            let access = (batch, uploaded, parts, inbox.table.read());
            self.queue.submit(access, |stream, (batch, uploaded, parts, table)| {
                let uploaded = uploaded.first().copied().unwrap_or(batch);
                let kernel = self.kernel.as_ref().map(|(kernel, _)| (kernel, table));
                let mover = Mover { stream, moves: &plan.moves, kernel };
                plan.legs.iter().try_for_each(|(leg, range)| {
                    let (from, to) = match *leg {
                        Leg::UploadToBatch => (uploaded, batch),
                        Leg::CacheToBatch(part) => (parts[part], batch),
                        Leg::UploadToCache(part) => (uploaded, parts[part]),
                    };
                    // SAFETY: a plan's rows are those of its batch, its misses and the parts.
                    unsafe { mover.run(range.clone(), from, to) }
                })
            })?;
        }
        Ok(())
    }

    /// Takes back the inbox of a batch that was delivered.
    pub(super) fn recycle(&mut self, planned: Planned) {
        self.inboxes.push_back(planned.inbox);
    }

    /// Forgets a batch that was not delivered, or only in part. All later ones must follow.
    pub(super) fn abandon(&mut self, planned: &Planned) {
        planned.plan.filled.iter().for_each(|&slot| self.policy.vacate(slot));
        self.kernel.iter_mut().for_each(|(_, channel)| channel.cancel());
    }
}
