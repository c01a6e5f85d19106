//! `upload`. It returns only when it has finished reading its source.

use pinflow::DType;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::Object;
use crate::array::{self, Array};
use crate::conversion::Conversion;
use crate::foreign::Foreign;
use crate::framework::{Allocates, Framework};
use crate::import::{import, not_an_array, note_write};
use crate::input::{Origin, Written};
use crate::place::Place;
use crate::recipient::{self, Recipient};
use crate::shutdown::ActiveCall;
use crate::stream::Stream;
use crate::{dtype, ndarray, report};

/// Copy an array to a device, and give it as a `pinflow.Array`.
///
/// ``array`` is a NumPy array of any strides and byte order, a tensor, anything with ``shape``,
/// ``dtype`` and slicing, or a list. It may change as soon as the call returns.
///
/// ``dtype`` converts on the way. ``device`` is ``"cuda:0"``, ``"opencl"``, ``"host"`` and so on.
/// The default is ``PINFLOW_DEVICE``, else the framework's current GPU if that is not 0, else that
/// of ``LOCAL_RANK``, else the best device that ``framework`` can use.
///
/// ``out`` is a device array of pinflow, PyTorch or CuPy, to write into and return. ``stream``
/// is the CUDA stream in which the result is used: beside the current one for a new array, and in
/// its place for ``out``. ``framework`` is ``"torch"``, ``"cupy"``, ``"jax"`` or ``"numpy"``, to get
/// an array that this library has allocated.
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
    let _call = ActiveCall::begin()?;
    let py = array.py();
    let dtype = dtype::parse_optional(dtype)?;
    if let Some(out) = out {
        let target = target(out, device, stream, framework)?;
        return upload_into(array, dtype, out, &target, stream).map(|()| out.clone());
    }
    let recipient = Recipient::of(py, device, framework)?;
    let named = stream.map(|stream| Stream::of(recipient.place, stream)).transpose()?;
    let origin = Origin::of(array, stream)?;
    origin.wait_until_filled(py, recipient.place, named.as_ref())?;
    let result = match named.zip(stream) {
        None => to_new(py, origin, &recipient, dtype)?,
        Some((named, owner)) => to_new_for_stream(origin, &recipient, dtype, named, owner)?,
    };
    derive(&recipient, result, array)
}

/// Tells the framework that `result` is a copy of `array`, for gradients.
pub fn derive<'py>(
    recipient: &Recipient,
    result: Object<'py>,
    array: &Object<'py>,
) -> PyResult<Object<'py>> {
    let py = array.py();
    match recipient.framework {
        Some(framework) if !array.is_exact_instance(ndarray::class(py)?) => {
            framework.call(intern!(py, "derive"), (result, array))
        }
        _ => Ok(result),
    }
}

/// ``upload``, for host memory that no queued copy can still be filling.
#[pyfunction]
pub fn upload_filled<'py>(
    array: &Object<'py>,
    device: Option<&Object<'py>>,
    framework: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let _call = ActiveCall::begin()?;
    let py = array.py();
    to_new(py, Origin::of(array, None)?, &Recipient::of(py, device, framework)?, None)
}

pub fn to_new<'py>(
    py: Python<'py>,
    origin: Origin,
    recipient: &Recipient,
    dtype: Option<DType>,
) -> PyResult<Object<'py>> {
    let stored = origin.layout();
    let conversion = recipient.conversion(py, stored.dtype(), dtype)?;
    let mut new = recipient.new_array(py, &conversion.layout(&stored)?)?;
    write(py, origin, recipient.place, &mut new, conversion)?;
    recipient.deliver_in_same_stream(py, new)
}

/// Like [`to_new`], for an array that is used in the `named` stream too, which `owner` keeps.
fn to_new_for_stream<'py>(
    origin: Origin,
    recipient: &Recipient,
    dtype: Option<DType>,
    named: Stream,
    owner: &Object<'py>,
) -> PyResult<Object<'py>> {
    let py = owner.py();
    if recipient.current_stream(py)?.is_some_and(|current| current.is(&named)) {
        return to_new(py, origin, recipient, dtype);
    }
    if let Some(framework) = recipient.framework.filter(|it| it.allocates == Allocates::InAnyStream)
    {
        let result = to_new(py, origin, recipient, dtype)?;
        framework.call(intern!(py, "use_in"), (&result, named.handle, owner))?;
        return Ok(result);
    }
    // The other frameworks cannot hold memory back for a second stream, so pinflow keeps owning it.
    let conversion = recipient.conversion(py, origin.layout().dtype(), dtype)?;
    recipient.share(py, to_ours(py, origin, recipient.place, conversion)?, named)
}

