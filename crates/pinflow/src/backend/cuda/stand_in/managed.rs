//! The stand-in driver's rules for managed memory.

use std::collections::HashSet;
use std::ffi::c_uint;

use super::machine::*;
use crate::backend::cuda::api::*;

#[derive(Default)]
pub(crate) struct Managed {
    /// The allocations that the CPU may touch on a device without concurrent access.
    pub on_host: HashSet<usize>,
    /// The bytes that were prefetched with their contents: to the device, and to the host.
    pub carried: [usize; 2],
    /// Those that were prefetched without.
    pub discarded: usize,
}

impl Machine {
    pub(super) fn attach(
        &mut self,
        stream: CUstream,
        start: usize,
        bytes: usize,
        to: c_uint,
    ) -> Outcome {
        self.stream(stream)?;
        if bytes != 0 || self.regions.get(&start).is_none_or(|region| region.kind != Kind::Managed)
        {
            return Err(self.misused("attached no whole allocation", CUDA_ERROR_INVALID_VALUE));
        }
        match to {
            CU_MEM_ATTACH_HOST => self.managed.on_host.insert(start),
            _ => self.managed.on_host.remove(&start),
        };
        Ok(())
    }

    pub(super) fn is_host(&self, location: MemLocation) -> Outcome<bool> {
        match location.kind {
            CU_MEM_LOCATION_TYPE_HOST => Ok(true),
            CU_MEM_LOCATION_TYPE_DEVICE if location.id as usize == ordinal(current()) => Ok(false),
            _ => Err(CUDA_ERROR_INVALID_DEVICE),
        }
    }

    /// A discard zeroes every page that it touches.
    pub(super) fn migrate(
        &mut self,
        stream: CUstream,
        start: usize,
        bytes: usize,
        to_host: bool,
        discard: bool,
    ) -> Outcome {
        let inside = self.region(start).is_some_and(|(first, region)| {
            region.kind == Kind::Managed && start + bytes <= first + region.len
        });
        let concurrent = self.attributes[&CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS] != 0;
        if !inside || !concurrent || (discard && !(start | bytes).is_multiple_of(4096)) {
            return Err(self.misused("a prefetch breaks the rules", CUDA_ERROR_INVALID_VALUE));
        }
        if discard {
            self.managed.discarded += bytes;
            return self.submit(stream, Work::Fill { to: start, value: 0, bytes }, None);
        }
        self.managed.carried[usize::from(to_host)] += bytes;
        self.stream(stream).map(drop)
    }

    /// The device is about to use `address`.
    pub(super) fn touch(&mut self, address: usize) -> Outcome {
        if self.region(address).is_some_and(|(start, _)| self.managed.on_host.contains(&start)) {
            return Err(
                self.misused("the device uses the host's memory", CUDA_ERROR_ILLEGAL_ADDRESS)
            );
        }
        Ok(())
    }
}
