//! `load`.

use std::sync::Mutex;
use std::time::Instant;

use pinflow::DType;
use pinflow_formats::{Contents, Tensors};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{OrRaise, warn};
use crate::input::{self, Input, Origin};
use crate::recipient::Recipient;
use crate::shutdown::Call;
use crate::signals::Watch;
use crate::sync::lock;
use crate::{dtype, report, upload};

/// Read a file straight to the device. A folder or a list of files is joined into one array.
///
/// It takes .npy, TIFF, MRC and MetaImage. A safetensors file, index, folder or list of shards
/// gives a dict by name, in which ``dtype`` converts only floats: indices, masks, quantised weights
/// and their scales stay.
/// ``dtype``, ``device`` and ``framework`` are otherwise as for `upload`.
#[pyfunction]
#[pyo3(signature = (path, dtype=None, device=None, *, framework=None))]
pub fn load<'py>(
    path: &Bound<'py, PyAny>,
    dtype: Option<&Bound<'py, PyAny>>,
    device: Option<&Bound<'py, PyAny>>,
    framework: Option<&Bound<'py, PyAny>>,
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
        Contents::Tensors(tensors) => Ok(load_tensors(py, &tensors, &recipient, dtype)?.into_any()),
        Contents::Array(dataset) => {
            upload::to_new(py, Origin::Host(Input::file(py, dataset)?), &recipient, dtype)
        }
    }
}

/// Allocates every tensor with the GIL, and then fills them without it, several at once.
fn load_tensors<'py>(
    py: Python<'py>,
    tensors: &Tensors,
    recipient: &Recipient,
    floats: Option<DType>,
) -> PyResult<Bound<'py, PyDict>> {
    let start = Instant::now();
    let own_notices = tensors.iter().flat_map(|(_, tensor)| tensor.notices());
    tensors.notices().iter().chain(own_notices).try_for_each(|notice| warn(py, notice))?;
    floats.map_or(Ok(()), |to| dtype::check_conversion(DType::F32, to))?;

    let mut arrays = Vec::new();
    for ((_, tensor), wanted) in tensors.iter().zip(tensors.layouts(floats).or_raise()?) {
        let asked = floats.filter(|&asked| asked == wanted.dtype());
        let conversion =
            recipient.conversion(py, pinflow::Source::layout(tensor).dtype(), asked)?;
        let array = recipient.final_array(py, &conversion.layout(&wanted)?)?;
        arrays.push((Mutex::new(array), conversion));
    }
    let watch = Watch::new();
    let reports = py.detach(|| {
        tensors.load_each(|position, tensor| {
            let (array, conversion) = &arrays[position];
            lock(array).upload(watch.over(conversion.apply(tensor)))
        })
    });
    let total = reports.or_raise()?.into_iter().reduce(|earlier, later| earlier + later);

    let loaded = PyDict::new(py);
    for ((name, _), (array, _)) in tensors.iter().zip(arrays) {
        let array = array.into_inner().expect("a panic would have ended the load");
        loaded.set_item(name, recipient.deliver(py, array)?)?;
    }
    if let Some(mut total) = total {
        total.elapsed = start.elapsed();
        report::keep(py, recipient.place, total)?;
    }
    Ok(loaded)
}
