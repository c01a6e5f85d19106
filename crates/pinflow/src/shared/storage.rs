//! A shared array without its element type: its memory, and whose turn it is.
//!
//! Nothing moves before it is asked for, and the ledger learns of a write only once that
//! is certain to be attempted. So an error, or a use that is never submitted, loses nothing.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use super::in_place::InPlace;
use super::ledger::{Ledger, Side};
use super::mirror::Mirror;
use crate::backend::{HostMemory, MapAccess, Offer, Placement};
use crate::memory::Mode;
use crate::queue::ValidityTracker;
use crate::sync::lock;
use crate::{Array, Device, Error, ErrorKind, Layout, Queue, Region, Result, Use};

pub(super) struct Storage {
    /// The device's side, with the layout of the elements that exist.
    array: Array,
    offer: Offer,
    /// In elements.
    capacity: usize,
    state: Mutex<State>,
}

struct State {
    home: Memory,
    /// For an array that is used in place, it only tells which bytes have a value.
    ledger: Ledger,
    /// The cause of the last failed write.
    failure: Option<Error>,
}

enum Memory {
    Mirrored(Mirror),
    InPlace(InPlace),
}

impl Storage {
    /// The elements of `adopted`, or else zeros, for a `layout` that is not empty.
    pub(super) fn new(
        device: &Device,
        offer: Offer,
        layout: Layout,
        adopted: Option<&HostMemory>,
    ) -> Result<Self> {
        let capacity = layout.len();
        let all = 0..layout.bytes();
        let mirrored = offer.placement == Placement::Mirrored;
        let (home, array) = if mirrored {
            let array = device.array(layout)?;
            device.clear(&array)?;
            let mirror = match adopted {
                Some(memory) => Mirror::adopt(device, memory.clone()),
                None => Mirror::new(device, all.end)?,
            };
            (Memory::Mirrored(mirror), array)
        } else {
            let (memory, array) = InPlace::new(device, &offer, layout, adopted)?;
            (Memory::InPlace(memory), array)
        };
        let mut ledger = Ledger::default();
        ledger.set_current(Side::Host, &all);
        if adopted.is_none() {
            ledger.set_current(Side::Device, &all);
        }
        let state = Mutex::new(State { home, ledger, failure: None });
        let storage = Self { array, offer, capacity, state };
        if !mirrored && adopted.is_none() {
            device.clear(&storage.array)?;
            // The host may use coherent memory without asking.
            storage.array.wait()?;
        }
        Ok(storage)
    }

    pub(super) fn array(&self) -> &Array {
        &self.array
    }

