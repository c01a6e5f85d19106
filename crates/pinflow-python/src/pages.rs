//! The host memory of the weights that `pinflow.offload` has taken over.

use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::import::in_memory;
use crate::shutdown::ActiveCall;

/// One worker's part.
const PIECE: usize = 1 << 20;

/// A CRC of each piece of an array's memory.
#[pyfunction]
pub fn checksums(array: &Bound<'_, PyAny>) -> PyResult<Vec<u32>> {
    let _call = ActiveCall::begin()?;
    let memory = in_memory(array)?;
    let span = memory.array.span();
    let mut sums = vec![0; span.len().div_ceil(PIECE)];
    let sum = |(sum, start): (&mut u32, usize)| {
        let len = PIECE.min(span.end - start);
        // SAFETY: `memory` keeps the span. As with NumPy's own functions, the user leaves it
        // unchanged meanwhile.
        *sum = crc32fast::hash(unsafe { std::slice::from_raw_parts(start as _, len) });
        Ok(())
    };
    let pieces = sums.iter_mut().zip(span.clone().step_by(PIECE));
    array.py().detach(|| pinflow::parallel_for(pieces, sum)).or_raise()?;
    Ok(sums)
}

/// Gives an array's whole pages back to the system. They then hold zeros, or their file's bytes.
#[pyfunction]
pub fn discard(array: &Bound<'_, PyAny>) -> PyResult<()> {
    let _call = ActiveCall::begin()?;
    let memory = in_memory(array)?;
    memory.array.check_writable()?;
    #[cfg(target_os = "linux")]
    {
        // SAFETY: it only reads a setting.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let span = memory.array.span();
        let start = span.start.next_multiple_of(page);
        let len = span.end.saturating_sub(start) / page * page;
        // SAFETY: the pages lie within a writable array, so this is no more than a write to it. If
        // it fails, as for locked pages, they stay as they are.
        array.py().detach(|| unsafe { libc::madvise(start as _, len, libc::MADV_DONTNEED) });
    }
    Ok(())
}
