//! Pageable copies from 4 KiB to 64 MiB, beside the driver's own call.
//!
//! Each copy uses the next stretch of a large array, so that no cache holds it.

use pinflow::Bytes;

use super::data::{self, value};
use super::timing::repeat;
use super::{Bench, Link, Reference, Timing};
use crate::common::Result;

/// At most 10% more time than the driver takes.
const NO_SLOWER: f64 = 1.0 / 1.1;

pub fn run(bench: &mut Bench, link: Link) -> Result<()> {
    let values = data::pageable(bench.len, value);
    let mut back = vec![0.0; bench.len];
    let largest = bench.bytes().min(64 << 20);
    for bytes in (12..).step_by(2).map(|power| 1 << power).take_while(|&bytes| bytes <= largest) {
        let (len, size) = (bytes / 4, Bytes(bytes));
        let runs = bench.runs * (largest / bytes).clamp(3, 40);
        let mut starts = (0..bench.len).step_by(len.max(1 << 16)).cycle();
        let mut next = || starts.next().map_or(0..0, |start| start..start + len);
        let mut buffer = bench.gpu.zeros::<f32>(len)?;
        data::fill(&mut back, |_| -1.0);

        let bound = bench.native.bind(&mut buffer)?;
        let driver_up = repeat(runs, bytes, || bound.upload(0, &values[next()]))?;
        let driver_down = repeat(runs, bytes, || bound.download(&mut back[next()]))?;
        let (mut sent, mut received) = (0..0, 0..0);
        let up = repeat(runs, bytes, || {
            sent = next();
            buffer.upload(&values[sent.clone()]).and_then(|_| buffer.wait())
        })?;
        let down = repeat(runs, bytes, || {
            received = next();
            buffer.download(&mut back[received.clone()]).map(drop)
        })?;
        data::check("the round trip", &back[received], |i| value(sent.start + i))?;

        let driver = |timing: Timing| Reference::new("driver", timing).at_least(NO_SLOWER);
        bench.rows.add(&format!("{size}, up"), up, driver(driver_up))?;
        bench.rows.add(&format!("{size}, down"), down, driver(driver_down))?;
        if let Some((_, aim)) =
            [(4 << 20, 0.6), (64 << 20, 0.87)].into_iter().find(|a| a.0 == bytes)
        {
            bench.rows.add(&format!("{size}, up, beside the link"), up, link.up.at_least(aim))?;
            bench.rows.add(
                &format!("{size}, down, beside the link"),
                down,
                link.down.at_least(aim),
            )?;
        }
    }
    Ok(())
}
