//! Recordings that a camera has split into several files.
//!
//! The first file has the plain name. Its continuations add a counter: `run@0001`, `run_X2`, `run_1`,
//! `run (2)`.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// The continuations of each recording among `stems`, in order. Those that are lacking go to `missing`.
pub(super) fn continuations(
    stems: &[String],
    is_recording: impl Fn(usize) -> bool,
    missing: &mut Vec<String>,
) -> HashMap<usize, Vec<usize>> {
    let recordings = stems.iter().enumerate().filter(|&(at, _)| is_recording(at));
    let recordings: HashMap<_, _> = recordings.map(|(at, stem)| (&**stem, at)).collect();
    let first_of = |stem: &str| {
        let (first, digits) = parse(stem)?;
        Some((*recordings.get(first)?, stem[digits.clone()].parse::<u32>().ok()?, digits))
    };
    let mut found = Vec::new();
    for (at, stem) in stems.iter().enumerate().filter(|_| !recordings.is_empty()) {
        let continuation = first_of(stem).filter(|&(first, ..)| first_of(&stems[first]).is_none());
        found.extend(continuation.map(|(first, counter, digits)| (first, counter, at, digits)));
    }
    found.sort_by_key(|&(first, counter, ..)| (first, counter));

    let mut continuations = HashMap::new();
    for series in found.chunk_by(|a, b| a.0 == b.0) {
        let frame = |(.., at, digits): &(usize, u32, usize, Range<usize>)| {
            (&stems[*at][..digits.start], &stems[*at][digits.end..])
        };
        let (before, after) = frame(&series[0]);
        let is_regular = series.iter().all(|continuation| frame(continuation) == (before, after))
            && series.array_windows().all(|[a, b]| a.1 != b.1 && is_recording(a.2));
        // A stack beside numbered single images, or beside a count from 0, is not their start.
        if !is_regular || series[0].1 == 0 {
            continue;
        }
        // Some count the first file as 1, and some as 0.
        let mut previous = u32::from(before.ends_with(['X', 'x', '('])).min(series[0].1 - 1);
        for (_, counter, _, digits) in series {
            let width = digits.len();
            let name = |counter: u32| format!("{before}{counter:0width$}{after}");
            match counter - previous {
                1 => {}
                2 => missing.push(name(previous + 1)),
                _ => missing.push(format!("{} to {}", name(previous + 1), name(counter - 1))),
            }
            previous = *counter;
        }
        continuations
            .insert(series[0].0, series.iter().map(|continuation| continuation.2).collect());
    }
    continuations
}

/// The name of the first file, and where the counter is.
fn parse(stem: &str) -> Option<(&str, Range<usize>)> {
    let counted = stem.strip_suffix(')').unwrap_or(stem);
    let before = counted.trim_end_matches(|c: char| c.is_ascii_digit());
    let separators = ['@', '_', '-', ' ', '(', '#'];
    let without_word = ["X", "x", "part", "Part", "file"].iter().find_map(|word| {
        before.trim_end_matches(separators).strip_suffix(word).filter(|s| s.ends_with(separators))
    });
    let first = without_word.unwrap_or(before).trim_end_matches(separators);
    // A dash after a separator is a sign.
    let is_signed = before.strip_suffix('-').is_some_and(|rest| rest.ends_with(separators));
    (!is_signed && before.len() < counted.len()).then_some((first, before.len()..counted.len()))
}

/// The file that continues `path`, if there is one whose name can mean nothing else.
pub(crate) fn continuation(path: &Path) -> Option<PathBuf> {
    let with = |suffix: &str| {
        let mut name = path.file_stem()?.to_owned();
        name.extend([suffix.as_ref(), ".".as_ref(), path.extension()?]);
        Some(path.with_file_name(name))
    };
    ["@0001", "_X2"].into_iter().filter_map(with).find(|continuation| continuation.is_file())
}
