//! Up, through a kernel and down, all overlapped. Rates are the sum of both directions.

use pinflow::Step;

use super::data::{self, value};
use super::{Bench, Link, Timer, Timing};
use crate::common::Result;

pub fn run(bench: &mut Bench, link: Link) -> Result<()> {
    let [from, to] = &mut bench.pinned;
    let pinned = through(&bench.timer, from, to)?;
    bench.rows.add("Pipeline, pinned ends", pinned, link.both.at_least(0.9))?;

    let from = data::pageable(bench.len, value);
    let mut to = vec![0.0; bench.len];
    let pageable = through(&bench.timer, &from, &mut to)?;
    bench.rows.add("Pipeline, pageable ends", pageable, link.both.at_least(0.8))
}

fn through(timer: &Timer, from: &[f32], to: &mut [f32]) -> Result<Timing> {
    data::fill(to, |_| -1.0);
    let step = |step: Step<'_>| step.queue.copy(&step.inputs[0], &mut step.outputs[0]);
    let job = || timer.gpu.pipeline().input(from).output(&mut *to).run(step).map(drop);
    let timing = timer.time(2 * size_of_val(from), job)?;
    data::check("the pipeline", to, value)?;
    Ok(timing)
}