    pub(super) fn offer(&self) -> &Offer {
        &self.offer
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    /// Where the host finds the first element, if that is always the same.
    pub(super) fn address(&self) -> Option<NonNull<u8>> {
        self.array.device().driver().check_process().ok()?;
        match &lock(&self.state).home {
            Memory::Mirrored(mirror) => Some(mirror.ptr()),
            Memory::InPlace(memory) => memory.raw().address(),
        }
    }

    /// Changes the number of elements, within the capacity. New ones have no value.
    pub(super) fn set_len(&mut self, len: usize) -> Result<()> {
        let spare = self.in_bytes(len.min(self.array.len())..self.capacity);
        self.array.set_layout(Layout::new(self.array.layout().dtype(), &[len])?)?;
        self.parts().1.ledger.discard(&spare);
        Ok(())
    }

    pub(super) fn discard(&mut self, elements: Range<usize>) -> Result<()> {
        let range = self.locate(elements)?;
        let (_, state) = self.parts();
        state.ledger.discard(&range);
        state.failure = None;
        Ok(())
    }

    /// Starts the moves that reading `elements` on `side` would need.
    pub(super) fn prefetch(&mut self, side: Side, elements: Range<usize>) -> Result<()> {
        let range = self.locate(elements)?;
        let (array, State { home, ledger, .. }) = self.parts();
        match (home, side) {
            _ if range.is_empty() => Ok(()),
            (Memory::Mirrored(mirror), _) => mirror.fetch(array, ledger, side, range),
            (Memory::InPlace(memory), Side::Device) => memory.send_ahead(array, range),
            (Memory::InPlace(memory), Side::Host) => memory.open_ahead(array, range),
        }
    }

    /// The first of `elements`, which the host may use in `mode` for as long as it borrows `self`.
    ///
    /// Also tells whether they are uninitialised. The caller then writes them all at once.
    pub(super) fn lend(
        &mut self,
        elements: Range<usize>,
        mode: Mode,
    ) -> Result<(NonNull<u8>, bool)> {
        let range = self.locate(elements)?;
        let reach = self.with_spare(&range, mode);
        let size = self.array.layout().dtype().size();
        let (array, state) = self.parts();
        if range.is_empty() {
            // Aligned for any element, and never read.
            return Ok((NonNull::<u128>::dangling().cast(), false));
        }
        state.check_defined(&range, mode, size)?;
        let State { home, ledger, .. } = state;
        let (first, uninitialised) = match home {
            Memory::Mirrored(mirror) => {
                if mode != Mode::Overwrite {
                    mirror.fetch(array, ledger, Side::Host, range.clone())?;
                }
                mirror.wait_for_host(array, ledger, &range, mode != Mode::Read)?;
                // SAFETY: the range lies in the mirror.
                (unsafe { mirror.ptr().add(range.start) }, false)
            }
            Memory::InPlace(memory) => {
                let access = match mode {
                    Mode::Read => MapAccess::Read,
                    Mode::Write => MapAccess::Write,
                    Mode::Overwrite => MapAccess::Overwrite,
                };
                memory.open(array, reach, access)?
            }
        };
        if mode != Mode::Read {
            ledger.write(Side::Host, &range);
        }
        Ok((first, uninitialised && mode == Mode::Overwrite))
    }

    /// Moves to room for `capacity` elements. Each side copies what it has, so nothing crosses.
    pub(super) fn grow(&mut self, capacity: usize) -> Result<()> {
        let device = self.array.device().clone();
        let dtype = self.array.layout().dtype();
        let mut new = Self::new(&device, self.offer, Layout::new(dtype, &[capacity])?, None)?;
        new.set_len(self.array.len())?;
        let (from, old) = self.parts();
        let (to, fresh) = new.parts();
        let all = 0..from.layout().bytes();
        let on_device = match (&mut old.home, &fresh.home) {
            (Memory::Mirrored(mirror), Memory::Mirrored(larger)) => {
                mirror.wait_for_host(from, &mut old.ledger, &all, true)?;
                for part in old.ledger.current(Side::Host) {
                    // SAFETY: both mirrors hold the part, and no transfer is using it.
                    unsafe {
                        let source = mirror.ptr().add(part.start);
                        source.copy_to_nonoverlapping(larger.ptr().add(part.start), part.len());
                    }
                }
                mirror.wait_for_device(from, &mut old.ledger)?;
                !old.ledger.current(Side::Device).is_empty()
            }
            (Memory::InPlace(memory), _) => memory.close(from).map(|()| true)?,
            (Memory::Mirrored(_), Memory::InPlace(_)) => unreachable!("the placement is the same"),
        };
        if on_device {
            let uses = (Use::internal(from, Mode::Read), Use::internal(to, Mode::Write));
            let all = Region::new(from.len());
            device.queue()?.submit(uses, |stream, (from, to)| stream.copy(from, to, all))?;
        }
        (fresh.ledger, fresh.failure) = (old.ledger.clone(), old.failure.take());
        *self = new;
        Ok(())
    }

    fn parts(&mut self) -> (&Array, &mut State) {
        (&self.array, self.state.get_mut().unwrap_or_else(PoisonError::into_inner))
    }

    /// The bytes of `elements`, if they exist and the device can be used.
    fn locate(&self, elements: Range<usize>) -> Result<Range<usize>> {
        self.array.device().driver().check()?;
        if elements.start > elements.end || elements.end > self.array.len() {
            let layout = self.array.layout();
            let message = format!("elements {elements:?} are not a part of a {layout} array");
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        Ok(self.in_bytes(elements))
    }

    fn in_bytes(&self, elements: Range<usize>) -> Range<usize> {
        let size = self.array.layout().dtype().size();
        elements.start * size..elements.end * size
    }

    /// `range`, and the spare capacity too if the last element is overwritten: none of it must move.
    fn with_spare(&self, range: &Range<usize>, mode: Mode) -> Range<usize> {
        let to_the_end = mode == Mode::Overwrite && range.end == self.array.layout().bytes();
        range.start..if to_the_end { self.in_bytes(0..self.capacity).end } else { range.end }
    }
}

impl State {
    fn check_defined(&self, range: &Range<usize>, mode: Mode, size: usize) -> Result<()> {
        let needed = (mode != Mode::Overwrite).then(|| range.clone());
        let Some(part) = needed.and_then(|range| self.ledger.first_undefined(range)) else {
            return Ok(());
        };
        let elements = part.start / size..part.end / size;
        let problem = format!(
            "elements {elements:?} of the shared array have no value until they are overwritten"
        );
        Err(match &self.failure {
            Some(cause) => cause.clone().context(format!("{problem}, because a write failed")),
            None => Error::invalid(format!("{problem}, because they were discarded")),
        }
        .with_kind(ErrorKind::Poisoned))
    }
}

impl ValidityTracker for Storage {
    fn prepare(&self, elements: Range<usize>, mode: Mode) -> Result<()> {
        let range = self.locate(elements)?;
        let state = &mut *lock(&self.state);
        state.check_defined(&range, mode, self.array.layout().dtype().size())?;
        match &mut state.home {
            Memory::Mirrored(mirror) => {
                if mode != Mode::Overwrite {
                    mirror.fetch(&self.array, &mut state.ledger, Side::Device, range)?;
                }
                mirror.wait_for_device(&self.array, &mut state.ledger)
            }
            Memory::InPlace(memory) => memory.close(&self.array),
        }
    }

    fn begin(&self, queue: &Queue, elements: Range<usize>, mode: Mode) -> Result<()> {
        if self.offer.zero_copy || elements.is_empty() {
            return Ok(());
        }
        let Memory::InPlace(memory) = &lock(&self.state).home else { return Ok(()) };
        let range = self.with_spare(&self.in_bytes(elements), mode);
        let queue = queue.handle().raw();
        let driver = self.array.device().driver();
        // SAFETY: no window is open, the queue follows the earlier uses, and the range is inside.
        unsafe {
            if mode == Mode::Overwrite {
                return driver.call(|_| memory.raw().discard(queue, range));
            }
            // Without the hint the kernel is only slower.
            driver.call(|_| memory.raw().prefetch(queue, range)).or_else(|_| driver.check())
        }
    }

    fn end(&self, elements: Range<usize>, mode: Mode, failure: Option<&Error>) {
        if mode == Mode::Read {
            return;
        }
        let range = self.in_bytes(elements);
        let state = &mut *lock(&self.state);
        match failure {
            None => state.ledger.write(Side::Device, &range),
            Some(cause) => {
                state.ledger.discard(&range);
                state.failure = Some(cause.clone());
            }
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let (array, State { home: Memory::InPlace(memory), .. }) = self.parts() {
            memory.release(array);
        }
    }
}
