//! `pinflow.Array`: device memory that pinflow owns, and the protocols that export it to frameworks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pinflow::{Api, Layout};
use pyo3::exceptions::{PyAttributeError, PyBufferError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};

use crate::dlpack::{self, Form, Location};
use crate::error::OrRaise;
use crate::export::{Consumer, Exportable};
use crate::place::Place;
use crate::stream::{self, Stream};
use crate::{deferred, dtype, ndarray};

/// An array on a device.
///
/// ``torch.from_dlpack``, ``cupy.from_dlpack`` and ``jax.dlpack.from_dlpack`` take it without a
/// copy, and their current stream waits for it. Its memory is reused only after the work that was
/// queued in that stream has finished.
#[pyclass(frozen, weakref, module = "pinflow")]
pub struct Array {
    pub exportable: Arc<Exportable>,
}

fn location(place: &Place) -> Location {
    let kind = match place.api() {
        Api::Host => dlpack::CPU,
        Api::Cuda => dlpack::CUDA,
        Api::OpenCl => dlpack::OPENCL,
        _ => dlpack::OTHER,
    };
    (kind, place.device.info().index as i32)
}

/// Fails unless other libraries can use the device's memory.
pub fn check_exportable(place: &Place) -> PyResult<()> {
    if matches!(place.api(), Api::Host | Api::Cuda) {
        return Ok(());
    }
    Err(PyBufferError::new_err(format!(
        "other libraries cannot use memory of {}. Use pinflow.download, or a CUDA or host device",
        place.name()
    )))
}

/// Allocates device memory that pinflow owns.
pub fn allocate(py: Python<'_>, place: &Place, layout: &Layout) -> PyResult<pinflow::Array> {
    deferred::with_room(py, place, || py.detach(|| place.device.array(layout.clone())).or_raise())
}

/// The length of the first axis, for `__len__`.
pub fn first_axis(layout: &Layout) -> PyResult<usize> {
    layout.shape().first().copied().ok_or_else(|| PyTypeError::new_err("a scalar has no length"))
}

/// Reads DLPack's `stream` argument.
fn consumer(py: Python<'_>, place: &Place, stream: Option<isize>) -> PyResult<Consumer> {
    check_exportable(place)?;
    match (place.api(), stream) {
        (Api::Host, None | Some(-1)) => Ok(Consumer::Cpu),
        (_, Some(-1)) => Ok(Consumer::Unknown),
        (_, None) => Stream::borrowed(place, stream::LEGACY).map(Consumer::Stream),
        (_, Some(handle @ 1..)) => {
            Stream::from_handle(py, place, handle as _).map(Consumer::Stream)
        }
        (_, Some(other)) => Err(PyValueError::new_err(format!(
            "DLPack forbids the stream {other}. CUDA's default stream is 1"
        ))),
    }
}

