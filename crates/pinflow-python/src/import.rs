//! Finding the memory behind a Python object, without a copy: by NumPy's array interface, DLPack or
//! the CUDA array interface.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use pinflow::{Api, ByteOrder, Layout};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict, PyType};
use smallvec::SmallVec;

use crate::array::Array;
use crate::dlpack::{self, CPU, CUDA, CUDA_HOST, CUDA_MANAGED, Imported, Location};
use crate::dtype;
use crate::error::OrRaise;
use crate::foreign::{Foreign, Owner};
use crate::framework::{Torch, glue, loaded_module};
use crate::loan::{Consumer, Lender};
use crate::place::Place;
use crate::stream::Stream;

const SWAPPED: ByteOrder =
    if cfg!(target_endian = "little") { ByteOrder::Big } else { ByteOrder::Little };

/// The array behind `value`, if it has one. A `stream` is where the user says that its pending
/// work lies; by default that is its library's current stream.
pub fn import(
    value: &Bound<'_, PyAny>,
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<Option<Foreign>> {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = value.py();
    let ndarray = NDARRAY.import(py, "numpy", "ndarray")?;
    if value.is_instance(ndarray)? {
        if !value.is_exact_instance(ndarray) {
            glue(py)?.call_method1("refuse_masked", (value,))?;
        }
        from_numpy(value).map(Some)
    } else if let Ok(ours) = value.cast::<Array>() {
        from_lender(py, &ours.get().lender, stream).map(Some)
    } else if Torch::is_tensor(value)? {
        from_torch(value, stream).map(Some)
    } else if value.hasattr(intern!(py, "__dlpack__"))? {
        from_dlpack(value, stream).map(Some)
    } else if let Some(interface) = value.getattr_opt("__cuda_array_interface__")? {
        from_cuda_interface(value, interface.cast()?, stream).map(Some)
    } else {
        Ok(None)
    }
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

pub fn from_numpy(array: &Bound<'_, PyAny>) -> PyResult<Foreign> {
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
        _owner: Owner::Object(capsule.into_any().unbind()),
    })
}

/// Our own arrays are lent to ourselves, so that one path serves all, and no lock is held for long.
pub fn from_lender(
    py: Python<'_>,
    lender: &Arc<Lender>,
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<Foreign> {
    let Lender { place, layout, .. } = &**lender;
    let stream = match stream {
        _ if place.api() == Api::Host => None,
        Some(stream) => Some(Stream::of(place, stream)?),
        None => Some(Stream::own(place).or_raise()?),
    };
    let loan = lender.lend(py, stream.clone().map_or(Consumer::Cpu, Consumer::Stream))?;
    Ok(Foreign {
        address: loan.address,
        layout: layout.clone(),
        strides: layout.strides().into(),
        order: ByteOrder::NATIVE,
        writable: true,
        on: stream.map(|stream| (*place, stream)),
        _owner: Owner::Loan(loan),
    })
}

fn from_torch(tensor: &Bound<'_, PyAny>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Foreign> {
    let py = tensor.py();
    let torch = Torch::get(py)?;
    // Such a view's memory holds other values than the tensor does.
    let lazy = tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?
        || tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
    let resolved = || tensor.call_method0("resolve_conj")?.call_method0("resolve_neg");
    let plain = if lazy { resolved()? } else { tensor.clone() };
    let capsule = torch.to_capsule.bind(py).call1((plain,))?;
    let imported = dlpack::inspect(&capsule)?;
    let mut on = None;
    if let Some(place) = place_at(py, imported.location)? {
        let current = || torch.current_stream(py, place);
        on = Some((place, stream.map_or_else(current, |stream| Stream::of(place, stream))?));
    }
    let array = Foreign { writable: !lazy, ..from_capsule(capsule, imported, on) };
    // PyTorch resolves it in its current stream, so that is done again once the named one is through.
    if lazy && stream.is_some() && array.on.is_some() {
        array.wait_for_stream(py)?;
        return from_torch(tensor, None);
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
    let mut imported = dlpack::inspect(&capsule)?;
    if on.is_none() && place_at(py, imported.location)?.is_some() {
        return Err(PyValueError::new_err("the array says it is on the CPU, but exports a GPU's"));
    }
    // JAX's arrays are immutable, but its capsules do not say so.
    if let Some(jax) = loaded_module(intern!(py, "jax")) {
        imported.writable &= !value.is_instance(&jax.getattr("Array")?)?;
    }
    Ok(from_capsule(capsule, imported, on))
}

fn from_capsule(
    capsule: Bound<'_, PyAny>,
    Imported { address, layout, strides, writable, .. }: Imported,
    on: Option<(&'static Place, Stream)>,
) -> Foreign {
    let _owner = Owner::Object(capsule.unbind());
    Foreign { address, layout, strides, order: ByteOrder::NATIVE, writable, on, _owner }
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
    let default = Place::of(py, None)?;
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
        _owner: Owner::Object(value.clone().unbind()),
    })
}
