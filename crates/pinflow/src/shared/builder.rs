//! Making a shared array: what the caller requires, and trying the placements that have it.

use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use super::Shared;
use super::policy::{self, PlacementRequest};
use super::storage::Storage;
use crate::backend::{HostMemory, Offer};
use crate::{DType, Device, Error, ErrorKind, Layout, Placement, Result, TransferError};

/// The requirements of a [`Shared`] array. It gets them all, or an error that names what is missing.
///
/// ```
/// # let gpu = pinflow::Device::best()?;
/// let mut points = gpu.shared_builder().lasting_address().capacity(2).zeros::<f32>(0)?;
/// points.extend([1.0, 2.0])?;
/// assert!(points.push(3.0).is_err());
/// # Ok::<(), pinflow::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SharedBuilder {
    device: Device,
    request: PlacementRequest,
    capacity: usize,
}

impl Device {
    /// `len` zeros that both the CPU and this device use, in the placement that suits it best.
    pub fn shared<T: Pod>(&self, len: usize) -> Result<Shared<T>> {
        self.shared_builder().zeros(len)
    }

    /// Makes a shared array with guarantees, a chosen placement, or from existing memory.
    pub fn shared_builder(&self) -> SharedBuilder {
        SharedBuilder { device: self.clone(), request: PlacementRequest::default(), capacity: 0 }
    }

    /// The placements that a shared array can have on this device, best first.
    pub fn placements(&self) -> Vec<Placement> {
        self.offers().iter().map(|offer| offer.placement).collect()
    }

    fn offers(&self) -> Vec<Offer> {
        policy::rank(self.driver().backend().offers(), self.info().shares_memory)
    }
}

impl SharedBuilder {
    /// Makes room for `capacity` elements at the start. Adopted memory has no spare room.
    pub fn capacity(mut self, capacity: usize) -> Self {
        self.capacity = capacity;
        self
    }

    /// Requires that the elements are known to exist only once, so that nothing is ever copied.
    ///
    /// On a card with memory of its own, kernels then work across the bus.
    pub fn zero_copy(mut self) -> Self {
        self.request.zero_copy = true;
        self
    }

    /// Requires one host address for the array's life. It then never grows past its capacity.
    pub fn lasting_address(mut self) -> Self {
        self.request.lasting_address = true;
        self
    }

    /// Requires a lasting address at which the host may work whenever no kernel does, without
    /// asking first: nothing is mapped, and nothing is stale. See [`Shared::address`].
    pub fn coherent(mut self) -> Self {
        self.request.coherent = true;
        self.lasting_address()
    }

    /// Declares that the CPU only overwrites and appends, which allows memory that it does not
    /// cache. Reading on the host is then an error on every device.
    pub fn host_writes_only(mut self) -> Self {
        self.request.host_writes_only = true;
        self
    }

    /// Requires this one of [`Device::placements`].
    pub fn placement(mut self, placement: Placement) -> Self {
        self.request.placement = Some(placement);
        self
    }

    /// Rules out a placement.
    pub fn avoid(mut self, placement: Placement) -> Self {
        self.request.avoided.push(placement);
        self
    }

    /// An array of `len` zeros. As `Shared<u8>` it serves any type: it is aligned to 64 bytes or more.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Shared<T>> {
        let mut shared = self.place(len.max(self.capacity).max(1), None)?;
        shared.storage.set_len(Shared::<T>::stored(len))?;
        Ok(shared)
    }

    /// An array whose host side is `values`, where they are.
    ///
    /// Kernels work in that very memory if the device can adopt it. If not, it is the mirror of a
    /// copy on the device, and [`Shared::reason`] says why; or with [`zero_copy`](Self::zero_copy),
    /// the error does, and gives the vector back.
    pub fn adopt<T: Pod + Send + Sync>(
        &self,
        mut values: Vec<T>,
    ) -> Result<Shared<T>, TransferError<Vec<T>>> {
        let bytes = NonNull::from(bytemuck::cast_slice_mut::<T, u8>(&mut values));
        let owner = Arc::new(values);
        let adopted = self.place_over(HostMemory { bytes, owner: Some(owner.clone()) });
        adopted.map_err(|error| TransferError { error, buffer: Arc::into_inner(owner) })
    }

    /// Like [`adopt`](Self::adopt), for memory that the caller frees. CUDA managed memory needs
    /// `placement(Placement::Managed)`.
    ///
    /// # Safety
    /// `first` points to `len` initialised elements. They stay allocated until the array has been
    /// dropped, or for ever if it is forgotten or [reports a leak](Device::leaked_bytes). Meanwhile
    /// they are used only as [`Shared::address`] allows.
    pub unsafe fn adopt_raw<T: Pod>(&self, first: *mut T, len: usize) -> Result<Shared<T>> {
        let bytes = Layout::of_pod::<T>(len)?.bytes();
        match NonNull::new(first).filter(|first| first.is_aligned()) {
            Some(first) => {
                let bytes = NonNull::slice_from_raw_parts(first.cast(), bytes);
                self.place_over(HostMemory { bytes, owner: None })
            }
            None if len == 0 => self.zeros(0),
            None => Err(Error::invalid(format!(
                "{first:p} is null, or not aligned for {}",
                std::any::type_name::<T>()
            ))),
        }
    }

    fn place_over<T: Pod>(&self, memory: HostMemory) -> Result<Shared<T>> {
        match memory.bytes.len() / size_of::<T>() {
            0 => self.zeros(0),
            len if len < self.capacity => Err(Error::invalid(format!(
                "the {len} adopted elements have no room for a capacity of {}. Adopt that many, \
                 and truncate the array",
                self.capacity
            ))),
            len => self.place(len, Some(&memory)),
        }
    }

    fn place<T: Pod>(&self, len: usize, adopted: Option<&HostMemory>) -> Result<Shared<T>> {
        let Self { device, request, .. } = self;
        device.driver().check()?;
        let layout = Layout::new(DType::holding::<T>(), &[Shared::<T>::stored(len)])?;
        let shares_memory = device.info().shares_memory;
        let addresses = adopted.map(|memory| memory.address()..memory.address() + layout.bytes());
        let mut rejected = Vec::new();
        let mut kind = ErrorKind::Unsupported;
        let mut offers = device.offers();
        offers.retain(|offer| request.considers(offer, shares_memory, adopted.is_some()));
        for offer in offers {
            if let Some(objection) = request.objection(&offer, addresses.clone()) {
                rejected.push(format!("{} {objection}", offer.placement));
                continue;
            }
            match Storage::new(device, offer, layout.clone(), adopted) {
                Ok(storage) => {
                    let reason = request.reason(&offer, shares_memory, &rejected);
                    return Ok(Shared::new(storage, request, reason));
                }
                // The placements after a mirror are slow, so a full device is an error instead.
                Err(error) if offer.placement == Placement::Mirrored => return Err(error),
                Err(error) => {
                    device.driver().check()?;
                    rejected.push(format!("{} failed: {error}", offer.placement));
                    kind = error.kind();
                }
            }
        }
        if let (Some(forced), []) = (request.placement, &rejected[..]) {
            let offered = device.placements();
            rejected.push(format!("it does not have {forced}, only {offered:?}"));
        }
        let (device, rejected) = (device.info().id(), rejected.join("; "));
        Err(Error::new(kind, format!("cannot share a {layout} array with {device}: {rejected}")))
    }
}
