//! `upload` and `download`. Each returns only once it is done with the host's side.

use std::sync::Arc;

use pinflow::{DType, ErrorKind, Layout, Report, Source};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::array::Array;
use crate::error::OrRaise;
use crate::foreign::Foreign;
use crate::framework::{Framework, glue};
use crate::import::{from_lender, from_numpy, import};
use crate::loan::Lender;
use crate::place::Place;
use crate::signals::Watch;
use crate::source::Input;
use crate::stream::Stream;
use crate::{dtype, files, pinned, report};

/// Signals are looked at after this much of a download.
const SLAB: usize = 2 << 30;
/// The allocator serves smaller arrays from memory that is mostly resident already.
const WORTH_FAULTING_IN: usize = 32 << 20;

type Object<'py> = Bound<'py, PyAny>;

/// Copy an array to a device, and give it as a `pinflow.Array`.
///
/// ``array`` is a NumPy array of any strides and byte order, a tensor, anything with ``shape``,
/// ``dtype`` and slicing, or a list. It may change as soon as the call returns.
///
/// ``dtype`` converts on the way. ``device`` is ``"cuda:0"``, ``"opencl"``, ``"host"`` and so on;
/// by default ``PINFLOW_DEVICE``, or else the best there is. ``out`` is an array on a device, ours,
/// PyTorch's or CuPy's, to write into and return. ``stream`` is the CUDA stream in which the result
/// is used: beside the current one for a new array, and in its place for ``out``. ``framework`` is
/// ``"torch"``, ``"cupy"``, ``"jax"`` or ``"numpy"``, to get that library's own array.
#[pyfunction]
#[pyo3(signature = (array, dtype=None, device=None, out=None, stream=None, *, framework=None))]
pub fn upload<'py>(
    array: &Object<'py>,
    dtype: Option<&Object<'py>>,
    device: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    stream: Option<&Object<'py>>,
    framework: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let (py, dtype) = (array.py(), dtype::parse_optional(dtype)?);
    if let Some(out) = out {
        if framework.is_some() {
            return Err(PyValueError::new_err("out= is returned as it is, so give no framework="));
        }
        return upload_into(array, dtype, device, out, stream).map(|()| out.clone());
    }
    let place = Place::of(py, device)?;
    let framework = Framework::of(framework, place)?;
    let consumer = stream.map(|stream| Stream::of(place, stream)).transpose()?;
    framework.wrap(py, to_new(array, place, dtype, stream)?, consumer)
}

/// What an upload reads.
enum Origin {
    Host(Input),
    /// A dense array on the same device, with the type that is wanted.
    Device(Foreign),
}

impl Origin {
    fn of(
        value: &Object<'_>,
        place: &Place,
        dtype: Option<DType>,
        stream: Option<&Object<'_>>,
    ) -> PyResult<Self> {
        // `stream` is the result's. The source may be written there, or in its library's current one.
        if stream.is_some()
            && let Some(array) = import(value, stream)?.filter(|array| array.on.is_some())
        {
            array.wait_for_stream(value.py())?;
        }
        let Some(array) = import_dense(value, None)? else {
            if files::path(value)?.is_some() {
                return Err(PyTypeError::new_err("upload takes an array. For a file, use load"));
            }
            return Input::without_memory(value).map(Self::Host);
        };
        let same_type = dtype.is_none_or(|dtype| dtype == array.layout.dtype());
        if array.on.as_ref().is_some_and(|on| on.0 == place) && same_type && array.is_dense() {
            return Ok(Self::Device(array));
        }
        Ok(Self::Host(Input::Memory(on_host(value.py(), array)?.into_source()?)))
    }
}

/// Copies `value` to a new array.
pub fn to_new(
    value: &Object<'_>,
    place: &'static Place,
    dtype: Option<DType>,
    stream: Option<&Object<'_>>,
) -> PyResult<Arc<Lender>> {
    let py = value.py();
    match Origin::of(value, place, dtype, stream)? {
        Origin::Host(input) => {
            let (lender, report) = send(py, &input.into_source(true), place, dtype)?;
            report::keep(py, place, report).map(|()| lender)
        }
        Origin::Device(from) => {
            let mut to = py.detach(|| allocate(place, from.layout.clone())).or_raise()?;
            copy_on_device(py, &from, &mut to)?;
            Ok(Lender::new(place, to))
        }
    }
}

/// Copies a source to a new array.
pub fn send(
    py: Python<'_>,
    source: &dyn Source,
    place: &'static Place,
    dtype: Option<DType>,
) -> PyResult<(Arc<Lender>, Report)> {
    let layout = source.layout();
    let dtype = dtype.unwrap_or(layout.dtype());
    dtype::check_conversion(layout.dtype(), dtype)?;
    let (array, report) = py.detach(|| load(Watch::new().over(source), place, dtype)).or_raise()?;
    Ok((Lender::new(place, array), report))
}

