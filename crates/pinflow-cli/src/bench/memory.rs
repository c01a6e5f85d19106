//! The growth of the process's resident memory, sampled from Linux's /proc.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(1);

/// The highest of some samples, and the first. Both are `None` on other systems.
pub struct Peak {
    first: Option<usize>,
    highest: Option<usize>,
}

impl Peak {
    /// Takes a last sample, and gives the bytes by which the highest exceeds the first.
    pub fn growth(self) -> Option<usize> {
        Some(self.highest.max(resident_bytes())? - self.first?)
    }
}

/// A thread that samples until it is stopped or dropped.
pub struct MemoryWatch {
    running: mpsc::Sender<()>,
    sampler: JoinHandle<Peak>,
}

impl MemoryWatch {
    pub fn start() -> Self {
        let first = resident_bytes();
        let (running, stopped) = mpsc::channel();
        let sampler = std::thread::spawn(move || {
            let mut highest = first;
            while stopped.recv_timeout(SAMPLE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                highest = highest.max(resident_bytes());
            }
            Peak { first, highest }
        });
        Self { running, sampler }
    }

    pub fn stop(self) -> Peak {
        drop(self.running);
        self.sampler.join().expect("sampling does not panic")
    }
}

fn resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(kibibytes.trim().trim_end_matches(" kB").parse::<usize>().ok()? << 10)
}
