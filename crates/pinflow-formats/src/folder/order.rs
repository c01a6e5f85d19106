//! The order of a folder's files: by the values of the numbers in their names, from left to right.
//!
//! Names that leave the order in doubt are an error, since a wrong order would go unnoticed.

use std::collections::HashMap;
use std::path::Path;

use pinflow::{Error, Result};

use super::gaps::{self, Row};
use super::name::{self, Name, Sign, Value};
use super::{dates, split};
use crate::dataset::{Dataset, Kind};
use crate::format::Format;
use crate::message::{file_name, first_few};
use crate::pool::Pool;

/// A file of the folder, or the first file of a set that is read as one.
pub(crate) struct Member<'a> {
    path: &'a Path,
    /// Whether it is a TIFF stack, which a camera may continue in further files.
    pub is_recording: bool,
}

impl<'a> Member<'a> {
    pub fn of(part: &'a Dataset) -> Self {
        let is_recording = part.format == Format::Tiff && part.kind == Kind::Stack;
        Self { path: &part.files()[0], is_recording }
    }
}

/// The positions of `members`, which come in natural order, in the order in which to read them.
pub(crate) fn arrange(
    folder: &Path,
    members: &[Member],
    pool: &Pool,
    notices: &mut Vec<String>,
) -> Result<Vec<usize>> {
    let stems: Vec<_> = members.iter().map(|member| name::stem(member.path)).collect();
    let mut missing = Vec::new();
    let continuations = split::continuations(&stems, |at| members[at].is_recording, &mut missing);
    let mut is_first = vec![true; members.len()];
    continuations.values().flatten().for_each(|&at| is_first[at] = false);

    let mut entries = Vec::new();
    for (position, stem) in stems.into_iter().enumerate().filter(|&(at, _)| is_first[at]) {
        pool.check_cancelled()?;
        entries.push(Entry { position, path: members[position].path, name: Name::parse(stem) });
    }
    let ambiguous = |why: String| {
        let folder = folder.display();
        Error::invalid(format!("{folder}: {why}. List the files to read, in their order"))
    };
    match share_a_pattern(&entries).map_err(ambiguous)? {
        true => {
            settle_dashes(&mut entries).map_err(ambiguous)?;
            let keys = Keys::of(&entries, pool)?;
            let order = keys.order(&entries).map_err(ambiguous)?;
            pool.check_cancelled()?;
            let row = |&at: &usize| Row { name: &entries[at].name, values: &keys.values[at] };
            missing.extend(gaps::find(&order.iter().map(row).collect::<Vec<_>>(), pool)?);
            let mut unsorted: Vec<_> = entries.into_iter().map(Some).collect();
            entries = order.into_iter().filter_map(|at| unsorted[at].take()).collect();
        }
        false if entries.len() < 2 => {}
        false => {
            // The files of a split recording are a pattern, which the others do not fit.
            let is_split = |entry: &&Entry| continuations.contains_key(&entry.position);
            if let Some(recording) =
                entries.iter().find(is_split).filter(|_| continuations.len() == 1)
            {
                return Err(ambiguous(pattern_mismatch(
                    entries.iter().filter(|e| !is_split(e)),
                    recording,
                )));
            }
            notices.push(format!(
                "the names in {} follow no one pattern, so they are read in alphabetical order",
                folder.display()
            ));
        }
    }
    if !missing.is_empty() {
        let folder = folder.display();
        let missing = first_few(missing);
        notices.push(format!("{folder} has a gap in its numbers: it lacks {missing}"));
    }
    let with_continuations = |entry: &Entry| {
        let later = continuations.get(&entry.position).into_iter().flatten().copied();
        std::iter::once(entry.position).chain(later)
    };
    Ok(entries.iter().flat_map(with_continuations).collect())
}

struct Entry<'a> {
    position: usize,
    path: &'a Path,
    name: Name,
}

/// `false` if no two names are alike, as `red` and `green`, or so few that none is the rule, as where
/// names are hashes. An error names the files that do not fit the commonest pattern.
fn share_a_pattern(entries: &[Entry]) -> Result<bool, String> {
    let mut counts = HashMap::<&str, usize>::new();
    entries.iter().for_each(|entry| *counts.entry(&entry.name.pattern).or_default() += 1);
    let count = |entry: &&Entry| counts[&*entry.name.pattern];
    let Some(usual) = entries.iter().rev().max_by_key(count) else { return Ok(false) };
    match count(&usual) {
        1 => Ok(false),
        all if all == entries.len() => Ok(true),
        few if few * 10 < entries.len() => Ok(false),
        _ => Err(pattern_mismatch(
            entries.iter().filter(|e| e.name.pattern != usual.name.pattern),
            usual,
        )),
    }
}

fn pattern_mismatch<'a>(outliers: impl Iterator<Item = &'a Entry<'a>>, usual: &Entry) -> String {
    let outliers = first_few(outliers.map(|entry| file_name(entry.path)));
    format!("the pattern of names such as {} does not fit {outliers}", file_name(usual.path))
}

