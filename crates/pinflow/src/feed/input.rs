//! One source of a feed, and its way to the device.
//!
//! Every transfer keeps the source alive, and the source outlives its registration.

use std::collections::HashSet;
use std::sync::Arc;

use crate::memory::Registration;
use crate::report::Job;
use crate::sync::abandon;
use crate::transfer::{Channel, Client, HostEnd, Request, Transfer};
use crate::{Array, DType, Device, Error, Gather, Layout, Result, Source};

pub(super) struct Input {
    /// One record on the device.
    pub record: Layout,
    /// Absent only while it is dropped.
    channel: Option<Channel>,
    registration: Option<Registration>,
    source: Arc<dyn Source>,
    /// The device blocks that its batches have had.
    blocks: HashSet<usize>,
}

impl Input {
    pub(super) fn new(
        device: &Device,
        job: &Arc<Job>,
        source: Arc<dyn Source>,
        dtype: DType,
        always_stage: bool,
    ) -> Result<Self> {
        let layout = source.layout();
        layout.dtype().check_conversion(dtype)?;
        let mut client = Client::streaming(job, source.hints());
        client.always_stage = always_stage;
        Ok(Self {
            record: layout.record().with_dtype(dtype)?,
            channel: Some(Channel::open(device.engine(), client)?),
            registration: None,
            source,
            blocks: HashSet::new(),
        })
    }

    pub(super) fn source(&self) -> &dyn Source {
        &*self.source
    }

    /// An array with room for `rows` records.
    ///
    /// Once the caller's kernels lag, it is one that they still use. Its upload then waits for
    /// them, and so in the end does the caller.
    pub(super) fn allocate(
        &mut self,
        device: &Device,
        rows: usize,
        in_place: bool,
    ) -> Result<Array> {
        let layout = self.record.stacked(rows)?;
        let block = device.pool().take_in_turn(layout.bytes(), in_place, &mut self.blocks)?;
        Ok(Array::wrap(device, block, layout))
    }

    /// Starts to overwrite `array` with the records `indices`.
    pub(super) fn upload(
        &mut self,
        indices: Arc<[usize]>,
        array: &mut Array,
    ) -> Result<Arc<Transfer>> {
        array.set_layout(self.record.stacked(indices.len())?)?;
        let records = Arc::new(Gather::new(self.source.clone(), indices)?);
        // SAFETY: the transfer keeps `records`.
        let end = unsafe { HostEnd::source(&*records) };
        if end.len() != array.len() {
            let now = self.source.layout();
            let record = &self.record;
            return Err(Error::invalid(format!(
                "a source's layout must not change, but one with records of {record} is now {now}"
            )));
        }
        let Some(channel) = &mut self.channel else { unreachable!("it is not being dropped") };
        channel.start(Request { keep: Some(records), ..array.request(end, 0) })
    }

    pub(super) fn cancel(&mut self) {
        self.channel.iter_mut().for_each(Channel::cancel);
    }

    /// Whether no transfer is using the source.
    pub(super) fn is_idle(&self) -> bool {
        self.channel.as_ref().is_none_or(Channel::is_idle)
    }

    /// Page-locks the source's memory, once, for as long as `pays`. Tells whether any is locked.
    pub(super) fn register(&mut self, device: &Device, pays: impl FnMut() -> bool) -> bool {
        // Asked for first, since a panic of the source between two runs would leave one registered.
        let runs = crate::copy::memory_runs(&*self.source).map(std::ptr::NonNull::from);
        let spare = device.engine().options.staging;
        let runs: Vec<_> = runs.collect();
        // SAFETY: the source keeps its memory, and is dropped only after the registration is
        // undone. Transfers that have started did not find this memory pinned, so they stage it.
        let register = || unsafe { device.host_pool().register_lent(runs, spare, pays) };
        self.registration.get_or_insert_with(register).bytes() > 0
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        drop(self.channel.take());
        // SAFETY: the channel has waited for its transfers.
        if self.registration.as_mut().is_some_and(|pieces| !unsafe { pieces.undo() }) {
            abandon(self.source.clone());
        }
    }
}
