//! `load`.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::Instant;

use pinflow::{DType, Layout, Report};
use pinflow_formats::{Contents, Dataset, Tensors};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{OrRaise, warn};
use crate::input::{self, Input, Origin};
use crate::recipient::{Conversion, NewArray, Recipient};
use crate::shutdown::Call;
use crate::signals::{self, Stop};
use crate::sync::lock;
use crate::{dtype, report, upload};

/// ``pinflow.load``, for the formats that the engine reads. ``select`` picks from tensors' names.
#[pyfunction]
pub fn load<'py>(
    path: &Bound<'py, PyAny>,
    dtype: Option<&Bound<'py, PyAny>>,
    device: Option<&Bound<'py, PyAny>>,
    framework: Option<&Bound<'py, PyAny>>,
    select: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let _call = Call::begin()?;
    let py = path.py();
    let paths = input::paths(path)?.ok_or_else(|| {
        PyTypeError::new_err(format!(
            "load takes a path or a list of paths, not {}",
            path.get_type()
        ))
    })?;
    let dtype = dtype::parse_optional(dtype)?;
    let recipient = Recipient::of(py, device, framework)?;
    match py.detach(|| input::interruptible().open_contents(&paths)).or_raise()? {
        Contents::Tensors(tensors) => {
            let names = Vec::from_iter(tensors.iter().map(|(name, _)| name));
            let wanted = match select {
                Some(select) => select.call1((names,))?.extract()?,
                None => vec![true; names.len()],
            };
            Ok(load_tensors(py, &tensors, &wanted, &recipient, dtype)?.into_any())
        }
        Contents::Array(_) if select.is_some() => Err(PyValueError::new_err(format!(
            "keys= picks tensors by name, but {path} holds one array"
        ))),
        Contents::Array(dataset) => {
            upload::to_new(py, Origin::Host(Input::file(py, dataset)?), &recipient, dtype)
        }
    }
}

/// For each name and type of a model's tensors, whether `load`'s ``dtype`` converts it.
#[pyfunction]
pub fn may_convert(tensors: Vec<(String, Bound<'_, PyAny>)>) -> PyResult<Vec<bool>> {
    let typed = tensors.iter().map(|(name, dtype)| Ok((name.as_str(), dtype::parse(dtype)?)));
    Ok(Tensors::may_convert(&typed.collect::<PyResult<Vec<_>>>()?))
}

/// A tensor's array once it has been allocated, or `None` if it is not to be loaded.
type Slot = OnceLock<Option<(Mutex<NewArray>, Conversion)>>;

/// This thread allocates the `wanted` tensors, which takes the GIL, while others fill them.
fn load_tensors<'py>(
    py: Python<'py>,
    tensors: &Tensors,
    wanted: &[bool],
    recipient: &Recipient,
    floats: Option<DType>,
) -> PyResult<Bound<'py, PyDict>> {
    let start = Instant::now();
    tensors.notices().iter().try_for_each(|notice| warn(py, notice))?;
    floats.map_or(Ok(()), |to| dtype::check_conversion(DType::F32, to))?;
    let layouts = tensors.layouts(floats).or_raise()?;
    let slots = Vec::from_iter(wanted.iter().map(|_| Slot::new()));
    let allocate = |tensor: &Dataset, layout: &Layout| {
        tensor.notices().iter().try_for_each(|notice| warn(py, notice))?;
        let asked = floats.filter(|&asked| asked == layout.dtype());
        let conversion = recipient.conversion(py, tensor.layout().dtype(), asked)?;
        let array = recipient.final_array(py, &conversion.layout(layout)?)?;
        PyResult::Ok((Mutex::new(array), conversion))
    };
    let total = fill_during(py, tensors, &slots, || {
        for (position, (_, tensor)) in tensors.iter().enumerate() {
            signals::check(py)?;
            let array =
                wanted[position].then(|| allocate(tensor, &layouts[position])).transpose()?;
            slots[position].get_or_init(|| array);
        }
        Ok(())
    })?;

    let loaded = PyDict::new(py);
    for ((name, _), slot) in tensors.iter().zip(slots) {
        let Some((array, _)) = slot.into_inner().flatten() else { continue };
        let array = array.into_inner().expect("a panic would have ended the load");
        loaded.set_item(name, recipient.deliver_at_once(py, array)?)?;
    }
    if let Some(mut total) = total {
        total.elapsed = start.elapsed();
        report::keep(py, recipient.place, total)?;
    }
    Ok(loaded)
}

/// Fills each slot's array as soon as `allocate` has put it there, and gives the total.
fn fill_during(
    py: Python<'_>,
    tensors: &Tensors,
    slots: &[Slot],
    allocate: impl FnOnce() -> PyResult<()>,
) -> PyResult<Option<Report>> {
    let stop = Stop::default();
    let fill = |position: usize, tensor: &Dataset| {
        let Some((array, conversion)) = slots[position].wait() else { return Ok(None) };
        lock(array).upload(signals::checked(conversion.apply(tensor), || stop.check())).map(Some)
    };
    let (running, ended) = mpsc::channel::<()>();
    let reports = thread::scope(|scope| {
        let loader =
            thread::Builder::new().name("pinflow-load".into()).spawn_scoped(scope, || {
                let _running = running;
                tensors.load_each(fill)
            })?;
        let has_ended =
            move |limit| Ok(ended.recv_timeout(limit) != Err(RecvTimeoutError::Timeout));
        let waited = catch_unwind(AssertUnwindSafe(|| {
            allocate().and_then(|()| signals::wait(py, has_ended))
        }));
        // After a failure, the loader still has to end.
        stop.request();
        slots.iter().for_each(|slot| _ = slot.get_or_init(|| None));
        let reports = py.detach(|| loader.join());
        waited.unwrap_or_else(|panic| resume_unwind(panic))?;
        reports.unwrap_or_else(|panic| resume_unwind(panic)).or_raise()
    })?;
    Ok(reports.into_iter().flatten().reduce(|earlier, later| earlier + later))
}
