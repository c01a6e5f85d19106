//! Register or stage? A pure function of what a job has measured, and the meter that asks it.
//!
//! A feed starts by staging, which costs nothing to set up. That shows how fast its threads copy
//! and how fast the link is, on this machine and under its present load. It registers once the time
//! that staging would still lose exceeds the cost of registering.

use std::time::Duration;

use crate::report::{Job, Stage};

/// Staging must look this much slower than the link before the difference is believed.
const NOISE: f64 = 1.1;
/// Bytes that pass before timing starts, while threads start and pages are first touched.
const WARM_UP: usize = 64 << 20;
/// Bytes timed for one decision.
const WINDOW: usize = 256 << 20;

/// Seconds for each byte.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Costs {
    /// Copying into the staging ring, with all the threads that the job gets.
    pub staging: f64,
    pub link: f64,
    /// Registering, and unregistering later.
    pub registering: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Register,
    LittleReuse,
    Unmeasured,
    StagingKeepsUp,
    RegisteringCostsMore,
}

impl Verdict {
    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::Register => "the memory is reused, and staging it was slower than the link",
            Self::LittleReuse => "the memory crosses too few times to repay registering it",
            Self::Unmeasured => "too little has crossed to show that registering would pay",
            Self::StagingKeepsUp => "staging keeps up with the link, so registering gains nothing",
            Self::RegisteringCostsMore => "registering would cost more time than it saves",
        }
    }
}

/// The route for memory of which each byte will still cross `uses` times.
pub(super) fn choose(uses: f64, costs: Option<Costs>) -> Verdict {
    match costs {
        _ if uses < 1.0 => Verdict::LittleReuse,
        None => Verdict::Unmeasured,
        Some(Costs { staging, link, .. }) if staging <= link * NOISE => Verdict::StagingKeepsUp,
        Some(Costs { staging, link, registering }) if uses * (staging - link) <= registering => {
            Verdict::RegisteringCostsMore
        }
        Some(_) => Verdict::Register,
    }
}

/// Reads a job's clocks, one window of bytes at a time.
#[derive(Default)]
pub(super) struct Meter {
    /// The bytes, and the busy times of the threads and the link, at the start of the window.
    start: Option<(usize, [Duration; 2])>,
}

impl Meter {
    /// The costs of staging and of the link, if `arrived` bytes complete a window.
    pub(super) fn read(&mut self, job: &Job, arrived: usize) -> Option<[f64; 2]> {
        if arrived < self.start.map_or(WARM_UP, |(bytes, _)| bytes + WINDOW) {
            return None;
        }
        let now = [Stage::CpuCopy, Stage::Upload].map(|stage| job.busy(stage));
        let (bytes, then) = self.start.replace((arrived, now))?;
        Some(
            [0, 1].map(|i| now[i].saturating_sub(then[i]).as_secs_f64() / (arrived - bytes) as f64),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at_rates(staging: f64, link: f64) -> Option<Costs> {
        Some(Costs { staging: 1e-9 / staging, link: 1e-9 / link, registering: 1e-9 / 18.0 })
    }

    #[test]
    fn memory_is_registered_only_when_reuse_repays_slow_staging() {
        assert_eq!(choose(20.0, at_rates(12.0, 48.0)), Verdict::Register);
        assert_eq!(choose(0.9, at_rates(4.0, 48.0)), Verdict::LittleReuse);
        assert_eq!(choose(2.0, at_rates(30.0, 48.0)), Verdict::RegisteringCostsMore);
        assert_eq!(choose(1e9, at_rates(46.0, 48.0)), Verdict::StagingKeepsUp);
        assert_eq!(choose(20.0, at_rates(12.0, 12.0)), Verdict::StagingKeepsUp);
        assert_eq!(choose(20.0, None), Verdict::Unmeasured);
    }
}
