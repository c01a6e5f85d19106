//! How a job is divided, so that it fits the device and hides its transfers. A pure function.
//!
//! Views arrive in chunks, and are added to the sums in batches. The last views, the tail, are held
//! back and added to one piece of the volume after another, so that each piece's download overlaps
//! the work on the next. If the sums do not fit, all that is done once for each slab of them.

use pinflow::{Bytes, Error, ErrorKind, Result};

use crate::Volume;
use crate::kernel::TILE;

/// With fewer views in a launch, reading and writing the sums would take most of its time.
const CHUNK: usize = 16;
/// The chunks or pieces that a pipeline keeps on the device, given room.
const DEPTH: usize = 4;
/// About how many updates a GPU does while the link moves one float. So the work of this many views
/// covers the download of any volume.
const UPDATES_PER_FLOAT: usize = 96;
const PIECE_BYTES: usize = 32 << 20;
/// For the rounding of allocations.
const SLACK: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    /// Views in an upload.
    pub chunk: usize,
    /// Views in a launch before the tail. A multiple of `chunk`.
    pub batch: usize,
    /// Views before the tail. A multiple of `chunk`; with none, no sums are kept.
    pub head: usize,
    /// Views that the store has room for.
    pub store: usize,
    /// Slices in a download.
    pub piece: usize,
    /// Slices in a pass over the views. A multiple of `piece`, or all.
    pub slab: usize,
}

pub(crate) struct Constraints {
    pub volume: Volume,
    /// Views, rows and columns.
    pub shape: [usize; 3],
    /// The most views that the kernel can read at once.
    pub max_store: usize,
    pub room: usize,
    pub max_allocation: usize,
}

impl Constraints {
    /// The plan that is fastest, if there is room for it.
    pub fn ideal(&self) -> Option<Plan> {
        Some(self.single_pass(CHUNK, usize::MAX, usize::MAX)).filter(|plan| self.fits(plan))
    }

    pub fn plan(&self) -> Result<Plan> {
        if let Some(plan) = self.ideal() {
            return Ok(plan);
        }
        // A quarter of the room for views and an eighth for pieces leave most of it to the sums.
        let views =
            (self.room / 4 / self.view_bytes()).min(self.max_allocation / self.view_bytes());
        let chunk = (views / (DEPTH + 2)).clamp(1, CHUNK);
        let piece = (self.room / 8 / DEPTH).min(self.max_allocation) / self.slice_bytes();
        let lean = self.single_pass(chunk, views.saturating_sub(DEPTH * chunk), piece);
        let resident = Plan { head: 0, store: self.shape[0], ..lean };
        let spare = self.room.saturating_sub(self.bytes(&Plan { slab: 0, ..lean }));
        let slices = spare.min(self.max_allocation) / self.slice_bytes();
        let slabs = Plan { slab: (slices / lean.piece).max(1) * lean.piece, ..lean };
        [lean, resident, slabs].into_iter().find(|plan| self.fits(plan)).ok_or_else(|| {
            let message = format!(
                "backprojection needs at least {} of device memory, for a few views of {} and \
                 slices of {}, but {} are available. Raise the budget",
                Bytes(self.bytes(&Plan { slab: lean.piece, ..lean })),
                Bytes(self.view_bytes()),
                Bytes(self.slice_bytes()),
                Bytes(self.room)
            );
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }

    fn single_pass(&self, chunk: usize, max_store: usize, max_piece: usize) -> Plan {
        let views = self.shape[0];
        let slices = self.volume.size()[2];
        let chunk = chunk.min(views).min(self.max_store);
        let most = (max_store.min(self.max_store) / chunk).max(1);
        // Twice a view's kernel time over its upload time. Work is put off only if there is plenty.
        let load = 2 * slices * self.slice_bytes() / (UPDATES_PER_FLOAT * self.view_bytes());
        let batch = (load / 2).clamp(1, DEPTH.min(most)) * chunk;
        let tail = if load == 0 { 1 } else { UPDATES_PER_FLOAT.div_ceil(chunk).min(most) } * chunk;
        let head = views.saturating_sub(tail).next_multiple_of(chunk);
        let piece = (PIECE_BYTES / self.slice_bytes()).max(slices / 32).min(slices.div_ceil(8));
        let piece = piece.next_multiple_of(TILE[2]).min(max_piece.max(1)).min(slices);
        let piece = if piece > TILE[2] { piece - piece % TILE[2] } else { piece };
        Plan { chunk, batch, head, store: batch.min(head).max(views - head), piece, slab: slices }
    }

    fn fits(&self, plan: &Plan) -> bool {
        let slices = if plan.head == 0 { plan.piece } else { plan.slab };
        let largest = (plan.store * self.view_bytes()).max(slices * self.slice_bytes());
        self.bytes(plan) <= self.room
            && largest <= self.max_allocation
            && plan.store <= self.max_store
    }

    fn bytes(&self, plan: &Plan) -> usize {
        let slots = |records: usize| if records == 1 { 2 } else { DEPTH * records };
        let sums = if plan.head == 0 { 0 } else { plan.slab };
        let matrices = DEPTH * 48 * plan.store;
        let views = (plan.store + slots(plan.chunk)) * self.view_bytes();
        views + (sums + slots(plan.piece)) * self.slice_bytes() + matrices + SLACK
    }

    fn view_bytes(&self) -> usize {
        self.shape[1] * self.shape[2] * size_of::<f32>()
    }

    fn slice_bytes(&self) -> usize {
        self.volume.slice_len() * size_of::<f32>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn constraints(edge: usize, room: usize) -> Constraints {
        let volume = Volume::rabbitct(edge).unwrap();
        let shape = [496, 960, 1248];
        Constraints { volume, shape, max_store: 2048, room, max_allocation: room }
    }

    #[test]
    fn the_tail_and_the_batches_grow_with_the_work_in_a_view() {
        let plan = |edge| constraints(edge, 80 << 30).plan().unwrap();
        let found = [256, 512, 1024].map(plan).map(|plan| (plan.batch, 496 - plan.head));
        assert_eq!(found, [(16, 16), (16, 96), (64, 96)]);
    }

    #[test]
    fn views_that_fit_stay_on_the_device_when_the_volume_does_not() {
        let plan = constraints(1024, 3500 << 20).plan().unwrap();
        assert_eq!((plan.head, plan.store, plan.slab), (0, 496, 1024));
    }

    #[test]
    fn every_budget_gets_a_consistent_plan_or_the_least_that_would_do() {
        for (edge, room) in [100, 512, 1024].into_iter().flat_map(|e| (0..600).map(move |n| (e, n)))
        {
            let constraints = constraints(edge, (room * room) << 14);
            match constraints.plan() {
                Ok(plan) => {
                    assert!(plan.slab >= edge || plan.slab.is_multiple_of(plan.piece), "{plan:?}");
                    assert!(plan.head.is_multiple_of(plan.chunk) && plan.head < 496, "{plan:?}");
                    assert!(plan.store >= plan.batch.min(plan.head).max(496 - plan.head));
                }
                Err(error) => assert!(constraints.room < 36 << 20, "{edge}: {error}"),
            }
        }
    }
}
