//! Many small background uploads at once. Each should cost the same, however many are pending.

use super::Bench;
use super::data::{self, value};
use crate::common::Result;

/// The elements of one upload.
const LEN: usize = 1024;

pub fn run(bench: &mut Bench) -> Result<()> {
    let values: std::sync::Arc<[f32]> = data::pageable(LEN, value).into();
    let count = (bench.len / LEN).clamp(1000, 100_000) / 1000 * 1000;
    let mut buffer = bench.gpu.zeros::<f32>(LEN)?;
    let mut time = |pending: usize| {
        bench.timer.with_runs(1).time(count * size_of_val(&*values), || {
            (0..count / pending).try_for_each(|_| {
                let uploads =
                    Vec::from_iter((0..pending).map(|_| buffer.start_upload(values.clone())));
                uploads.into_iter().try_for_each(|upload| Ok(upload.wait().map(drop)?))
            })
        })
    };
    let few = time(1000)?;
    let many = time(count)?;
    bench.check("the last upload", &mut buffer, value)?;
    let few = bench.rows.reference("1000", "Uploads of 4 KiB, 1000 pending", few)?;
    bench.rows.add(&format!("Uploads of 4 KiB, {count} pending"), many, few.at_least(1.0))
}
