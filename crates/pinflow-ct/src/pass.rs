//! One pass over the views, for one slab of the volume, as its [`Plan`] says.

use std::ops::Range;

use pinflow::{Array, DType, Device, Layout, Queue, Result};

use crate::Volume;
use crate::geometry::Centred;
use crate::kernel::{Program, Start, Store};
use crate::plan::Plan;

/// At any time, the slab's value is `sums`, if there are any, plus the views in `store`.
pub(crate) struct Pass {
    pub queue: Queue,
    pub plan: Plan,
    pub slices: Range<usize>,
    store: Store,
    sums: Option<Array>,
    /// The views taken so far, and those of them that are in the sums.
    taken: usize,
    summed: usize,
}

impl Pass {
    /// Allocates all that the job holds beside its pipelines, and begins with the first slab.
    pub fn new(
        device: &Device,
        program: &Program,
        volume: Volume,
        [height, width]: [usize; 2],
        plan: Plan,
    ) -> Result<Self> {
        let queue = device.queue()?;
        let slices = 0..plan.slab.min(volume.size()[2]);
        let layout = Layout::new(DType::F32, &[slices.len(), volume.slice_len()])?;
        let sums = (plan.head > 0).then(|| device.array(layout)).transpose()?;
        let store = Store::new(&queue, program, volume, [plan.store, height, width])?;
        Ok(Self { queue, plan, slices, store, sums, taken: 0, summed: 0 })
    }

    /// Begins again, for other slices.
    pub fn restart(&mut self, slices: Range<usize>) {
        self.slices = slices;
        self.taken = 0;
        self.summed = 0;
        self.store.clear();
    }

    /// Takes the next chunk of views, and starts a batch if that completes one.
    pub fn take(&mut self, views: &Array, matrices: &[Centred]) -> Result<()> {
        self.store_views(views, matrices)?;
        self.launch_if_ready()
    }

    /// Appends the views to the store.
    pub fn store_views(&mut self, views: &Array, matrices: &[Centred]) -> Result<()> {
        self.store.append(views, matrices)?;
        self.taken += matrices.len();
        if self.batch_is_ready() { self.store.upload_matrices() } else { Ok(()) }
    }

    /// Adds the stored views to the sums, if they make a batch.
    pub fn launch_if_ready(&mut self) -> Result<()> {
        let ready = self.batch_is_ready();
        if let Some(sums) = self.sums.as_mut().filter(|_| ready) {
            let start = if self.summed == 0 { Start::Zero } else { Start::Output };
            self.store.add_to(start, sums, self.slices.clone())?;
            self.store.clear();
            self.summed = self.taken;
        }
        Ok(())
    }

    /// The first chunk goes at once, since the device has nothing else to do.
    fn batch_is_ready(&self) -> bool {
        let Plan { batch, head, .. } = self.plan;
        self.taken == head || (self.taken < head && (self.summed == 0 || self.store.len() >= batch))
    }

    /// Enqueues the work that leaves the finished `slices`, which lie in the slab, in `out`.
    pub fn finish(&mut self, slices: Range<usize>, out: &mut Array) -> Result<()> {
        let sums = self.sums.as_ref().filter(|_| self.summed > 0);
        let start = sums.map_or(Start::Zero, |sums| Start::Sums(sums, self.slices.start));
        self.store.add_to(start, out, slices)
    }
}
