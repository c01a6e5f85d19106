//! `start_upload` and `start_download`.

use std::time::Duration;

use pinflow::{Report, Source};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::Object;
use crate::conversion::Conversion;
use crate::download::Request;
use crate::error::OrRaise;
use crate::foreign::{Borrowed, Foreign};
use crate::import::note_write;
use crate::input::{Input, Origin};
use crate::job::{Check, Job, Start, Work};
use crate::place::Place;
use crate::recipient::{NewArray, Recipient};
use crate::shutdown::ActiveCall;
use crate::signals;
use crate::sliced::AccessPattern;
use crate::stream::Stream;
use crate::{dtype, ndarray, upload};

#[pyfunction]
pub fn start_upload<'py>(
    array: &Object<'py>,
    dtype: Option<&Object<'py>>,
    device: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    framework: Option<&Object<'py>>,
) -> PyResult<Job> {
    let _call = ActiveCall::begin()?;
    let py = array.py();
    let input = match Origin::of(array, None)? {
        Origin::Host(input) => input,
        Origin::Device(on_device) => {
            let result = upload::upload(array, dtype, device, out, None, framework)?;
            return Ok(Job::finished(on_device.place(py)?, result));
        }
    };
    let asked = dtype::parse_optional(dtype)?;
    let stored = input.layout();
    let (place, conversion, to, mut behind) = match out {
        Some(out) => {
            let target = upload::target(out, device, None, framework)?;
            target.check_takes(&stored, asked)?;
            check_direct(&input, array, out, &target)?;
            note_write(out)?;
            let to = To::Given(target.borrow_unordered(py)?, out.clone().unbind());
            let behind = Vec::from_iter(target.stream().cloned());
            let conversion = Conversion::for_given(out, stored.dtype(), target.layout.dtype())?;
            (target.place(py)?, conversion, to, behind)
        }
        None => {
            let recipient = Recipient::of(py, device, framework)?;
            let conversion = recipient.conversion(py, stored.dtype(), asked)?;
            let new = recipient.new_array(py, &conversion.layout(&stored)?)?;
            let to = To::New(new, recipient, array.clone().unbind());
            (recipient.place, conversion, to, Vec::new())
        }
    };
    if let Input::Memory(memory) = &input {
        behind.extend(memory.array.streams_that_may_copy(py, place)?);
    }
    let is_slow = matches!(input, Input::Sliced(_));
    let work = Upload { source: input.into_source(conversion, AccessPattern::InOrder), to };
    Job::start(py, Start { place, is_upload: true, behind, is_slow }, work)
}

/// Fails unless the engine can fill `out` without the library that owns it.
fn check_direct<'py>(
    input: &Input,
    array: &Object<'py>,
    out: &Object<'py>,
    target: &Foreign,
) -> PyResult<()> {
    if upload::is_tracked(out, array)? || !target.is_dense() {
        return Err(PyValueError::new_err(
            "start_upload needs an out that is contiguous and that no gradient passes through. Use upload",
        ));
    }
    match input {
        Input::Memory(memory) => target.check_apart(&memory.array),
        _ => Ok(()),
    }
}

struct Upload {
    source: Box<dyn Source>,
    to: To,
}

enum To {
    /// A new array, and the user's source, which autograd links it to.
    New(NewArray, Recipient, Py<PyAny>),
    Given(Borrowed, Py<PyAny>),
}

impl Work for Upload {
    fn run(&mut self, check: Check<'_>) -> pinflow::Result<Report> {
        let array: &mut pinflow::Array = match &mut self.to {
            To::New(array, ..) => array,
            To::Given(array, _) => array,
        };
        let report = array.upload(signals::checked(&self.source, check));
        // Also after a failure, since the array's owner may then reuse the memory.
        while !array.wait_timeout(Duration::from_secs(1))? {}
        report
    }

    fn finish(self: Box<Self>, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self.to {
            To::New(array, recipient, source) => {
                upload::derive(&recipient, recipient.deliver(py, array)?, source.bind(py))
                    .map(Bound::unbind)
            }
            To::Given(_, out) => Ok(out),
        }
    }
}

#[pyfunction]
pub fn start_download<'py>(
    x: &Object<'py>,
    out: Option<&Object<'py>>,
    pinned: bool,
    dtype: Option<&Object<'py>>,
    framework: Option<&Object<'py>>,
) -> PyResult<Job> {
    let _call = ActiveCall::begin()?;
    let py = x.py();
    let request = Request::of(x, out, pinned, dtype, None, framework)?;
    let place = request.from.place(py)?;
    let snapshot = if request.is_direct() { snapshot(py, place, &request.from)? } else { None };
    let Some((snapshot, stream)) = snapshot else {
        return request.run(py).map(|result| Job::finished(place, result));
    };
    let mut behind = vec![stream];
    behind.extend(request.to.streams_that_may_copy(py, place)?);
    let work = Download { snapshot: Some(snapshot), to: request.to, result: request.result };
    Job::start(py, Start { place, is_upload: false, behind, is_slow: false }, work)
}

/// Queues a copy of a dense array on its device, if there is room, and gives the copy and its stream.
/// Later work in that stream may then change the array, as after the framework's own download.
fn snapshot(
    py: Python<'_>,
    place: &'static Place,
    from: &Foreign,
) -> PyResult<Option<(pinflow::Array, Stream)>> {
    let Some(stream) = from.stream().filter(|_| place.gpu().is_some()) else {
        return Ok(None);
    };
    let Ok(mut copy) = py.detach(|| place.device.array(from.layout.clone())) else {
        return Ok(None);
    };
    stream.queue.copy(&*from.borrow_unordered(py)?, &mut copy).or_raise()?;
    Ok(Some((copy, stream.clone())))
}

struct Download {
    /// Freed as soon as it has been read.
    snapshot: Option<pinflow::Array>,
    to: Foreign,
    result: Py<PyAny>,
}

impl Work for Download {
    fn run(&mut self, check: Check<'_>) -> pinflow::Result<Report> {
        let snapshot = self.snapshot.take().expect("a job runs once");
        ndarray::download_in_slabs(&snapshot, &self.to, check)
    }

    fn finish(self: Box<Self>, _py: Python<'_>) -> PyResult<Py<PyAny>> {
        Ok(self.result)
    }
}
