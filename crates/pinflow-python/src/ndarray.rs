//! NumPy's arrays, and downloads into host memory.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use pinflow::{ByteOrder, Layout, Report};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};
use smallvec::SmallVec;

use crate::error::{OrRaise, carry};
use crate::foreign::Foreign;
use crate::{dtype, report, signals};

const SWAPPED: ByteOrder =
    if cfg!(target_endian = "little") { ByteOrder::Big } else { ByteOrder::Little };
/// A download checks for signals after each part of this size.
const SLAB: usize = 2 << 30;
/// The allocator serves smaller arrays from memory that is mostly resident already.
const WORTH_FAULTING_IN: usize = 32 << 20;

pub fn class(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    NDARRAY.import(py, "numpy", "ndarray")
}

/// NumPy's `PyArrayInterface`, which is part of its stable interface and needs no linking.
#[repr(C)]
struct ArrayInterface {
    two: c_int,
    ndim: c_int,
    kind: c_char,
    item_size: c_int,
    flags: c_int,
    shape: *const isize,
    strides: *const isize,
    data: *mut u8,
}

pub fn import(array: &Bound<'_, PyAny>) -> PyResult<Foreign> {
    const NOT_SWAPPED: c_int = 0x200;
    const WRITABLE: c_int = 0x400;
    let py = array.py();
    let capsule = array.getattr(intern!(py, "__array_struct__"))?.cast_into::<PyCapsule>()?;
    // SAFETY: the capsule holds this structure, and a reference to the array.
    let interface = unsafe { capsule.pointer_checked(None)?.cast::<ArrayInterface>().as_ref() };
    // SAFETY: both arrays have a number for each axis.
    let axes = |of: *const isize| (0..interface.ndim as usize).map(move |i| unsafe { *of.add(i) });
    let dtype = dtype::from_kind((interface.kind as u8).into(), interface.item_size as usize)
        .map_or_else(|| dtype::parse(&array.getattr("dtype")?), Ok)?;
    let shape: SmallVec<[_; 4]> = axes(interface.shape).map(|len| len as usize).collect();
    Ok(Foreign {
        address: interface.data as usize,
        layout: Layout::new(dtype, &shape).or_raise()?,
        strides: axes(interface.strides).collect(),
        order: if interface.flags & NOT_SWAPPED == 0 { SWAPPED } else { ByteOrder::NATIVE },
        writable: interface.flags & WRITABLE != 0,
        on: None,
        owner: Arc::new(capsule.unbind()),
    })
}

/// A new NumPy array.
pub fn empty<'py>(py: Python<'py>, layout: &Layout) -> PyResult<(Bound<'py, PyAny>, Foreign)> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let arguments = (layout.shape(), dtype::to_numpy(py, layout.dtype())?);
    let values = EMPTY.import(py, "numpy", "empty")?.call1(arguments)?;
    let memory = import(&values)?;
    // SAFETY: the array is new and dense, and nobody else has it yet.
    unsafe { fault_in(py, &memory) };
    Ok((values, memory))
}

/// Makes the pages of a large array resident, on several threads.
///
/// # Safety
/// It is dense host memory that nobody else uses yet.
pub unsafe fn fault_in(py: Python<'_>, memory: &Foreign) {
    let len = memory.layout.bytes();
    if len >= WORTH_FAULTING_IN {
        // SAFETY: the caller guarantees that the memory is dense and unused.
        let bytes = unsafe { std::slice::from_raw_parts_mut(memory.address as _, len) };
        py.detach(|| pinflow::fault_in(bytes));
    }
}

/// Downloads `from` into host memory of the same shape.
pub fn download(py: Python<'_>, from: &pinflow::Array, to: &Foreign) -> PyResult<Report> {
    let check = || Python::attach(|py| signals::check(py).map_err(carry));
    py.detach(|| download_in_slabs(from, to, check)).or_raise()
}

/// Like [`download`], without the GIL. It ends early once `check` fails.
pub fn download_in_slabs(
    from: &pinflow::Array,
    to: &Foreign,
    check: impl Fn() -> pinflow::Result<()>,
) -> pinflow::Result<Report> {
    let records = to.layout.records();
    let record = to.layout.record();
    let step = (SLAB / record.bytes().max(1)).max(1);
    let mut first = 0;
    let mut total = None;
    loop {
        let end = records.min(first + step);
        let view = to.view_mut(Some(first..end)).map_err(carry)?;
        let report = from.download_at(first * record.len(), view)?;
        if end == records {
            return Ok(report::sum(total, report));
        }
        first = end;
        total = Some(report::sum(total, report));
        check()?;
    }
}

/// The same array in host memory, with the same strides.
pub fn on_host(py: Python<'_>, array: Foreign) -> PyResult<Foreign> {
    if array.on.is_none() {
        return Ok(array);
    }
    let bytes = array.borrow_span(py)?;
    let (_, copy) = empty(py, bytes.layout())?;
    download(py, &bytes, &copy)?;
    let address = copy.address + (array.address - array.span().start);
    Ok(Foreign { address, on: None, owner: copy.owner, ..array })
}
