//! The kernel that copies whole records between two arrays, by a table of rows.

use crate::Result;
use crate::backend::{HostArgs, KernelSource};

pub(crate) fn kernel_source() -> KernelSource {
    super::portable_kernel("move_records", include_str!("move_records.cu"))
        .ptx(include_str!("move_records.ptx"))
        .host(on_host)
}

fn on_host(args: &HostArgs<'_>) -> Result<()> {
    let (to, from) = (args.output::<u8>(0)?, args.input::<u8>(1)?);
    let (moves, _) = args.input::<u32>(2)?.as_chunks::<2>();
    let number = |index| args.value::<u64>(index).map(|n| n as usize);
    let bytes = number(5)? * args.value::<u32>(6)? as usize;
    for rows in &moves[number(3)?..][..number(4)?] {
        let [write, read] = rows.map(|row| row as usize * bytes);
        to[write..][..bytes].copy_from_slice(&from[read..][..bytes]);
    }
    Ok(())
}
