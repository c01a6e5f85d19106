//! Allocations whose size a file decides. Where memory is short they fail, and do not abort.

use pinflow::{Bytes, Error, ErrorKind, Result};

/// `len` zeros.
pub(crate) fn zeroed(len: usize) -> Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| out_of_memory(len))
}

/// Fails unless `len` bytes can be allocated now. It goes before code that would abort instead.
pub(crate) fn check_room(len: usize) -> Result<()> {
    let mut probe = Vec::<u8>::new();
    probe.try_reserve_exact(len).map_err(|_| out_of_memory(len))?;
    // The compiler may otherwise remove the allocation, and assume that it succeeds.
    std::hint::black_box(&probe);
    Ok(())
}

/// [`Vec::push`].
pub(crate) fn push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    list.try_reserve(1).map_err(|_| out_of_memory(2 * size_of_val(&list[..])))?;
    list.push(item);
    Ok(())
}

fn out_of_memory(len: usize) -> Error {
    let message = format!(
        "it needs {} of memory at once, which this process cannot have. Is `ulimit -v` set?",
        Bytes(len)
    );
    Error::new(ErrorKind::OutOfMemory, message)
}