/// The part of [`send`] that runs without the GIL.
pub fn load(
    source: impl Source,
    place: &Place,
    dtype: DType,
) -> pinflow::Result<(pinflow::Array, Report)> {
    let mut array = allocate(place, source.layout().with_dtype(dtype)?)?;
    array.upload(source).map(|report| (array, report))
}

fn allocate(place: &Place, layout: Layout) -> pinflow::Result<pinflow::Array> {
    let Place { device, limbo, .. } = place;
    limbo.tidy(device)?;
    device.array(layout.clone()).or_else(|error| match error.kind() {
        ErrorKind::OutOfMemory => limbo.empty(device).and_then(|()| device.array(layout)),
        _ => Err(error),
    })
}

/// It waits for the copy, since the source may then change in any stream.
fn copy_on_device(py: Python<'_>, from: &Foreign, to: &mut pinflow::Array) -> PyResult<()> {
    let (queue, from) = (from.on.as_ref().map(|on| &on.1.queue), from.borrow(py)?);
    queue.expect("the source is on a device").copy(&from, to).or_raise()?;
    from.finish(py)
}

fn upload_into(
    value: &Object<'_>,
    dtype: Option<DType>,
    device: Option<&Object<'_>>,
    out: &Object<'_>,
    stream: Option<&Object<'_>>,
) -> PyResult<()> {
    let py = value.py();
    let target = import(out, stream)?.ok_or_else(|| not_an_array("out", out))?;
    target.check_writable()?;
    let place = target.on.as_ref().map_or_else(|| Place::host(py), |on| Ok(on.0))?;
    // Plain host memory is a device's array only where `host` is the device.
    if device.is_some() || (target.on.is_none() && !out.is_instance_of::<Array>()) {
        let wanted = Place::of(py, device)?;
        if wanted != place {
            let message = format!("out is on {}, not on {}", place.name(), wanted.name());
            return Err(PyValueError::new_err(message));
        }
    }
    check_type(dtype, &target.layout)?;
    let dtype = Some(target.layout.dtype());

    if !target.is_dense() {
        let spare = to_new(value, place, dtype, stream)?;
        check_fits(&spare.layout, &target.layout)?;
        return scatter(spare, out, &target);
    }
    let mut to = target.borrow(py)?;
    match Origin::of(value, place, dtype, stream)? {
        Origin::Device(from) => {
            check_fits(&from.layout, &target.layout)?;
            check_apart(&from, &target)?;
            copy_on_device(py, &from, &mut to)?;
        }
        Origin::Host(input) => {
            if let Input::Memory(memory) = &input {
                check_apart(&memory.array, &target)?;
            }
            let source = input.into_source(true);
            check_fits(&source.layout(), &target.layout)?;
            let report = py.detach(|| to.upload(Watch::new().over(&source))).or_raise()?;
            report::keep(py, place, report)?;
        }
    }
    // With no stream named, any may read it next.
    if stream.is_none() || target.on.is_none() { to.finish(py) } else { Ok(()) }
}

/// Copies an array of ours into one with gaps, on the same device.
fn scatter(from: Arc<Lender>, out: &Object<'_>, target: &Foreign) -> PyResult<()> {
    let py = out.py();
    if target.on.is_none() {
        return fetch(py, &*from_lender(py, &from, None)?.borrow(py)?, target).map(drop);
    }
    // Its library copies in its current stream, which need not be the one that was named.
    target.wait_for_stream(py)?;
    glue(py)?.call_method1("assign", (out, Array { lender: from })).map(drop)
}