#[pymethods]
impl Array {
    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.exportable.layout.shape())
    }

    /// The NumPy type of the elements. For bfloat16 and 8-bit floats without ``ml_dtypes``, its name.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        dtype::to_python(py, self.exportable.layout.dtype())
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self) -> usize {
        self.exportable.layout.shape().len()
    }

    /// The number of elements.
    #[getter]
    fn size(&self) -> usize {
        self.exportable.layout.len()
    }

    /// The size in bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.exportable.layout.bytes()
    }

    /// The device's name, such as ``"cuda:0"``.
    #[getter]
    fn device(&self) -> String {
        self.exportable.place.name()
    }

    #[getter]
    fn _was_exported(&self) -> PyResult<bool> {
        self.exportable.was_exported()
    }

    #[getter]
    fn _version(&self) -> usize {
        self.exportable.version.load(Relaxed)
    }

    /// Wait until the data has arrived, and all work queued on it is done. Only timing code needs
    /// this.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.exportable.wait(py)
    }

    fn __len__(&self) -> PyResult<usize> {
        first_axis(&self.exportable.layout)
    }

    fn __repr__(&self) -> String {
        format!("<pinflow.Array: {} on {}>", self.exportable.layout, self.device())
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(false) {
            return Err(PyValueError::new_err("NumPy gets a pinflow.Array by a download, a copy"));
        }
        let py = this.py();
        let from = this.get().exportable.as_foreign(py, None)?;
        let (values, to) = ndarray::empty(py, &from.layout)?;
        ndarray::download(py, &*from.borrow(py)?, &to)?;
        dtype.map_or(Ok(values.clone()), |dtype| values.call_method1("astype", (dtype,)))
    }

    fn __dlpack_device__(&self) -> Location {
        location(self.exportable.place)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        this: &Bound<'py, Self>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<Location>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let py = this.py();
        let exportable = &this.get().exportable;
        let place = match dl_device.filter(|&wanted| wanted != location(exportable.place)) {
            None => exportable.place,
            Some((dlpack::CPU, 0)) if copy != Some(false) => Place::host(py)?,
            Some(wanted) => {
                return Err(PyBufferError::new_err(format!(
                    "an array on {} cannot be exported to DLPack device {wanted:?}",
                    exportable.place.name()
                )));
            }
        };
        let consumer = consumer(py, place, stream)?;
        let copied = copy == Some(true) || place != exportable.place;
        let versioned = max_version.is_some_and(|(major, _)| major >= 1);
        let form = if versioned { Form::Versioned { copied } } else { Form::Legacy };
        let exportable = if copied { &this.get().copy_to(py, place)? } else { exportable };
        let export = exportable.export(py, consumer)?;
        dlpack::export(
            py,
            export.address,
            Box::new(export),
            &exportable.layout,
            location(place),
            form,
        )
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.interface(py, Api::Host, Consumer::Cpu)
    }

    // Some consumers ignore the interface's stream, so this waits until the data has arrived.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = self.interface(py, Api::Cuda, Consumer::Unknown)?;
        interface.set_item("stream", py.None()).map(|()| interface)
    }
}

impl Array {
    pub fn new(place: &'static Place, array: pinflow::Array) -> Self {
        Self { exportable: Exportable::new(place, array) }
    }

    /// A copy on its own device, or on `host`.
    fn copy_to(&self, py: Python<'_>, place: &'static Place) -> PyResult<Arc<Exportable>> {
        let from = self.exportable.as_foreign(py, None)?;
        let mut to = allocate(py, place, &from.layout)?;
        if let Some(stream) = from.stream().filter(|_| place == self.exportable.place) {
            stream.queue.copy(&*from.borrow_unordered(py)?, &mut to).or_raise()?;
        } else {
            let source = ndarray::on_host(py, from)?.into_source()?;
            py.detach(|| to.upload(&source)).or_raise()?;
        }
        let copy = Exportable::new(place, to);
        copy.wait(py).map(|()| copy)
    }

    /// The entries that both array interfaces have. A consumer of either keeps this object alive.
    fn interface<'py>(
        &self,
        py: Python<'py>,
        api: Api,
        consumer: Consumer,
    ) -> PyResult<Bound<'py, PyDict>> {
        let Exportable { place, layout, .. } = &*self.exportable;
        let Some(typestr) = dtype::typestr(layout.dtype()).filter(|_| place.api() == api) else {
            let message = format!("{} has no array interface for {api}", self.__repr__());
            return Err(PyAttributeError::new_err(message));
        };
        let address = match self.exportable.export(py, consumer)?.address {
            // NumPy takes no null address, even for an empty array.
            0 if api == Api::Host => align_of::<u128>(),
            address => address,
        };
        let interface = PyDict::new(py);
        interface.set_item("data", (address, false))?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("typestr", typestr)?;
        interface.set_item("strides", py.None())?;
        interface.set_item("version", 3)?;
        Ok(interface)
    }
}
