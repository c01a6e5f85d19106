//! The host's copy of a mirrored array, and the transfers that use it.
//!
//! The ledger counts a transfer as done from its start, and is corrected if it fails. So the host
//! touches a part of the mirror, and a transfer starts on it, only after those that conflict have
//! been finished. Each transfer has a share in the mirror, so no destructor has to wait for one.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::ledger::{Ledger, Side};
use crate::backend::HostMemory;
use crate::report::Job;
use crate::transfer::{HostEnd, Request, Transfer};
use crate::{Array, DType, Destination, Device, Layout, Pinned, Result, View, ViewMut};

pub(super) struct Mirror {
    device: Device,
    memory: HostMemory,
    job: Arc<Job>,
    moves: Vec<Move>,
}

struct Move {
    to: Side,
    range: Range<usize>,
    transfer: Arc<Transfer>,
}

impl Mirror {
    /// `bytes` zeros: pinned, or if the budget or the driver refuses, pageable.
    pub(super) fn new(device: &Device, bytes: usize) -> Result<Self> {
        Ok(Self::over(device, owned_by(Pinned::lasting(device.host_pool(), bytes, true)?)))
    }

    /// Makes the caller's memory the mirror, and pins it if it is ours to keep.
    pub(super) fn adopt(device: &Device, memory: HostMemory) -> Self {
        let Some(owner) = memory.owner else { return Self::over(device, memory) };
        // SAFETY: the owner keeps the bytes allocated, and nothing reaches them through it.
        let pinned = unsafe { Pinned::adopt(device.host_pool(), memory.bytes, Box::new(owner)) };
        Self::over(device, owned_by(pinned))
    }

    fn over(device: &Device, memory: HostMemory) -> Self {
        Self { device: device.clone(), memory, job: Arc::new(Job::new()), moves: Vec::new() }
    }

    pub(super) fn ptr(&self) -> NonNull<u8> {
        self.memory.ptr()
    }

    /// Starts to bring what `to` lacks of `range` from the other side.
    pub(super) fn fetch(
        &mut self,
        array: &Array,
        ledger: &mut Ledger,
        to: Side,
        range: Range<usize>,
    ) -> Result<()> {
        // A prefetch that has failed unseen is simply made again.
        drop(self.finish_moves(array, ledger, |earlier| earlier.transfer.is_released()));
        for part in ledger.stale(to, range) {
            self.finish_moves(array, ledger, |earlier| overlap(&earlier.range, &part))?;
            let transfer = self.start(array, to, part.clone())?;
            ledger.set_current(to, &part);
            self.moves.push(Move { to, range: part, transfer });
        }
        Ok(())
    }

    /// Waits until the host may read `range`, or also write it.
    pub(super) fn wait_for_host(
        &mut self,
        array: &Array,
        ledger: &mut Ledger,
        range: &Range<usize>,
        writing: bool,
    ) -> Result<()> {
        self.finish_moves(array, ledger, |earlier| {
            overlap(&earlier.range, range) && (writing || earlier.to == Side::Host)
        })
    }

    /// Waits until every upload is in a queue, after which only a lost device fails it.
    pub(super) fn wait_for_device(&mut self, array: &Array, ledger: &mut Ledger) -> Result<()> {
        for upload in self.moves.iter().filter(|earlier| earlier.to == Side::Device) {
            self.device.engine().wait_settled(upload.transfer.fence());
        }
        self.finish_moves(array, ledger, Move::is_failed_upload)
    }

    /// Waits for the chosen transfers, and takes back what the ledger assumed of any that failed.
    fn finish_moves(
        &mut self,
        array: &Array,
        ledger: &mut Ledger,
        chosen: impl Fn(&Move) -> bool,
    ) -> Result<()> {
        let mut outcome = Ok(());
        let mut poisoned = false;
        // A failed upload poisons the device's memory, and so fails the transfers behind it too.
        while let Some(index) = self.moves.iter().position(|next| poisoned || chosen(next)) {
            let ended = self.moves.remove(index);
            self.wait_for(&ended);
            if let Err(error) = ended.transfer.result() {
                ledger.set_stale(ended.to, &ended.range);
                poisoned |= ended.is_failed_upload();
                outcome = outcome.and(Err(error));
            }
        }
        if poisoned {
            drop(array.wait());
            array.block().discard_contents();
        }
        outcome
    }

    fn wait_for(&self, earlier: &Move) {
        self.device.engine().wait_released(&earlier.transfer, None);
    }

    fn start(&self, array: &Array, to: Side, range: Range<usize>) -> Result<Arc<Transfer>> {
        let part = Layout::new(DType::U8, &[range.len()])?;
        let memory = self.memory.clone();
        // SAFETY: the range lies in the mirror, and nothing conflicts with this transfer until it
        // is finished. The transfer keeps the view and the mirror until it is released.
        let (end, keep) = unsafe {
            let first = self.ptr().add(range.start).as_ptr();
            match to {
                Side::Device => {
                    let kept = Arc::new((View::from_raw(first, part, &[1])?, memory));
                    (HostEnd::source(&kept.0), kept as _)
                }
                Side::Host => {
                    let view = ViewMut::from_raw(first, part, &[1])?;
                    let kept = Arc::new((Destination::from(view), memory));
                    (HostEnd::destination(&kept.0), kept as _)
                }
            }
        };
        let request = Request {
            end,
            range: 0..range.len(),
            block: array.block(),
            layout: &Layout::new(DType::U8, &[array.block().capacity()])?,
            first: range.start,
            keep: Some(keep),
            kept_bytes: self.memory.bytes.len(),
        };
        self.device.engine().start_background(request, &self.job)
    }
}

impl Move {
    fn is_failed_upload(&self) -> bool {
        self.to == Side::Device && self.transfer.error().is_some()
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        // Whoever lent the memory may free it next.
        if self.memory.owner.is_none() && !self.device.driver().is_forked() {
            self.moves.iter().for_each(|earlier| self.wait_for(earlier));
        }
    }
}

fn owned_by(mut pinned: Pinned<u8>) -> HostMemory {
    HostMemory { bytes: NonNull::from(&mut *pinned), owner: Some(Arc::new(pinned)) }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
