//! Many small background uploads at once. Each should cost the same, however many are pending.

use super::data::{self, value};
use super::{Bench, Timing};
use crate::common::Result;

/// The elements of one upload.
const LEN: usize = 1024;
const FEW: usize = 1000;
const MANY: usize = 100_000;
/// The uploads of a run with few pending.
const SHORT_RUN: usize = 30 * FEW;

pub fn run(bench: &mut Bench) -> Result<()> {
    let values: std::sync::Arc<[f32]> = data::pageable(LEN, value).into();
    let many = (bench.len / LEN).clamp(FEW, MANY) / FEW * FEW;
    let mut buffer = bench.gpu.zeros::<f32>(LEN)?;
    let mut time = |count: usize, pending: usize| {
        bench.timer.time_once(count * size_of_val(&*values), || {
            (0..count / pending).try_for_each(|_| {
                let uploads =
                    Vec::from_iter((0..pending).map(|_| buffer.start_upload(values.clone())));
                uploads.into_iter().try_for_each(|upload| Ok(upload.wait().map(drop)?))
            })
        })
    };
    // The two jobs take turns, so that a slow moment of the machine affects both alike.
    let mut with_few = Vec::new();
    let mut with_many = Vec::new();
    for _ in 0..bench.timer.with_few_runs().runs {
        with_few.push(time(SHORT_RUN.min(many), FEW)?);
        with_many.push(time(many, many)?);
    }
    bench.check("the last upload", &mut buffer, value)?;
    let job = |pending| format!("Uploads of 4 KiB, {pending} pending");
    let few = bench.rows.reference("1000", &job(FEW), median(with_few))?;
    bench.rows.add(&job(many), median(with_many), few.at_least(1.0))
}

/// The median run, with the first run's time and the highest memory.
fn median(mut runs: Vec<Timing>) -> Timing {
    let first_seconds = runs[0].seconds;
    let extra_memory = runs.iter().filter_map(|run| run.extra_memory).max();
    runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    Timing { first_seconds, extra_memory, ..runs[runs.len() / 2] }
}
