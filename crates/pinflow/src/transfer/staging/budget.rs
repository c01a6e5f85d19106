//! A device's two staging rings, and its share of the pinned budget for them.
//!
//! Each open device may pin an equal share, half for each direction. A ring that has come to be
//! over its share is retired, and freed once no transfer uses it. One that is under its share grows
//! when there is room. A budget that has room for every ring never causes either.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use super::{Ring, SMALLEST};
use crate::Result;
use crate::memory::{HostBlock, HostPool, pinned_usage};
use crate::platform::{PAGE, PerProcess};
use crate::report::Direction;
use crate::sync::lock;

#[derive(Default)]
struct Process {
    open: AtomicUsize,
    devices: Mutex<Vec<Weak<DeviceRings>>>,
}

static PROCESS: PerProcess<Process> = PerProcess::new(Process::default);

pub(crate) struct Staging {
    pool: Arc<HostPool>,
    shared: Arc<DeviceRings>,
}

/// What other devices reach. Once emptied it keeps no driver alive, so they cannot delay a close.
struct DeviceRings {
    /// The size of a ring where the budget is no limit.
    wanted: usize,
    rings: [Mutex<Rings>; 2],
}

/// One direction's.
#[derive(Default)]
struct Rings {
    /// With the bytes that the budget granted it, whether or not the driver then pinned them.
    current: Option<(Arc<Ring>, usize)>,
    /// Kept here so that no worker has to unpin them.
    retired: Vec<Arc<Ring>>,
}

impl Staging {
    /// For rings of up to `bytes` together.
    pub(crate) fn new(pool: &Arc<HostPool>, bytes: usize) -> Self {
        let shared =
            Arc::new(DeviceRings { wanted: whole_pages(bytes / 2), rings: Default::default() });
        let mut devices = lock(&PROCESS.get().devices);
        devices.retain(|device| device.strong_count() > 0);
        devices.push(Arc::downgrade(&shared));
        PROCESS.get().open.fetch_add(1, Relaxed);
        Self { pool: pool.clone(), shared }
    }

    /// The ring for a transfer that starts now.
    pub(crate) fn ring(&self, direction: Direction) -> Result<Arc<Ring>> {
        let share = self.shared.share();
        let rings = &self.shared.rings[direction as usize];
        if let Rings { current: Some((ring, granted)), retired } = &*lock(rings)
            && *granted == share
            && retired.is_empty()
        {
            return Ok(ring.clone());
        }
        let devices: Vec<_> =
            lock(&PROCESS.get().devices).iter().filter_map(Weak::upgrade).collect();
        devices.into_iter().for_each(|device| device.give_way());

        let mut rings = lock(rings);
        let usage = pinned_usage();
        let room = |ring: &Arc<Ring>, granted: usize| {
            let own = if is_idle(ring) { granted } else { 0 };
            usage.limit.saturating_add(own).saturating_sub(usage.used)
        };
        rings.retire_if(|ring, granted| granted < share && room(ring, granted) >= share);
        match &rings.current {
            Some((ring, _)) => Ok(ring.clone()),
            None => Ok(rings.current.insert(self.allocate(share, direction)?).0.clone()),
        }
    }

    /// Frees each ring that no transfer is using.
    pub(crate) fn trim(&self) {
        self.shared.rings.iter().for_each(|rings| lock(rings).retire_if(|ring, _| is_idle(ring)));
    }

    /// A ring of `bytes`, or as much as the pinned budget leaves, or else in pageable memory.
    fn allocate(&self, mut bytes: usize, direction: Direction) -> Result<(Arc<Ring>, usize)> {
        let ring = |block: HostBlock, bytes: usize| {
            assert!(bytes <= block.len());
            let start = block.ptr().as_ptr() as usize;
            let is_pinned = block.pinned_bytes() > 0;
            Ring::new(block, start..start + bytes, is_pinned, direction)
        };
        loop {
            match self.pool.take(bytes, false) {
                Ok(block) => return Ok((ring(block, bytes), bytes)),
                Err(_) if bytes > SMALLEST => bytes = whole_pages(bytes / 2),
                Err(refusal) => {
                    self.pool.driver().check()?;
                    self.pool.note_refusal(&refusal);
                    let wanted = self.shared.wanted;
                    let block = HostBlock::pageable(self.pool.driver(), wanted)?;
                    return Ok((ring(block, wanted), 0));
                }
            }
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if !self.pool.driver().is_forked() {
            self.shared.rings.iter().for_each(|rings| *lock(rings) = Rings::default());
            PROCESS.get().open.fetch_sub(1, Relaxed);
        }
    }
}

impl DeviceRings {
    fn share(&self) -> usize {
        let rings = 2 * PROCESS.get().open.load(Relaxed).max(1);
        whole_pages(pinned_usage().limit / rings).min(self.wanted)
    }

    fn give_way(&self) {
        let share = self.share();
        self.rings.iter().for_each(|rings| lock(rings).retire_if(|_, granted| granted > share));
    }
}

impl Rings {
    /// Retires the current ring if it is `unfit`, and frees the retired ones that are idle.
    fn retire_if(&mut self, unfit: impl FnOnce(&Arc<Ring>, usize) -> bool) {
        let unfit = self.current.take_if(|(ring, granted)| unfit(ring, *granted));
        self.retired.extend(unfit.map(|(ring, _)| ring));
        self.retired.retain(|ring| !is_idle(ring));
    }
}

fn is_idle(ring: &Arc<Ring>) -> bool {
    Arc::strong_count(ring) == 1
}

fn whole_pages(bytes: usize) -> usize {
    bytes.max(SMALLEST) / PAGE * PAGE
}
