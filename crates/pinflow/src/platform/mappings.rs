//! What the operating system says of the process's own memory.

/// Whether the page at `address` is known to be mapped without write access.
pub(crate) fn is_read_only(address: usize) -> bool {
    let mappings = std::fs::read("/proc/self/maps").unwrap_or_default();
    let read_only = |line: &str| {
        let (range, access) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&address).then(|| access.starts_with("r-"))
    };
    String::from_utf8_lossy(&mappings).lines().find_map(read_only).unwrap_or(false)
}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn constants_are_read_only_and_the_heap_is_not() {
    assert!(is_read_only("a constant".as_ptr().addr()));
    assert!(!is_read_only(String::from("a copy").as_ptr().addr()));
}
