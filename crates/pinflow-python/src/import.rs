//! Finding the memory behind a Python object, without a copy: by NumPy's array interface, DLPack or
//! the CUDA array interface.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pinflow::{Api, ByteOrder, Layout};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::Object;
use crate::array::Array;
use crate::dlpack::{self, CPU, CUDA, CUDA_HOST, CUDA_MANAGED, Imported, Location};
use crate::error::OrRaise;
use crate::foreign::{Foreign, HostSource};
use crate::framework::Framework;
use crate::place::Place;
use crate::stream::Stream;
use crate::{dtype, ndarray};

/// The array behind `value`, if it has one. `stream` holds the pending work on it. The default is
/// the current stream of its library.
pub fn import(value: &Object<'_>, stream: Option<&Object<'_>>) -> PyResult<Option<Foreign>> {
    let py = value.py();
    let numpy = ndarray::class(py)?;
    if value.is_instance(numpy)? {
        if !value.is_exact_instance(numpy) {
            numbers(py)?.call_method1("refuse_masked", (value,))?;
        }
        ndarray::import(value).map(Some)
    } else if let Ok(ours) = value.cast::<Array>() {
        let exportable = &ours.get().exportable;
        let named = stream.filter(|_| exportable.place.api() != Api::Host);
        let named = named.map(|named| Stream::of(exportable.place, named)).transpose()?;
        exportable.as_foreign(py, named).map(Some)
    } else if let Some(framework) = Framework::owning(value)? {
        from_framework(framework, value, stream).map(Some)
    } else if value.hasattr(intern!(py, "__dlpack__"))? {
        from_dlpack(value, stream).map(Some)
    } else if let Some(interface) = value.getattr_opt("__cuda_array_interface__")? {
        from_cuda_interface(value, interface.cast()?, stream).map(Some)
    } else {
        Ok(None)
    }
}

/// Like [`import`], but a device array with gaps is first made contiguous by its library, if
/// possible.
pub fn import_dense(value: &Object<'_>, stream: Option<&Object<'_>>) -> PyResult<Option<Foreign>> {
    let py = value.py();
    let array = import(value, stream)?;
    let Some(strided) = array.as_ref().filter(|array| array.on.is_some() && !array.is_dense())
    else {
        return Ok(array);
    };
    let Some(framework) = Framework::owning(value)? else { return Ok(array) };
    // The library copies in its current stream, which need not be the stream that writes the array.
    if stream.is_some() {
        strided.wait_for_stream(py)?;
    }
    let packed = framework.call(intern!(py, "packed"), (value,))?;
    if packed.is_none() { Ok(array) } else { import(&packed, None) }
}

/// The elements of `value` in host memory.
pub fn in_memory(value: &Object<'_>) -> PyResult<HostSource> {
    import(value, None)?.map_or_else(|| as_numbers(value), host_source)
}

/// A copy of a list, a scalar or a buffer.
pub fn as_numbers(value: &Object<'_>) -> PyResult<HostSource> {
    ndarray::import(&numbers(value.py())?.call_method1("as_numbers", (value,))?)?.into_source()
}

pub fn host_source(array: Foreign) -> PyResult<HostSource> {
    match &array.on {
        None => array.into_source(),
        Some((place, _)) => Err(PyTypeError::new_err(format!(
            "a source lies on the host, but this {} array is on {}",
            array.layout,
            place.name()
        ))),
    }
}

/// Like [`import`], for host memory that is to be overwritten.
pub fn host_output(out: &Object<'_>) -> PyResult<Option<Foreign>> {
    let array = import(out, None)?;
    if let Some(Foreign { on: Some((place, _)), .. }) = array {
        let message = format!("the output is on {}, not on the host", place.name());
        return Err(PyValueError::new_err(message));
    }
    if let Some(framework) = Framework::owning(out)?
        && framework.tracks_writes_to(out, None)?
    {
        let message = "the output has a gradient history, which would then be wrong. Detach it";
        return Err(PyValueError::new_err(message));
    }
    Ok(array)
}

pub fn not_an_array(name: &str, value: &Object<'_>) -> PyErr {
    PyTypeError::new_err(format!("{name} should be an array, not {}", value.get_type()))
}

/// Tells an array's library that pinflow is about to overwrite it.
pub fn note_write(out: &Object<'_>) -> PyResult<()> {
    if let Ok(ours) = out.cast::<Array>() {
        ours.get().exportable.version.fetch_add(1, Relaxed);
    } else if let Some(framework) = Framework::owning(out)? {
        framework.call(intern!(out.py(), "note_write"), (out,))?;
    }
    Ok(())
}

fn numbers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "pinflow._numbers"))
}

