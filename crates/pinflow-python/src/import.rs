//! Finding the memory behind a Python object, without a copy: by NumPy's array interface, DLPack or
//! the CUDA array interface.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pinflow::{Api, ByteOrder, Layout};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::Array;
use crate::dlpack::{self, CPU, CUDA, CUDA_HOST, CUDA_MANAGED, Imported, Location};
use crate::error::OrRaise;
use crate::foreign::{Foreign, Memory};
use crate::framework::Framework;
use crate::place::Place;
use crate::stream::Stream;
use crate::{dtype, ndarray};

type Object<'py> = Bound<'py, PyAny>;

/// The array behind `value`, if it has one. A `stream` is where the user says that its pending
/// work lies; by default that is its library's current stream.
pub fn import(value: &Object<'_>, stream: Option<&Object<'_>>) -> PyResult<Option<Foreign>> {
    let py = value.py();
    let numpy = ndarray::class(py)?;
    if value.is_instance(numpy)? {
        if !value.is_exact_instance(numpy) {
            numbers(py)?.call_method1("refuse_masked", (value,))?;
        }
        ndarray::import(value).map(Some)
    } else if let Ok(ours) = value.cast::<Array>() {
        let lender = &ours.get().lender;
        let named = stream.filter(|_| lender.place.api() != Api::Host);
        let named = named.map(|named| Stream::of(lender.place, named)).transpose()?;
        lender.as_foreign(py, named).map(Some)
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

/// Like [`import`], but a device array with gaps is first packed by its library, if that can.
pub fn import_dense(value: &Object<'_>, stream: Option<&Object<'_>>) -> PyResult<Option<Foreign>> {
    let py = value.py();
    let array = import(value, stream)?;
    let Some(gappy) = array.as_ref().filter(|array| array.on.is_some() && !array.is_dense()) else {
        return Ok(array);
    };
    let Some(framework) = Framework::owning(value)? else { return Ok(array) };
    // The library packs it in its current stream, which need not be the one that writes it.
    if stream.is_some() {
        gappy.wait_for_stream(py)?;
    }
    let packed = framework.call(intern!(py, "packed"), (value,))?;
    if packed.is_none() { Ok(array) } else { import(&packed, None) }
}

/// The elements of `value` in host memory.
pub fn in_memory(value: &Object<'_>) -> PyResult<Memory> {
    import(value, None)?.map_or_else(|| as_numbers(value), host_source)
}

/// A copy of a list, a scalar or a buffer.
pub fn as_numbers(value: &Object<'_>) -> PyResult<Memory> {
    ndarray::import(&numbers(value.py())?.call_method1("as_numbers", (value,))?)?.into_source()
}

pub fn host_source(array: Foreign) -> PyResult<Memory> {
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
        ours.get().lender.version.fetch_add(1, Relaxed);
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
    // The copy was made in the current stream, so it is made again once the named one is through.
    if is_copy && stream.is_some() && array.on.is_some() {
        array.wait_for_stream(py)?;
        return from_framework(framework, value, None);
    }
    Ok(array)
}

fn from_dlpack(value: &Bound<'_, PyAny>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Foreign> {
    let py = value.py();
    let (options, mut on) = (PyDict::new(py), None);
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
    // The interface names no device. If it is another, the borrow fails and says which.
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
