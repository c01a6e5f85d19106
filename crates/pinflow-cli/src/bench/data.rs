//! Test data that differs at every position, made and checked on all cores.

use pinflow::{Error, ErrorKind, Result, parallel_for};

/// Element `index` of the test data. It is never zero, and exact as an `f32`.
pub fn value(index: usize) -> f32 {
    (((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) | 1) as f32
}

/// The elements that a thread takes at a time.
const PART: usize = 1 << 18;

pub fn fill<T: Send>(values: &mut [T], value: impl Fn(usize) -> T + Sync) {
    let filled = parallel_for(values.chunks_mut(PART).enumerate(), |(part, values)| {
        values.iter_mut().zip(part * PART..).for_each(|(v, i)| *v = value(i));
        Ok(())
    });
    filled.expect("test data follows a formula");
}

/// An ordinary vector, in whatever pages the allocator gives.
pub fn pageable<T: Clone + Default + Send>(
    len: usize,
    value: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    let mut values = vec![T::default(); len];
    fill(&mut values, value);
    values
}

/// Fails, naming `job` and a wrong element, unless all are as expected.
pub fn check(job: &str, values: &[f32], expected: impl Fn(usize) -> f32 + Sync) -> Result<()> {
    parallel_for((0..values.len()).step_by(PART), |start| {
        let wrong = (start..values.len().min(start + PART)).find(|&i| values[i] != expected(i));
        wrong.map_or(Ok(()), |i| {
            let message =
                format!("{job}: element {i} arrived as {}, not {}", values[i], expected(i));
            Err(Error::new(ErrorKind::Driver, message))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_element_fails_the_check() {
        let mut values = pageable(300_000, value);
        check("copy", &values, value).unwrap();
        values[299_999] = values[299_998];
        assert!(check("copy", &values, value).unwrap_err().to_string().contains("element 299999"));
    }
}
