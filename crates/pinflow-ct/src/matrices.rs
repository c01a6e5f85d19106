//! Projection matrices from array files and from text.
//!
//! Text is read as people and spreadsheets write it, but nothing is guessed: every line of numbers
//! is one row or one whole matrix, and a line that is neither is an error that names it.

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use pinflow::{Error, Result};
use pinflow_formats::Format;

use crate::Matrix;

/// Room for a million matrices.
const MAX_BYTES: usize = 256 << 20;

/// Reads one matrix for each view, each given row by row.
///
/// An array file has the shape `[views, 3, 4]`, `[views, 12]` or `[3 * views, 4]`. Text has 4 or 12
/// numbers a line, between spaces, tabs, commas or semicolons. Square brackets, quotes, `#` comments and
/// titles above the numbers are skipped. Columns whose headings give their place, as `p11` to `p34`,
/// `m0` to `m11` or `x`, `y` and `z` do, may be in any order.
pub fn read_matrices(path: impl AsRef<Path>) -> Result<Vec<Matrix>> {
    let path = path.as_ref();
    let named = |error: Error| error.context(path.display());
    let is_array = pinflow_formats::split_name(path).1.is_some()
        || path.is_file() && pinflow_formats::detect(path).is_ok_and(|f| f != Format::Raw);
    let values = match is_array {
        true => from_array(&pinflow_formats::open(path)?),
        false => read_text(path).and_then(|text| from_text(&text)),
    };
    let matrix = |(view, rows): (usize, &[[f64; 4]; 3])| {
        let matrix = Matrix::from_rows(*rows);
        matrix.check_finite(view).map(|()| matrix).map_err(named)
    };
    values.map_err(named)?.as_chunks().0.as_chunks().0.iter().enumerate().map(matrix).collect()
}

fn from_array(array: &pinflow_formats::Dataset) -> Result<Vec<f64>> {
    let layout = array.layout();
    let shaped = matches!(layout.shape(), [_, 3, 4] | [_, 12] | [_, 4] | [12]);
    if !shaped || !layout.len().is_multiple_of(12) || layout.bytes() > MAX_BYTES {
        let message = format!("it holds {layout}, but matrices have the shape views x 3 x 4");
        return Err(Error::invalid(message));
    }
    let mut values = vec![0.0; layout.len()];
    pinflow::read_into(array, 0, &mut values).map(|()| values)
}

fn read_text(path: &Path) -> Result<String> {
    let not_text = || Error::invalid("it is neither a text file of matrices nor a .npy file");
    let text = pinflow_formats::open_text(path).map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidData => not_text(),
        _ => error.into(),
    })?;
    let mut bytes = Vec::new();
    if text.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES || bytes.contains(&0) {
        return Err(not_text());
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn from_text(text: &str) -> Result<Vec<f64>> {
    let mut values = Vec::new();
    let mut headings = Vec::new();
    let mut first = None;
    let mut ambiguous = None;
    let mut any_point = false;
    let mut decimal_comma = false;
    for (line, text) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        let fields = fields(text);
        let numbers: Vec<_> = fields.iter().filter_map(|field| number(field)).collect();
        // A row with a typing error in it must not be taken for a heading.
        let heading = first.is_none() && numbers.len() < 3 && numbers.len() < fields.len();
        if fields.is_empty() || heading {
            // NumPy writes its heading as a comment.
            headings.extend(first.is_none().then(|| (line, text.trim_start_matches(['#', '%']))));
            continue;
        }
        if let Some(field) = fields.iter().find(|field| number(field).is_none()) {
            let field: String = field.chars().take(40).collect();
            return Err(Error::invalid(format!(
                "line {line}: {field:?} is not a number like -1234.5 or 1.2e3. Start a comment with #"
            )));
        }
        for field in &fields {
            any_point |= field.contains('.');
            if may_be_thousands(field) {
                ambiguous.get_or_insert_with(|| format!("line {line}: {field:?}"));
            } else {
                decimal_comma |= field.contains(',');
            }
        }
        let (first_line, expected) = *first.get_or_insert((line, numbers.len()));
        let problem = match numbers.len() {
            found if found != expected => format!("line {first_line} has {expected}"),
            4 | 12 => {
                values.extend(numbers);
                continue;
            }
            _ => "a line is one row of 4, or a whole matrix of 12, row by row".into(),
        };
        let message = format!("line {line} has {} numbers, but {problem}", numbers.len());
        return Err(Error::invalid(message));
    }
    if let Some(place) = ambiguous.filter(|_| any_point || !decimal_comma) {
        return Err(Error::invalid(format!(
            "{place} may have a decimal comma or a thousands separator. Write it like 1234.5"
        )));
    }
    if let Some((_, columns)) = first {
        sort_columns(&mut values, columns, &headings)?;
    }
    match values.len() / 4 {
        0 => Err(Error::invalid("it holds no matrices: write 3 rows of 4 numbers for each view")),
        rows if rows.is_multiple_of(3) => Ok(values),
        rows => Err(Error::invalid(format!("it has {rows} rows, but each matrix takes 3"))),
    }
}

