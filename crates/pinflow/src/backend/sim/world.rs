//! The simulated machine's whole state, with its faults and its record of broken rules.
//!
//! A violation loses the device before the offending work is queued, and nothing runs on a lost
//! device. So the simulator never itself carries out a race or touches freed device memory.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;

use super::Stats;
use super::clock::Clock;
use super::memory::Memory;
use super::profile::Config;
use super::queues::{Event, Queue};
use crate::{Error, ErrorKind, Result};

pub(super) struct World {
    pub config: Config,
    pub stats: Stats,
    pub memory: Memory,
    pub queues: BTreeMap<usize, Queue>,
    pub events: BTreeMap<usize, Event>,
    pub stalls: BTreeMap<usize, Held>,
    pub faults: Faults,
    pub clock: Clock,
    pub violations: Vec<String>,
    /// Whether a write counts as one to its whole device block, as it does in OpenCL.
    #[cfg(test)]
    pub has_one_writer: bool,
    lost: Option<Error>,
    last_id: usize,
    random: u64,
}

/// What a stall holds back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Held {
    /// All that follows a gate with the stall's number.
    Queue,
    Uploads,
    Downloads,
}

/// The numbers of the calls that are to go wrong.
#[derive(Default)]
pub(super) struct Faults {
    pub fail: HashSet<u64>,
    pub fail_from: Option<u64>,
    pub lose_at: Option<u64>,
    /// The name of the first call that did.
    pub first: Option<&'static str>,
}

impl World {
    pub fn new(config: Config) -> Self {
        Self {
            stats: Stats::default(),
            memory: Memory::default(),
            queues: BTreeMap::new(),
            events: BTreeMap::new(),
            stalls: BTreeMap::new(),
            faults: Faults::default(),
            clock: Clock::new(&config),
            violations: Vec::new(),
            #[cfg(test)]
            has_one_writer: false,
            lost: None,
            last_id: 0,
            random: config.seed,
            config,
        }
    }

    /// A handle that was never used before, so that a stale one is always noticed.
    pub fn new_id(&mut self) -> usize {
        self.last_id += 1;
        self.last_id
    }

    /// A seeded number below `bound` (SplitMix64).
    pub fn random(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (z ^ z >> 31) as usize % bound
    }

    pub fn check(&self) -> Result<()> {
        self.lost.clone().map_or(Ok(()), Err)
    }

    /// Counts a driver call, and fails it if the device is lost or its turn has come.
    pub fn call(&mut self, name: &'static str) -> Result<()> {
        self.stats.calls += 1;
        self.clock.note_activity();
        self.check()?;
        let call = self.stats.calls;
        if self.faults.lose_at == Some(call) {
            self.faults.first.get_or_insert(name);
            let message = format!("the simulated device was lost in `{name}`, as asked");
            return Err(self.lose(Error::new(ErrorKind::DeviceLost, message)));
        }
        if self.faults.fail.remove(&call) {
            return Err(self.injected(name));
        }
        self.repeat_call(name)
    }

    /// A call that takes no number, because how often it is made depends on real time.
    pub fn repeat_call(&mut self, name: &'static str) -> Result<()> {
        self.check()?;
        match self.faults.fail_from {
            Some(first) if self.stats.calls >= first => Err(self.injected(name)),
            _ => Ok(()),
        }
    }

    /// A call that gives up a handle. On a lost device it does so all the same, and then fails.
    pub fn release(
        &mut self,
        name: &'static str,
        release: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        match self.call(name) {
            Err(error) if error.kind() != ErrorKind::DeviceLost => Err(error),
            outcome => release(self).and(outcome),
        }
    }

    fn injected(&mut self, name: &'static str) -> Error {
        // A caller that cannot even finish gives up its borrowed memory, so nothing may run later.
        if name == "finish" && self.faults.first.is_some() {
            let message = "the simulated driver kept failing, as asked, and lost its device";
            return self.lose(Error::new(ErrorKind::DeviceLost, message));
        }
        self.faults.first.get_or_insert(name);
        let kind =
            if name.starts_with("alloc") { ErrorKind::OutOfMemory } else { ErrorKind::Driver };
        Error::new(kind, format!("the simulated driver failed `{name}`, as asked"))
    }

    /// Loses the device, and gives the error that it was first lost with.
    pub fn lose(&mut self, error: Error) -> Error {
        self.lost.get_or_insert(error).clone()
    }

    /// Records a broken rule, and loses the device.
    pub fn violation(&mut self, message: String) -> Error {
        let text = format!("sim violation (seed {}): {message}", self.config.seed);
        crate::sync::contain(|| tracing::error!("{text}"));
        if self.config.prints_violations {
            // A destructor has nowhere to return the error, and test harnesses swallow `eprintln`.
            _ = writeln!(std::io::stderr(), "{text}");
        }
        self.violations.push(message);
        self.lose(Error::new(ErrorKind::DeviceLost, text))
    }

    /// One line for each handle that has not been released.
    pub fn live_handles(&self) -> Vec<String> {
        let queues = self.queues.iter().filter(|(_, lane)| !lane.destroyed);
        let queues = queues.map(|(id, _)| format!("queue {id}"));
        let events = self.events.keys().map(|id| format!("event {id}"));
        self.memory.live_handles().chain(queues).chain(events).collect()
    }
}
