//! Records kept on the device.
//!
//! The policy runs ahead of the contents: it learns of a batch when that is planned, and the
//! contents follow when it is delivered. Batches are delivered in the order they were planned, on
//! one queue, so each finds what its recipe expects. A batch that is never delivered is abandoned,
//! which vacates the slots that it would have filled.
//!
//! Uploads never touch the cache. They land in an inbox, which no kernel of the user's ever sees.

use std::collections::VecDeque;
use std::sync::Arc;

use super::course::{Course, Visits};
use super::foresight::Foresight;
use super::moves::{self, Mover};
use super::policy::{MOST_SLOTS, Policy};
use super::recipe::{Leg, Recipe};
use super::{Position, sizing};
use crate::transfer::{Channel, HostEnd, Job, Port, Request, Transfer};
use crate::{Array, Bytes, DType, Device, Error, Hints, Kernel, Layout, Queue, Result};

pub(super) struct Cache {
    policy: Policy,
    foresight: Option<Foresight>,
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
    pub recipe: Recipe,
    pub inbox: Inbox,
}

impl Cache {
    /// A cache of at most `budget` bytes, if that holds a record.
    pub(super) fn new(
        device: &Device,
        job: &Arc<Job>,
        records: &[Layout],
        course: &Course,
        budget: usize,
        in_place: bool,
    ) -> Result<Option<Self>> {
        let sizes: Vec<_> = records.iter().map(Layout::bytes).collect();
        let wanted = course.records().min(MOST_SLOTS);
        let (slots, part_len) = sizing::cache(&sizes, wanted, budget, device.info().max_allocation);
        if slots == 0 {
            let record = sizes.iter().copied().fold(0, usize::saturating_add);
            if budget > 0 && wanted > 0 && record > 0 {
                device.driver().notice("cache", || {
                    let (budget, record) = (Bytes(budget), Bytes(record));
                    format!(
                        "a cache of {budget} cannot hold a record of {record}, so it is not used"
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
        let by_kernel = sizes.iter().any(|&bytes| moves::needs_kernel(bytes, course.batch_size()));
        let kernel = by_kernel.then(|| {
            let mut port = Port::streaming(job.clone(), Hints::new());
            port.internal = true;
            Ok::<_, Error>((
                device.kernel(&moves::kernel_source())?,
                Channel::open(device.engine(), port)?,
            ))
        });
        let mut cache = Self {
            policy: Policy::new(course.records(), slots)?,
            foresight: None,
            slots,
            part_len,
            stores,
            inboxes: VecDeque::new(),
            kernel: kernel.transpose()?,
            queue: device.untimed_queue()?,
            in_place,
        };
        cache.expect(course)?;
        Ok(Some(cache))
    }

    pub(super) fn slots(&self) -> usize {
        self.slots
    }

    /// Prepares for a course that has not begun.
    pub(super) fn expect(&mut self, course: &Course) -> Result<()> {
        let foresight = Foresight::new(course)?;
        match &foresight {
            Some(Foresight::Scans) => self.policy.expect_scans(),
            Some(foresight) => self.policy.expect(|record| foresight.first_use(course, record)),
            None => self.policy.expect_anything()?,
        }
        self.foresight = foresight;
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

    pub(super) fn plan(&mut self, course: &Course, visits: &Visits, inbox: Inbox) -> Planned {
        let next_use = |row, record| {
            let at = Position { offset: visits.start.offset + row, ..visits.start };
            self.foresight.as_mut().map(|known| known.next_use(course, record, at))
        };
        let (may_repeat, part_len) = (course.may_repeat(), self.part_len as u32);
        let recipe = Recipe::new(&mut self.policy, &visits.indices, next_use, may_repeat, part_len);
        Planned { recipe, inbox }
    }

    /// Starts uploading the batch's moves, if the kernel is to make any.
    pub(super) fn send_table(&mut self, planned: &mut Planned) -> Result<Option<Arc<Transfer>>> {
        let (moves, table) = (&planned.recipe.moves, &mut planned.inbox.table);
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
        let Planned { recipe, inbox } = planned;
        if recipe.legs.is_empty() {
            return Ok(());
        }
        for (((_, parts), uploaded), batch) in self.stores.iter_mut().zip(&inbox.arrays).zip(batch)
        {
            // The policy knows which slots are valid, so a failure must not poison the others.
            let parts: Vec<_> = parts.iter_mut().map(Array::overwrite).collect();
            let whole = recipe.misses.len() == batch.layout().records();
            let batch = if whole { batch.read() } else { batch.overwrite() };
            let uploaded =
                Vec::from_iter((!whole && !recipe.misses.is_empty()).then(|| uploaded.read()));
            let access = (batch, uploaded, parts, inbox.table.read());
            self.queue.submit(access, |stream, (batch, uploaded, parts, table)| {
                let uploaded = uploaded.first().copied().unwrap_or(batch);
                let kernel = self.kernel.as_ref().map(|(kernel, _)| (kernel, table));
                let mover = Mover { stream, moves: &recipe.moves, kernel };
                recipe.legs.iter().try_for_each(|(leg, range)| {
                    let (from, to) = match *leg {
                        Leg::UploadToBatch => (uploaded, batch),
                        Leg::CacheToBatch(part) => (parts[part], batch),
                        Leg::UploadToCache(part) => (uploaded, parts[part]),
                    };
                    // SAFETY: a recipe's rows are those of its batch, its misses and the parts.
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
        planned.recipe.filled.iter().for_each(|&slot| self.policy.vacate(slot));
        self.kernel.iter_mut().for_each(|(_, channel)| channel.cancel());
    }
}