fn from_framework(
    framework: &Framework,
    value: &Object<'_>,
    stream: Option<&Object<'_>>,
) -> PyResult<Foreign> {
    let py = value.py();
    let exported = framework.call(intern!(py, "export"), (value,))?;
    let Some((capsule, is_copy)) = exported.extract::<Option<(Object<'_>, bool)>>()? else {
        let array = from_dlpack(value, stream)?;
        let is_mutable = framework.call(intern!(py, "is_mutable"), ())?.is_truthy()?;
        return Ok(Foreign { writable: array.writable && is_mutable, ..array });
    };
    let imported = dlpack::inspect(&capsule)?;
    let mut on = None;
    if let Some(place) = place_at(py, imported.location)? {
        let stream = match stream {
            Some(named) => Stream::of(place, named)?,
            None => Stream::current(py, place, framework)?.expect("an exporter shows its streams"),
        };
        on = Some((place, stream));
    }
    let array = Foreign { writable: !is_copy, ..from_capsule(capsule, imported, on) };
    // The export made its copy in the current stream. Make it again after the named stream's work.
    if is_copy && stream.is_some() && array.on.is_some() {
        array.wait_for_stream(py)?;
        return from_framework(framework, value, None);
    }
    Ok(array)
}

fn from_dlpack(value: &Bound<'_, PyAny>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Foreign> {
    let py = value.py();
    let options = PyDict::new(py);
    let mut on = None;
    if let Some(place) = place_at(py, value.call_method0("__dlpack_device__")?.extract()?)? {
        let stream =
            stream.map_or_else(|| Stream::own(place).or_raise(), |s| Stream::of(place, s))?;
        options.set_item("stream", stream.handle)?;
        on = Some((place, stream));
    }
    options.set_item("max_version", dlpack::VERSION)?;
    let capsule = value.call_method("__dlpack__", (), Some(&options)).or_else(|error| {
        if !error.is_instance_of::<PyTypeError>(py) {
            return Err(error);
        }
        options.del_item("max_version")?;
        value.call_method("__dlpack__", (), Some(&options))
    })?;
    let imported = dlpack::inspect(&capsule)?;
    if on.is_none() && place_at(py, imported.location)?.is_some() {
        return Err(PyValueError::new_err("the array says it is on the CPU, but exports a GPU's"));
    }
    Ok(from_capsule(capsule, imported, on))
}

fn from_capsule(
    capsule: Bound<'_, PyAny>,
    Imported { address, layout, strides, writable, .. }: Imported,
    on: Option<(&'static Place, Stream)>,
) -> Foreign {
    let owner = Arc::new(capsule.unbind());
    Foreign { address, layout, strides, order: ByteOrder::NATIVE, writable, on, owner }
}

/// The device at a DLPack location, unless that is host memory.
fn place_at(py: Python<'_>, location: Location) -> PyResult<Option<&'static Place>> {
    match location {
        (CPU | CUDA_HOST, _) => Ok(None),
        (CUDA | CUDA_MANAGED, index @ 0..) => Place::cuda(py, index as usize).map(Some),
        _ => Err(PyValueError::new_err(format!(
            "the array is on DLPack device {location:?}, but pinflow takes CPU and CUDA arrays"
        ))),
    }
}

fn from_cuda_interface(
    value: &Bound<'_, PyAny>,
    interface: &Bound<'_, PyDict>,
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<Foreign> {
    let py = value.py();
    let optional = |key| Ok::<_, PyErr>(interface.get_item(key)?.filter(|item| !item.is_none()));
    let required = |key| interface.as_any().get_item(key);
    if optional("mask")?.is_some() {
        return Err(PyTypeError::new_err("pinflow cannot move a masked array"));
    }
    let typestr = required("typestr")?;
    let shape: Vec<usize> = required("shape")?.extract()?;
    let layout = Layout::new(dtype::parse(&typestr)?, &shape).or_raise()?;
    let strides = optional("strides")?.map_or_else(|| Ok(layout.strides()), |s| s.extract())?;
    if strides.len() != shape.len() {
        return Err(PyValueError::new_err(format!("{layout} cannot have strides {strides:?}")));
    }
    let (address, read_only): (usize, bool) = required("data")?.extract()?;
    // The interface names no device. If this guess is wrong, the borrow fails and names the right
    // one.
    let default = Place::of(py, None, None)?;
    let place = if default.api() == Api::Cuda { default } else { Place::cuda(py, 0)? };
    let stream = match stream.cloned().or(optional("stream")?) {
        Some(stream) => Stream::of(place, &stream)?,
        None => Stream::own(place).or_raise()?,
    };
    let big_endian = typestr.extract::<&str>()?.starts_with('>');
    Ok(Foreign {
        address,
        layout,
        strides: strides.into(),
        order: if big_endian { ByteOrder::Big } else { ByteOrder::Little },
        writable: !read_only,
        on: Some((place, stream)),
        owner: Arc::new(value.clone().unbind()),
    })
}
