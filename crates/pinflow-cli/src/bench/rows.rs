//! The results: printed as they come, and kept for the JSON document.

use serde_json::{Value, json};

use super::Timing;
use crate::common::{Result, console};

/// A rate to compare a row with, and the row's targets on a data-centre GPU.
#[derive(Clone, Copy)]
pub struct Reference {
    name: &'static str,
    /// GB/s.
    rate: f64,
    targets: Targets,
}

#[derive(Clone, Copy, Default)]
struct Targets {
    least_ratio: Option<f64>,
    most_cpu_seconds_per_gigabyte: Option<f64>,
    most_memory: Option<usize>,
}

impl Reference {
    pub fn new(name: &'static str, timing: Timing) -> Self {
        Self::at_rate(name, timing.gigabytes_per_second())
    }

    pub fn at_rate(name: &'static str, gigabytes_per_second: f64) -> Self {
        Self { name, rate: gigabytes_per_second, targets: Targets::default() }
    }

    pub fn at_least(mut self, ratio: f64) -> Self {
        self.targets.least_ratio = Some(ratio);
        self
    }

    pub fn within_cpu(mut self, seconds_per_gigabyte: f64) -> Self {
        self.targets.most_cpu_seconds_per_gigabyte = Some(seconds_per_gigabyte);
        self
    }

    pub fn within_memory(mut self, bytes: usize) -> Self {
        self.targets.most_memory = Some(bytes);
        self
    }
}

pub struct Rows {
    /// The targets are for a GPU at the end of a link.
    has_targets: bool,
    group: String,
    rows: Vec<Value>,
}

impl Rows {
    pub fn new(has_targets: bool) -> Self {
        Self { has_targets, group: String::new(), rows: Vec::new() }
    }

    pub fn begin(&mut self, group: String) -> Result<()> {
        let titles = ["GB/s", "ratio", "target", "CPU s/GB", "host MiB", "ms", "first, ms"];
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

    /// Compares the last row with the link too. The JSON has the comparison, and the table has it
    /// if there is a target.
    pub fn add_link(&mut self, timing: Timing, link: Reference) -> Result<()> {
        let target = self.targets(Some(link)).least_ratio;
        self.add_key("link", json!({ "gigabytes_per_second": link.rate, "target": target }));
        if target.is_none() {
            return Ok(());
        }
        let mut cells = <[String; 7]>::default();
        [cells[1], cells[2]] = comparison(timing, link, target);
        print(&" ".repeat(52), cells)
    }

    /// Adds a key to the last row's JSON.
    pub fn add_key(&mut self, key: &str, value: Value) {
        self.rows.last_mut().expect("a row was added before")[key] = value;
    }

    pub fn json(self) -> Value {
        self.rows.into()
    }

    fn targets(&self, beside: Option<Reference>) -> Targets {
        beside.filter(|_| self.has_targets).map_or_else(Targets::default, |beside| beside.targets)
    }

    fn push(&mut self, job: &str, timing: Timing, beside: Option<Reference>) -> Result<()> {
        let rate = timing.gigabytes_per_second();
        let targets = self.targets(beside);
        let cpu = timing.cpu_seconds.map(|seconds| seconds / (timing.bytes as f64 / 1e9));
        self.rows.push(json!({
            "group": self.group,
            "job": job,
            "bytes": timing.bytes,
            "seconds": timing.seconds,
            "gigabytes_per_second": rate,
            "reference": beside.map(|beside| beside.name),
            "ratio": beside.map(|beside| rate / beside.rate),
            "target": targets.least_ratio,
            "cpu_seconds_per_gigabyte": cpu,
            "cpu_target": targets.most_cpu_seconds_per_gigabyte,
            "first_seconds": timing.first_seconds,
            "extra_host_bytes": timing.extra_memory,
            "extra_host_bytes_target": targets.most_memory,
        }));
        let [ratio, target] = beside
            .map(|beside| comparison(timing, beside, targets.least_ratio))
            .unwrap_or_default();
        let cpu = cpu.map(|cpu| {
            format!("{}{cpu:.3}", mark_over(cpu, targets.most_cpu_seconds_per_gigabyte))
        });
        let memory = timing
            .extra_memory
            .map(|bytes| format!("{}{}", mark_over(bytes, targets.most_memory), bytes >> 20));
        let cells = [
            format!("{rate:.2}"),
            ratio,
            target,
            cpu.unwrap_or_default(),
            memory.unwrap_or_default(),
            format!("{:.2}", timing.seconds * 1e3),
            format!("{:.2}", timing.first_seconds * 1e3),
        ];
        print(&format!("  {job:<50}"), cells)
    }
}

/// The cells of the ratio and of its target.
fn comparison(timing: Timing, beside: Reference, target: Option<f64>) -> [String; 2] {
    let ratio = timing.gigabytes_per_second() / beside.rate;
    let target =
        target.map(|target| format!("{}{target:.2}", if ratio < target { "UNDER " } else { "" }));
    [format!("{ratio:.2} {:<7}", beside.name), target.unwrap_or_default()]
}

fn mark_over<T: PartialOrd>(value: T, most: Option<T>) -> &'static str {
    if most.is_some_and(|most| value > most) { "OVER " } else { "" }
}

fn print(
    label: &str,
    [rate, ratio, target, cpu, memory, median, first]: [String; 7],
) -> Result<()> {
    let line = format!(
        "{label} {rate:>7} {ratio:>13} {target:>10} {cpu:>10} {memory:>8} {median:>8} {first:>9}"
    );
    if console::is_json() {
        console::say(line.trim_end());
        return Ok(());
    }
    console::print(&format!("{}\n", line.trim_end()))
}
