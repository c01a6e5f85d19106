//! Pageable copies from 4 KiB to 64 MiB, beside the driver's own call.
//!
//! Each copy uses the next part of a large array, so that no cache holds it.

use pinflow::Bytes;

use super::data::{self, value};
use super::{Bench, Link, Reference};
use crate::common::Result;

/// At most 10% more time than the driver takes.
const NO_SLOWER: f64 = 1.0 / 1.1;
/// The sizes that must also reach a share of the link.
const LINK_TARGETS: [(usize, f64); 2] = [(4 << 20, 0.6), (64 << 20, 0.87)];

pub fn run(bench: &mut Bench, link: Link) -> Result<()> {
    let values = data::pageable(bench.len, value);
    let mut back = vec![0.0; bench.len];
    let largest = bench.bytes().min(64 << 20);
    for bytes in (12..).step_by(2).map(|power| 1 << power).take_while(|&bytes| bytes <= largest) {
        let len = bytes / 4;
        let runs = bench.timer.runs * (largest / bytes).clamp(2, 40);
        let driver_timer = bench.timer.with_runs(runs);
        // The system counts other threads' CPU time in ticks, so the runs must span many of them.
        let timer = bench.timer.with_runs(6 * runs);
        let mut starts = (0..bench.len).step_by(len.max(1 << 16)).cycle();
        let mut next = || starts.next().map_or(0..0, |start| start..start + len);
        let mut buffer = bench.gpu.zeros::<f32>(len)?;
        data::fill(&mut back, |_| -1.0);

        let bound = bench.native.bind(&mut buffer)?;
        let driver_up = driver_timer.time(bytes, || bound.upload(0, &values[next()]))?;
        let driver_down = driver_timer.time(bytes, || bound.download(&mut back[next()]))?;
        let mut sent = 0..0;
        let mut received = 0..0;
        let up = timer.time(bytes, || {
            sent = next();
            buffer.upload(&values[sent.clone()]).and_then(|_| buffer.wait())
        })?;
        let down = timer.time(bytes, || {
            received = next();
            buffer.download(&mut back[received.clone()]).map(drop)
        })?;
        data::check("the round trip", &back[received], |i| value(sent.start + i))?;

        for (direction, ours, driver, link) in
            [("up", up, driver_up, link.up), ("down", down, driver_down, link.down)]
        {
            let driver = Reference::new("driver", driver).at_least(NO_SLOWER);
            bench.rows.add(&format!("{}, {direction}", Bytes(bytes)), ours, driver)?;
            let target = LINK_TARGETS.into_iter().find(|&(size, _)| size == bytes);
            bench.rows.add_link(ours, target.map_or(link, |(_, ratio)| link.at_least(ratio)))?;
        }
    }
    Ok(())
}
