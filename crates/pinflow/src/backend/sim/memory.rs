//! Simulated device and pinned memory, under CUDA's rules.
//!
//! Fresh memory is poisoned. Memory that is freed while work may still use it is a violation, and
//! stays allocated for as long as the simulation lives.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::mapping::Window;
use super::op::{Access, Action, Op};
use super::world::World;
use super::{POISON, Profile};
use crate::backend::RawMemory;
use crate::backend::host::{Block, Extents};
use crate::platform::Pages;
use crate::{Bytes, Error, ErrorKind, Result};

/// Small freed blocks keep their addresses for a while, so that a stale handle names nothing.
const QUARANTINE_BLOCKS: usize = 32;
const QUARANTINE_BLOCK_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Memory {
    pub device: Extents<Allocation>,
    pub pinned: Extents<Pin>,
    /// The mappings whose unmap has not been submitted.
    pub windows: Vec<Arc<Window>>,
    quarantine: VecDeque<Block>,
    abandoned: Vec<Box<dyn Send>>,
}

pub(super) struct Allocation {
    id: usize,
    pub mappable: bool,
    /// Absent if the memory is the host's.
    block: Option<Block>,
}

pub(super) enum Pin {
    Allocated(#[expect(dead_code, reason = "owns the memory")] Pages),
    Registered {
        read_only: bool,
    },
    /// Another library's.
    Foreign,
}

impl Memory {
    pub fn live_handles(&self) -> impl Iterator<Item = String> {
        let device = self.device.iter().map(|(range, allocation)| {
            format!("device block {} ({})", allocation.id, Bytes(range.len()))
        });
        device.chain(self.pinned.iter().filter_map(|(range, pin)| match pin {
            Pin::Allocated(_) => Some(format!("pinned block ({})", Bytes(range.len()))),
            Pin::Registered { .. } => Some(format!("registration ({})", Bytes(range.len()))),
            Pin::Foreign => None,
        }))
    }

    /// Where `access` lies, in words.
    pub fn describe(&self, access: &Access) -> String {
        let Range { start, end } = access.extent();
        match self.device.holding(start) {
            Some((block, Allocation { id, .. })) => {
                format!("bytes {}..{} of device block {id}", start - block.start, end - block.start)
            }
            None if access.on_host => {
                format!("{} of host memory at {start:#x}", Bytes(end - start))
            }
            None => format!("{} at {start:#x}", Bytes(end - start)),
        }
    }

    pub fn holds(&self, range: &Range<usize>) -> bool {
        self.device.holding(range.start).is_some_and(|(block, _)| range.end <= block.end)
    }
}

pub(super) fn poisoned_block(bytes: usize) -> Result<Block> {
    let block = Block::new(bytes)?;
    // SAFETY: the block is new, and holds `bytes`.
    unsafe { (block.range().start as *mut u8).write_bytes(POISON, bytes) };
    Ok(block)
}

impl World {
    pub fn alloc(&mut self, bytes: usize, mappable: bool) -> Result<RawMemory> {
        self.check_room(bytes)?;
        let block = poisoned_block(bytes)?;
        Ok(self.add(block.range(), mappable, Some(block)))
    }

    /// Lets the device work in host memory, until that is freed as if it were the device's.
    pub fn add_host_memory(&mut self, range: Range<usize>) -> Result<RawMemory> {
        self.check_room(range.len())?;
        Ok(self.add(range, false, None))
    }

