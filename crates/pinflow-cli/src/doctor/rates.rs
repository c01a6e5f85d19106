//! The doctor's measurements, in GB/s: the benchmark's methods, on less data and fewer runs.

use std::hint::black_box;

use pinflow::{Api, Device, Error, ErrorKind, Result, parallel_for};
use serde_json::{Value, json};

use super::machine::Machine;
use crate::bench::data::{self, value};
use crate::bench::native::Native;
use crate::bench::timing::repeat;

const RUNS: usize = 3;
/// Staging must be this much slower than the link before the difference is believed.
const NOISE: f64 = 1.1;

fn rate(bytes: usize, job: impl FnMut() -> Result<()>) -> Result<f64> {
    Ok(repeat(RUNS, bytes, job)?.gigabytes_per_second())
}

/// From ordinary memory to ordinary memory.
#[derive(Clone, Copy)]
pub struct HostCopy {
    pub one_thread: f64,
    pub all_threads: f64,
}

impl HostCopy {
    pub fn measure(machine: &Machine) -> Result<Self> {
        // A machine with more cores has more cache, which the copy must exceed.
        let room = machine.cgroup_memory.or(machine.memory).map_or(usize::MAX, |all| all / 8);
        let bytes = (machine.cpus.min(16) * (32 << 20)).min(room);
        let from = data::pageable(bytes / 4, value);
        let mut to = data::pageable(from.len(), |_| 0.0);
        // On threads that are running already. The C library copies long and short runs with
        // different stores, and either may be the faster.
        let mut copy = |len: usize| {
            rate(bytes, || {
                parallel_for(to.chunks_mut(len).zip(from.chunks(len)), |(to, from)| {
                    black_box(to).copy_from_slice(from);
                    Ok(())
                })
            })
        };
        let all_threads = copy(from.len().div_ceil(machine.cpus))?.max(copy(64 << 10)?);
        Ok(Self { one_thread: copy(from.len())?, all_threads })
    }
}

/// Rates in GB/s. A pair is the upload rate and then the download rate.
#[derive(Default)]
pub struct Rates {
    pub bytes: usize,
    /// pinflow's rates from ordinary memory.
    pub pageable: [f64; 2],
    /// The driver's rates from pinned memory, if the device has memory of its own.
    pub link: Option<[f64; 2]>,
    /// The driver's rates from ordinary memory.
    pub driver: Option<[f64; 2]>,
    /// Registering and unregistering together, where that works.
    pub registering: Option<f64>,
}

impl Rates {
    pub fn measure(gpu: &Device) -> Result<Self> {
        let info = gpu.info();
        if info.api == Api::Sim {
            return Err(Error::new(ErrorKind::Unsupported, "a simulated device has no speed"));
        }
        let wanted = if info.is_gpu && !info.shares_memory { 512 << 20 } else { 64 << 20 };
        let room = [gpu.usage().limit / 2, info.max_allocation, pinflow::pinned_usage().limit / 2];
        let len = (room.into_iter().fold(wanted, usize::min) / 4).max(1);
        let bytes = 4 * len;
        let mut buffer = gpu.buffer::<f32>(len)?;
        let values = data::pageable(len, value);
        let mut back = data::pageable(len, |_| 0.0);

        let up = rate(bytes, || buffer.upload(&values).and_then(|_| buffer.wait()))?;
        let down = rate(bytes, || buffer.download(&mut back).map(drop))?;
        data::check("the round trip", &back, value)?;
        let mut rates = Self { bytes, pageable: [up, down], ..Self::default() };
        if info.shares_memory {
            return Ok(rates);
        }

        // Free the staging rings, so that the pinned budget has room for what follows.
        gpu.trim();
        let native = Native::new(gpu)?;
        let bound = native.bind(&mut buffer)?;
        let both = |memory: &mut [f32], runs| {
            let up = repeat(runs, bytes, || bound.upload(0, memory))?;
            let down = repeat(runs, bytes, || bound.download(memory))?;
            data::check("the driver's round trip", memory, value)?;
            Result::<_>::Ok([up, down].map(|timing| timing.gigabytes_per_second()))
        };
        rates.driver = Some(both(&mut back, 1)?);
        let mut pinned = gpu.pinned_empty(len)?;
        data::fill(&mut pinned, value);
        rates.link = pinned.is_pinned().then(|| both(&mut pinned, RUNS)).transpose()?;
        drop(pinned);

        let mut registered = info.can_register;
        let registering = repeat(1, bytes, || {
            let pinned = gpu.register(std::mem::take(&mut back));
            registered &= pinned.is_pinned();
            back = pinned.into_vec();
            Ok(())
        })?;
        rates.registering = registered.then(|| registering.gigabytes_per_second());
        Ok(rates)
    }

    /// After how many uploads of the same memory registering is faster than staging, if ever.
    pub fn break_even(&self) -> Option<usize> {
        let link = self.link?[0];
        let staged = self.pageable[0];
        let uses = (1.0 / self.registering?) / (1.0 / staged - 1.0 / link);
        (staged * NOISE < link).then(|| uses as usize + 1)
    }

    pub fn json(&self) -> Value {
        let both = |[up, down]: [f64; 2]| json!({ "up": up, "down": down });
        json!({
            "bytes": self.bytes,
            "pageable": both(self.pageable),
            "link": self.link.map(both),
            "driver_pageable": self.driver.map(both),
            "registering": self.registering,
            "break_even_uses": self.break_even(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registering_pays_once_the_time_saved_exceeds_its_cost() {
        let uses = |staged| {
            let link = Some([50.0; 2]);
            let registering = Some(16.0);
            Rates { pageable: [staged; 2], link, registering, ..Rates::default() }.break_even()
        };
        assert_eq!([10.0, 25.0, 48.0, 55.0].map(uses), [Some(1), Some(4), None, None]);
    }
}
