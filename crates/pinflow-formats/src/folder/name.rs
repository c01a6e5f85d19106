//! A file's name as a pattern of words, and the numbers between them.

use std::cmp::Ordering;
use std::ops::Range;
use std::path::Path;

use crate::format::extension;
use crate::message::file_name;

/// Stands for a number in a pattern. No file's name can hold it.
pub(super) const NUMBER: char = '/';

/// Sorts runs of digits by value, and letters without regard to case.
pub(super) fn natural_key(name: &[u8]) -> Vec<u8> {
    let mut key = Vec::with_capacity(name.len() + 4);
    for run in name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()) {
        if run[0].is_ascii_digit() {
            let digits = &run[run.iter().take_while(|&&digit| digit == b'0').count()..];
            key.extend([b'0', digits.len() as u8].iter().chain(digits));
        } else {
            key.push(run[0].to_ascii_lowercase());
        }
    }
    key
}

/// The name without the extension that gives its format. A number in that place stays.
pub(super) fn stem(path: &Path) -> String {
    let name = file_name(path);
    let stem = match extension(path) {
        extension if extension.bytes().all(|c| c.is_ascii_digit()) => &name,
        _ => name.rsplit_once('.').map_or(&*name, |(stem, _)| stem),
    };
    stem.strip_suffix(".ome").unwrap_or(stem).replace('\u{2212}', "-")
}

pub(super) struct Name {
    pub stem: String,
    /// The words in lower case, with [`NUMBER`] for each number and the dashes before it.
    pub pattern: String,
    pub numbers: Vec<Number>,
}

/// A number as it is written. Whether a dash is a sign, and a dot a decimal point, depends on the
/// other names.
pub(super) struct Number {
    /// In the stem, with the sign.
    pub span: Range<usize>,
    pub sign: Option<Sign>,
    whole: Range<usize>,
    /// The digits after a dot or a comma.
    fraction: Range<usize>,
    exponent: Option<i32>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sign {
    Plus,
    /// A dash at the start or after a separator, as in `tilt_-5`.
    Minus,
    /// As in `tilt-5` and `image-5`.
    DashAfterLetter,
    /// As in `tilt--5` and `image--005`.
    DashAfterDash,
}

impl Name {
    pub fn parse(stem: String) -> Self {
        let mut pattern = String::new();
        let mut numbers = Vec::new();
        let mut done = 0;
        while let Some(found) = stem[done..].find(|c: char| c.is_ascii_digit()) {
            let number = Number::parse(&stem, done + found);
            pattern += &stem[done..number.span.start].trim_end_matches('-').to_lowercase();
            pattern.push(NUMBER);
            done = number.span.end;
            numbers.push(number);
        }
        pattern += &stem[done..].to_lowercase();
        Self { stem, pattern, numbers }
    }

    /// Takes a dash between a letter and the number at `field` as no sign.
    pub fn drop_separator(&mut self, field: usize) {
        let number = &mut self.numbers[field];
        if number.sign.take_if(|sign| *sign == Sign::DashAfterLetter).is_some() {
            number.span.start += 1;
        }
    }

    /// The digits before and after the point of the number at `field`.
    pub fn digits(&self, field: usize) -> (&str, &str) {
        let number = &self.numbers[field];
        (&self.stem[number.whole.clone()], &self.stem[number.fraction.clone()])
    }

    /// Whether that number is written as only a real number can be.
    pub fn is_surely_real(&self, field: usize, signed: bool) -> bool {
        let number = &self.numbers[field];
        // A comma also separates coordinates, which may be negative.
        let has_comma = self.stem[number.whole.end..].starts_with(',');
        number.exponent.is_some() || (signed && number.sign.is_some() && !has_comma)
    }

    /// The value of that number. With `signed`, a dash before it is a sign.
    pub fn value(&self, field: usize, signed: bool) -> Value {
        let number = &self.numbers[field];
        let (whole, fraction) = self.digits(field);
        let negative = signed && number.sign.is_some_and(|sign| sign != Sign::Plus);
        Value::new(negative, whole, fraction, number.exponent.unwrap_or(0))
    }
}

impl Number {
    /// The number whose first digit is at `start`.
    fn parse(stem: &str, start: usize) -> Self {
        let bytes = stem.as_bytes();
        let digits = |from: usize| {
            from..from + bytes[from..].iter().take_while(|c| c.is_ascii_digit()).count()
        };
        let whole = digits(start);
        let goes_on = |at: usize, point| matches!(bytes[at..], [p, b'0'..=b'9', ..] if p == point);
        let mut fraction = whole.end..whole.end;
        for point in [b'.', b','].into_iter().filter(|&point| goes_on(whole.end, point)) {
            // Three parts are a date or a version.
            let is_later_part = matches!(bytes[..start], [.., b'0'..=b'9', p] if p == point);
            if !is_later_part && !goes_on(digits(whole.end + 1).end, point) {
                fraction = digits(whole.end + 1);
            }
        }
        let power = match bytes[fraction.end..] {
            [b'e' | b'E', b'+' | b'-', ..] => Some(fraction.end + 1..digits(fraction.end + 2).end),
            _ => None,
        };
        let power = power.filter(|power| (2..=4).contains(&power.len()));
        let mut before = stem[..start].chars().rev();
        let sign = match (before.next(), before.next()) {
            // As in a date.
            (_, Some('0'..='9')) => None,
            (Some('+'), _) => Some(Sign::Plus),
            (Some('-'), Some('-')) => Some(Sign::DashAfterDash),
            (Some('-'), Some(c)) if c.is_alphabetic() || ")]".contains(c) => {
                Some(Sign::DashAfterLetter)
            }
            (Some('-'), _) => Some(Sign::Minus),
            _ => None,
        };
        let end = power.as_ref().map_or(fraction.end, |power| power.end);
        let exponent = power.and_then(|power| stem[power].parse().ok());
        Self { span: start - usize::from(sign.is_some())..end, sign, whole, fraction, exponent }
    }
}

/// An exact decimal number: `0.DIGITS` times ten to the power of `magnitude`.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Value {
    /// -1, 0 or 1.
    sign: i8,
    magnitude: i32,
    digits: String,
}

impl Value {
    pub fn new(negative: bool, whole: &str, fraction: &str, exponent: i32) -> Self {
        let all = [whole, fraction].concat();
        let zeros = all.len() - all.trim_start_matches('0').len();
        match all.trim_matches('0') {
            "" => Self { sign: 0, magnitude: 0, digits: String::new() },
            digits => Self {
                sign: if negative { -1 } else { 1 },
                magnitude: whole.len() as i32 - zeros as i32 + exponent,
                digits: digits.into(),
            },
        }
    }

    pub fn to_f64(&self) -> f64 {
        let size = format!("0.{}e{}", self.digits, self.magnitude).parse().unwrap_or(0.0);
        f64::from(self.sign) * size
    }
}

impl Ord for Value {
    fn cmp(&self, other: &Self) -> Ordering {
        let by_size = || (self.magnitude, &self.digits).cmp(&(other.magnitude, &other.digits));
        self.sign
            .cmp(&other.sign)
            .then_with(|| if self.sign < 0 { by_size().reverse() } else { by_size() })
    }
}

impl PartialOrd for Value {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_sort_by_value_however_long_or_padded() {
        let sorted =
            ["a0", "a2", "A03", "a10", "a10b1", "a10b12", "a99999999999999999999999", "b1"];
        let mut names = sorted;
        names.reverse();
        names.sort_by_key(|name| natural_key(name.as_bytes()));
        assert_eq!(names, sorted);
    }
}