/// The numbers of each name, read in the ways that the names allow.
struct Keys {
    values: Vec<Vec<Value>>,
    /// Another reading, if there is one, and what makes it possible.
    other: Option<(Vec<Vec<Value>>, &'static str)>,
}

/// How to read the numbers at one place of the pattern.
struct Field {
    /// `image--1` and `image--2`.
    may_be_unsigned: bool,
    /// `scan_1.9` and `scan_1.10`.
    may_be_counters: bool,
}

impl Field {
    fn of(entries: &[Entry], field: usize) -> Self {
        let names = || entries.iter().map(|entry| &entry.name);
        let may_be_unsigned =
            names().all(|name| name.numbers[field].sign == Some(Sign::DashAfterDash));
        let fractions = || names().map(|name| name.digits(field).1).filter(|f| !f.is_empty());
        // A counter that is padded with zeros is never written shorter: .05 beside .1 is a fraction.
        let padded = fractions().filter(|digits| digits.starts_with('0')).map(str::len).max();
        let shortest = fractions().map(str::len).min();
        let may_be_counters = shortest.is_some()
            && padded <= shortest
            && !names().any(|name| name.is_surely_real(field, !may_be_unsigned));
        Self { may_be_unsigned, may_be_counters }
    }

    fn other_reading(&self, name: &Name, field: usize) -> Vec<Value> {
        let signed = !self.may_be_unsigned;
        if !self.may_be_counters {
            return vec![name.value(field, signed)];
        }
        let (whole, fraction) = name.digits(field);
        let negative = name.value(field, signed) < Value::new(false, "", "", 0);
        vec![Value::new(negative, whole, "", 0), Value::new(false, fraction, "", 0)]
    }
}

impl Keys {
    fn of(entries: &[Entry], pool: &Pool) -> Result<Self> {
        let count = entries[0].name.numbers.len();
        let fields: Vec<_> = (0..count).map(|field| Field::of(entries, field)).collect();
        let read = |number: &dyn Fn(&Name, usize) -> Vec<Value>| {
            let key = |entry: &Entry| (0..count).flat_map(|at| number(&entry.name, at)).collect();
            entries.iter().map(|entry| pool.check_cancelled().map(|()| key(entry))).collect()
        };
        let doubt = fields.iter().find_map(|field| match field {
            Field { may_be_counters: true, .. } => Some("may have decimals, or two counters"),
            Field { may_be_unsigned: true, .. } => Some("may be negative, or follow two dashes"),
            _ => None,
        });
        let values: Result<_> = read(&|name, at| vec![name.value(at, true)]);
        let other = doubt.map(|doubt| {
            read(&|name, at| fields[at].other_reading(name, at)).map(|keys| (keys, doubt))
        });
        Ok(Self { values: values?, other: other.transpose()? })
    }

    /// The positions of `entries` in order. An error says why there is no one order.
    fn order(&self, entries: &[Entry]) -> Result<Vec<usize>, String> {
        let other = self.other.as_ref().map_or(&self.values, |(other, _)| other);
        let mut order: Vec<_> = (0..entries.len()).collect();
        order.sort_by_key(|&at| (&self.values[at], &other[at]));
        for &[a, b] in order.array_windows() {
            let both = || [a, b].map(|at| file_name(entries[at].path)).join(" and ");
            match &self.other {
                _ if other[a] == other[b] => {
                    return Err(format!("{} have the same numbers", both()));
                }
                Some((_, doubt)) if other[a] > other[b] => {
                    return Err(format!(
                        "the numbers of {} {doubt}, and the orders differ",
                        both()
                    ));
                }
                _ => {}
            }
        }
        let rows =
            Vec::from_iter(order.iter().map(|&at| (&entries[at].name, &self.values[at][..])));
        if let Some(first) = dates::first_out_of_order(&rows) {
            let [a, b] = [first, first + 1].map(|at| file_name(entries[order[at]].path));
            return Err(format!(
                "{a} and {b} may have dates that end with the year, and are then in another order"
            ));
        }
        Ok(order)
    }
}

/// Decides which dashes after a letter are signs. They are not where every name has a dash there.
fn settle_dashes(entries: &mut [Entry]) -> Result<(), String> {
    for field in 0..entries[0].name.numbers.len() {
        let has_dash = |entry: &Entry| {
            let number = &entry.name.numbers[field];
            number.sign == Some(Sign::DashAfterLetter)
                || entry.name.stem[..number.span.start].ends_with('-')
        };
        if entries.iter().all(has_dash) {
            entries.iter_mut().for_each(|entry| entry.name.drop_separator(field));
        }
        check_signs(entries, field)?;
    }
    Ok(())
}

/// Among `tilt-2`, `tilt-1` and `tilt0` the dashes are signs. One `image9` does not make those of
/// `image-1` and `image-2` signs: it does not fit their pattern.
fn check_signs(entries: &[Entry], field: usize) -> Result<(), String> {
    let has_dash = |entry: &&Entry| entry.name.numbers[field].sign == Some(Sign::DashAfterLetter);
    let size = |entry: &&Entry| entry.name.value(field, false);
    let Some(least) = entries.iter().filter(has_dash).min_by_key(size) else { return Ok(()) };
    let others: Vec<_> = entries.iter().filter(|entry| !has_dash(entry)).take(2).collect();
    match others[..] {
        [only] if only.name.numbers[field].sign.is_none() && size(&only) > size(&least) => {
            Err(pattern_mismatch([only].into_iter(), least))
        }
        _ => Ok(()),
    }
}
