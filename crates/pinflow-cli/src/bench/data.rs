//! Test data that differs at every position, made and checked on all cores.

use pinflow::{Error, ErrorKind, Result};

/// Element `index` of the test data. It is never zero, and exact as an `f32`.
pub fn value(index: usize) -> f32 {
    (((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) | 1) as f32
}

fn share(len: usize) -> usize {
    len.div_ceil(std::thread::available_parallelism().map_or(1, usize::from)).max(1 << 16)
}

pub fn fill<T: Send>(values: &mut [T], value: impl Fn(usize) -> T + Sync) {
    let (share, value) = (share(values.len()), &value);
    std::thread::scope(|scope| {
        for (part, values) in values.chunks_mut(share).enumerate() {
            scope.spawn(move || {
                values.iter_mut().zip(part * share..).for_each(|(v, i)| *v = value(i))
            });
        }
    });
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

/// Fails, naming `job` and the first wrong element, unless all are as expected.
pub fn check(job: &str, values: &[f32], expected: impl Fn(usize) -> f32 + Sync) -> Result<()> {
    let (share, expected) = (share(values.len()), &expected);
    let wrong = std::thread::scope(|scope| {
        let search = |start: usize| {
            scope.spawn(move || {
                (start..values.len().min(start + share)).find(|&i| values[i] != expected(i))
            })
        };
        let searches: Vec<_> = (0..values.len()).step_by(share).map(search).collect();
        let join = |search: std::thread::ScopedJoinHandle<_>| {
            search.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        searches.into_iter().find_map(join)
    });
    wrong.map_or(Ok(()), |i| {
        let message = format!("{job}: element {i} arrived as {}, not {}", values[i], expected(i));
        Err(Error::new(ErrorKind::Driver, message))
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
