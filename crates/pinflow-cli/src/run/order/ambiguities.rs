//! The signs that text which parses as a list of indices was meant as something else.

use super::excerpt;

/// What people put between groups of three digits, other than a point.
const GROUPING: [char; 5] = [',', '\'', ' ', '\u{a0}', '\u{202f}'];

/// A line's number and its start.
type Line = (usize, String);

#[derive(Default)]
pub struct Ambiguities {
    records: usize,
    /// Whether a header, or the start of a table as pandas writes it, names several columns.
    pub has_columns: bool,
    header_words: usize,
    /// How many lines have one index, and whether any of them is nothing but digits.
    singles: usize,
    any_plain: bool,
    /// The first line like `1.000`, where a thousand times as much is a record too.
    pointed: Option<Line>,
    rows: Option<Rows>,
}

/// What is known about the lines that have several indices.
struct Rows {
    first: Line,
    count: usize,
    /// The number of indices, while all have as many.
    width: Option<usize>,
    /// The next row's first index, while those count up from 0 or 1.
    next_label: Option<usize>,
    /// Whether all look like `1,234`, and whether any such number is a record.
    grouped: bool,
    plausible: bool,
    /// Whether all look like `3,0`.
    decimal: bool,
}

impl Ambiguities {
    pub fn new(records: usize) -> Self {
        Self { records, ..Self::default() }
    }

    pub fn note_header(&mut self, text: &str, words: usize) {
        self.has_columns = text.trim_end_matches([',', ';']).contains([',', ';', '\t']);
        self.header_words = words;
    }

    pub fn note_plain(&mut self) {
        self.singles += 1;
        self.any_plain = true;
    }

    /// Any other line, and the `indices` that it was read as.
    pub fn note(&mut self, line: usize, text: &str, indices: &[usize]) {
        let number = text.trim_matches(['"', ';']);
        match *indices {
            [] => {}
            [index] => {
                self.has_columns |= text == ",0" && self.singles == 0 && self.rows.is_none();
                self.singles += 1;
                if number.ends_with(".000")
                    && (1..1000).contains(&index)
                    && index * 1000 < self.records
                {
                    self.pointed.get_or_insert_with(|| (line, excerpt(text)));
                }
            }
            [label, ..] => {
                let rows = self.rows.get_or_insert_with(|| Rows {
                    first: (line, excerpt(text)),
                    count: 0,
                    width: Some(indices.len()),
                    next_label: (label <= 1).then_some(label),
                    grouped: true,
                    plausible: false,
                    decimal: true,
                });
                rows.count += 1;
                rows.width.take_if(|&mut width| width != indices.len());
                rows.next_label = rows.next_label.filter(|&next| next == label).map(|n| n + 1);
                let whole = ungrouped(number);
                rows.grouped &= whole.is_some();
                rows.plausible |= whole.is_some_and(|whole| whole < self.records);
                rows.decimal &= number.split_once(',').is_some_and(|(_, f)| f.parse() == Ok(0.0));
            }
        }
    }

    /// The number of an ambiguous line, and what else it could mean.
    pub fn first(&self) -> Option<(usize, String)> {
        const THOUSANDS: &str = "could be one number with a thousands separator";
        let said = |(line, text): &Line, why| Some((*line, format!("{text:?} {why}")));
        if let Some(line) = self.pointed.as_ref().filter(|_| self.any_plain) {
            return said(line, THOUSANDS);
        }
        let rows = self.rows.as_ref()?;
        let is_table = rows.count > 1 && self.singles == 0 && rows.width.is_some();
        // On its own, `12 345` is surely two indices.
        let spaced = self.singles == 0 && rows.first.1.contains(' ');
        let why = if self.has_columns || (is_table && rows.width == Some(self.header_words)) {
            "is a row of a table with several columns"
        } else if rows.grouped && rows.plausible && !spaced {
            THOUSANDS
        } else if is_table && rows.decimal {
            "could be one number with a decimal comma"
        } else if is_table && rows.next_label.is_some() {
            "could be a row of a table whose first column numbers the rows"
        } else {
            return None;
        };
        said(&rows.first, why)
    }
}

/// The number that `text` is, if it is groups of three digits.
fn ungrouped(text: &str) -> Option<usize> {
    const LONGEST: usize = 64;
    let (head, tail) = text.split_once(GROUPING).filter(|_| text.len() <= LONGEST)?;
    let in_threes = head.len() <= 3 && tail.split(GROUPING).all(|group| group.len() == 3);
    in_threes.then(|| text.replace(GROUPING, "").parse().ok())?
}
