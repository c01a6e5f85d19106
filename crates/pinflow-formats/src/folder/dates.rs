//! Dates that end with their year, as `31-12-2023`. Read from left to right, they leave the order
//! of time.

use super::name::{Name, Value};

/// The first of two neighbours that may be out of the order of time.
///
/// `rows` are the names of one pattern in the order of their numbers, each with those numbers.
pub(super) fn first_out_of_order(rows: &[(&Name, &[Value])]) -> Option<usize> {
    let fields = rows.first()?.0.numbers.len();
    let mut readings = (0..fields.saturating_sub(2))
        .flat_map(|first| [[first + 2, first + 1, first], [first + 2, first, first + 1]])
        .filter(|&reading| rows.iter().all(|(name, _)| is_date(name, reading)));
    readings.find_map(|reading @ [year, ..]| {
        let fields = Vec::from_iter((0..year - 2).chain(reading));
        rows.array_windows().position(|[(_, a), (_, b)]| {
            fields.iter().map(|&at| &a[at]).gt(fields.iter().map(|&at| &b[at]))
        })
    })
}

/// Whether the numbers at these places can be a date, with one separator between each two.
fn is_date(name: &Name, [year, month, day]: [usize; 3]) -> bool {
    let is_within = |field, digits, range: std::ops::RangeInclusive<u32>| {
        let (whole, fraction) = name.digits(field);
        whole.len() <= digits
            && fraction.is_empty()
            && whole.parse().is_ok_and(|number| range.contains(&number))
    };
    let before =
        |field: usize| &name.stem[name.numbers[field - 1].span.end..name.numbers[field].span.start];
    is_within(year, 4, 1970..=2099)
        && is_within(month, 2, 1..=12)
        && is_within(day, 2, 1..=31)
        && matches!(before(year), "-" | "." | "_")
        && before(year) == before(year - 1)
}
