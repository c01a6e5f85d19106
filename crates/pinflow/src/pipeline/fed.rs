//! A pipeline whose inputs are the batches of a feed.

use super::{Pipeline, PipelineState, Step};
use crate::{Error, Feed, Report, Result};

impl Pipeline<'_> {
    /// Runs `step` on every batch that `feed` has left, and returns when the outputs are complete.
    ///
    /// A batch is a chunk, and its arrays are the step's inputs, so the pipeline has only outputs.
    /// They follow the feed's order, and have [as many records](Feed::records_left) as it visits. The
    /// report is the feed's, with the steps and the downloads added.
    ///
    /// ```
    /// # let gpu = pinflow::Device::best()?;
    /// let mut feed = gpu.feed(vec![10u8, 11, 12]).order([2, 0, 2]).batch_size(2).start()?;
    /// let mut output = [0u8; 3];
    /// gpu.pipeline()
    ///     .output(&mut output[..])
    ///     .run_fed(&mut feed, |step| step.queue.copy(&step.inputs[0], &mut step.outputs[0]))?;
    /// assert_eq!(output, [12, 10, 12]);
    /// # Ok::<(), pinflow::Error>(())
    /// ```
    pub fn run_fed(
        mut self,
        feed: &mut Feed,
        mut step: impl FnMut(Step<'_>) -> Result<()>,
    ) -> Result<Report> {
        self.device.driver().check()?;
        self.check_pulled()?;
        self.device.check_owns(feed.device(), "feed")?;
        if !self.inputs.is_empty() || self.chunk.is_some() {
            let message =
                "a pipeline that a feed drives takes its inputs and chunks from that feed";
            return Err(Error::invalid(message));
        }
        let visits = feed.records_left();
        for (index, output) in self.outputs.iter().enumerate() {
            let layout = output.0.layout();
            if layout.records() != visits {
                let message =
                    format!("output {index} is {layout}, but the feed has {visits} records");
                return Err(Error::invalid(message));
            }
        }
        let (job, largest_batch) = feed.job();
        self.chunk = Some(largest_batch.max(1));
        self.job = Some(job);
        // SAFETY: `state` is a local, dropped before `self`.
        let mut state = unsafe { PipelineState::new(&self) }?;
        for batch in &mut *feed {
            let mut batch = batch?;
            state.expect(batch.arrays())?;
            state.step(batch.indices().len(), &mut |chunk| {
                step(Step { inputs: batch.arrays_mut(), ..chunk })
            })?;
        }
        state.finish()?;
        Ok(feed.report())
    }
}
