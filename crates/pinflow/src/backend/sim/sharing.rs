//! The placements of each profile.
//!
//! Only coherent memory is really one block. Wherever a driver needs to be told whose turn it is,
//! the host has a copy of its own, so that not telling it gives wrong data.

use std::ops::Range;
use std::ptr::NonNull;

use super::gpu::Gpu;
use super::{POISON, Profile};
use crate::Result;
use crate::backend::{
    Alignment, Backend, Command, HostMemory, MapAccess, Offer, Placement, RawMemory, RawQueue,
    RawShared, Sharing,
};
use crate::platform::PAGE;

impl Sharing for Gpu {
    fn offers(&self) -> Vec<Offer> {
        let profile = self.profile;
        let mapped = |placement| Offer { coherent: false, ..Offer::ideal(placement) };
        if matches!(profile, Profile::Mali | Profile::MaliImport) {
            let adopts = Some(Alignment { start: PAGE, size: 64 });
            let pages = Some(Alignment { start: PAGE, size: PAGE });
            let import = Offer { adopts: pages, ..Offer::ideal(Placement::ArmImport) };
            let buffers = [
                Offer { zero_copy: false, adopts, ..mapped(Placement::UseHostPtr) },
                Offer { lasting_address: false, ..mapped(Placement::AllocHostPtr) },
            ];
            let import = (profile == Profile::MaliImport).then_some(import);
            return import.into_iter().chain(buffers).collect();
        }
        let host = Offer {
            cached: profile.caches_pinned(),
            pinned: true,
            adopts: profile.can_register().then_some(Alignment::ANY),
            ..Offer::ideal(Placement::HostMemory)
        };
        vec![host, Offer { zero_copy: profile.shares_memory(), ..mapped(Placement::Managed) }]
    }

    /// The placement with the fewest guarantees, even on a profile that does not offer it.
    fn mappable(&self) -> Option<Placement> {
        let maps = self.profile.shares_memory() && self.profile.caches_pinned();
        maps.then_some(Placement::AllocHostPtr)
    }

    unsafe fn share(
        &self,
        placement: Placement,
        bytes: usize,
        adopted: Option<&HostMemory>,
    ) -> Result<Box<dyn RawShared>> {
        let mut world = self.call("alloc_shared")?;
        let host = match adopted {
            _ if placement == Placement::AllocHostPtr => None,
            Some(host) => Some(host.clone()),
            // SAFETY: the pages are new, and hold `bytes`.
            None => Some(
                HostMemory::pages(bytes)
                    .inspect(|new| unsafe { new.ptr().write_bytes(POISON, bytes) })?,
            ),
        };
        let memory = match &host {
            Some(host) if matches!(placement, Placement::HostMemory | Placement::ArmImport) => {
                world.add_host_memory(host.address()..host.address() + bytes)?
            }
            _ => world.alloc(bytes, true)?,
        };
        if let Some(host) = adopted.filter(|host| host.address() != memory.0) {
            // SAFETY: both hold `bytes`, and the device's block is new.
            unsafe { host.ptr().as_ptr().copy_to_nonoverlapping(memory.0 as *mut u8, bytes) };
        }
        drop(world);
        let hides_copies = self.offers().iter().any(|o| o.placement == placement && !o.zero_copy);
        Ok(Box::new(Allocation { gpu: self.clone(), memory, host, hides_copies }))
    }
}

struct Allocation {
    gpu: Gpu,
    memory: RawMemory,
    /// Where every mapping appears, if they do not move.
    host: Option<HostMemory>,
    /// Whether what a mapping moves counts as traffic.
    hides_copies: bool,
}

impl RawShared for Allocation {
    fn memory(&self) -> RawMemory {
        self.memory
    }

    fn address(&self) -> Option<NonNull<u8>> {
        self.host.as_ref().map(HostMemory::ptr)
    }

    unsafe fn map(
        &self,
        queue: RawQueue,
        range: Range<usize>,
        access: MapAccess,
    ) -> Result<NonNull<u8>> {
        let view = self.host.as_ref().map(|host| host.address() + range.start);
        // SAFETY: the caller's promise is passed on, and `host` outlives the mapping.
        let ptr = unsafe { self.gpu.map(queue, self.memory, range.clone(), access, view) }?;
        if self.hides_copies {
            let stats = &mut self.gpu.world().stats;
            stats.bytes_downloaded += if access == MapAccess::Overwrite { 0 } else { range.len() };
            stats.bytes_uploaded += if access == MapAccess::Read { 0 } else { range.len() };
        }
        Ok(ptr)
    }

    unsafe fn unmap(&self, queue: RawQueue, ptr: NonNull<u8>) -> Result<()> {
        self.gpu.unmap(queue, ptr)
    }

    unsafe fn discard(&self, queue: RawQueue, range: Range<usize>) -> Result<()> {
        let to = self.memory.at(range.start);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.gpu.enqueue(queue, Command::Zero { to, bytes: range.len() }) }
    }

    unsafe fn free(&self) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.gpu.free(self.memory) }
    }
}