    fn check_room(&self, bytes: usize) -> Result<()> {
        let room = self.config.memory - self.stats.device_bytes;
        if bytes > room {
            let bytes = Bytes(bytes);
            let room = Bytes(room);
            let message = format!("cannot allocate {bytes}: the simulated GPU has {room} free");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        Ok(())
    }

    fn add(&mut self, range: Range<usize>, mappable: bool, block: Option<Block>) -> RawMemory {
        let bytes = range.len();
        let id = self.new_id();
        self.memory.device.insert(range.clone(), Allocation { id, mappable, block });
        self.stats.allocations += 1;
        self.stats.device_bytes += bytes;
        self.stats.peak_device_bytes = self.stats.peak_device_bytes.max(self.stats.device_bytes);
        RawMemory(range.start)
    }

    pub fn free(&mut self, memory: RawMemory) -> Result<()> {
        let found = self.memory.device.holding(memory.0).filter(|(at, _)| at.start == memory.0);
        let Some((range, _)) = found else {
            return Err(self.violation(format!("device memory at {:#x} is freed twice", memory.0)));
        };
        let idle = self.check_idle(&range, "device memory is freed");
        self.memory.windows.retain(|window| !range.contains(&window.access.start));
        self.stats.device_bytes -= range.len();
        let block = self.memory.device.remove(range.start).and_then(|allocation| allocation.block);
        if idle.is_err() {
            // A kernel may be running in it on another thread.
            self.memory.abandoned.push(Box::new(block));
        } else if range.len() <= QUARANTINE_BLOCK_BYTES {
            self.memory.quarantine.truncate(QUARANTINE_BLOCKS);
            block.into_iter().for_each(|block| self.memory.quarantine.push_front(block));
        }
        idle
    }

    pub fn alloc_pinned(&mut self, bytes: usize) -> Result<NonNull<u8>> {
        if !self.config.profile.caches_pinned() {
            let message = "the simulated CPU does not cache pinned memory";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.check_pin_limit(bytes)?;
        let pages = Pages::new(bytes)?;
        let ptr = pages.ptr();
        // SAFETY: the pages are new, and hold `bytes`.
        unsafe { ptr.write_bytes(POISON, bytes) };
        self.pin(ptr.addr().get()..ptr.addr().get() + bytes, Pin::Allocated(pages));
        Ok(ptr)
    }

    pub fn register(&mut self, range: Range<usize>, read_only: bool) -> Result<()> {
        if !self.config.profile.can_register() {
            return Err(self.violation("memory is registered on a device that cannot".into()));
        }
        if read_only && self.config.profile == Profile::PinLimited {
            let message = "the simulated driver cannot register read-only memory";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.check_unpinned(&range)?;
        self.check_pin_limit(range.len())?;
        self.pin(range, Pin::Registered { read_only });
        Ok(())
    }

    pub fn check_unpinned(&self, range: &Range<usize>) -> Result<()> {
        self.memory.pinned.overlapping(range).map_or(Ok(()), |_| {
            let bytes = Bytes(range.len());
            let message = format!("cannot pin {bytes}: some of it is pinned already");
            Err(Error::new(ErrorKind::Driver, message))
        })
    }

    /// Frees the pinned block, or undoes the registration, that begins at `start`.
    pub fn unpin(&mut self, start: usize, allocated: bool) -> Result<()> {
        let verb = if allocated { "freed" } else { "unregistered" };
        let range = match self.memory.pinned.holding(start).filter(|(at, _)| at.start == start) {
            Some((range, Pin::Allocated(_))) if allocated => range,
            Some((range, Pin::Registered { .. })) if !allocated => range,
            Some(_) => {
                return Err(self.violation(format!("someone else's pinned memory is {verb}")));
            }
            None => {
                return Err(self.violation(format!("pinned memory at {start:#x} is {verb} twice")));
            }
        };
        let idle = self.check_idle(&range, &format!("pinned memory is {verb}"));
        self.stats.pinned_bytes -= range.len();
        self.memory.pinned.remove(start);
        idle
    }

    fn pin(&mut self, range: Range<usize>, pin: Pin) {
        self.stats.pins += 1;
        self.stats.pinned_bytes += range.len();
        self.stats.peak_pinned_bytes = self.stats.peak_pinned_bytes.max(self.stats.pinned_bytes);
        self.memory.pinned.insert(range, pin);
    }

    fn check_pin_limit(&mut self, bytes: usize) -> Result<()> {
        let limit = self.config.pin_limit();
        if bytes <= limit - self.stats.pinned_bytes {
            return Ok(());
        }
        self.stats.refused_pins += 1;
        let bytes = Bytes(bytes);
        let limit = Bytes(limit);
        let message =
            format!("cannot pin {bytes} of host memory: the simulated driver pins {limit}");
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    /// Fails if `range` is used by work that the host has not seen complete.
    fn check_idle(&mut self, range: &Range<usize>, what: &str) -> Result<()> {
        let Some((op, access)) = self.unseen_conflict(&Access::exclusive(range)) else {
            return Ok(());
        };
        // On a lost device no more work starts, so nothing is wrong with the call.
        self.check()?;
        let place = self.memory.describe(access);
        let message = format!("{what} while {op} still {} {place}", access.verb());
        Err(self.violation(message))
    }

    /// Checks that one access of a new operation is to memory that it may use.
    pub fn check_access(&mut self, op: &Op, access: &Access) -> Result<()> {
        if !access.is_well_formed() {
            return Err(self.violation(format!("{op} is empty, or its rows overlap")));
        }
        let extent = access.extent();
        let problem = match self.memory.pinned.overlapping(&extent) {
            // A kernel may read pinned host memory across the link.
            Some((pin, _))
                if matches!(op.action, Some(Action::Launch(..)))
                    && !access.writes
                    && pin.start <= extent.start
                    && extent.end <= pin.end =>
            {
                return Ok(());
            }
            _ if !access.on_host && !self.memory.holds(&extent) => "is not all allocated",
            _ if !access.on_host => return Ok(()),
            Some((pin, _)) if extent.start < pin.start || pin.end < extent.end => {
                let message = format!("{op} crosses the edge of a pinned range");
                return Err(Error::new(ErrorKind::Driver, message));
            }
            Some((_, Pin::Registered { read_only: true })) if access.writes => "is read-only",
            _ => return Ok(()),
        };
        let place = self.memory.describe(access);
        Err(self.violation(format!("{op} {} {place}, which {problem}", access.verb())))
    }
}
