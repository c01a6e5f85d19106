//! The results: printed as they come, and kept for the JSON document.

use pinflow::Bytes;
use serde_json::{Value, json};

use super::Timing;
use crate::common::{Result, console};

/// A rate to compare with, and the least ratio to it that is aimed at on a data-centre GPU.
#[derive(Clone, Copy)]
pub struct Reference {
    name: &'static str,
    rate: f64,
    target: Option<f64>,
    /// The most CPU seconds a GB that are aimed at.
    cpu_target: Option<f64>,
}

impl Reference {
    pub fn new(name: &'static str, timing: Timing) -> Self {
        Self { name, rate: timing.gigabytes_per_second(), target: None, cpu_target: None }
    }

    pub fn at_least(self, ratio: f64) -> Self {
        Self { target: Some(ratio), ..self }
    }

    pub fn within_cpu(self, seconds_per_gigabyte: f64) -> Self {
        Self { cpu_target: Some(seconds_per_gigabyte), ..self }
    }
}

pub struct Rows {
    /// Whether the targets apply: they are for a GPU at the end of a link.
    aims: bool,
    group: String,
    rows: Vec<Value>,
}

impl Rows {
    pub fn new(aims: bool) -> Self {
        Self { aims, group: String::new(), rows: Vec::new() }
    }

    pub fn begin(&mut self, group: String) -> Result<()> {
        let titles = ["GB/s", "ratio", "target", "CPU s/GB", "first, ms"];
        self.group = group;
        print(&format!("\n{:<52}", self.group), titles.map(String::from))
    }

    /// Adds a row that others are compared with.
    pub fn reference(
        &mut self,
        name: &'static str,
        job: &str,
        timing: Timing,
    ) -> Result<Reference> {
        self.push(job, timing, None).map(|()| Reference::new(name, timing))
    }

    pub fn add(&mut self, job: &str, timing: Timing, beside: Reference) -> Result<()> {
        self.push(job, timing, Some(beside))
    }

    pub fn json(self) -> Value {
        self.rows.into()
    }

    fn push(&mut self, job: &str, timing: Timing, beside: Option<Reference>) -> Result<()> {
        let rate = timing.gigabytes_per_second();
        let ratio = beside.map(|beside| rate / beside.rate);
        let target = beside.and_then(|beside| beside.target).filter(|_| self.aims);
        let cpu_target = beside.and_then(|beside| beside.cpu_target).filter(|_| self.aims);
        let cpu = timing.cpu_seconds.map(|seconds| seconds / (timing.bytes as f64 / 1e9));
        self.rows.push(json!({
            "group": self.group,
            "job": job,
            "bytes": timing.bytes,
            "seconds": timing.seconds,
            "gigabytes_per_second": rate,
            "reference": beside.map(|beside| beside.name),
            "ratio": ratio,
            "target": target,
            "cpu_seconds_per_gigabyte": cpu,
            "cpu_target": cpu_target,
            "first_seconds": timing.first_seconds,
            "extra_host_bytes": timing.extra_memory,
        }));
        let missed = ratio.zip(target).is_some_and(|(ratio, target)| ratio < target);
        let cells = [
            Some(format!("{rate:.2}")),
            ratio.zip(beside).map(|(ratio, beside)| format!("{ratio:.2} {:<6}", beside.name)),
            target.map(|target| format!("{}{target:.2}", if missed { "UNDER " } else { "" })),
            cpu.map(|cpu| {
                let over = cpu_target.is_some_and(|target| cpu > target);
                format!("{}{cpu:.3}", if over { "OVER " } else { "" })
            }),
            Some(format!("{:.2}", timing.first_seconds * 1e3)),
        ];
        let memory = timing.extra_memory.map(|bytes| format!(" (+{} RAM)", Bytes(bytes)));
        let label = format!("  {:<50}", format!("{job}{}", memory.unwrap_or_default()));
        print(&label, cells.map(Option::unwrap_or_default))
    }
}

fn print(label: &str, [rate, ratio, target, cpu, first]: [String; 5]) -> Result<()> {
    let line = format!("{label} {rate:>7} {ratio:>13} {target:>10} {cpu:>10} {first:>10}");
    if console::is_json() {
        console::say(line);
        return Ok(());
    }
    console::print(&format!("{line}\n"))
}