fn to_ours(
    py: Python<'_>,
    origin: Origin,
    place: &'static Place,
    conversion: Conversion,
) -> PyResult<pinflow::Array> {
    let mut array = array::allocate(py, place, &conversion.layout(&origin.layout())?)?;
    write(py, origin, place, &mut array, conversion).map(|()| array)
}

/// Returns once the origin has been read, since it may then change in any stream.
fn write(
    py: Python<'_>,
    origin: Origin,
    place: &'static Place,
    to: &mut pinflow::Array,
    conversion: Conversion,
) -> PyResult<()> {
    match origin.write_to(py, place, to, conversion)? {
        Written::FromHost(report) => report::keep(py, place, report),
        Written::OnDevice(from) => from.finish(py),
    }
}

/// The memory of an `out=`, which has to agree with the other arguments.
pub fn target(
    out: &Object<'_>,
    device: Option<&Object<'_>>,
    stream: Option<&Object<'_>>,
    framework: Option<&Object<'_>>,
) -> PyResult<Foreign> {
    let py = out.py();
    if framework.is_some() {
        return Err(PyValueError::new_err("out= is returned as it is, so give no framework="));
    }
    let target = import(out, stream)?.ok_or_else(|| not_an_array("out", out))?;
    // Plain host memory is a device's array only where `host` is the device.
    if device.is_some() || (target.on.is_none() && !out.is_instance_of::<Array>()) {
        let place = target.place(py)?;
        let wanted = Place::of(py, device, Framework::owning(out)?)?;
        if wanted != place {
            let message = format!("out is on {}, not on {}", place.name(), wanted.name());
            return Err(PyValueError::new_err(message));
        }
    }
    Ok(target)
}

/// Whether gradients would be wrong unless the library of `out` itself wrote `source` to it.
pub fn is_tracked<'py>(out: &Object<'py>, source: &Object<'py>) -> PyResult<bool> {
    Framework::owning(out)?.map_or(Ok(false), |it| it.tracks_writes_to(out, Some(source)))
}

fn upload_into(
    value: &Object<'_>,
    dtype: Option<DType>,
    out: &Object<'_>,
    target: &Foreign,
    stream: Option<&Object<'_>>,
) -> PyResult<()> {
    let py = value.py();
    let place = target.place(py)?;
    let origin = Origin::of(value, stream)?;
    target.check_takes(&origin.layout(), dtype)?;
    let named = target.stream().filter(|_| stream.is_some());
    origin.wait_until_filled(py, place, named)?;
    let conversion = Conversion::for_given(out, origin.layout().dtype(), target.layout.dtype())?;

    let is_tracked = is_tracked(out, value)?;
    if is_tracked || !target.is_dense() {
        let spare = to_ours(py, origin, place, conversion)?;
        return scatter(spare, value, out, target, named, is_tracked);
    }
    origin.memory().map_or(Ok(()), |memory| target.check_apart(memory))?;
    note_write(out)?;
    if let (Some(named), Origin::Host(_)) = (named, &origin)
        && !named.is_idle()?
        && let Some(mut landed) = recipient::landing(py, place, &target.layout)?
    {
        write(py, origin, place, &mut landed, conversion)?;
        return recipient::copy_into(py, &landed, target);
    }
    let mut to = target.borrow(py)?;
    write(py, origin, place, &mut to, conversion)?;
    // If no stream was named, any stream may read the array next.
    if named.is_none() { to.finish(py) } else { Ok(()) }
}

/// Copies `from`, which holds the values of `source`, into an `out` that has gaps or that autograd
/// tracks.
fn scatter(
    from: pinflow::Array,
    source: &Object<'_>,
    out: &Object<'_>,
    target: &Foreign,
    named: Option<&Stream>,
    is_tracked: bool,
) -> PyResult<()> {
    let py = out.py();
    if target.on.is_none() && !is_tracked {
        note_write(out)?;
        return ndarray::download(py, &from, target).map(drop);
    }
    let Some(framework) = Framework::owning(out)? else {
        let kind = out.get_type().name()?;
        let message = format!("a {kind} as out= has to be contiguous and in C order");
        return Err(PyValueError::new_err(message));
    };
    let from = Array::new(target.place(py)?, from);
    let stream = named.map(|named| named.handle);
    framework.call(intern!(py, "assign"), (out, from, stream, source)).map(drop)
}
