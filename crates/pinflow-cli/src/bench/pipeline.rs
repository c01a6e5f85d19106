//! Up, through a kernel and down, all overlapped. Rates are the sum of both directions.

use pinflow::{Device, Step};

use super::data::{self, value};
use super::timing::repeat;
use super::{Bench, Link, Timing};
use crate::common::Result;

pub fn run(bench: &mut Bench, link: Link) -> Result<()> {
    let [from, to] = &mut bench.pinned;
    let pinned = through(&bench.gpu, bench.runs, from, to)?;
    bench.rows.add("Pipeline, pinned ends", pinned, link.both.at_least(0.9))?;

    let (from, mut to) = (data::pageable(bench.len, value), vec![0.0; bench.len]);
    let pageable = through(&bench.gpu, bench.runs, &from, &mut to)?;
    bench.rows.add("Pipeline, pageable ends", pageable, link.both.at_least(0.8))
}

fn through(gpu: &Device, runs: usize, from: &[f32], to: &mut [f32]) -> Result<Timing> {
    data::fill(to, |_| -1.0);
    let step = |step: Step<'_>| step.queue.copy(&step.inputs[0], &mut step.outputs[0]);
    let job = || gpu.pipeline().input(from).output(&mut *to).run(step).map(drop);
    let timing = repeat(runs, 2 * size_of_val(from), job)?;
    data::check("the pipeline", to, value)?;
    Ok(timing)
}