/// Copy an array from a device, and give it as a NumPy array.
///
/// ``x`` is ours, PyTorch's, CuPy's, JAX's, or any other with DLPack or the CUDA array interface.
/// The call waits for the work that is queued on it in its library's current stream, or in
/// ``stream``.
///
/// ``out`` is a NumPy array or CPU tensor of the same shape, with any strides and type, to write
/// into and return. With ``pinned``, the result lies in page-locked memory that is reused once it
/// is dropped, which is the quickest way to a new array. ``dtype`` converts on the way.
#[pyfunction]
#[pyo3(signature = (x, out=None, pinned=false, *, dtype=None, stream=None))]
pub fn download<'py>(
    x: &Object<'py>,
    out: Option<&Object<'py>>,
    pinned: bool,
    dtype: Option<&Object<'py>>,
    stream: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let (py, dtype) = (x.py(), dtype::parse_optional(dtype)?);
    let from = import_dense(x, stream)?.ok_or_else(|| not_an_array("x", x))?;
    let place = from.on.as_ref().map_or_else(|| Place::host(py), |on| Ok(on.0))?;
    let layout = from.layout.with_dtype(dtype.unwrap_or(from.layout.dtype())).or_raise()?;
    let out = match out {
        Some(_) if pinned => return Err(PyValueError::new_err("give out= or pinned=, not both")),
        Some(out) => out.clone(),
        None if pinned => pinned::empty(py, place, &layout)?,
        None => empty(py, &layout)?.0,
    };
    let to = import(&out, None)?.ok_or_else(|| not_an_array("out", &out))?;
    if let Some((place, _)) = to.on {
        return Err(PyValueError::new_err(format!("out is on {}, not on the host", place.name())));
    }
    to.check_writable()?;
    check_type(dtype, &to.layout)?;
    check_fits(&from.layout, &to.layout)?;
    check_apart(&from, &to)?;

    let report = if from.is_dense() {
        fetch(py, &*from.borrow(py)?, &to)?
    } else {
        let (source, host) = (on_host(py, from)?.into_source()?, Place::host(py)?);
        fetch(py, &py.detach(|| host.device.load(&source)).or_raise()?, &to)?
    };
    report::keep(py, place, report).map(|()| out)
}

fn fetch(py: Python<'_>, from: &pinflow::Array, to: &Foreign) -> PyResult<Report> {
    let (records, record) = (to.layout.records(), to.layout.record());
    let step = (SLAB / record.bytes().max(1)).max(1);
    let (mut first, mut total) = (0, None);
    loop {
        let end = records.min(first + step);
        let view = to.view_mut(Some(first..end))?;
        let report = py.detach(|| from.download_at(first * record.len(), view)).or_raise()?;
        if end == records {
            return Ok(report::sum(total, report));
        }
        (first, total) = (end, Some(report::sum(total, report)));
        py.check_signals()?;
    }
}

/// Like [`import`], but a device array with gaps is first packed by its library, if that can.
fn import_dense(value: &Object<'_>, stream: Option<&Object<'_>>) -> PyResult<Option<Foreign>> {
    let (py, array) = (value.py(), import(value, stream)?);
    let Some(gappy) = array.as_ref().filter(|array| array.on.is_some() && !array.is_dense()) else {
        return Ok(array);
    };
    // The library packs it in its current stream, which need not be the one that writes it.
    if stream.is_some() {
        gappy.wait_for_stream(py)?;
    }
    let packed = glue(py)?.call_method1("packed", (value,))?;
    if packed.is_none() { Ok(array) } else { import(&packed, None) }
}

/// The same array in host memory, with the same strides.
fn on_host(py: Python<'_>, array: Foreign) -> PyResult<Foreign> {
    if array.on.is_none() {
        return Ok(array);
    }
    let bytes = array.borrow_span(py)?;
    let (_, copy) = empty(py, bytes.layout())?;
    fetch(py, &bytes, &copy)?;
    drop(bytes);
    let address = copy.address + (array.address - array.span().start);
    Ok(Foreign { address, on: None, _owner: copy._owner, ..array })
}

/// A new NumPy array.
pub fn empty<'py>(py: Python<'py>, layout: &Layout) -> PyResult<(Object<'py>, Foreign)> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let arguments = (layout.shape(), dtype::to_numpy(py, layout.dtype())?);
    let values = EMPTY.import(py, "numpy", "empty")?.call1(arguments)?;
    let memory = from_numpy(&values)?;
    if layout.bytes() >= WORTH_FAULTING_IN {
        // SAFETY: the array is new and dense, and nobody else has it yet.
        let bytes = unsafe { std::slice::from_raw_parts_mut(memory.address as _, layout.bytes()) };
        py.detach(|| pinflow::fault_in(bytes));
    }
    Ok((values, memory))
}

pub fn not_an_array(name: &str, value: &Object<'_>) -> PyErr {
    PyTypeError::new_err(format!("{name} should be an array, not {}", value.get_type()))
}

fn check_type(dtype: Option<DType>, out: &Layout) -> PyResult<()> {
    match dtype.filter(|&dtype| dtype != out.dtype()) {
        Some(dtype) => Err(PyTypeError::new_err(format!("dtype is {dtype}, but out is {out}"))),
        None => Ok(()),
    }
}

fn check_fits(array: &Layout, out: &Layout) -> PyResult<()> {
    if array.shape() != out.shape() {
        let message = format!("the shapes differ: the array is {array}, but out is {out}");
        return Err(PyValueError::new_err(message));
    }
    dtype::check_conversion(array.dtype(), out.dtype())
}

fn check_apart(array: &Foreign, out: &Foreign) -> PyResult<()> {
    if array.overlaps(out) {
        return Err(PyValueError::new_err("out shares memory with the array. Copy one of them"));
    }
    Ok(())
}