/// Puts each line of `columns` values into the order that one of the numbered `headings` gives.
fn sort_columns(values: &mut [f64], columns: usize, headings: &[(usize, &str)]) -> Result<()> {
    let places_in = |&(line, text): &(usize, &str)| {
        let names = Some(fields(text)).filter(|names| names.len() == columns)?;
        Some((line, column_places(&names)?))
    };
    let Some((line, places)) = headings.iter().find_map(places_in) else { return Ok(()) };
    let mut order = Vec::from_iter(0..columns);
    order.sort_by_key(|&column| &places[column]);
    // In a 3 x 4 matrix the first four places share a row, and in its transpose only three do.
    let row = |rank: usize| places[order[rank]].first();
    if columns == 12 && places[0].len() == 2 && row(0) != row(3) {
        return Err(Error::invalid(format!(
            "the headings in line {line} are not those of 3 rows and 4 columns. Name each column \
             by its row and then its column, as in p11 to p34"
        )));
    }
    for line in values.chunks_mut(columns) {
        let sorted = Vec::from_iter(order.iter().map(|&column| line[column]));
        line.copy_from_slice(&sorted);
    }
    Ok(())
}

/// The indices in each of `names`, if they differ only in those, or are x, y, z and one more.
fn column_places(names: &[String]) -> Option<Vec<Vec<usize>>> {
    let is_digit = |c: char| c.is_ascii_digit();
    let numbers = |name: &String| name.split(|c| !is_digit(c)).flat_map(str::parse).collect();
    let axis = |name: &String| ["x", "y", "z"].iter().position(|a| name.eq_ignore_ascii_case(a));
    let letters: HashSet<_> = names.iter().map(|name| name.replace(is_digit, "")).collect();
    let mut places: Vec<Vec<usize>> = match letters.len() {
        1 => names.iter().map(numbers).collect(),
        _ => names.iter().map(|name| vec![axis(name).unwrap_or(3)]).collect(),
    };
    // Twelve numbers in one run end at 11 or 12. Larger ones are a row and a column, as in p23.
    if places.len() == 12 && places.iter().all(|p| p.len() == 1) && places.iter().any(|p| p[0] > 12)
    {
        places = places.iter().map(|place| vec![place[0] / 10, place[0] % 10]).collect();
    }
    let distinct: HashSet<_> = places.iter().collect();
    (distinct.len() == names.len()).then_some(places)
}

