//! The names that a numbered series lacks.

use pinflow::Result;

use super::name::{Name, Sign, Value};
use crate::pool::Pool;

/// A name, and the values of its numbers.
pub(super) struct Row<'a> {
    pub name: &'a Name,
    pub values: &'a [Value],
}

/// Describes each gap among `rows`, which share a pattern and are in order.
pub(super) fn find(rows: &[Row], pool: &Pool) -> Result<Vec<String>> {
    let mut gaps = Vec::new();
    for field in 0..rows[0].values.len() {
        // A run is the values that this number takes while those before it stay the same.
        let mut runs = Vec::new();
        for run in rows.chunk_by(|a, b| a.values[..field] == b.values[..field]) {
            let mut values = Vec::new();
            for same in run.chunk_by(|a, b| a.values[field] == b.values[field]) {
                pool.check_cancelled()?;
                values.push((same[0].values[field].to_f64(), same[0].name));
            }
            runs.push(values);
        }
        gaps.extend(in_runs(&runs, field));
    }
    Ok(gaps)
}

fn in_runs(runs: &[Vec<(f64, &Name)>], field: usize) -> Vec<String> {
    let steps = runs.iter().flat_map(|run| run.array_windows().map(|[a, b]| b.0 - a.0));
    let Some(step) = usual_step(steps.collect()) else { return Vec::new() };
    let ends = |run: &Vec<(f64, &Name)>| (run[0].0, run[run.len() - 1].0);
    let widest = runs.iter().map(ends).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    // In a grid, such as slices at several times, a run can also lack its first or last.
    let is_usual =
        |widest: &_| 2 * runs.iter().filter(|r| ends(r) == *widest).count() >= runs.len();
    let grid = widest.filter(is_usual);
    let mut gaps = Vec::new();
    for run in runs {
        let (low, high) = grid.unwrap_or(ends(run));
        let mut previous = (low - step, run[0].1);
        for &next in run.iter().chain([&(high + step, run[0].1)]) {
            let count = ((next.0 - previous.0) / step).round() - 1.0;
            let named = |value| renumbered(previous.1, field, value);
            if count == 1.0 {
                gaps.push(named(previous.0.midpoint(next.0)));
            } else if count > 1.0 {
                gaps.push(format!("{} to {}", named(previous.0 + step), named(next.0 - step)));
            }
            previous = next;
        }
    }
    gaps
}

/// The step of a regular series. Times and hand-picked angles have none, and so no gaps.
fn usual_step(mut steps: Vec<f64>) -> Option<f64> {
    steps.sort_unstable_by(f64::total_cmp);
    if steps.first() == Some(&1.0) && steps.iter().all(|step| step.fract() == 0.0) {
        return Some(1.0);
    }
    let median = *steps.get(steps.len().checked_sub(1)? / 2)?;
    // Names round their numbers, so equal steps may differ a little.
    let alike = steps.iter().filter(|&step| (step / median - 1.0).abs() < 0.2).count();
    (median.is_normal() && 2 * alike >= steps.len()).then_some(median)
}

/// The stem of `name`, with `value` for its number at `field`.
fn renumbered(name: &Name, field: usize, value: f64) -> String {
    let number = &name.numbers[field];
    let (whole, fraction) = name.digits(field);
    let decimals = if fraction.is_empty() && value.fract() != 0.0 { 3 } else { fraction.len() };
    let padded = if whole.starts_with('0') { whole.len() } else { 1 };
    let width = padded + if decimals > 0 { decimals + 1 } else { 0 };
    let sign = match number.sign {
        _ if value < 0.0 => "-",
        Some(Sign::Plus) => "+",
        _ => "",
    };
    let before = &name.stem[..number.span.start];
    let after = &name.stem[number.span.end..];
    format!("{before}{sign}{:0width$.decimals$}{after}", value.abs())
}
