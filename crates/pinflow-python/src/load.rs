//! `load`.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Instant;

use pinflow::{Coded, Concat, DType, Fill, Hints, Layout, Report, Source};
use pinflow_formats::{Contents, Dataset, Tensors};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::conversion::Conversion;
use crate::dataset::{interruptible, warn_of};
use crate::error::OrRaise;
use crate::input::{self, Input, Origin};
use crate::recipient::{NewArray, Recipient};
use crate::shutdown::ActiveCall;
use crate::signals::{self, CancelFlag};
use crate::sync::lock;
use crate::{dtype, report, upload};

/// Below this size, an upload's fixed cost is larger than its copy.
const SMALL: usize = 1 << 20;
/// Small tensors are allocated in groups of this many, so that the first uploads start early.
const ALLOCATED_TOGETHER: usize = 64;

/// ``pinflow.load``, for the formats that the engine reads. ``select`` picks from tensors' names.
#[pyfunction]
pub fn load<'py>(
    path: &Bound<'py, PyAny>,
    dtype: Option<&Bound<'py, PyAny>>,
    device: Option<&Bound<'py, PyAny>>,
    framework: Option<&Bound<'py, PyAny>>,
    select: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let _call = ActiveCall::begin()?;
    let py = path.py();
    let paths = input::paths(path)?.ok_or_else(|| {
        PyTypeError::new_err(format!(
            "load takes a path or a list of paths, not {}",
            path.get_type()
        ))
    })?;
    let dtype = dtype::parse_optional(dtype)?;
    let recipient = Recipient::of(py, device, framework)?;
    match py.detach(|| interruptible().open_contents(&paths)).or_raise()? {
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

/// One for each tensor, set when the tensor has been allocated. `None` if the tensor is not wanted,
/// or is uploaded together with an earlier one.
type Slot = OnceLock<Option<Load>>;

/// One upload: of a tensor, or of several that lie side by side.
struct Load {
    array: Mutex<NewArray>,
    conversion: Conversion,
    /// The user's arrays, if they are several.
    parts: Vec<Arc<Py<PyAny>>>,
}

/// This thread allocates the `wanted` tensors, which takes the GIL, while others fill them.
fn load_tensors<'py>(
    py: Python<'py>,
    tensors: &Tensors,
    wanted: &[bool],
    recipient: &Recipient,
    floats: Option<DType>,
) -> PyResult<Bound<'py, PyDict>> {
    let start = Instant::now();
    warn_of(py, tensors.notices())?;
    floats.map_or(Ok(()), |to| dtype::check_conversion(DType::F32, to))?;
    let (names, datasets): (Vec<_>, Vec<_>) = tensors.iter().unzip();
    let layouts = tensors.layouts(floats).or_raise()?;
    let slots = Vec::from_iter(wanted.iter().map(|_| Slot::new()));
    let convert = |at: usize| {
        warn_of(py, datasets[at].notices())?;
        let asked = floats.filter(|&asked| asked == layouts[at].dtype());
        let conversion = recipient.conversion(py, datasets[at].layout().dtype(), asked)?;
        Ok((conversion.layout(&layouts[at])?, conversion))
    };
    let allocate = |positions: &[usize]| {
        let converted = positions.iter().copied().map(convert);
        let (layouts, conversions): (Vec<_>, Vec<_>) = converted.collect::<PyResult<_>>()?;
        let mut index = 0;
        for (array, parts) in recipient.final_arrays(py, &layouts)? {
            let count = parts.len().max(1);
            let load = Load { array: Mutex::new(array), conversion: conversions[index], parts };
            slots[positions[index]].get_or_init(|| Some(load));
            index += count;
        }
        PyResult::Ok(())
    };
    let is_small = |at: usize| wanted[at] && layouts[at].bytes() < SMALL;
    let positions = Vec::from_iter(0..wanted.len());
    let stored = |at: usize| datasets[at].layout().dtype();
    let runs = positions.chunk_by(|&a, &b| is_small(a) && is_small(b) && stored(a) == stored(b));
    let total = fill_during(py, tensors, &datasets, &slots, || {
        for positions in runs.flat_map(|run| run.chunks(ALLOCATED_TOGETHER)) {
            signals::check(py)?;
            if wanted[positions[0]] {
                allocate(positions)?;
            }
            positions.iter().for_each(|&at| _ = slots[at].get_or_init(|| None));
        }
        Ok(())
    })?;

    let loaded = PyDict::new(py);
    for (at, slot) in slots.into_iter().enumerate() {
        let Some(Load { array, parts, .. }) = slot.into_inner().flatten() else { continue };
        let array = array.into_inner().expect("a panic would have ended the load");
        loaded.set_item(names[at], recipient.deliver_in_same_stream(py, array)?)?;
        for (name, part) in names[at..].iter().zip(parts) {
            loaded.set_item(name, part.bind(py))?;
        }
    }
    if let Some(mut total) = total {
        total.elapsed = start.elapsed();
        report::keep(py, recipient.place, total)?;
    }
    Ok(loaded)
}

/// A tensor as a one-dimensional source.
struct Flat<'a>(&'a Dataset);

impl Source for Flat<'_> {
    fn layout(&self) -> Layout {
        let layout = self.0.layout();
        Layout::new(layout.dtype(), &[layout.len()]).expect("it is no larger than the tensor")
    }

    fn fill_range(&self, range: Range<usize>, out: &mut Fill<'_>) -> pinflow::Result<()> {
        self.0.fill_range(range, out)
    }

    fn hints(&self) -> Hints {
        self.0.hints()
    }

    fn coded(&self) -> Option<&dyn Coded> {
        self.0.coded()
    }
}

/// Fills each slot's array as soon as `allocate` has put it there, and sums the reports.
fn fill_during(
    py: Python<'_>,
    tensors: &Tensors,
    datasets: &[&Dataset],
    slots: &[Slot],
    allocate: impl FnOnce() -> PyResult<()>,
) -> PyResult<Option<Report>> {
    let stop = CancelFlag::default();
    let fill = |position: usize, tensor: &Dataset| {
        let Some(Load { array, conversion, parts }) = slots[position].wait() else {
            return Ok(None);
        };
        let source = if parts.is_empty() {
            conversion.apply(tensor)
        } else {
            let flat = datasets[position..][..parts.len()].iter().map(|&tensor| Flat(tensor));
            conversion.apply(Concat::new(flat)?)
        };
        lock(array).upload(signals::checked(source, || stop.check())).map(Some)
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