/// A line's fields. A comma is a decimal mark where it is quoted, or where it lies inside one of the
/// 4 or 12 numbers that other separators give.
fn fields(line: &str) -> Vec<String> {
    let failed_cell = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"];
    let comment = |at: &usize| !failed_cell.iter().any(|cell| line[*at..].starts_with(cell));
    let line =
        &line[..line.match_indices('#').map(|hit| hit.0).find(comment).unwrap_or(line.len())];
    if line.trim_start().starts_with(['%', '`']) {
        return Vec::new();
    }
    let split = |at_commas: bool| {
        let mut quoted = false;
        let separator = |c: char| {
            quoted ^= c == '"';
            c.is_whitespace()
                || "\"';|[]{}\u{feff}\u{1a}".contains(c)
                || (c == ',' && at_commas && !quoted)
        };
        line.split(separator).filter(|field| !field.is_empty()).map(str::to_owned).collect()
    };
    let spaced: Vec<String> = split(false);
    let whole = matches!(spaced.len(), 4 | 12) && spaced.iter().all(|f| number(f).is_some());
    if whole { spaced } else { split(true) }
}

fn may_be_thousands(field: &str) -> bool {
    field.trim_start_matches(['-', '−', '+']).split_once(',').is_some_and(|(lead, rest)| {
        (1..=3).contains(&lead.len()) && !lead.starts_with('0') && rest.len() == 3
    })
}

fn number(field: &str) -> Option<f64> {
    if field.starts_with(',') || field.ends_with(',') {
        return None;
    }
    field.replace('−', "-").replace(['d', 'D'], "e").replace(',', ".").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::from_text;

    #[test]
    fn text_gives_the_same_matrix_however_it_was_saved() {
        let expected = [1.5, -2.0, 3e-3, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 11.0, 12.25];
        for text in [
            "1.5 -2 3e-3 4\n5 6 7 8\n9 10 11 12.25",
            "\u{feff}Scan 7\r\na,b,c,d\r\n1.5,-2,3E-03,4,\r\n,,,\r\n5,6,7,8\r\n9,10,11,12.25\r\n",
            "1,5;−2;0,003;4\r5;6;7;8\r9;10;11;12,25\r",
            "\"1,5\",-2,\"0,003\",4\n5,6,7,8\n9,10,11,\"12,25\"",
            "[[[1.5, -2., 3.e-03, 4.],\n [5., 6., 7., 8.],\n [9., 10., 11., 12.25]]]",
            "# one view\n1.5\t-2\t3D-3\t+4\t5\t6\t7\t8\t9\t10\t11\t12.25 # the first",
            "z,Y,x,offset\n0.003,-2,1.5,4\n7,6,5,8\n11,10,9,12.25",
            "# p11 p21 p31 p12 p22 p32 p13 p23 p33 p14 p24 p34\n1.5 5 9 -2 6 10 3e-3 7 11 4 8 12.25",
            "A_2_3,A_0_0,A_0_1,A_0_2,A_0_3,A_1_0,A_1_1,A_1_2,A_1_3,A_2_0,A_2_1,A_2_2\n\
             12.25,1.5,-2,3e-3,4,5,6,7,8,9,10,11",
            "m1 m10 m11 m12 m2 m3 m4 m5 m6 m7 m8 m9\n1.5 10 11 12.25 -2 3e-3 4 5 6 7 8 9",
        ] {
            assert_eq!(from_text(text).unwrap(), expected, "{text:?}");
        }
    }

    #[test]
    fn text_that_is_not_matrices_is_refused_with_its_line() {
        for (text, words) in [
            ("1 2 3 4\r\n5 6 7\r\n", "line 2 has 3 numbers, but line 1 has 4"),
            ("1 2 3 4O\n", "line 1: \"4O\" is not a number"),
            ("1,2,(3),4\n", "\"(3)\" is not a number"),
            ("#N/A,2,3,4\n", "\"#N/A\" is not a number"),
            ("1.5,2,3,\"4,250\"\n", "line 1: \"4,250\" may have a decimal comma"),
            ("1 2 3\n", "one row of 4"),
            ("1;2;3;1.234,5\n", "line 1 has 5 numbers"),
            ("1 2 3 4\n5 6 7 8\n", "2 rows"),
            (
                "m11 m12 m13 m21 m22 m23 m31 m32 m33 m41 m42 m43\n1 2 3 4 5 6 7 8 9 10 11 12",
                "line 1 are not those of 3 rows and 4 columns",
            ),
            ("nothing\n", "no matrices"),
        ] {
            let message = from_text(text).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
